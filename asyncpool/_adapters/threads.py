"""Runs plain functions as jobs, in anyio's threads."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from functools import partial, wraps
from math import inf
from traceback import FrameSummary
from typing import Any, Final, ParamSpec, TypeVar

import anyio
import anyio.to_thread

from asyncpool._adapters.blocking import (
    check_function,
    outweighs_cancellation,
    without_stop_iteration,
)
from asyncpool._base.cpython import thread_stack
from asyncpool._base.durable import AROUND_BLOCKING
from asyncpool._base.functions import name_of
from asyncpool._base.stacks import format_frames, in_threads
from asyncpool._base.tasks import detach
from asyncpool._base.waiting import Notifier
from asyncpool._core.lowlevel import leave_thread_behind

T = TypeVar("T")
P = ParamSpec("P")

_NOT_RUN: Final = None, asyncio.CancelledError()


def in_thread(fn: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Make a blocking function async. Only the pool limits how many threads run.

    A thread cannot be stopped. If its job times out or is cancelled, the job ends while the thread
    keeps the worker. Any other cancellation of the call waits until the thread returns. The
    function may poll `anyio.from_thread.check_cancelled()` to return early.
    """
    check_function("in_thread", fn)
    if inspect.iscoroutinefunction(fn):
        raise TypeError(f"{name_of(fn)} is async already: submit it without in_thread()")

    @wraps(fn, updated=())
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        value: T = await _ThreadCall(partial(fn, *args, **kwargs), call).result()
        return value

    call.__qualname__ = name_of(fn)
    return call


class _ThreadCall:
    """A task of its own waits for the thread, so that the caller's need not."""

    def __init__(self, work: Callable[[], object], caller: object) -> None:
        self._work = partial(around, work) if (around := AROUND_BLOCKING.get()) else work
        self._caller = caller
        self._thread: threading.Thread | None = None
        self._returned: tuple[object, BaseException | None] = _NOT_RUN
        self._is_left_behind = False
        self._scope = anyio.CancelScope()  # which `check_cancelled` looks at
        self._ended = Notifier()
        self._outcome: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    async def result(self) -> Any:
        self._start()
        in_threads[task := asyncio.current_task()] = self._frames
        try:
            await self._ended.wait_through_cancellation(self._needs_no_wait, self._cancel)
        except asyncio.CancelledError:
            if self._is_left_behind or self._outcome.cancelled():
                raise
            if not outweighs_cancellation(self._outcome.exception(), self._caller):
                raise
        finally:
            in_threads.pop(task, None)
            del task  # it holds the error whose traceback holds this frame
        try:
            return self._outcome.result()
        finally:
            del self._outcome  # or an error's traceback would be a cycle

    def _start(self) -> None:
        carrier = asyncio.create_task(self._carry(), name="asyncpool thread")
        carrier.add_done_callback(self._carried)
        detach(carrier)

    def _needs_no_wait(self) -> bool:
        return self._is_left_behind or self._outcome.done()

    def _cancel(self, _: BaseException) -> None:
        self._scope.cancel()
        if not self._needs_no_wait():
            self._is_left_behind = leave_thread_behind(self._outcome, self._caller, self._stack)

    async def _carry(self) -> None:
        with self._scope:
            await anyio.to_thread.run_sync(self._in_thread, limiter=anyio.CapacityLimiter(inf))

    def _in_thread(self) -> None:
        """It raises nothing. A `SystemExit` would stop the loop twice: here, and in the caller."""
        self._thread = threading.current_thread()
        try:
            self._returned = without_stop_iteration(self._work), None
        except BaseException as error:
            self._returned = None, error

    def _carried(self, carrier: asyncio.Task[None]) -> None:
        (value, error), self._returned = self._returned, _NOT_RUN
        del self._work  # with the arguments
        if not carrier.cancelled():
            error = carrier.exception() or error  # no thread could be started
        if error is None:
            self._outcome.set_result(value)
        elif isinstance(error, asyncio.CancelledError):
            self._outcome.cancel()
        else:
            self._outcome.set_exception(error)
        self._ended.notify()

    def _frames(self) -> list[FrameSummary]:
        """From the user's function on."""
        frames = [] if self._thread is None else thread_stack(self._thread)
        names = [frame.name for frame in frames]
        return (
            frames[names.index(n) + 1 :] if (n := without_stop_iteration.__name__) in names else []
        )

    def _stack(self) -> str:
        return format_frames(self._frames())
