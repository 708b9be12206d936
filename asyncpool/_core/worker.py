"""A worker: register as idle, receive a job, await it, settle it, repeat.

A worker is a coroutine with no Task. Its `send` is its inbox, as an unbuffered channel would be in
Go: the dispatcher sends it a job, and that job's Task wakes it through the same inbox when done.
"""

import asyncio

from asyncpool._core.attempts import Attempts
from asyncpool._core.inbox import WOKEN, Inbox, receive
from asyncpool._core.record import JobRecord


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


def hire(idle: asyncio.Queue[Inbox], attempts: Attempts) -> None:
    """Start a worker, which registers on `idle`."""
    inbox: Inbox = worker(idle, attempts).send
    inbox(None)
    inbox(inbox)


def dismiss(idle: asyncio.Queue[Inbox], count: int) -> None:
    for _ in range(count):
        try:
            idle.get_nowait()(None)
        except (StopIteration, RuntimeError):  # the latter if a signal has ended it already
            pass
