"""Every use of a private or undocumented part of CPython.

Each has a test in `tests/base/test_cpython.py`, which fails if a new Python changes that part.
"""

import _queue
import asyncio
import atexit
import gc
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from math import inf
from traceback import FrameSummary
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType, MethodType
from typing import Any, Final, NamedTuple

import anyio

# Tasks

running_loop: Final = asyncio._get_running_loop  # which gives None where there is no loop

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


def hide_from_all_tasks(task: asyncio.Future[Any]) -> None:
    """Take a task out of `asyncio.all_tasks()`, so that `asyncio.run` will not wait for it."""
    asyncio._unregister_task(task)  # type: ignore[arg-type]


def force_cancelled(task: asyncio.Future[Any]) -> None:
    """End a task as cancelled without asking its coroutine, which never runs again."""
    asyncio.Future.cancel(task)


def is_asyncio_wait(callback: object) -> bool:
    """Whether this done callback is one that `asyncio.wait` or its kin have added."""
    return getattr(callback, "__module__", None) == "asyncio.tasks"


def blocking_future(waiter: asyncio.Future[Any]) -> asyncio.Future[Any] | None:
    """The future that a task is blocked on. A plain future stands for itself."""
    return getattr(waiter, "_fut_waiter", waiter)


def await_chain(task: asyncio.Future[Any]) -> Iterator[tuple[object, FrameType]]:
    """Walk down what a task awaits.

    Each coroutine or generator with its frame, outermost first. `get_stack` gives only one.
    """
    link: object = task.get_coro() if hasattr(task, "get_coro") else None
    while type(link) in _KINDS:
        frame, awaited = (getattr(link, name) for name in _KINDS[type(link)])
        if frame is None:
            return
        yield link, frame
        link = awaited
        while type(link).__name__ in _GO_BETWEENS:
            link = gc.get_referents(link)[0]


class Awaited(NamedTuple):
    """What a task or a future is blocked on."""

    members: list[Any]
    any_will_do: bool = False  # the first to end could end the wait


def awaited_by(waiter: Any) -> Awaited:
    """The tasks and futures that it waits for, seen through `wait`, `gather` and task groups."""
    if not hasattr(waiter, "_fut_waiter"):
        return Awaited(list(getattr(waiter, "_children", ())))  # of a gather
    library, names = _innermost(waiter)
    if library == "asyncio" and "fs" in names:
        return Awaited(list(names["fs"]), names.get("return_when") == asyncio.FIRST_COMPLETED)
    if library == "asyncio" and "fut" in names:  # wait_for, in Python 3.11
        return Awaited([names["fut"]])
    if library in ("asyncio", "anyio") and hasattr(names.get("self"), "_tasks"):
        # Any task in one of anyio's groups can cancel it.
        return Awaited(list(getattr(names["self"], "_tasks", ())), library == "anyio")
    future = getattr(waiter, "_fut_waiter", None)
    return Awaited([] if future is None else [future])


def is_awaiting_any(waiter: Any, futures: Container[Any]) -> bool:
    """Whether it is blocked on one of them, through any number of the waits above."""
    seen, waiters = {waiter}, [waiter]
    while waiters:
        if (each := waiters.pop()) in futures:
            return True
        waiters += (found := {*awaited_by(each).members} - seen)
        seen |= found
    return False


def has_time_limit(task: Any) -> bool:
    """Whether a timeout could end this task's wait.

    A `with` block's manager is in no variable, but the collector sees it.
    """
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


def _innermost(task: Any) -> tuple[str, Mapping[str, Any]]:
    """The library in which it waits, and the local names there if that is asyncio or anyio."""
    for _, frame in list(await_chain(task))[-1:]:
        library = str(frame.f_globals.get("__name__")).partition(".")[0]
        if library in ("asyncio", "anyio"):
            return library, frame.f_locals
    return "", {}


# Threads and the exit

RealQueue = _queue.SimpleQueue  # gevent replaces `queue`'s with one that keeps to a thread


def has_gil() -> bool:
    """Whether threads take turns. If not, it is unsafe to touch another thread's frames."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def thread_stack(thread: threading.Thread) -> list[FrameSummary]:
    """Where a thread is now, outermost first. It is empty if the thread has ended."""
    if not has_gil():
        return _read_from_memory(thread)
    innermost = sys._current_frames().get(thread.ident or 0)
    try:
        return summarise(_outermost_first(innermost))
    finally:
        del innermost  # it may be this frame


def summarise(frames: Iterable[FrameType]) -> list[FrameSummary]:
    return [
        FrameSummary(each.f_code.co_filename, each.f_lineno, each.f_code.co_name, lookup_line=False)
        for each in frames
    ]


def _outermost_first(innermost: FrameType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)][::-1] if innermost else []


def _read_from_memory(thread: threading.Thread) -> list[FrameSummary]:
    """Read a stack as a debugger does, which cannot crash. It can fail, as the stack changes."""
    for _ in range(3):
        with suppress(Exception):
            unwinder = import_module("_remote_debugging").RemoteUnwinder
            return [
                FrameSummary(each.filename, each.lineno, each.funcname.rpartition(".")[2])
                for found in unwinder(os.getpid(), all_threads=True).get_stack_trace()
                if found.thread_id == thread.native_id
                for each in reversed(found.frame_info)
            ]
    return []


def before_threads_are_joined(call: Callable[[], object]) -> None:
    """Make a call as Python exits. Unlike in `atexit`, threads still run and can be started."""
    threading._register_atexit(call)  # type: ignore[attr-defined]


def run_atexit_functions() -> None:
    atexit._run_exitfuncs()


def keep_for_ever(thing: object) -> None:
    """Keep an object alive, so that not even the interpreter's exit finalises it."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


# Logging

_MARK: Final = -1  # a level that nobody else asks about


def log_levels_have_changed() -> bool:
    """Whether a level was set since the last call. Logging shows that by emptying its caches."""
    if _MARK in logging.root._cache:  # type: ignore[attr-defined]
        return False
    logging.root.isEnabledFor(_MARK)
    return True


def format_string_of(formatter: logging.Formatter) -> str:
    return formatter._fmt or ""


# multiprocessing, which is slow to import


def before_children_are_joined(call: Callable[[], object]) -> Callable[[], None]:
    """Make a call as Python exits, before it waits for child processes. Returns an undo."""
    from multiprocessing.util import Finalize

    return Finalize(None, call, exitpriority=0).cancel


def start_resource_tracker() -> None:
    """Start now the helper process that the first `spawn` would."""
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()


def reap_unstarted(error: BrokenPipeError) -> int | None:
    """Reap a child that died inside `Process.start`. Only the traceback still has its handle."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "_launch":
            code: int | None = frame.f_locals["self"].wait()
            return code
    raise error


@contextmanager
def importing_main() -> Iterator[None]:
    """Have `multiprocessing` refuse to start processes, as it does while a child imports main."""
    from multiprocessing import current_process

    this: Any = current_process()
    this._inheriting = True
    try:
        yield
    finally:
        del this._inheriting
