"""One timer, which setting again replaces."""

import asyncio
from collections.abc import Callable


class Alarm:
    _timer: asyncio.TimerHandle | None = None

    @property
    def is_set(self) -> bool:
        return self._timer is not None

    def set(self, seconds: float | None, ring: Callable[..., None], *args: object) -> None:
        """With None for seconds it never rings."""
        self.unset()
        if seconds is not None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._ring, ring, args)

    def unset(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _ring(self, ring: Callable[..., None], args: tuple[object, ...]) -> None:
        self._timer = None
        ring(*args)
