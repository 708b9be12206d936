"""What a worker process says of itself, a few times a second. Silence means a blocked loop."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Final, NamedTuple

from asyncpool._base.log import log
from asyncpool.distributed._store.interface import Store
from asyncpool.distributed._worker.worker import Retirement, Worker
from asyncpool.distributed.errors import BrokerError

BEAT_EVERY: Final = 0.2
PING_EVERY: Final = 1.0


class Family(NamedTuple):
    """A metric, as plain data."""

    name: str
    kind: str
    text: str
    samples: dict[tuple[str, tuple[tuple[str, str], ...]], float]  # by name and labels


class Heartbeat(NamedTuple):
    retirement: Retirement | None
    is_stopping: bool
    store_silent_for: float
    metrics: list[Family]


@asynccontextmanager
async def beating(
    worker: Worker,
    store: Store,
    measure: Callable[[], list[Family]] | None,
    send: Callable[[Heartbeat], Awaitable[None]],
) -> AsyncIterator[None]:
    """The last beat comes after the block, so that no job goes uncounted."""
    loop = asyncio.get_running_loop()
    answered_at = loop.time()

    async def beat() -> None:
        metrics, silent_for = measure() if measure else [], loop.time() - answered_at
        await send(Heartbeat(worker.retirement, worker.is_stopping, silent_for, metrics))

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


LONGEST_SILENCE: Final = 5.0  # of a loop or of the store, unless the lease is shorter
TIME_TO_SUCCEED: Final = 60.0  # for a process to start, after one that retired


class _Post(NamedTuple):
    slot: int
    heartbeat: Heartbeat
    at: float


class HealthRegistry:
    def __init__(self, slots: int, lease: float) -> None:
        self._patience = min(lease, LONGEST_SILENCE)
        self._excused_until = [0.0] * slots
        self._posts: dict[object, _Post] = {}  # by process
        self._departed: list[Family] = []  # their counters, so that no total ever falls
        self._changed = threading.Condition()

    def post(self, process: object, slot: int, heartbeat: Heartbeat) -> None:
        with self._changed:
            if process not in self._posts:
                self._excused_until[slot] = 0
            self._posts[process] = _Post(slot, heartbeat, monotonic())
            self._changed.notify_all()

    def expect_successor(self, slot: int, is_expected: bool) -> None:
        with self._changed:
            self._excused_until[slot] = monotonic() + TIME_TO_SUCCEED if is_expected else 0

    def remove(self, process: object) -> None:
        with self._changed:
            if (last := self._posts.pop(process, None)) is not None:
                totals = [family for family in last.heartbeat.metrics if family.kind != "gauge"]
                self._departed = _add_up([*self._departed, *totals])

    def troubles(self) -> list[str]:
        with self._changed:
            now, posts, troubles = monotonic(), self._posts.values(), []
            for slot, excused_until in enumerate(self._excused_until):
                if now > excused_until and all(post.slot != slot for post in posts):
                    troubles.append("a worker process is not ready")
            for post in posts:
                if (silence := now - post.at) > self._patience:
                    troubles.append(f"an event loop has been blocked for {silence:.0f} s")
                elif (silence := post.heartbeat.store_silent_for) > self._patience + PING_EVERY:
                    troubles.append(f"the store has not answered for {silence:.0f} s")
            return troubles

    def metrics(self) -> list[Family]:
        """It waits a moment for each process's next word, which counts all that came before."""
        asked_at = monotonic()
        with self._changed:
            posts = self._posts.values()
            self._changed.wait_for(lambda: all(x.at > asked_at for x in posts), 2 * BEAT_EVERY)
            return _add_up(
                [*(f for post in posts for f in post.heartbeat.metrics), *self._departed]
            )


def _add_up(families: Iterable[Family]) -> list[Family]:
    totals: dict[str, Family] = {}
    for family in families:
        samples = totals.setdefault(family.name, family._replace(samples={})).samples
        for sample, value in family.samples.items():
            samples[sample] = samples.get(sample, 0) + value
    return list(totals.values())
