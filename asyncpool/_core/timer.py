"""A loop timer that many deadlines share."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from math import inf

from asyncpool._base.timing import CLOCK_TICK, EPSILON


class Timer:
    """Only ever moves earlier. Ringing once for nothing is cheaper than resetting for each job."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._when = inf
        self._loop: asyncio.AbstractEventLoop | None = None
        self._handle: asyncio.Handle | None = None

    def ring_by(self, loop: asyncio.AbstractEventLoop, when: float) -> None:
        if when < self._when or loop is not self._loop:
            self.cancel()
            self._when, self._loop = when, loop
            self._handle = loop.call_at(when, self._fire, loop, context=Context())

    def cancel(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
        self._handle, self._when = None, inf

    def _fire(self, loop: asyncio.AbstractEventLoop) -> None:
        early_by = self._when - loop.time()
        if early_by > EPSILON:
            # uvloop rounds to a millisecond, so asking for less would spin.
            self._handle = loop.call_later(max(early_by, CLOCK_TICK), self._fire, loop)
        else:
            self._handle, self._when = None, inf
            self._ring()
