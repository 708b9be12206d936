"""A worker: register as idle, receive a job, run it, settle it, repeat.

A worker has no Task. It is a coroutine in the generator style, whose `send` is its inbox, as
an unbuffered channel would be in Go: the dispatcher sends it a job, and that job's Task sends
itself when it is done. Each bare `yield` is a receive; `await` would cost a second frame.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from asyncpool._core.attempts import Attempts

Inbox: TypeAlias = Callable[[Any], None]


def worker(idle: asyncio.Queue[Inbox], attempts: Attempts) -> Generator[None, Any, None]:
    inbox = yield
    while True:
        idle.put_nowait(inbox)
        job = yield
        if job is None:
            return
        began = attempts.start(job, inbox)
        yield
        attempts.finish(job, began)
        del job  # an idle worker must not keep a result alive


def hire(idle: asyncio.Queue[Inbox], attempts: Attempts) -> None:
    """Start a worker, which registers on `idle`."""
    coroutine = worker(idle, attempts)
    next(coroutine)
    inbox = coroutine.send
    inbox(inbox)


def dismiss(idle: asyncio.Queue[Inbox], count: int) -> None:
    """Tell this many idle workers to quit."""
    for _ in range(count):
        try:
            idle.get_nowait()(None)
        except StopIteration:
            pass
