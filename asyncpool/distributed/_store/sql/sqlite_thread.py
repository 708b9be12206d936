"""The thread that uses an SQLite file, and what keeps its connection out of a fork.

SQLite remembers its locks for the whole process, and a fork inherits the memory but not the locks.
Even a new connection there would write unprotected, to a log that others may delete. So every
connection is closed just before a fork, and opened again when it is next used.
"""

import asyncio
import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar
from weakref import WeakSet

from asyncpool.distributed.errors import BrokerError

T = TypeVar("T")


class SqliteThread:
    """Not an executor, which refuses work once the main thread has returned."""

    def __init__(self, connect: Callable[[], sqlite3.Connection]) -> None:
        self.in_use = threading.Lock()
        self._connect = connect
        self._connection: sqlite3.Connection | None = None
        self._loop = asyncio.get_running_loop()
        self._calls: SimpleQueue[tuple[Callable[[Any], Any] | None, asyncio.Future[Any]]]
        self._calls = SimpleQueue()
        self._is_closed = False
        with _listing:
            _threads.add(self)
        threading.Thread(target=self._serve, name="asyncpool sqlite", daemon=True).start()

    def run(self, call: Callable[[sqlite3.Connection], T]) -> asyncio.Future[T]:
        if self._is_closed:
            raise BrokerError("the connection to SQLite is closed")
        self._calls.put((call, future := self._loop.create_future()))
        return future

    def close(self) -> asyncio.Future[None]:
        self._is_closed = True
        self._calls.put((None, future := self._loop.create_future()))
        return future

    def disconnect(self) -> None:
        """For whoever holds `in_use`."""
        if (connection := self._connection) is not None:
            self._connection = None
            connection.close()

    def _serve(self) -> None:
        while self._answer(*self._calls.get()):
            pass

    def _answer(self, call: Callable[[Any], Any] | None, future: asyncio.Future[Any]) -> bool:
        """False once it is closed."""
        outcome: tuple[object, Exception | None] = None, None
        try:
            with self.in_use:
                if call is None:
                    self.disconnect()
                elif not future.cancelled():
                    self._connection = self._connection or self._connect()
                    outcome = call(self._connection), None
        except Exception as error:
            outcome = None, error
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(_deliver, future, *outcome)
        return call is not None


def _deliver(future: asyncio.Future[Any], value: object, error: Exception | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)


_listing = threading.Lock()
_threads: WeakSet[SqliteThread] = WeakSet()
_held: list[SqliteThread] = []


def _before_fork() -> None:
    _listing.acquire()
    for thread in _threads:
        thread.in_use.acquire()
        _held.append(thread)
        thread.disconnect()


def _after_fork() -> None:
    while _held:
        _held.pop().in_use.release()
    _listing.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
