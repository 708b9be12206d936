"""A worker that runs beside the caller's own code, for `connect(workers=...)`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import inf
from typing import Final

import anyio

from asyncpool._base.log import log
from asyncpool._base.waiting import Notifier
from asyncpool.distributed._store.interface import Store
from asyncpool.distributed._store.sql.store import SqlStore
from asyncpool.distributed._worker.worker import Worker
from asyncpool.distributed.tasks import TaskRegistry

SHORTEST_POLL: Final = 0.005
LONG_WAIT: Final = 600.0
TESTS_WAIT_FOR: Final = 1.0  # seconds, for a job to fall due


@asynccontextmanager
async def hosted(
    app: TaskRegistry, worker: Worker, store: Store, is_volatile: bool, is_patient: bool
) -> AsyncIterator[None]:
    """Leaving the block stops the worker. An exception skips the grace, unless `is_patient`."""
    working, ended = asyncio.create_task(worker.work()), Notifier()
    began_in_a_test = bool(app.hooks.recordings)

    def on_end(_: object) -> None:
        if not (working.cancelled() or worker.is_stopping):
            log.error("the worker in this process has ended", exc_info=working.exception())
        ended.notify()

    working.add_done_callback(on_end)
    try:
        await asyncio.sleep(0)  # so that it has begun
        yield
        if is_volatile:
            assert isinstance(store, SqlStore)
            worker.stop_ticking()
            patience = TESTS_WAIT_FOR if began_in_a_test or app.hooks.recordings else inf
            await _drain(worker, store, working, patience)
    except BaseException:
        worker.stop()
        if not is_patient:
            worker.stop()
        raise
    else:
        worker.stop()
    finally:
        # The scope that cancelled the block would otherwise cancel the grace too.
        with anyio.CancelScope(shield=is_patient):
            await ended.wait_through_cancellation(working.done, lambda _: worker.stop())
    working.result()


async def _drain(
    worker: Worker, store: SqlStore, working: asyncio.Task[None], patience: float
) -> None:
    """What is left would be lost with the store."""
    loop = asyncio.get_running_loop()
    began = moved_at = loop.time()
    has_warned = False
    while not working.done():
        is_due, is_running = await store.outlook(within=patience)
        if is_due or worker.is_busy:
            moved_at = loop.time()
        elif not is_running:
            break
        elif loop.time() > moved_at + patience:  # they await jobs that are not due
            worker.stop()
            break
        if patience == inf and not has_warned and await _has_only_distant_jobs(store):
            has_warned = True
            log.warning("waiting for delayed jobs in memory; in a test, use app.testing()")
        await asyncio.sleep(SHORTEST_POLL + (loop.time() - began) / 50)
    lanes = (await store.counts()).lanes.values()
    if patience == inf and (left := sum(lane.ready + lane.delayed for lane in lanes)):
        log.warning("jobs in memory were dropped, as they await a resume or a message", jobs=left)


async def _has_only_distant_jobs(store: SqlStore) -> bool:
    return not any(await store.outlook(within=LONG_WAIT)) and (await store.outlook(within=inf))[0]
