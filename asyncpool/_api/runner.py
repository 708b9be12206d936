"""Runs a program on the fastest settings."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from asyncpool._api.sigterm import Termination
from asyncpool._base.log import EXITS, raise_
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
    with (
        Termination() as termination,
        paced_gc(),
        asyncio.Runner(debug=debug, loop_factory=new_event_loop) as runner,
    ):
        with _exits_reaching(runner.get_loop()):
            try:
                return runner.run(termination.cancelling(main))
            except SystemExit:
                _end_tasks(runner.get_loop())
                raise


def new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def _end_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """As the runner would, but another task's exit, or the same one passed on, cuts none short."""
    tasks = asyncio.all_tasks(loop)
    for task in tasks:
        task.cancel()
    ended = asyncio.gather(*tasks, return_exceptions=True) if tasks else None
    while ended is not None and not ended.done():
        try:
            loop.run_until_complete(ended)
        except SystemExit as error:
            failed = (task for task in tasks if task.done() and not task.cancelled())
            if not any(task.exception() is error for task in failed):
                raise  # from a further signal


@contextmanager
def _exits_reaching(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Python ignores a signal handler's `sys.exit()` if that happens to run inside a finaliser.

    Every Task has one, so in a busy program about one exit in twenty would be lost.
    """
    main_thread, usual = threading.main_thread(), sys.unraisablehook

    def hook(event: sys.UnraisableHookArgs) -> None:
        if isinstance(event.exc_value, EXITS) and threading.current_thread() is main_thread:
            loop.call_soon_threadsafe(raise_, event.exc_value)
        else:
            usual(event)

    if threading.current_thread() is main_thread:
        sys.unraisablehook = hook
    try:
        yield
    finally:
        if sys.unraisablehook is hook:
            sys.unraisablehook = usual
