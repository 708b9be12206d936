"""The two steps against a task that ignores its cancellation, a job's or a stream's."""

import asyncio
from functools import partial
from typing import Any

from asyncpool._base.blockers import tasks_behind
from asyncpool._base.detached import detach, log_late_error, mark_as_cancelled
from asyncpool._core.cleanup import LAST_CHANCE


def cancel_again(task: asyncio.Future[Any], is_loop_ending: bool) -> None:
    """The fault may be in a task that it awaits, which must not hold up the exit either."""
    for child in list(tasks_behind(task)):
        if child.cancelling():
            detach(child)
            if is_loop_ending:  # before its parent is given up, which can then end by itself
                child.get_loop().call_later(LAST_CHANCE / 2, mark_as_cancelled, child)
    task.cancel()


def abandon(task: asyncio.Future[Any], name: str, is_loop_ending: bool) -> None:
    detach(task)
    task.add_done_callback(partial(log_late_error, name))
    if is_loop_ending:
        mark_as_cancelled(task)
