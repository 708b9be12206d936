"""A worker: register as idle, receive a job, await it, settle it, repeat.

A worker is a coroutine with no Task. Its `send` is its inbox, as an unbuffered channel would be in
Go: the dispatcher sends it a job, and that job's Task wakes it through the same inbox when done.
"""

from __future__ import annotations

import asyncio
import itertools
import types
from collections.abc import Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Final, TypeAlias, cast

from asyncpool._core.attempts import Attempts
from asyncpool._core.record import JobRecord
from asyncpool._scheduling.entry import Entry

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore


Inbox: TypeAlias = Callable[[object], object]


@types.coroutine
def receive() -> Generator[None, object, object]:
    return (yield)


def _finished_generator() -> Generator[None, object, None]:
    generator = receive()
    generator.close()
    return cast("Generator[None, object, None]", generator)


class _Woken(itertools.repeat):  # type: ignore[type-arg]
    """Awaiting it suspends once, and any message but None ends the wait.

    It has no state, so all busy workers share one. `receive` would cost each of them 170 bytes.
    """

    __await__ = itertools.repeat.__iter__
    send = _finished_generator().send  # which raises StopIteration, whatever it is sent


WOKEN: Final = cast(Awaitable[None], _Woken(None))


async def dispatch(core: PoolCore) -> None:
    """The dispatcher's task: do a round, and sleep until there is more to do."""
    clock, dispatcher, task = core.clock, core.dispatcher, core.dispatcher_task
    if task.task is None:
        await asyncio.sleep(0)  # an eager task factory started us inside `submit`
    while True:
        now = clock.now()
        if dispatcher.do_round(now):
            await asyncio.sleep(0)
        elif (wakeup := task.fall_asleep(now)) is not None:
            await wakeup
        else:
            return


async def worker(idle: asyncio.Queue[Inbox], attempts: Attempts) -> None:
    inbox = await receive()
    assert callable(inbox)
    while True:
        idle.put_nowait(inbox)  # register
        job = await receive()
        if not isinstance(job, JobRecord):
            return
        attempts.start(job, inbox)
        await WOKEN  # by the job's Task
        attempts.finish(job)
        del job  # an idle worker must keep no result alive


def spawn_worker(idle: asyncio.Queue[Inbox], attempts: Attempts) -> None:
    """Start a worker, which registers on `idle`."""
    inbox: Inbox = worker(idle, attempts).send
    inbox(None)
    inbox(inbox)


def stop_workers(idle: asyncio.Queue[Inbox], count: int) -> None:
    for _ in range(count):
        try:
            idle.get_nowait()(None)
        except (StopIteration, RuntimeError):  # the latter if a signal has ended it already
            pass


SPARE_WORKERS: Final = 1024
STOP_AT_ONCE: Final = 1024


class Workers:
    def __init__(self, attempts: Attempts) -> None:
        self._queue: asyncio.Queue[Inbox] = asyncio.Queue()
        self._attempts = attempts
        self._spawned = 0

    def give(self, jobs: list[Entry]) -> None:
        """Send each job to a worker."""
        missing = len(jobs) - self._queue.qsize()
        while missing > 0:
            spawn_worker(self._queue, self._attempts)
            self._spawned += 1
            missing -= 1
        next_idle = self._queue.get_nowait
        for job in jobs:
            inbox = next_idle()
            inbox(job)

    def trim(self, busy: int) -> bool:
        """Dismiss some of the surplus. Returns whether there is more."""
        if self._spawned <= SPARE_WORKERS:
            return False
        surplus = self._queue.qsize() - busy - SPARE_WORKERS
        if surplus > 0:
            self._stop(min(surplus, STOP_AT_ONCE))
        return surplus > STOP_AT_ONCE

    def stop_all(self) -> None:
        self._stop(self._queue.qsize())

    def _stop(self, count: int) -> None:
        self._spawned -= count
        stop_workers(self._queue, count)
