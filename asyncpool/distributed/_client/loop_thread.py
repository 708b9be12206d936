"""A connection on an event loop of its own, in a thread, for callers in any other thread."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context
from copy import copy
from functools import partial
from typing import TypeVar
from weakref import WeakSet

from asyncpool._base.detached import keep_for_ever
from asyncpool._base.waiting import wake
from asyncpool.distributed._client.caller import while_blocked
from asyncpool.distributed._client.cluster import Cluster
from asyncpool.distributed.errors import BrokerError, Disconnected
from asyncpool.distributed.threads import start_thread

T = TypeVar("T")
Connect = Callable[[], AbstractAsyncContextManager[Cluster]]


class LoopThread:
    """It has at most one connection at a time, which it makes when a call needs it."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._connection: _Connection | None = None
        _loop_threads.add(self)

    def call(self, work: Callable[[Cluster], Awaitable[T]], awaited: str | None = None) -> T:
        """It runs in a copy of the caller's context. `awaited` is the handle that it waits for."""
        connection = self.start()
        try:
            with while_blocked(awaited):
                return connection.call(work)
        except Disconnected:
            connection.close(at_once=True)
            raise

    def start(self) -> "_Connection":
        """Begin to connect, unless that has been done."""
        with self._lock:
            if self._connection is None or self._connection.is_over:
                self._connection = _Connection(self._connect)
            return self._connection

    def close(self, at_once: bool) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
        if connection is not None:
            connection.close(at_once)

    def leave_to_parent(self) -> None:
        """In a fork. A driver's finaliser would say goodbye on a socket that the parent uses."""
        if self._connection is not None:
            keep_for_ever(self._connection)
        self._connection, self._lock = None, threading.Lock()


class _Connection:
    """The loop is the standard one, which a fork leaves alone."""

    def __init__(self, connect: Connect) -> None:
        self.is_over = False
        self._lock = threading.Lock()  # so that no call is sent to a loop that has finished
        self._cluster: concurrent.futures.Future[Cluster] = concurrent.futures.Future()
        started: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._join = start_thread(partial(self._run, connect, started), "asyncpool client")
        started.result()

    def cluster(self) -> Cluster:
        """Wait until it has connected."""
        if not self._cluster.done():
            self._refuse_own_thread()
        if (error := self._cluster.exception()) is not None:
            raise copy(error) from error.__cause__  # as raising one changes it
        return self._cluster.result()

    def call(self, work: Callable[[Cluster], Awaitable[T]]) -> T:
        async def call() -> T:
            return await work(cluster)

        self._refuse_own_thread()
        cluster = self.cluster()
        with self._lock:
            if self.is_over:
                raise _closed()
            future = asyncio.run_coroutine_threadsafe(call(), self._loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise _closed() from None
        finally:
            with suppress(RuntimeError):  # the loop has closed
                future.cancel()  # after Ctrl-C, or a web server's own timeout

    def close(self, at_once: bool) -> None:
        self._refuse_own_thread()
        with self._lock:
            if not self.is_over:
                self._loop.call_soon_threadsafe(self._stop, at_once)
        self._join()

    def _stop(self, at_once: bool) -> None:
        if at_once or not self._cluster.done():
            self._serving.cancel()
        wake(self._closing)

    def _refuse_own_thread(self) -> None:
        if asyncio._get_running_loop() is self._loop:
            raise RuntimeError("a task cannot block its own loop: use app.current_job().cluster")

    def _run(self, connect: Connect, started: concurrent.futures.Future[None]) -> None:
        try:  # here, as under gevent a loop belongs to the thread that made it
            self._loop = loop = asyncio.new_event_loop()
        except Exception as error:
            return started.set_exception(error)
        self._closing: asyncio.Future[None] = loop.create_future()
        self._serving = loop.create_task(self._serve(connect), context=Context())
        started.set_result(None)
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._outlive_serving())

    async def _outlive_serving(self) -> None:
        await asyncio.wait([self._serving])
        with self._lock:
            self.is_over = True
        error = None if self._serving.cancelled() else self._serving.exception()
        if not self._cluster.done():
            self._cluster.set_exception(error or _closed())
        elif error is not None:
            raise error
        await asyncio.sleep(0)  # the last calls become tasks, which the runner then cancels

    async def _serve(self, connect: Connect) -> None:
        async with connect() as cluster:
            self._cluster.set_result(cluster)
            await self._closing


def _closed() -> BrokerError:
    return BrokerError("the connection to the store was closed")


_loop_threads: WeakSet[LoopThread] = WeakSet()


def _reset_in_fork() -> None:
    for loop_thread in _loop_threads:
        loop_thread.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_fork)
