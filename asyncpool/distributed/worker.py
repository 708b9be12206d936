"""One worker process: a local pool, fed from the broker."""

import asyncio
from collections.abc import Collection
from dataclasses import replace

from nats.js.errors import APIError

from asyncpool import Job, Pool
from asyncpool.distributed.app import App
from asyncpool.distributed.broker import Broker
from asyncpool.distributed.cluster import Cluster
from asyncpool.distributed.delivery import Desk
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.feeder import Feeder
from asyncpool.log import logger


def local_pool(app: App, workers: int, lanes: Collection[str] | None) -> Pool:
    """The broker bounds the queues, feeders apply rates, and deliveries timeouts and retries."""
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
        self._starting = asyncio.current_task()
        try:
            async with Broker.connect(self._app, url, {}) as broker:
                for lane in self._pool.lanes:
                    await broker.layout.defend_lease(lane, self._lease)
                await self._set_up(broker)
                async with self._app.lifespan(Cluster(self._app, broker)):
                    self._starting = None
                    logger().info("worker ready", app=self._app.name, lanes=list(self._pool.lanes))
                    await self._work(broker)
        except asyncio.CancelledError:
            if not self._stop.is_set():
                raise

    async def _set_up(self, broker: Broker) -> None:
        await broker.layout.ensure()
        for lane in self._pool.lanes:
            await broker.layout.ensure_consumer(lane, self._lease)

    async def _work(self, broker: Broker) -> None:
        pool, desk, workers = self._pool, Desk(broker), self._pool.workers
        feeders = [Feeder(broker, lane, workers, desk.handle) for lane in pool.lanes.values()]
        feeding = [asyncio.create_task(feeder.run()) for feeder in feeders]
        helpers = [
            asyncio.create_task(self._stop.wait()),
            asyncio.create_task(self._keep_leases(desk)),
            asyncio.create_task(self._recover_after_outages(desk)),
            asyncio.create_task(self._close_when_hurried()),
        ]
        try:
            await asyncio.wait([*feeding, helpers[0]], return_when=asyncio.FIRST_COMPLETED)
        finally:
            logger().info("worker stopping", grace=self._grace)
            desk.stopping = True
            for feeder in feeders:
                feeder.stop()
            await pool.close(self._grace, drain=False)
            await asyncio.wait(feeding, timeout=1.5)  # for a last fetch, whose jobs go back
            for task in feeding + helpers:
                task.cancel()
            await asyncio.wait(feeding + helpers)
        for task in feeding:
            if not task.cancelled():
                task.result()

    async def _close_when_hurried(self) -> None:
        await self._hurry.wait()
        await self._pool.close(0)

    async def _keep_leases(self, desk: Desk) -> None:
        while True:
            await asyncio.sleep(self._lease / 3)
            await desk.renew_leases()

    async def _recover_after_outages(self, desk: Desk) -> None:
        reconnected = asyncio.Event()
        desk.broker.link.on_change.add(reconnected.set)
        while await reconnected.wait():
            reconnected.clear()
            await desk.renew_leases()
            try:
                await self._set_up(desk.broker)  # the server may be back with an empty store
            except (BrokerError, APIError) as error:
                logger().warning("cannot check the app's streams", error=str(error))
                await asyncio.sleep(5)
                reconnected.set()
