"""Claims one lane's jobs, each for a worker that is free to run it.

The local pool decides who may claim. A feeder queues *slots* in its lane: jobs with no claim
yet. When the pool starts one, by the lanes' weights and limits, the slot asks for a
claim and runs it. So this process never holds a job that it cannot start.

The lane's rate is applied here, not in the pool, since a slot may find nothing to run.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final

from asyncpool import Job, PoolLane, Rate, current_job
from asyncpool._base.rates import RateLimiter
from asyncpool.distributed.store import Claim, LaneSource
from asyncpool.distributed.waiting import wait_at_most

RECONSIDER_EVERY: Final = 0.25


class Feeder:
    def __init__(
        self,
        source: LaneSource,
        lane: PoolLane,
        workers: int,
        rates: tuple[Rate, ...],
        handle: Callable[[Claim, Callable[[], None]], Awaitable[None]],
    ) -> None:
        self._source = source
        self._lane = lane
        self._workers = workers
        self._handle = handle
        self._queued: dict[Job[Any], None] = {}  # slots that have no worker yet
        self._hungry: deque[asyncio.Future[Claim]] = deque()  # slots that have one
        self._rate = RateLimiter(rates)
        self._has_rate = bool(rates)
        self._unspent: set[Job[Any]] = set()  # slots that may yet use one of its starts
        self._changed = asyncio.Event()
        self._stopping = False

    async def run(self) -> None:
        while not self._stopping:
            self._changed.clear()
            await self._step()
        self._dismiss_slots()

    def stop(self) -> None:
        """Claim no more. A request under way is not cancelled: the store would still answer it."""
        self._stopping = True
        self._changed.set()

    async def _step(self) -> None:
        if not (backlog := self._source.backlog):
            self._dismiss_slots()
            return await self._source.wait_for_work()
        now = asyncio.get_running_loop().time()
        wanted = min(backlog, self._workers) - len(self._queued) - len(self._hungry)
        for _ in range(int(min(wanted, self._rate.allowance(1, now) - len(self._unspent)))):
            slot = self._lane.submit_nowait(self._slot)
            self._queued[slot] = None
            self._unspent.add(slot)
        if self._hungry:
            for claim in await self._source.claim(len(self._hungry)):
                if not self._feed(claim):
                    await claim.release()
        elif self._unspent:
            await wait_at_most(self._changed, RECONSIDER_EVERY)
        else:
            opens_at = self._rate.opens_at(1)
            await wait_at_most(self._changed, max(opens_at - now, 0.001))
            self._rate.note_timer(opens_at, asyncio.get_running_loop().time())

    def _feed(self, claim: Claim) -> bool:
        while self._hungry:
            if not (slot := self._hungry.popleft()).done():
                slot.set_result(claim)
                return True
        return False

    async def _slot(self) -> None:
        job = current_job()
        assert job is not None
        self._queued.pop(job, None)
        try:
            await self._handle(await self._next_claim(), partial(self._spend, job))
        finally:
            if job in self._unspent:
                self._unspent.remove(job)
                self._changed.set()

    async def _next_claim(self) -> Claim:
        if self._stopping:
            raise asyncio.CancelledError
        arrival: asyncio.Future[Claim] = asyncio.get_running_loop().create_future()
        self._hungry.append(arrival)
        self._changed.set()
        try:
            return await arrival
        except asyncio.CancelledError:
            if not arrival.cancelled():
                await arrival.result().release()
            raise

    def _spend(self, slot: Job[Any]) -> None:
        self._unspent.remove(slot)
        if self._has_rate:
            self._rate.take(1, asyncio.get_running_loop().time())
            self._changed.set()

    def _dismiss_slots(self) -> None:
        """An unused slot ends as cancelled, which an adaptive limit takes no lesson from."""
        while self._queued:
            slot, _ = self._queued.popitem()
            self._unspent.discard(slot)
            slot.cancel()
        while self._hungry:
            self._hungry.pop().cancel()
