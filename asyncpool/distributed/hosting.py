"""A worker that runs beside the caller's own code, for `connect(workers=...)`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Final

from asyncpool._base.log import log
from asyncpool._base.waiting import Signal
from asyncpool.distributed.cluster import Cluster
from asyncpool.distributed.store import Store
from asyncpool.distributed.worker import Worker

SHORTEST_POLL: Final = 0.005


@asynccontextmanager
async def hosted(
    worker: Worker, store: Store, cluster: Cluster, *, is_volatile: bool
) -> AsyncIterator[None]:
    """Leaving the block stops the worker: as SIGTERM does or, on an exception, at once."""
    session, ended = await worker.open(store), Signal()
    working = asyncio.create_task(worker.work(store, session, cluster))

    def on_end(_: object) -> None:
        if not (working.cancelled() or worker.is_stopping):
            log.error("the worker in this process has ended", exc_info=working.exception())
        ended.notify()

    working.add_done_callback(on_end)
    try:
        await asyncio.sleep(0)  # so that it has begun
        yield
        if is_volatile:
            worker.stop_ticking()
            await _drain(store, working)
    except BaseException:
        worker.stop()
        raise
    finally:
        worker.stop()
        await ended.wait_out(working.done, lambda _: worker.stop())
    working.result()


async def _drain(store: Store, working: asyncio.Task[None]) -> None:
    """What is left would be lost with the store."""
    loop = asyncio.get_running_loop()
    began = loop.time()
    while not working.done():
        if not any(n.ready or n.delayed or n.running for n in (await store.counts()).values()):
            return
        await asyncio.sleep(SHORTEST_POLL + (loop.time() - began) / 50)
