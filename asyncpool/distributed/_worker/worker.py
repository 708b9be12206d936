"""One process's worker: feeders that claim jobs, and the local pools that run them."""

import asyncio
import os
import socket
import time
from collections import Counter
from collections.abc import Collection
from contextvars import Context
from math import inf
from typing import Any, Final, Literal

from asyncpool import Job, Lane, Pool, PoolLane
from asyncpool._base.log import log
from asyncpool._base.waiting import wake
from asyncpool.distributed import format
from asyncpool.distributed._client.cluster import Cluster
from asyncpool.distributed._client.place import Place
from asyncpool.distributed._store.interface import Claim, Session, Store
from asyncpool.distributed._worker.desk import Desk
from asyncpool.distributed._worker.execution import Delivery
from asyncpool.distributed._worker.feeder import Feeder, Quota
from asyncpool.distributed._worker.runner import Runner
from asyncpool.distributed._worker.ticker import keep_ticking
from asyncpool.distributed.tasks import TaskRegistry

LEASE: Final = 30.0
GRACE: Final = 30.0
LAST_CLAIM: Final = 1.5  # seconds for a claim that is under way at a stop, whose jobs go back
SHORTEST_SAVE: Final = 1.0  # seconds for outcomes to be stored, however short the grace

# Of a worker that has claimed its last job. It is "idle" while no task holds a place, and "overdue"
# if it has kept places empty for longer than the grace.
Retirement = Literal["idle", "overdue"]


