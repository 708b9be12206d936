"""One worker process: a local pool, fed from the store."""

import asyncio
from collections.abc import Collection
from dataclasses import replace

from asyncpool import Job, Pool
from asyncpool._base.log import log
from asyncpool._base.settings import rate_list
from asyncpool.distributed.app import App
from asyncpool.distributed.cluster import Cluster
from asyncpool.distributed.delivery import Desk
from asyncpool.distributed.feeder import Feeder
from asyncpool.distributed.jetstream import NatsSession, NatsStore
from asyncpool.distributed.waiting import wait_at_most


def local_pool(app: App, workers: int, lanes: Collection[str] | None) -> Pool:
    """The store bounds the queues, feeders apply rates, and deliveries timeouts and retries."""
    served = {
        name: replace(
            app.lanes[app.lane_named(name)], queue_size=None, timeout=None, retry=None, rate=None
        )
        for name in lanes or app.lanes
    }
    # A delivery records and logs its own failure, so reading it here keeps the pool quiet.
    return Pool(workers, lanes=served, name=app.name, on_done=Job.exception)


class Worker:
    def __init__(self, app: App, pool: Pool, lease: float, grace: float) -> None:
        self._app = app
        self._pool = pool
        self._lease = lease
        self._grace = grace
        self._stop = asyncio.Event()
        self._hurry = asyncio.Event()
        self._starting: asyncio.Task[None] | None = None

    def stop(self) -> None:
        """The first call lets running jobs finish within the grace. A second hands them back."""
        if self._starting is not None:
            self._starting.cancel()
        (self._hurry if self._stop.is_set() else self._stop).set()

    async def serve(self, url: str) -> None:
        app, lanes = self._app, list(self._pool.lanes)
        self._starting = asyncio.current_task()
        try:
            async with NatsStore.connect(app, url, app.nats_options, self._lease) as store:
                session = await store.open_session(lanes, self._pool.workers, self._lease)
                async with app.lifespan(Cluster(app, store)):
                    self._starting = None
                    log.info("worker ready", app=app.name, lanes=lanes)
                    await self._work(Desk(app, store), session)
        except asyncio.CancelledError:
            if not self._stop.is_set():
                raise

    async def _work(self, desk: Desk, session: NatsSession) -> None:
        pool = self._pool
        feeders = [
            Feeder(
                session.sources[name],
                lane,
                pool.workers,
                rate_list("rate", self._app.lanes[name].rate),
                desk.handle,
            )
            for name, lane in pool.lanes.items()
        ]
        feeding = [asyncio.create_task(feeder.run()) for feeder in feeders]
        tasks = [*feeding, *map(asyncio.create_task, (*session.chores(), self._stop.wait()))]
        hurrying = asyncio.create_task(self._close_when_hurried())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            log.info("worker stopping", grace=self._grace)
            grace_ends = asyncio.get_running_loop().time() + max(self._grace, 1)
            desk.stopping = True
            for feeder in feeders:
                feeder.stop()
            await pool.close(self._grace, drain=False)
            await asyncio.wait(feeding, timeout=1.5)  # for a last fetch, whose jobs go back
            while session.is_saving and asyncio.get_running_loop().time() < grace_ends:
                if await wait_at_most(self._hurry, 0.01):
                    break
            for task in (*tasks, hurrying):
                task.cancel()
            await asyncio.wait((*tasks, hurrying))
            await session.close()
        for error in [task.exception() for task in tasks if not task.cancelled()]:
            if error is not None:
                raise error

    async def _close_when_hurried(self) -> None:
        await self._hurry.wait()
        await self._pool.close(0)
