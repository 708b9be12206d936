"""A timer on the event loop."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from math import inf

from asyncpool._base.numbers import CLOCK_TICK, EPSILON


class Timer:
    """Holds at most one pending call, which is never made early.

    The call runs in an empty context, since the caller's would keep its job alive.
    """

    def __init__(self) -> None:
        self._when = inf
        self._loop: asyncio.AbstractEventLoop | None = None
        self._handle: asyncio.Handle | None = None

    @property
    def is_set(self) -> bool:
        return self._handle is not None

    def set(self, seconds: float | None, callback: Callable[..., object], *args: object) -> None:
        """Replace the pending call with one in so many seconds, or with none for None."""
        self.cancel()
        if seconds is not None:
            loop = asyncio.get_running_loop()
            self.set_by(loop, loop.time() + seconds, callback, *args)

    def set_by(
        self,
        loop: asyncio.AbstractEventLoop,
        when: float,
        callback: Callable[..., object],
        *args: object,
    ) -> None:
        """Make the call at `when`, unless an earlier one is pending.

        Firing once for nothing is cheaper than moving the timer for each job.
        """
        if (when < self._when or loop is not self._loop) and not loop.is_closed():
            self.cancel()
            self._when, self._loop = when, loop
            self._handle = loop.call_at(when, self._fire, loop, callback, args, context=Context())

    def cancel(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
            self._handle, self._when, self._loop = None, inf, None

    def _fire(
        self,
        loop: asyncio.AbstractEventLoop,
        callback: Callable[..., object],
        args: tuple[object, ...],
    ) -> None:
        early_by = self._when - loop.time()
        if early_by > EPSILON:
            wait = max(early_by, CLOCK_TICK)  # uvloop rounds to that, so less would spin
            self._handle = loop.call_later(wait, self._fire, loop, callback, args)
        else:
            self._handle, self._when, self._loop = None, inf, None
            callback(*args)
