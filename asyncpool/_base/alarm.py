"""One timer, which setting again replaces."""

import asyncio
from collections.abc import Callable
from contextvars import Context


class Alarm:
    _timer: asyncio.TimerHandle | None = None

    @property
    def is_set(self) -> bool:
        return self._timer is not None

    def set(self, seconds: float | None, ring: Callable[..., None], *args: object) -> None:
        """With None for seconds it never rings."""
        self.unset()
        if seconds is not None:
            # Not in the caller's context, which would keep its job alive.
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(seconds, self._ring, ring, args, context=Context())

    def unset(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _ring(self, ring: Callable[..., None], args: tuple[object, ...]) -> None:
        self._timer = None
        ring(*args)
