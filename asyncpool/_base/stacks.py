"""Shows where a task or a thread is, as text."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from itertools import dropwhile
from traceback import FrameSummary, StackSummary
from typing import Any, Final, TypeAlias

from asyncpool._base.cpython import await_chain, has_gil, running_loop, summarise, thread_stack

Task: TypeAlias = asyncio.Future[Any]

MOST_FRAMES: Final = 50  # the innermost are shown
LOOP_REPLY_TIMEOUT: Final = 0.25  # seconds for which another thread waits for the loop, with no GIL

# The tasks that wait for a thread, and how to get that thread's frames.
in_threads: Final[dict[object, Callable[[], list[FrameSummary]]]] = {}


def format_frames(frames: list[FrameSummary]) -> str:
    return "".join(StackSummary.from_list(frames[-MOST_FRAMES:]).format()).rstrip()


def stack_of(task: Task) -> str:
    """Where a task runs or waits. Call this on its loop."""
    return format_frames(_frames_of(task, threading.current_thread()))


def stacks_of(tasks: list[Task], loop_thread: threading.Thread) -> list[str]:
    """Where the tasks of one loop are, from any thread.

    With no GIL, only the loop's thread may look at a coroutine. If that is blocked, what can be
    shown is the task that blocks it, and those that wait for a thread.
    """

    def read() -> list[list[FrameSummary]]:
        return [_frames_of(task, loop_thread) for task in tasks]

    if not tasks or has_gil() or (loop := tasks[0].get_loop()) is running_loop():
        return list(map(format_frames, read()))
    answer: Future[list[list[FrameSummary]]] = Future()
    with suppress(RuntimeError, TimeoutError):  # the former if the loop has closed
        loop.call_soon_threadsafe(lambda: answer.set_result(read()), context=Context())
        return list(map(format_frames, answer.result(LOOP_REPLY_TIMEOUT)))
    blocker = asyncio.current_task(loop)
    found = (
        thread_stack(loop_thread) if t is blocker else in_threads.get(t, list)() for t in tasks
    )
    return [format_frames(frames) or "  (not shown, as the loop is blocked)" for frames in found]


def _frames_of(task: Task, loop_thread: threading.Thread) -> list[FrameSummary]:
    frames = summarise(frame for _, frame in await_chain(task))
    if frames and getattr(task.get_coro(), "cr_running", False):  # type: ignore[attr-defined]
        # It awaits nothing now, so the rest is on the stack of the thread that runs it.
        start, stack = (frames[0].filename, frames[0].name), thread_stack(loop_thread)
        return list(dropwhile(lambda each: (each.filename, each.name) != start, stack)) or frames
    return frames + in_threads.get(task, list)()
