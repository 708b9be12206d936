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
from asyncpool._core.clock import Clock
from asyncpool._core.record import JobRecord

if TYPE_CHECKING:
    from asyncpool._core.dispatcher import DispatcherTask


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


async def run_rounds(
    do_round: Callable[[float], bool], clock: Clock, task_state: DispatcherTask
) -> None:
    if task_state.task is None:
        await asyncio.sleep(0)  # an eager task factory started us inside `submit`
    while True:
        now = clock.now()
        if do_round(now):
            await asyncio.sleep(0)
        elif (wakeup := task_state.fall_asleep(now)) is not None:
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
