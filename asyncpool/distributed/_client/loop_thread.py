"""A connection on an event loop of its own, in a thread, for callers in any other thread."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context
from copy import copy
from functools import partial
from typing import TypeVar
from weakref import WeakSet

from asyncpool._base.tasks import keep_for_ever
from asyncpool._base.threads import Latch, new_event_loop, real_lock, run_in_loop, start_thread
from asyncpool._base.waiting import wake
from asyncpool.distributed._client.caller import while_blocked
from asyncpool.distributed._client.cluster import Cluster
from asyncpool.distributed.errors import BrokerError, Disconnected

T = TypeVar("T")
Connect = Callable[[], AbstractAsyncContextManager[Cluster]]


class LoopThread:
    """It has at most one connection at a time, which it makes when a call needs it."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._lock = real_lock()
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
        self._connection, self._lock = None, real_lock()


class _Connection:
    def __init__(self, connect: Connect) -> None:
        self.is_over = False
        self._lock = real_lock()  # so that no call is sent to a loop that has finished
        self._loop: asyncio.AbstractEventLoop | None = None
        self._started, self._connected = Latch(), Latch()
        self._cluster: Cluster | BaseException = _closed()
        self._join = start_thread(partial(self._run, connect), "asyncpool client")

    def cluster(self) -> Cluster:
        """Wait until it has connected."""
        if not self._connected.is_open:
            self._refuse_own_thread()
            self._connected.wait()
        if isinstance(self._cluster, BaseException):
            raise copy(self._cluster) from self._cluster.__cause__  # as raising one changes it
        return self._cluster

    def call(self, work: Callable[[Cluster], Awaitable[T]]) -> T:
        self._refuse_own_thread()
        if (task := run_in_loop(self._call_soon, partial(work, self.cluster()))).cancelled():
            raise _closed()
        return task.result()

    def close(self, at_once: bool) -> None:
        self._refuse_own_thread()
        self._started.wait()
        with suppress(BrokerError):
            self._call_soon(partial(self._stop, at_once))
        self._join()

    def _call_soon(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if self._loop is None or self.is_over:
                raise _closed()
            self._loop.call_soon_threadsafe(callback)

    def _stop(self, at_once: bool) -> None:
        if at_once or not self._connected.is_open:
            self._serving.cancel()
        wake(self._closing)

    def _refuse_own_thread(self) -> None:
        if self._loop is not None and asyncio._get_running_loop() is self._loop:
            raise RuntimeError("a task cannot block its own loop: use app.current_job().cluster")

    def _run(self, connect: Connect) -> None:
        try:
            with asyncio.Runner(loop_factory=new_event_loop) as runner:
                runner.run(self._outlive_serving(connect), context=Context())
        except Exception as error:
            if self._connected.is_open:
                raise
            self._cluster = error
        finally:
            self.is_over = True
            self._started.open()
            self._connected.open()

    async def _outlive_serving(self, connect: Connect) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._closing: asyncio.Future[None] = loop.create_future()
        self._serving = loop.create_task(self._serve(connect))
        self._started.open()
        await asyncio.wait([self._serving])
        with self._lock:
            self.is_over = True
        await asyncio.sleep(0)  # the last calls become tasks, which the runner then cancels
        if not self._serving.cancelled():
            self._serving.result()

    async def _serve(self, connect: Connect) -> None:
        async with connect() as self._cluster:
            self._connected.open()
            await self._closing


def _closed() -> BrokerError:
    return BrokerError("the connection to the store was closed")


_loop_threads: WeakSet[LoopThread] = WeakSet()


def _reset_in_fork() -> None:
    for loop_thread in _loop_threads:
        loop_thread.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_fork)
