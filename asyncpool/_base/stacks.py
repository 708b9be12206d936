"""Where a task waits."""

import asyncio
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, Final

MOST_FRAMES: Final = 50  # the innermost are shown


def frames_of(task: asyncio.Future[Any]) -> Iterator[FrameType]:
    """Outermost first. `Task.get_stack` would give only that one."""
    awaitable = task.get_coro() if hasattr(task, "get_coro") else None
    while frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "gi_frame", None):
        yield frame
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "gi_yieldfrom", None)


def as_text(frames: Iterable[FrameType]) -> str:
    lines = [(frame, frame.f_lineno) for frame in frames][-MOST_FRAMES:]
    return "".join(traceback.StackSummary.extract(iter(lines)).format()).rstrip()


def stack_of(task: asyncio.Future[Any]) -> str:
    return as_text(frames_of(task))
