"""Follows what tasks wait for, and gets rid of those that will not end."""

import asyncio
import atexit
from collections.abc import Iterator, Mapping
from contextvars import Context
from functools import partial
from traceback import walk_tb
from typing import Any, Final

from asyncpool._base.cpython import (
    awaited_by,
    blocking_future,
    force_cancelled,
    has_time_limit,
    hide_from_all_tasks,
    keep_for_ever,
)
from asyncpool._base.log import log

LAST_CHANCE: Final = 1.0  # seconds from a second cancellation to giving the work up

DEEPEST: Final = 50  # tasks that await each other

_tasks: set[asyncio.Future[Any]] = set()


def detach(task: asyncio.Future[Any]) -> None:
    """Keep a task alive but out of `all_tasks`, for which `asyncio.run` would wait at its end."""
    _tasks.add(task)
    task.add_done_callback(_tasks.discard, context=Context())  # the caller's would keep its job
    hide_from_all_tasks(task)


def mark_as_cancelled(task: asyncio.Future[Any]) -> None:
    """End a detached task that `asyncio.run` waits for already. It never runs again."""
    if not task.done():
        task.remove_done_callback(_tasks.discard)
        force_cancelled(task)


def log_late_error(name: str, ended: asyncio.Future[Any]) -> None:
    """Log the error of a task or a thread that outlived whoever could have read it."""
    if not ended.cancelled() and (error := ended.exception()) is not None:
        log.error("work failed after it was given up", job=name, exc_info=error)


def cancel_again(task: asyncio.Future[Any], is_loop_ending: bool) -> None:
    """Cancel a stuck task a second time.

    The fault may be in a task that it awaits, which must not hold up the exit either.
    """
    for child in list(tasks_behind(task)):
        if child.cancelling():
            detach(child)
            if is_loop_ending:  # before its parent is given up, which can then end by itself
                child.get_loop().call_later(LAST_CHANCE / 2, mark_as_cancelled, child)
    task.cancel()


def abandon(task: asyncio.Future[Any], name: str, is_loop_ending: bool) -> None:
    """Stop waiting for a stuck task, and log any error that it still raises."""
    detach(task)
    task.add_done_callback(partial(log_late_error, name))
    if is_loop_ending:
        mark_as_cancelled(task)


def holding_up(waiter: Any, endless: Mapping[Any, int], depth: int = 0) -> list[Any]:
    """Those of `endless` that keep a task or future from ending. None does if it has a way out.

    `endless` holds tasks and futures that wait for what will never come, and for how many such.
    """
    if depth > DEEPEST or waiter.done() or has_time_limit(waiter):
        return []
    awaited = awaited_by(waiter)
    futures = [member for member in awaited.members if asyncio.isfuture(member)]
    found = [holding_up(future, endless, depth + 1) for future in futures]
    others = len(awaited.members) - len(futures)
    if awaited.any_will_do and not (all(found) and others <= endless.get(waiter, 0)):
        return []
    return [each for some in found for each in some] + [waiter] * (waiter in endless)


def tasks_behind(waiter: Any, depth: int = 0) -> Iterator[asyncio.Task[Any]]:
    """The unfinished tasks that it waits for, however indirectly."""
    for member in awaited_by(waiter).members if depth <= DEEPEST else ():
        if asyncio.isfuture(member) and not member.done():
            if isinstance(member, asyncio.Task):
                yield member
            yield from tasks_behind(member, depth + 1)


def forget_sleep(cancellation: BaseException) -> None:
    """Clear the frame of `asyncio.sleep`. Its timer holds a job's context, which makes a cycle."""
    for frame, _ in walk_tb(cancellation.__traceback__):
        if frame.f_code is asyncio.sleep.__code__:
            frame.clear()


def raise_in(waiter: asyncio.Future[Any], error: Exception) -> None:
    """Have a blocked task, or whoever awaits a future, raise this."""
    future = blocking_future(waiter)
    if future is not None and not future.done():
        future.set_exception(error)


@atexit.register
def _spare_from_finalisation() -> None:
    """Keep detached tasks from GeneratorExit, on which one with a bare `except` would spin."""
    if _tasks:
        keep_for_ever(_tasks)
