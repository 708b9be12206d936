"""Where a task waits."""

import asyncio
import gc
import traceback
from collections.abc import Iterable, Iterator
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any, Final

MOST_FRAMES: Final = 50  # the innermost are shown

# The attributes for the frame of each kind, and for what it awaits.
_KINDS: Final = {
    CoroutineType: ("cr_frame", "cr_await"),
    GeneratorType: ("gi_frame", "gi_yieldfrom"),
    AsyncGeneratorType: ("ag_frame", "ag_await"),
}
# What stands between an `await` and one of those. Only the collector can see through them.
_GO_BETWEENS: Final = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper")


def await_chain(task: asyncio.Future[Any]) -> Iterator[tuple[object, FrameType]]:
    """Each coroutine or generator with its frame, outermost first. `get_stack` gives only one."""
    link: object = task.get_coro() if hasattr(task, "get_coro") else None
    while type(link) in _KINDS:
        frame, awaited = (getattr(link, name) for name in _KINDS[type(link)])
        if frame is None:
            return
        yield link, frame
        is_hidden = type(awaited).__name__ in _GO_BETWEENS
        link = gc.get_referents(awaited)[0] if is_hidden else awaited


def as_text(frames: Iterable[FrameType]) -> str:
    lines = [(frame, frame.f_lineno) for frame in frames][-MOST_FRAMES:]
    return "".join(traceback.StackSummary.extract(iter(lines)).format()).rstrip()


def stack_of(task: asyncio.Future[Any]) -> str:
    return as_text(frame for _, frame in await_chain(task))
