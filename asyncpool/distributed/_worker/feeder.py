"""Claims one lane's jobs, each for a worker that is free to run it.

A local pool decides who may claim. A feeder queues *slots* in its lane: jobs with no claim yet.
When the pool starts one, by the lanes' weights and limits, the slot asks for a claim and holds a
`Place` for it. So this process never holds a job that it cannot start.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Final

from asyncpool import Job, PoolLane, current_job
from asyncpool._base.waiting import wake
from asyncpool.distributed._client.place import Place
from asyncpool.distributed._store.interface import Claim, LaneSource
from asyncpool.distributed.waiting import wait_at_most

RECONSIDER_EVERY: Final = 0.25
QUOTA_IN_USE_FOR: Final = 0.005  # while another lane's claim may or may not use up the rest


class Quota:
    """The jobs that a worker may still claim, in all its lanes."""

    def __init__(self, jobs: float) -> None:
        self.used_up: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._unclaimed = self._unasked = jobs

    async def claim(self, source: LaneSource, count: int) -> Sequence[Claim]:
        if not (count := int(min(count, self._unasked))):
            await asyncio.sleep(QUOTA_IN_USE_FOR)
            return ()
        self._unasked -= count
        claims = await source.claim(count)
        self._unasked += count - len(claims)
        self._unclaimed -= len(claims)
        if not self._unclaimed:
            wake(self.used_up)
        return claims


class Feeder:
    def __init__(
        self,
        source: LaneSource,
        lane: PoolLane,
        workers: int,
        quota: Quota,
        accept: Callable[[PoolLane, Claim], Place],
    ) -> None:
        self._source = source
        self._lane = lane
        self._workers = workers
        self._quota = quota
        self._accept = accept
        self._queued: dict[Job[Any] | None, None] = {}  # slots that have no worker yet
        self._hungry: deque[asyncio.Future[Place]] = deque()  # slots that have one
        self._changed = asyncio.Event()
        self._waiting: asyncio.Task[None] | None = None  # while there is no work
        self._stopping = False

    async def run(self) -> None:
        try:
            while not self._stopping:
                self._changed.clear()
                await self._step()
        finally:
            self._dismiss_slots()

    def stop(self) -> None:
        """Claim no more. A request under way is not cancelled: the store would still answer it."""
        self._stopping = True
        self._changed.set()
        if self._waiting is not None:
            self._waiting.cancel()

    async def _step(self) -> None:
        if not (backlog := self._source.backlog):
            self._dismiss_slots()
            self._waiting = asyncio.current_task()
            await self._source.wait_for_work()
            self._waiting = None
            return
        for _ in range(min(backlog, self._workers) - len(self._queued) - len(self._hungry)):
            self._queued[self._lane.submit_nowait(self._slot)] = None
        if not self._hungry:
            await wait_at_most(self._changed, RECONSIDER_EVERY)
            return
        for claim in await self._quota.claim(self._source, len(self._hungry)):
            place = self._accept(self._lane, claim)
            if not (slot := self._hungry.popleft()).done():
                slot.set_result(place)

    async def _slot(self) -> None:
        self._queued.pop(current_job(), None)
        await (await self._next_place()).hold()

    def _next_place(self) -> asyncio.Future[Place]:
        self._hungry.append(asyncio.get_running_loop().create_future())
        self._changed.set()
        return self._hungry[-1]

    def _dismiss_slots(self) -> None:
        """An unused slot ends as cancelled, which an adaptive limit takes no lesson from."""
        while self._queued:
            if (slot := self._queued.popitem()[0]) is not None:
                slot.cancel()
        while self._hungry:
            self._hungry.pop().cancel()
