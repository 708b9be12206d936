"""What a worker process says of itself, a few times a second. Silence means a blocked loop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Final, NamedTuple

from asyncpool._base.log import log
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.store import Store
from asyncpool.distributed.worker import Retirement, Worker

BEAT_EVERY: Final = 0.2
PING_EVERY: Final = 1.0


class Family(NamedTuple):
    """A metric, as plain data."""

    name: str
    kind: str
    text: str
    samples: dict[tuple[str, tuple[tuple[str, str], ...]], float]  # by name and labels


class Vitals(NamedTuple):
    retirement: Retirement | None
    is_stopping: bool
    store_silent_for: float
    metrics: list[Family]


@asynccontextmanager
async def beating(
    worker: Worker,
    store: Store,
    measure: Callable[[], list[Family]] | None,
    send: Callable[[Vitals], Awaitable[None]],
) -> AsyncIterator[None]:
    """The last beat comes after the block, so that no job goes uncounted."""
    loop = asyncio.get_running_loop()
    answered_at = loop.time()

    async def beat() -> None:
        metrics, silent_for = measure() if measure else [], loop.time() - answered_at
        await send(Vitals(worker.retirement, worker.is_stopping, silent_for, metrics))

    async def keep_beating() -> None:
        while True:
            await beat()
            await asyncio.sleep(BEAT_EVERY)

    async def keep_pinging() -> None:
        nonlocal answered_at
        while True:
            with suppress(BrokerError):
                await store.ping()
                answered_at = loop.time()
            await asyncio.sleep(PING_EVERY)

    tasks = [loop.create_task(keep_beating())]
    if measure is not None:
        tasks.append(loop.create_task(keep_pinging()))
    for task in tasks:
        task.add_done_callback(_log_failure)
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await beat()


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        log.error("the worker can no longer report its health", exc_info=task.exception())
