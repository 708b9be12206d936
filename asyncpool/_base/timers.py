"""One timer, which setting again replaces."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context
from math import inf

from asyncpool._base.numbers import CLOCK_TICK, EPSILON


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
