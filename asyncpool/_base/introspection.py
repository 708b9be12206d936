"""Where a task waits."""

from __future__ import annotations

import asyncio
import gc
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, dropwhile
from math import inf
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType, MethodType
from typing import Any, Final, NamedTuple

import anyio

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


def format_frames(frames: Iterable[FrameType]) -> str:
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
        return format_frames(frames)
    finally:
        frames.clear()  # this frame may be among them


def _below(outer: FrameType, thread: int) -> list[FrameType]:
    return list(dropwhile(lambda frame: frame is not outer, frames_of_thread(thread)))[1:]


def _outermost_first(innermost: FrameType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)][::-1] if innermost else []


DEEPEST: Final = 50  # tasks that await each other


class _Awaited(NamedTuple):
    members: list[Any]
    any_will_do: bool = False  # the first to end could end the wait


def holding_up(waiter: Any, endless: Mapping[Any, int], depth: int = 0) -> list[Any]:
    """Those of `endless` that keep a task or future from ending. None does if it has a way out.

    `endless` holds tasks and futures that wait for what will never come, and for how many such.
    """
    if depth > DEEPEST or waiter.done() or _has_time_limit(waiter):
        return []
    awaited = _awaited_by(waiter)
    futures = [member for member in awaited.members if asyncio.isfuture(member)]
    found = [holding_up(future, endless, depth + 1) for future in futures]
    others = len(awaited.members) - len(futures)
    if awaited.any_will_do and not (all(found) and others <= endless.get(waiter, 0)):
        return []
    return [each for some in found for each in some] + [waiter] * (waiter in endless)


def tasks_behind(waiter: Any, depth: int = 0) -> Iterator[asyncio.Task[Any]]:
    """The unfinished tasks that it waits for, however indirectly."""
    for member in _awaited_by(waiter).members if depth <= DEEPEST else ():
        if asyncio.isfuture(member) and not member.done():
            if isinstance(member, asyncio.Task):
                yield member
            yield from tasks_behind(member, depth + 1)


def raise_in(waiter: asyncio.Future[Any], error: Exception) -> None:
    """Have a blocked task, or whoever awaits a future, raise this."""
    future = getattr(waiter, "_fut_waiter", waiter)
    if future is not None and not future.done():
        future.set_exception(error)


def _awaited_by(waiter: Any) -> _Awaited:
    if not hasattr(waiter, "_fut_waiter"):
        return _Awaited(list(getattr(waiter, "_children", ())))  # of a gather
    library, names = _innermost(waiter)
    if library == "asyncio" and "fs" in names:
        return _Awaited(list(names["fs"]), names.get("return_when") == asyncio.FIRST_COMPLETED)
    if library == "asyncio" and "fut" in names:  # wait_for, in Python 3.11
        return _Awaited([names["fut"]])
    if library in ("asyncio", "anyio") and hasattr(names.get("self"), "_tasks"):
        # Any task in one of anyio's groups can cancel it.
        return _Awaited(list(getattr(names["self"], "_tasks", ())), library == "anyio")
    future = getattr(waiter, "_fut_waiter", None)
    return _Awaited([] if future is None else [future])


def _innermost(task: Any) -> tuple[str, Mapping[str, Any]]:
    """The library in which it waits, and the local names there if that is asyncio or anyio."""
    for _, frame in list(await_chain(task))[-1:]:
        library = str(frame.f_globals.get("__name__")).partition(".")[0]
        if library in ("asyncio", "anyio"):
            return library, frame.f_locals
    return "", {}


def _has_time_limit(task: Any) -> bool:
    """A `with` block's manager is in no variable, but the collector sees it."""
    if _innermost(task)[1].get("timeout") is not None:
        return True
    holders = [link for link, _ in await_chain(task)]
    seen = set(map(id, holders))
    while holders:
        for found in gc.get_referents(holders.pop()):
            held: Any = found.__self__ if type(found) is MethodType else found
            if issubclass(type(held), asyncio.Timeout) and held.when() is not None:
                return True
            if issubclass(type(held), anyio.CancelScope) and held.deadline < inf:
                return True
            if type(held).__module__ == "contextlib" and id(held) not in seen:
                seen.add(id(held))
                holders.append(getattr(held, "gen", None))  # such as that of `anyio.fail_after`
    return False