class Worker:
    def __init__(
        self,
        app: TaskRegistry,
        workers: int,
        lanes: Collection[str] | None = None,
        lease: float = LEASE,
        grace: float = GRACE,
        max_jobs: float = inf,
    ) -> None:
        served = {name: app.lanes[app.lane_named(name)] for name in lanes or app.lanes}
        shares = {
            name: Lane(reserved=lane.reserved, limit=lane.limit, weight=lane.weight)
            for name, lane in served.items()
        }
        # A delivery records and logs its own failure, so reading it here keeps the pool quiet.
        self.places = Pool(workers, None, lanes=shares, name=app.name, on_done=Job.exception)
        self._runner = Runner(app.name, served, app.hooks)
        self.tally: Counter[tuple[str, str]] = Counter()  # see `Desk`
        self._under_way: dict[asyncio.Task[None], Delivery] = {}
        self._quota = Quota(max_jobs)
        self._retired_at = inf
        self._app = app
        self._lease = lease
        self._grace = grace
        loop = asyncio.get_running_loop()
        self._stop: asyncio.Future[None] = loop.create_future()
        self._hurry: asyncio.Future[None] = loop.create_future()
        self._tickers: list[asyncio.Task[None]] = []

    @property
    def is_stopping(self) -> bool:
        return self._stop.done()

    @property
    def is_busy(self) -> bool:
        """Whether any task does more than wait for other jobs."""
        return not all(each.place.is_waiting for each in self._under_way.values())

    @property
    def has_retired(self) -> bool:
        return self._quota.used_up.done()

    @property
    def retirement(self) -> Retirement | None:
        if (waited := asyncio.get_running_loop().time() - self._retired_at) < 0:
            return None
        if not (held := self.places_held().total()):
            return "idle"
        return "overdue" if waited > self._grace and held < self.places.workers else None

    def places_held(self) -> Counter[str]:
        """By lane."""
        places = (delivery.place for delivery in self._under_way.values())
        return Counter(place.lane for place in places if place.is_held)

    def stop(self) -> None:
        """The first call lets running jobs finish within the grace. A second hands them back."""
        wake(self._hurry if self._stop.done() else self._stop)

    def stop_ticking(self) -> None:
        for ticker in self._tickers:
            ticker.cancel()

    async def open(self, store: Store) -> Session:
        lanes, workers = list(self.places.lanes), self.places.workers
        presence = format.Presence(socket.gethostname(), os.getpid(), lanes, workers, time.time())
        return await store.open_session(presence, self._lease)

    async def work(self, store: Store, session: Session, cluster: Cluster) -> None:
        """Until `stop`, or the end of its last job. Cancelling this hands the jobs back at once."""
        app, places = self._app, self.places
        desk = Desk(app, store, cluster, self._runner, self.tally)

        def accept(lane: PoolLane, claim: Claim) -> Place:
            delivery = Delivery(desk, claim, place := Place(app.name, lane, claim, desk.overdraft))
            self._under_way[task := asyncio.create_task(delivery.run())] = delivery
            task.add_done_callback(self._under_way.pop)
            return place

        feeders = [
            Feeder(session.sources[name], lane, places.workers, self._quota, accept)
            for name, lane in places.lanes.items()
        ]
        feeding = [asyncio.create_task(feeder.run()) for feeder in feeders]
        chores = list(map(asyncio.create_task, session.chores()))
        self._tickers = [  # a tick belongs to no trace that was open when the worker began
            asyncio.create_task(keep_ticking(task, task.schedule, app, store), context=Context())
            for name, task in app.tasks.items()
            if task.schedule is not None and name == task.name
        ]
        tasks = [*feeding, *chores, *self._tickers]
        log.info("worker ready", app=app.name, lanes=list(places.lanes))
        try:
            ends = [*chores, self._stop]
            await _first_of(*feeding, *ends, self._quota.used_up)
            if self.has_retired:
                await self._retire(feeders, ends)
        except asyncio.CancelledError:
            wake(self._hurry)
            raise
        finally:
            log.info("worker stopping", grace=self._grace)
            self.stop_ticking()
            for feeder in feeders:
                feeder.stop()
            try:
                await self._wind_down(desk, session, feeding)
            finally:
                for task in (*tasks, *self._under_way):
                    task.cancel()
                await asyncio.wait([*tasks, *self._under_way])
                await places.close(0)
                await session.close()
        for error in [task.exception() for task in tasks if not task.cancelled()]:
            if error is not None:
                raise error

    async def _retire(self, feeders: list[Feeder], ends: list[asyncio.Future[None]]) -> None:
        """No grace applies, or a job that takes longer would be handed back again and again."""
        log.info("worker has taken its last job")
        self._retired_at = asyncio.get_running_loop().time()
        for feeder in feeders:
            feeder.stop()
        for task in list(self._under_way):
            await _first_of(task, *ends)

    async def _wind_down(
        self, desk: Desk, session: Session, feeding: list[asyncio.Task[None]]
    ) -> None:
        loop = asyncio.get_running_loop()
        grace_ends = loop.time() + self._grace
        desk.is_stopping = True
        for delivery in self._under_way.values():
            delivery.stop_waiting()
        try:
            await self._wait_for(self._under_way, grace_ends)
        finally:
            for delivery in list(self._under_way.values()):
                delivery.call_off()
            await self._runner.pool.close(0)
        await asyncio.wait(feeding, timeout=LAST_CLAIM)
        if self._under_way:
            await asyncio.wait(list(self._under_way), timeout=SHORTEST_SAVE)
        if stuck := [task for task in self._under_way if task.cancel()]:
            await asyncio.wait(stuck, timeout=SHORTEST_SAVE)  # they hand their jobs back
        soonest = loop.time() + SHORTEST_SAVE
        while session.is_saving and (
            loop.time() < (soonest if self._hurry.done() else max(soonest, grace_ends))
        ):
            await asyncio.sleep(0.005)

    async def _wait_for(self, tasks: Collection[asyncio.Future[Any]], until: float) -> None:
        loop = asyncio.get_running_loop()
        for task in list(tasks):
            if not self._hurry.done() and (left := until - loop.time()) > 0:
                await _first_of(task, self._hurry, timeout=left)


async def _first_of(*futures: asyncio.Future[Any], timeout: float | None = None) -> None:
    await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
