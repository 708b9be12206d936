"""Holds a lane to its `queue_size` in the client.

A NATS server's own limit loses jobs, and a table would have to be counted for each one. A lane
holds the number of its last job less the jobs that have left it, and we measure the second now and
then. On NATS every answer to a publish tells the first, other producers' jobs included. So the
estimate can only be too high, but for what others have sent since our last answer. Where answers
number only our own jobs, we measure again after a tenth of the size.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import ceil, inf
from typing import Final

from asyncpool import QueueFull
from asyncpool.distributed._store.retries import PATIENCE, NoAnswer
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.waiting import settle, wait_at_most

MOST_IN_FLIGHT: Final = 256
FRESH_FOR: Final = 1.0
SHORTEST_POLL: Final = 0.005
LONGEST_POLL: Final = 0.25


class QueueBound:
    def __init__(
        self,
        lane: str,
        size: float,
        rejects: bool,
        measure: Callable[[float], Awaitable[tuple[int, int]]],
        sees_others: bool = True,
    ) -> None:
        self._lane = lane
        self._size = size
        self._rejects = rejects
        self._measure = measure  # takes its patience, and returns the last number and the count
        self._sees_others = sees_others
        self._credit = inf  # jobs that may be let in before the next measurement
        self._spare_places, self._spare_until = 0.0, -inf  # see `check_for_a_place`
        self._effort = 0.0  # seconds that the last one took
        self._window = ceil(min(size / 10, MOST_IN_FLIGHT))  # which bounds the overshoot
        self._in_flight = self._last_seq = self._gone = 0
        self._fresh_until = self._measured_at = self._answered_at = -inf
        self._line: OrderedDict[asyncio.Future[None], float] = OrderedDict()  # when each joined
        self._landed = asyncio.Event()
        self._usher: asyncio.Task[None] | None = None  # runs while there is a line

    async def admit(
        self, publish: Callable[[], Awaitable[int]], instead: Callable[[], Awaitable[None]] | None
    ) -> None:
        """Wait for a place or for `instead`, then call `publish`, which returns its number."""
        loop = asyncio.get_running_loop()
        if not self._line and self._is_open(loop.time()):
            self._let_in()
        else:
            await self._wait_in_line(loop, instead)
        try:
            seq = await publish()
            self._last_seq, self._answered_at = max(self._last_seq, seq), loop.time()
        except BaseException:
            self._fresh_until = -inf  # it may have been stored
            raise
        finally:
            self._land()

    def may_be_full(self) -> bool:
        return bool(self._line) or not self._is_open(asyncio.get_running_loop().time())

    async def check_for_a_place(self) -> None:
        """For a job that comes back. Many in a row share a measurement."""
        loop = asyncio.get_running_loop()
        if self._spare_places < 1 or loop.time() > self._spare_until:
            free = self._size - (await self._measure(PATIENCE))[1]
            self._spare_places = min(free, max(self._size / 10, 1))
            self._spare_until = loop.time() + FRESH_FOR
        if self._spare_places < 1:
            raise QueueFull(f"lane {self._lane!r} is full: try again later")
        self._spare_places -= 1
        self._fresh_until = -inf

    def _let_in(self) -> None:
        self._spare_places -= 1
        self._in_flight += 1
        self._credit -= 1
        if self._credit <= 0:
            self._fresh_until = -inf

    def _is_open(self, now: float) -> bool:
        return now < self._fresh_until and self._in_flight < self._window and not self._is_full()

    def _is_full(self) -> bool:
        return self._last_seq - self._gone + self._in_flight >= self._size

    def _land(self) -> None:
        self._in_flight -= 1
        self._landed.set()

    async def _wait_in_line(
        self, loop: asyncio.AbstractEventLoop, instead: Callable[[], Awaitable[None]] | None
    ) -> None:
        async def pass_the_line(allowed: Callable[[], Awaitable[None]]) -> None:
            with suppress(BrokerError):  # the line will hear of that too
                await allowed()
                if self._line.pop(turn, None) is not None and not turn.done():
                    self._let_in()
                    turn.set_result(None)

        turn: asyncio.Future[None] = loop.create_future()
        self._line[turn] = loop.time()
        if self._usher is None or self._usher.done():
            self._usher = loop.create_task(self._serve_line(loop))
        passing = instead and loop.create_task(pass_the_line(instead))
        try:
            await turn
        except asyncio.CancelledError:
            self._line.pop(turn, None)
            if not turn.cancelled() and turn.exception() is None:
                self._land()
            raise
        finally:
            if passing:
                passing.cancel()

    async def _serve_line(self, loop: asyncio.AbstractEventLoop) -> None:
        pause = SHORTEST_POLL
        while self._line:
            turn, joined_at = next(iter(self._line.items()))
            now = loop.time()
            fresh = now < self._fresh_until
            if turn.done():
                del self._line[turn]
            elif self._is_open(now):
                self._let_in()
                turn.set_result(None)
                pause = SHORTEST_POLL
            elif fresh and self._in_flight:  # their answers settle whether there is room
                self._landed.clear()
                await wait_at_most(self._landed, FRESH_FOR)
            elif fresh and self._rejects and self._measured_at >= joined_at:
                turn.set_exception(QueueFull(f"lane {self._lane!r} has reached its queue_size"))
            else:
                if fresh and not self._rejects:
                    await asyncio.sleep(max(pause, min(4 * self._effort, LONGEST_POLL)))
                    pause = min(2 * pause, LONGEST_POLL)
                await self._look(loop)

    async def _look(self, loop: asyncio.AbstractEventLoop) -> None:
        give_up_at = loop.time() + LONGEST_POLL  # one may be waiting for a lock
        while not self._sees_others and self._in_flight and loop.time() < give_up_at:
            self._landed.clear()  # or it would be counted twice
            await wait_at_most(self._landed, give_up_at - loop.time())
        began = loop.time()
        try:
            last_seq, count = await self._measure(1)
        except Exception as error:
            # An outage fails only those who have sat through all of it.
            too_long = loop.time() - PATIENCE
            for turn, joined_at in self._line.items():
                if isinstance(error, NoAnswer) and max(joined_at, self._answered_at) > too_long:
                    break
                settle([turn], error)
        else:
            # The last number may fall, if the stream was made anew, but not behind a newer answer.
            overtaken = self._answered_at >= began
            self._last_seq = max(last_seq, self._last_seq if overtaken else 0)
            self._gone = last_seq - count
            self._credit = inf if self._sees_others else self._size / 10
            self._effort = loop.time() - began
            self._measured_at = self._answered_at = loop.time()
            self._fresh_until = self._measured_at + FRESH_FOR
