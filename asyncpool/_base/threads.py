"""Threads, locks and waits for the synchronous client, which hold under gevent too.

gevent would run our event loop in a greenlet, where every other greenlet would see it. So we use
real threads, and share none of gevent's locks with them.
"""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

from asyncpool._base.functions import noop

T = TypeVar("T")


def _gevent() -> Any:
    """The module, if it has taken over `threading`."""
    monkey = sys.modules.get("gevent.monkey")
    return sys.modules["gevent"] if monkey and monkey.is_module_patched("threading") else None


def real_lock() -> threading.Lock:
    """For a moment's work, as waiting for it blocks every greenlet."""
    gevent = _gevent()
    lock: threading.Lock = (
        gevent.monkey.get_original("_thread", "allocate_lock") if gevent else threading.Lock
    )()
    return lock


def start_thread(run: Callable[[], None], name: str) -> Callable[[], None]:
    """Returns a function that waits for its end."""
    if not (gevent := _gevent()):
        (thread := threading.Thread(target=run, name=name, daemon=True)).start()
        return thread.join
    gevent.get_hub()  # two threads that make their first hubs at once would deadlock
    ended = Latch()

    def run_and_say_so() -> None:
        try:
            run()
        finally:
            ended.open()

    gevent.monkey.get_original("_thread", "start_new_thread")(run_and_say_so, ())
    return ended.wait


def new_event_loop() -> asyncio.AbstractEventLoop:
    """The standard loop, which a fork leaves alone."""
    loop = asyncio.new_event_loop()
    if _gevent():
        loop.set_default_executor(_InGreenlets())
    return loop


class _InGreenlets(ThreadPoolExecutor):
    """For resolving names. The usual one's greenlets, in our thread, would hang the exit."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)
            with suppress(RuntimeError):  # it has closed
                loop.call_soon_threadsafe(noop)  # Python 3.14 takes it to be awake already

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
