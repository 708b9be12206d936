"""Where a task waits."""

import asyncio
import gc
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, dropwhile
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
_GO_BETWEENS: Final = (
    "async_generator_asend",
    "async_generator_athrow",
    "coroutine_wrapper",
    "anext_awaitable",
)

# The tasks that wait for a thread, and how to get that thread's frames.
in_threads: Final[dict[object, Callable[[], list[FrameType]]]] = {}


def await_chain(task: asyncio.Future[Any]) -> Iterator[tuple[object, FrameType]]:
    """Each coroutine or generator with its frame, outermost first. `get_stack` gives only one."""
    link: object = task.get_coro() if hasattr(task, "get_coro") else None
    while type(link) in _KINDS:
        frame, awaited = (getattr(link, name) for name in _KINDS[type(link)])
        if frame is None:
            return
        yield link, frame
        link = awaited
        while type(link).__name__ in _GO_BETWEENS:
            link = gc.get_referents(link)[0]


def as_text(frames: Iterable[FrameType]) -> str:
    lines = [(frame, frame.f_lineno) for frame in frames][-MOST_FRAMES:]
    return "".join(traceback.StackSummary.extract(iter(lines)).format()).rstrip()


def frames_of_thread(ident: int) -> list[FrameType]:
    return _outermost_first(sys._current_frames().get(ident))


def stack_of(task: asyncio.Future[Any]) -> str:
    """Any thread may ask."""
    frames = [frame for _, frame in await_chain(task)]
    try:
        if frames and getattr(task.get_coro(), "cr_running", False):  # type: ignore[attr-defined]
            # It awaits nothing now, so the rest is on the stack of the thread that runs it.
            frames[1:] = chain.from_iterable(map(partial(_below, frames[0]), sys._current_frames()))
        elif (in_thread := in_threads.get(task)) is not None:
            frames += in_thread()
        return as_text(frames)
    finally:
        frames.clear()  # this frame may be among them


def _below(outer: FrameType, thread: int) -> list[FrameType]:
    return list(dropwhile(lambda frame: frame is not outer, frames_of_thread(thread)))[1:]


def _outermost_first(innermost: FrameType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)][::-1] if innermost else []
