"""The thread that uses an SQLite file, and what keeps that file safe.

- POSIX drops all of a process's locks on a file when it closes any descriptor of that file, as a
  backup or a zip does. Another process would then take itself for the last, and delete the log.
  So we hold locks of our own that belong to one descriptor.
- Before 3.51.3, SQLite can lose commits if one connection checkpoints just as another writes. A
  checkpoint is part of a commit here, so our writers take turns under a lock that covers both.
- A fork inherits SQLite's memory of its locks, but not the locks. So every connection is closed
  just before a fork, and opened again when it is next used.
"""

import asyncio
import os
import sqlite3
import struct
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Final, TypeVar
from weakref import WeakSet

from asyncpool._base.cpython import RealQueue
from asyncpool._base.threads import real_lock, start_thread
from asyncpool._base.waiting import call_from_thread

if sys.platform != "win32":
    import fcntl

T = TypeVar("T")

# SQLite's own waits for a lock grow to 100 ms, in which a busy process takes it many times.
BUSY_TIMEOUT: Final = 0.005
PRAGMAS: Final = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
PRAGMA journal_size_limit = 16777216; SELECT count(*) FROM sqlite_master;
"""
# The bytes that SQLite locks while it has the database open, by the suffix of their file.
IN_USE: Final = {"": (0x4000_0002, 510), "-shm": (128, 1)}


class _File:
    """A connection, with our own locks."""

    def __init__(self, path: Path, set_up: str) -> None:
        with ExitStack() as stack:
            self._connection = sqlite3.connect(
                path, timeout=BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
            )
            stack.callback(_close_spare_descriptors)
            stack.callback(self._connection.close)
            self._connection.executescript(set_up)
            if sys.platform != "win32":  # SQLite locks nothing in its log, so we may close that
                self._log = os.open(f"{path.resolve()}-wal", os.O_RDONLY)
                stack.callback(os.close, self._log)
            if sys.platform == "linux":
                for suffix, span in IN_USE.items():
                    descriptor = _descriptor_of(f"{path.resolve()}{suffix}")
                    stack.callback(_spare.append, descriptor)
                    _lock(descriptor, fcntl.F_RDLCK, *span)
                    stack.callback(_lock, descriptor, fcntl.F_UNLCK, *span)
            self.close = stack.pop_all().close

    def call(self, work: Callable[[sqlite3.Connection], T], writes: bool) -> T:
        if not writes or sys.platform == "win32":
            return work(self._connection)
        fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            return work(self._connection)
        finally:
            fcntl.flock(self._log, fcntl.LOCK_UN)


_spare: list[int] = []  # descriptors that we cannot close yet, as that would drop others' locks
_sparing = real_lock()


def _lock(descriptor: int, kind: int, start: int, length: int) -> None:
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, 0, start, length, 0))


def _descriptor_of(path: str) -> int:
    with _sparing:
        for descriptor in _spare:
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                _spare.remove(descriptor)
                return descriptor
    return os.open(path, os.O_RDONLY)


def _close_spare_descriptors() -> None:
    """Those of the files that nothing else in this process has open."""
    with _sparing:
        in_use = set()
        for path in Path("/proc/self/fd").glob("*") if _spare else ():
            with suppress(OSError):
                if int(path.name) not in _spare:
                    in_use.add(path.stat().st_ino)
        for descriptor in [each for each in _spare if os.fstat(each).st_ino not in in_use]:
            _spare.remove(descriptor)
            os.close(descriptor)


class SqliteThread:
    """Not an executor, which refuses work once the main thread has returned.

    `set_up` is a script for each new connection, which must have `PRAGMAS` in it.
    """

    def __init__(self, path: Path, set_up: str) -> None:
        self.in_use = real_lock()
        self._path = path
        self._set_up = set_up
        self._file: _File | None = None
        self._loop = asyncio.get_running_loop()
        self._calls: RealQueue[tuple[Callable[[Any], Any] | None, bool, asyncio.Future[Any]]]
        self._calls = RealQueue()
        self._is_closed = False
        with _listing:
            _threads.add(self)
        start_thread(self._serve, "asyncpool sqlite")

    def run(self, call: Callable[[sqlite3.Connection], T], writes: bool) -> asyncio.Future[T]:
        """If it `writes`, it fails with `BlockingIOError` while another does."""
        if self._is_closed:
            raise sqlite3.ProgrammingError("the connection is closed")
        self._calls.put((call, writes, future := self._loop.create_future()))
        return future

    def close(self) -> asyncio.Future[None]:
        self._is_closed = True
        self._calls.put((None, False, future := self._loop.create_future()))
        return future

    def disconnect(self) -> None:
        """For whoever holds `in_use`."""
        if (file := self._file) is not None:
            self._file = None
            file.close()

    def _serve(self) -> None:
        while self._answer(*self._calls.get()):
            pass

    def _answer(
        self, call: Callable[[Any], Any] | None, writes: bool, future: asyncio.Future[Any]
    ) -> bool:
        """False once it is closed."""
        outcome: tuple[object, Exception | None] = None, None
        try:
            with self.in_use:
                if call is None:
                    self.disconnect()
                elif not future.cancelled():
                    self._file = self._file or _File(self._path, self._set_up)
                    outcome = self._file.call(call, writes), None
        except Exception as error:
            outcome = None, error
        call_from_thread(self._loop, _deliver, future, *outcome)
        return call is not None


def _deliver(future: asyncio.Future[Any], value: object, error: Exception | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)


_listing = real_lock()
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


def _in_child() -> None:
    while _spare:  # a lock on one of these would be the parent's too
        os.close(_spare.pop())
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
