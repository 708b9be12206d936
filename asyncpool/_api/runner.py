"""Runs a program on the fastest settings."""

import asyncio
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

from asyncpool._api.sigterm import Termination
from asyncpool._core.pacing import paced_gc

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T], *, debug: bool | None = None) -> T:
    """Like `asyncio.run`, on uvloop (the standard loop on Windows) and inside `paced_gc()`.

    SIGTERM cancels `main` as Ctrl-C does, unless the program handles that signal itself. This
    then raises `SystemExit`, and the process ends as killed by the signal.
    """
    if not asyncio.iscoroutine(main):
        raise TypeError("run() takes a coroutine: write run(main()), not run(main)")
    if asyncio._get_running_loop() is not None:
        main.close()
        raise RuntimeError("run() cannot be called from a running loop: await the coroutine")
    if sys.platform == "win32":
        new_event_loop = asyncio.new_event_loop
    else:
        from uvloop import new_event_loop
    with (
        Termination() as termination,
        paced_gc(),
        asyncio.Runner(debug=debug, loop_factory=new_event_loop) as runner,
    ):
        try:
            return runner.run(termination.cancelling(main))
        finally:
            _end_other_tasks(runner.get_loop())


def _end_other_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """As the runner would, but without waiting on for a job that its pool abandons meanwhile."""
    tasks = asyncio.all_tasks(loop)
    for task in tasks:
        task.cancel()
    while tasks:
        loop.run_until_complete(asyncio.wait(tasks, timeout=0.25))
        tasks &= asyncio.all_tasks(loop)
