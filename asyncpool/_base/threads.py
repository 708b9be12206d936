"""An event loop in a thread, with locks and waits for it that hold under gevent too.

gevent would run our event loop in a greenlet, where every other greenlet would see it. So we use
real threads, and share none of gevent's locks with them.
"""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, closing, suppress
from contextvars import Context
from copy import copy
from functools import partial
from typing import Any, Generic, TypeVar

from asyncpool._base.functions import noop
from asyncpool._base.waiting import call_from_thread, wake

T = TypeVar("T")
Value = TypeVar("Value")


class LoopThread(Generic[Value]):
    """Runs an event loop in a thread, inside `async with open() as value`, until it is stopped.

    `closed` makes the error for a call that comes after that.
    """

    def __init__(
        self,
        open: Callable[[], AbstractAsyncContextManager[Value]],
        name: str,
        new_loop: Callable[[], asyncio.AbstractEventLoop],
        closed: Callable[[], Exception],
    ) -> None:
        self.is_over = False
        self.loop: asyncio.AbstractEventLoop | None = None
        self._closed = closed
        self._lock = real_lock()  # so that no call is sent to a loop that has finished
        self._started, self._entered = Latch(), Latch()
        self._value: Value | BaseException = closed()
        self.join = start_thread(partial(self._run, open, new_loop), name)

    @property
    def is_entered(self) -> bool:
        return self._entered.is_open

    def value(self) -> Value:
        """Wait until the block has been entered, or raise what prevented that."""
        self._entered.wait()
        if isinstance(self._value, BaseException):
            raise copy(self._value) from self._value.__cause__  # as raising one changes it
        return self._value

    def call(self, work: Callable[[Value], Awaitable[T]]) -> T:
        """Await `work(value)` on the loop, in a copy of the caller's context."""
        if (task := run_in_loop(self._call_soon, partial(work, self.value()))).cancelled():
            raise self._closed()
        return task.result()

    def stop(self, at_once: bool) -> None:
        """Have it leave the block, by cancellation if `at_once`. `join` waits for that."""
        self._started.wait()
        with suppress(type(self._closed())):
            self._call_soon(partial(self._stop, at_once))

    def _call_soon(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if self.loop is None or self.is_over:
                raise self._closed()
            self.loop.call_soon_threadsafe(callback)

    def _stop(self, at_once: bool) -> None:
        if at_once or not self._entered.is_open:
            self._serving.cancel()
        wake(self._stopping)

    def _run(
        self,
        open: Callable[[], AbstractAsyncContextManager[Value]],
        new_loop: Callable[[], asyncio.AbstractEventLoop],
    ) -> None:
        try:
            with asyncio.Runner(loop_factory=new_loop) as runner:
                try:
                    runner.run(self._outlive_serving(open), context=Context())
                finally:
                    self._refuse_calls()  # after a `sys.exit()` too
        except Exception as error:
            if self._entered.is_open:
                raise
            self._value = error
        finally:
            self.is_over = True
            self._started.open()
            self._entered.open()

    def _refuse_calls(self) -> None:
        with self._lock:
            self.is_over = True

    async def _outlive_serving(
        self, open: Callable[[], AbstractAsyncContextManager[Value]]
    ) -> None:
        self.loop = loop = asyncio.get_running_loop()
        self._stopping: asyncio.Future[None] = loop.create_future()
        self._serving = loop.create_task(self._serve(open))
        self._started.open()
        await asyncio.wait([self._serving])
        self._refuse_calls()
        await asyncio.sleep(0)  # the last calls become tasks, which the runner then cancels
        if not self._serving.cancelled():
            self._serving.result()

    async def _serve(self, open: Callable[[], AbstractAsyncContextManager[Value]]) -> None:
        async with open() as self._value:
            self._entered.open()
            await self._stopping


def _gevent() -> Any:
    """The module, if it has taken over `threading`."""
    monkey = sys.modules.get("gevent.monkey")
    return sys.modules["gevent"] if monkey and monkey.is_module_patched("threading") else None


def real_lock() -> threading.Lock:
    """A lock between real threads. Hold it only briefly, as waiting blocks every greenlet."""
    gevent = _gevent()
    lock: threading.Lock = (
        gevent.monkey.get_original("_thread", "allocate_lock") if gevent else threading.Lock
    )()
    return lock


def start_thread(run: Callable[[], None], name: str) -> Callable[[], None]:
    """Start a real thread, and return a function that waits for its end."""
    ended = Latch()

    def run_and_say_so() -> None:
        try:
            run()
        finally:
            ended.open()

    def join() -> None:
        ended.wait()  # first, since an interrupted `join` would pass for the thread's end
        thread.join()

    if gevent := _gevent():
        gevent.get_hub()  # two threads that make their first hubs at once would deadlock
        gevent.monkey.get_original("_thread", "start_new_thread")(run_and_say_so, ())
        return ended.wait
    (thread := threading.Thread(target=run_and_say_so, name=name, daemon=True)).start()
    return join


def new_standard_loop() -> asyncio.AbstractEventLoop:
    """The standard loop, which a fork leaves alone."""
    loop = asyncio.new_event_loop()
    if _gevent():
        loop.set_default_executor(_InGreenlets())
    return loop


class _InGreenlets(ThreadPoolExecutor):
    """Resolves names under gevent. The usual executor's greenlets would hang the exit."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)
            call_from_thread(loop, noop)  # Python 3.14 takes it to be awake already

        loop = asyncio.get_running_loop()
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        _gevent().spawn(run)
        return future


def run_in_loop(
    call_soon: Callable[[Callable[[], object]], object], work: Callable[[], Awaitable[T]]
) -> asyncio.Task[T]:
    """Have another thread's loop do the work, and return its task once that has ended."""
    done, tasks = Latch(), []

    async def call() -> T:
        return await work()

    def start() -> None:
        tasks.append(task := asyncio.create_task(call()))
        task.add_done_callback(on_done)

    def on_done(task: asyncio.Task[T]) -> None:
        _ = task.cancelled() or task.exception()  # its caller may have left
        done.open()

    call_soon(start)
    try:
        done.wait()
    except BaseException:  # Ctrl-C, or a web server's own timeout
        with suppress(Exception):  # the loop has closed
            call_soon(lambda: tasks[0].cancel())
        raise
    return tasks.pop()


class Latch:
    """An event that one thread sets once, and any thread or greenlet waits for."""

    def __init__(self) -> None:
        self.is_open = False
        self._wakers: list[Callable[[], object]] = []

    def open(self) -> None:
        self.is_open = True
        while self._wakers:
            self._wakers.pop()()

    def wait(self) -> None:
        if self.is_open:
            return
        if not (gevent := _gevent()):
            (lock := threading.Lock()).acquire()
            return self._sleep(lock.acquire, lock.release)
        loop, event = gevent.get_hub().loop, gevent.event.Event()
        with closing(loop.async_()) as watcher:
            watcher.start(bool)  # or a hub with nothing else to do would call this a deadlock
            try:
                self._sleep(event.wait, partial(loop.run_callback_threadsafe, event.set))
            finally:
                watcher.stop()

    def _sleep(self, sleep: Callable[[], object], wake: Callable[[], object]) -> None:
        self._wakers.append(wake)
        if not self.is_open:
            sleep()
