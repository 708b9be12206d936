"""A worker: register as idle, receive a job, await it, settle it, repeat.

A worker is a coroutine with no Task. Its `send` is its inbox, as an unbuffered channel would be in
Go: the dispatcher sends it a job, and that job's Task wakes it through the same inbox when done.
"""

import asyncio
import types
from collections.abc import Callable, Generator
from typing import Any, TypeAlias

from asyncpool._core.attempts import Attempts

# Sent a job, it answers with the job's Task.
Inbox: TypeAlias = Callable[[object], Any]


async def worker(idle: asyncio.Queue[Inbox], attempts: Attempts) -> None:
    inbox = await _receive()
    while True:
        idle.put_nowait(inbox)
        job = await _receive()
        if job is None:
            return
        task = attempts.start(job)
        if task.done():  # an eager one is settled from its callback too, not inside the dispatcher
            await _receive(task)
        try:
            value, error = await task, None
        except BaseException as raised:
            value, error = None, _error_of(task, raised)
        attempts.finish(job, value, error)
        del job, task, value, error  # an idle worker must keep no result alive


def hire(idle: asyncio.Queue[Inbox], attempts: Attempts) -> None:
    """Start a worker, which registers on `idle`."""
    inbox: Inbox = worker(idle, attempts).send
    inbox(None)
    inbox(inbox)


def dismiss(idle: asyncio.Queue[Inbox], count: int) -> None:
    for _ in range(count):
        try:
            idle.get_nowait()(None)
        except StopIteration:
            pass


@types.coroutine
def _receive(answer: object = None) -> Generator[object, Any, Any]:
    return (yield answer)


def _error_of(task: asyncio.Future[object], raised: BaseException) -> BaseException:
    """The task's error, without the worker's frame. Any other is the worker's own."""
    if task.cancelled():
        is_the_tasks = isinstance(raised, asyncio.CancelledError)
    else:
        is_the_tasks = task.done() and task.exception() is raised
    if not is_the_tasks:
        raise raised  # as when it is thrown away, along with its loop
    return raised.with_traceback(raised.__traceback__ and raised.__traceback__.tb_next)
