"""Tasks that may never end, and that the end of the program must not wait for."""

import asyncio
import atexit
from contextvars import Context
from typing import Any, Final

from asyncpool._base.log import log

LAST_CHANCE: Final = 1.0  # seconds from a second cancellation to giving the work up

_tasks: set[asyncio.Future[Any]] = set()


def detach(task: asyncio.Future[Any]) -> None:
    """Keep it alive but out of `all_tasks`, for which `asyncio.run` would wait at its end."""
    _tasks.add(task)
    task.add_done_callback(_tasks.discard, context=Context())  # the caller's would keep its job
    asyncio._unregister_task(task)  # type: ignore[arg-type]


def mark_as_cancelled(task: asyncio.Future[Any]) -> None:
    """For a detached task that `asyncio.run` waits for already. It never runs again."""
    if not task.done():
        task.remove_done_callback(_tasks.discard)
        asyncio.Future.cancel(task)


def log_late_error(name: str, ended: asyncio.Future[Any]) -> None:
    """For a task or a thread that outlived whoever could have read its error."""
    if not ended.cancelled() and (error := ended.exception()) is not None:
        log.error("work failed after it was given up", job=name, exc_info=error)


def keep_for_ever(thing: object) -> None:
    """Not even the interpreter's exit finalises it."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


@atexit.register
def _spare_from_finalisation() -> None:
    """Python would throw GeneratorExit into each, and one with a bare `except` would spin."""
    if _tasks:
        keep_for_ever(_tasks)
