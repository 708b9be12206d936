"""Keeps calls that have waited together from starting together, in spite of their jobs' rates."""

import asyncio
from collections.abc import Callable
from typing import Final

from asyncpool._adapters.processes.call import Call
from asyncpool._base.alarm import Alarm
from asyncpool._base.rates import RateLimiter
from asyncpool._core.running import Line

EARLY: Final = 0.01  # seconds that a call may be ahead of its turn, so that late timers cost none


class Spacing:
    """Each rate has its own line, so that one key's calls hold up no other's."""

    def __init__(self, release: Callable[[Call], None]) -> None:
        self.held: dict[Call, RateLimiter] = {}
        self._release = release
        self._loop = asyncio.get_running_loop()
        self._lines: dict[RateLimiter, tuple[Line[Call], Alarm]] = {}
        self._released_by: dict[Call, RateLimiter] = {}

    def holds(self, call: Call) -> bool:
        """If so, it goes to `release` when its time has come."""
        if call.gates is None:
            return False
        had_its_turn = self._released_by.pop(call, None)
        for limiter in call.gates.limiters:
            must_queue = limiter in self._lines and limiter is not had_its_turn
            if must_queue or self._wait_for(limiter, call) > 0:
                self._hold(call, limiter)
                return True
        return False

    def charge(self, call: Call) -> None:
        assert call.gates is not None
        for limiter in call.gates.limiters:
            limiter.take(call.gates.cost, self._loop.time())

    def drop(self, call: Call) -> None:
        self._released_by.pop(call, None)
        if (limiter := self.held.pop(call, None)) is not None:
            line, alarm = self._lines[limiter]
            line.leave(call)
            if not line.waiters:
                alarm.unset()
                del self._lines[limiter]

    def _wait_for(self, limiter: RateLimiter, call: Call) -> float:
        assert call.gates is not None
        return limiter.opens_at(call.gates.cost) - EARLY - self._loop.time()

    def _hold(self, call: Call, limiter: RateLimiter) -> None:
        if limiter not in self._lines:
            self._lines[limiter] = Line(), Alarm()
        line, alarm = self._lines[limiter]
        line.join(call, call.job, call.id)
        self.held[call] = limiter
        if not alarm.is_set:
            alarm.set(max(0, self._wait_for(limiter, call)), self._open, limiter)

    def _open(self, limiter: RateLimiter) -> None:
        while limiter in self._lines:
            line, alarm = self._lines[limiter]
            *_, call = line.first(self._loop.time())
            if (wait := self._wait_for(limiter, call)) > 0:
                return alarm.set(wait, self._open, limiter)
            self.drop(call)
            self._released_by[call] = limiter
            self._release(call)
            if call in self._released_by and limiter in self._lines:  # no process has taken it yet
                return self._lines[limiter][1].set(EARLY / 10, self._open, limiter)
