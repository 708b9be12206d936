"""A connection on an event loop of its own, in a thread, for callers in any other thread."""

import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar
from weakref import WeakSet

from asyncpool._base.cpython import keep_for_ever, running_loop
from asyncpool._base.threads import LoopThread, new_standard_loop, real_lock
from asyncpool.distributed._client.caller import while_blocked
from asyncpool.distributed._client.cluster import Cluster
from asyncpool.distributed.errors import BrokerError, Disconnected

T = TypeVar("T")
Connect = Callable[[], AbstractAsyncContextManager[Cluster]]


class Reconnecting:
    """Connects on demand, and again after a disconnection."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._lock = real_lock()
        self._connection: LoopThread[Cluster] | None = None
        _clients.add(self)

    def call(self, work: Callable[[Cluster], Awaitable[T]], awaited: str | None = None) -> T:
        """Run `work` on the connection's loop. `awaited` is the handle that it waits for."""
        _refuse_own_loop(connection := self.start())
        try:
            with while_blocked(awaited):
                return connection.call(work)
        except Disconnected:
            connection.stop(at_once=True)
            connection.join()
            raise

    def cluster(self) -> Cluster:
        """Wait until it has connected."""
        if not (connection := self.start()).is_entered:
            _refuse_own_loop(connection)
        return connection.value()

    def start(self) -> LoopThread[Cluster]:
        """Begin to connect, unless that has been done."""
        with self._lock:
            if self._connection is None or self._connection.is_over:
                self._connection = LoopThread(
                    self._connect, "asyncpool client", new_standard_loop, _closed
                )
            return self._connection

    def close(self, at_once: bool) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
        if connection is not None:
            _refuse_own_loop(connection)
            connection.stop(at_once)
            connection.join()

    def leave_to_parent(self) -> None:
        """In a fork. A driver's finaliser would say goodbye on a socket that the parent uses."""
        if self._connection is not None:
            keep_for_ever(self._connection)
        self._connection, self._lock = None, real_lock()


def _refuse_own_loop(connection: LoopThread[Cluster]) -> None:
    if connection.loop is not None and running_loop() is connection.loop:
        raise RuntimeError("a task cannot block its own loop: use app.current_job().cluster")


def _closed() -> BrokerError:
    return BrokerError("the connection to the store was closed")


_clients: WeakSet[Reconnecting] = WeakSet()


def _reset_in_fork() -> None:
    for client in _clients:
        client.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_fork)
