"""A running task's share of `--workers`, which it gives up while it waits for other jobs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future, wait
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from contextvars import ContextVar
from math import inf
from typing import Final

from asyncpool import Job, Lane, PoolLane
from asyncpool._base.waiting import Signal
from asyncpool.distributed._client.caller import Children
from asyncpool.distributed._store.interface import Claim
from asyncpool.distributed.waiting import wait_at_most

# Seconds of waiting that cost a task its place. Getting one back can take as long as any job.
RESULT_PATIENCE: Final = 0.01
SUBMIT_PATIENCE: Final = 1.0
OVERDRAFT_AFTER: Final = 1.0


class Overdraft:
    """Lets a task go on ahead of its place, as those with places may wait for a lock that it holds.

    That is one for each `OVERDRAFT_AFTER` in which no place came free, or one as another ends.
    """

    def __init__(self) -> None:
        self._line = asyncio.Lock()
        self._repaid = asyncio.Event()
        self._repaid_at = -inf

    async def wait(self) -> None:
        async with self._line:
            if asyncio.get_running_loop().time() > self._repaid_at + OVERDRAFT_AFTER:
                self._repaid.clear()
            await wait_at_most(self._repaid, OVERDRAFT_AFTER)
            self._repaid.clear()

    def repay(self) -> None:
        self._repaid_at = asyncio.get_running_loop().time()
        self._repaid.set()


class Place:
    """It is held by a job of the pool that shares out the workers: see `feeder`."""

    def __init__(self, app: str, lane: PoolLane, claim: Claim, overdraft: Overdraft) -> None:
        self.app = app
        self.handle = claim.handle
        self.lane = claim.lane
        self._lane = lane
        self._claim = claim
        self._overdraft = overdraft
        self._loop = asyncio.get_running_loop()
        self._held: asyncio.Future[Exception | None] | None = self._loop.create_future()
        self._asking: Job[None] | None = None
        self._went_ahead_of: Job[None] | None = None
        self._changed = Signal()
        self._children: Children | None = None
        self._waits = 0
        self._is_over = False

    @staticmethod
    def of_caller(app: str | None = None) -> Place | None:
        """If the caller is a task, and of that app where one is given."""
        place = CURRENT_PLACE.get()
        return place if place and place.is_in_use_here() and app in (None, place.app) else None

    @property
    def is_waiting(self) -> bool:
        return self._waits > 0

    @property
    def is_held(self) -> bool:
        return self._held is not None

    def is_in_use_here(self) -> bool:
        return not self._is_over and self._loop is asyncio.get_running_loop()

    async def hold(self) -> None:
        """Ends as the task did, or else as cancelled, which teaches an adaptive limit nothing."""
        if self._held is None:
            raise asyncio.CancelledError
        if (error := await self._held) is not None:
            try:
                raise error
            finally:
                del error  # or its traceback would be a cycle

    def leave(self, ran: bool, error: Exception | None) -> None:
        self._is_over = True
        if ran and self._held is not None and not self._held.done():
            self._held.set_result(error)
        self._vacate()

    def children_in(self, lane: str, settings: Lane) -> Children | None:
        """None unless that is the task's own lane, and submitters wait there."""
        size = settings.queue_size
        if lane != self.lane or not isinstance(size, int) or settings.overflow != "wait":
            return None
        self._children = self._children or Children(size)
        return self._children

    @asynccontextmanager
    async def given_up(self, awaited: str | None) -> AsyncIterator[None]:
        """Around a wait for that job, or else for room or a rate. Cancelling ends it at once."""
        patience = SUBMIT_PATIENCE if awaited is None else RESULT_PATIENCE
        timer, loan = self._loop.call_later(patience, self._vacate), None
        if awaited is not None and self._claim.holds_a_key:
            loan = self._loop.create_task(self._claim.lend_key(awaited))
        self._waits += 1
        is_cancelled = False
        try:
            yield
        except (asyncio.CancelledError, GeneratorExit):
            is_cancelled = True
            raise
        finally:
            self._waits -= 1
            timer.cancel()
            if loan is not None:
                loan.cancel()
            if not (self._waits or self._held or self._asking or self._is_over):
                self._asking = self._lane.submit_nowait(self._hold_again, priority=1)
            if self._asking and not is_cancelled and self._went_ahead_of is not self._asking:
                await self._get_back()

    @contextmanager
    def given_up_by_a_thread(self, awaited: str | None) -> Iterator[None]:
        """The same, around a blocking call in one of the task's threads."""

        async def stand_in() -> None:
            async with self.given_up(awaited):
                await asyncio.shield(asyncio.wrap_future(returned))

        if self._is_over or self._loop is asyncio._get_running_loop():
            yield
            return
        returned: Future[None] = Future()
        standing_in = asyncio.run_coroutine_threadsafe(stand_in(), self._loop)
        try:
            yield
        finally:
            returned.set_result(None)
            while not (self._loop.is_closed() or standing_in.done() or self._is_over):
                wait([standing_in], OVERDRAFT_AFTER)

    async def _get_back(self) -> None:
        async def go_ahead() -> None:
            await self._overdraft.wait()
            self._went_ahead_of = self._asking
            self._changed.notify()

        impatience = self._loop.create_task(go_ahead())
        try:
            await self._changed.wait()
        finally:
            impatience.cancel()

    def _vacate(self) -> None:
        if self._asking is not None and self._asking is self._went_ahead_of:
            self._overdraft.repay()
        for holder in self._held, self._asking:
            if holder is not None:
                holder.cancel()
        self._held = self._asking = None
        self._changed.notify()

    async def _hold_again(self) -> None:
        self._held, self._asking = self._loop.create_future(), None
        self._changed.notify()
        await self.hold()


CURRENT_PLACE: Final[ContextVar[Place | None]] = ContextVar("asyncpool.place", default=None)


def while_waiting(awaited: str | None) -> AbstractAsyncContextManager[None]:
    place = Place.of_caller()
    return nullcontext() if place is None else place.given_up(awaited)


def while_blocked(awaited: str | None) -> AbstractContextManager[None]:
    place = CURRENT_PLACE.get()
    return nullcontext() if place is None else place.given_up_by_a_thread(awaited)
