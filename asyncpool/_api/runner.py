"""Runs a program on the fastest settings."""

import asyncio
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

from asyncpool._core.pacing import paced_gc

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T], *, debug: bool | None = None) -> T:
    """Like `asyncio.run`, on uvloop (the standard loop on Windows) and inside `paced_gc()`."""
    if not asyncio.iscoroutine(main):
        raise TypeError("run() takes a coroutine: write run(main()), not run(main)")
    if asyncio._get_running_loop() is not None:
        main.close()
        raise RuntimeError("run() cannot be called from a running loop: await the coroutine")
    if sys.platform == "win32":
        new_event_loop = asyncio.new_event_loop
    else:
        from uvloop import new_event_loop
    with paced_gc(), asyncio.Runner(debug=debug, loop_factory=new_event_loop) as runner:
        return runner.run(main)
