"""One process's worker: feeders that claim jobs, and the local pools that run them."""

import asyncio
from collections.abc import Collection
from typing import Any, Final

from asyncpool import Job, Lane, Pool
from asyncpool._base.log import log
from asyncpool._base.waiting import wake
from asyncpool.distributed.catalog import Catalog
from asyncpool.distributed.cluster import Cluster
from asyncpool.distributed.delivery import Desk
from asyncpool.distributed.feeder import Feeder
from asyncpool.distributed.runner import Runner
from asyncpool.distributed.store import Session, Store
from asyncpool.distributed.ticker import keep_ticking

LEASE: Final = 30.0
GRACE: Final = 30.0
LAST_CLAIM: Final = 1.5  # seconds for a claim that is under way at a stop, whose jobs go back
SHORTEST_SAVE: Final = 1.0  # seconds for outcomes to be stored, however short the grace


class Worker:
    def __init__(
        self,
        app: Catalog,
        workers: int,
        lanes: Collection[str] | None = None,
        lease: float = LEASE,
        grace: float = GRACE,
    ) -> None:
        served = {name: app.lanes[app.lane_named(name)] for name in lanes or app.lanes}
        shares = {
            name: Lane(reserved=lane.reserved, limit=lane.limit, weight=lane.weight)
            for name, lane in served.items()
        }
        # A delivery records and logs its own failure, so reading it here keeps the pool quiet.
        self._places = Pool(workers, None, lanes=shares, name=app.name, on_done=Job.exception)
        self._runner = Runner(app.name, served)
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

    def stop(self) -> None:
        """The first call lets running jobs finish within the grace. A second hands them back."""
        wake(self._hurry if self._stop.done() else self._stop)

    def stop_ticking(self) -> None:
        for ticker in self._tickers:
            ticker.cancel()

    async def open(self, store: Store) -> Session:
        return await store.open_session(list(self._places.lanes), self._places.workers, self._lease)

    async def work(self, store: Store, session: Session, cluster: Cluster) -> None:
        """Until `stop`. Cancelling this hands the jobs back at once."""
        app, places = self._app, self._places
        desk = Desk(app, store, cluster, self._runner)
        feeders = [
            Feeder(session.sources[name], lane, places.workers, desk.accept)
            for name, lane in places.lanes.items()
        ]
        feeding = [asyncio.create_task(feeder.run()) for feeder in feeders]
        chores = list(map(asyncio.create_task, session.chores()))
        self._tickers = [
            asyncio.create_task(keep_ticking(task, task.schedule, cluster, store))
            for name, task in app.tasks.items()
            if task.schedule is not None and name == task.name
        ]
        tasks = [*feeding, *chores, *self._tickers]
        log.info("worker ready", app=app.name, lanes=list(places.lanes))
        try:
            await asyncio.wait([*feeding, *chores, self._stop], return_when=asyncio.FIRST_COMPLETED)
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
                for task in (*tasks, *desk.under_way):
                    task.cancel()
                await asyncio.wait([*tasks, *desk.under_way])
                await places.close(0)
                await session.close()
        for error in [task.exception() for task in tasks if not task.cancelled()]:
            if error is not None:
                raise error

    async def _wind_down(
        self, desk: Desk, session: Session, feeding: list[asyncio.Task[None]]
    ) -> None:
        loop = asyncio.get_running_loop()
        grace_ends = loop.time() + self._grace
        desk.stop()
        try:
            await self._wait_for(desk.under_way, grace_ends)
        finally:
            for delivery in list(desk.under_way.values()):
                delivery.call_off()
            await self._runner.pool.close(0)
        await asyncio.wait(feeding, timeout=LAST_CLAIM)
        if desk.under_way:
            await asyncio.wait(list(desk.under_way), timeout=SHORTEST_SAVE)
        soonest = loop.time() + SHORTEST_SAVE
        while session.is_saving and (
            loop.time() < (soonest if self._hurry.done() else max(soonest, grace_ends))
        ):
            await asyncio.sleep(0.005)

    async def _wait_for(self, tasks: Collection[asyncio.Future[Any]], until: float) -> None:
        loop = asyncio.get_running_loop()
        for task in list(tasks):
            if not self._hurry.done() and (left := until - loop.time()) > 0:
                either = [task, self._hurry]
                await asyncio.wait(either, timeout=left, return_when=asyncio.FIRST_COMPLETED)
