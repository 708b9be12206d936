"""A journal's SQLite file: its format, its lock and its statements.

What a release has stored must open in every later one. A change to the tables, to an item's
identity or to a function's name needs a new `VERSION`. The sample is in `tests/fixtures/`.
"""

import asyncio
import json
import os
import sqlite3
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Final, TypeAlias

from asyncpool._base.errors import JournalError
from asyncpool._base.threads import real_lock
from asyncpool._journal.function import Fingerprint, has_changed
from asyncpool._storage.sqlite_file import PRAGMAS, SqliteThread

if sys.platform != "win32":
    import fcntl

VERSION: Final = 1
APPLICATION_ID: Final = b"apjl"  # at byte 68 of SQLite's header
SCHEMA: Final = f"""
BEGIN;
CREATE TABLE functions (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    fingerprint TEXT NOT NULL  -- JSON, which is empty if the user chose the name
);
CREATE TABLE outcomes (
    function INTEGER NOT NULL REFERENCES functions,
    item BLOB NOT NULL,  -- its identity
    repeat INTEGER NOT NULL,  -- how many equal items came before it in its batch
    result BLOB,  -- JSON, which is never replaced
    failure TEXT,  -- JSON of the latest, for as long as there is no result
    UNIQUE (function, item, repeat)
);
PRAGMA user_version = {VERSION};
COMMIT;
"""
# The first write has the id, so that a kill never leaves a file that would be refused.
_STAMP: Final = f"PRAGMA application_id = {int.from_bytes(APPLICATION_ID)};"
# Each row changes a page of the index at random. A long log writes such a page back less often.
_SET_UP: Final = f"{PRAGMAS} PRAGMA wal_autocheckpoint = 8000; PRAGMA journal_size_limit = {2**26}"
_ROWS_AT_ONCE: Final = 128  # in one statement, as each statement has to win the GIL back
_WRITE: Final = """
INSERT INTO outcomes VALUES {} ON CONFLICT (function, item, repeat)
DO UPDATE SET result = excluded.result, failure = excluded.failure WHERE result IS NULL
"""
_FIND: Final = "SELECT result FROM outcomes WHERE function = ? AND item = ? AND repeat = ?"

Row: TypeAlias = tuple[int, bytes, int, bytes | None, str | None]  # of `outcomes`
Earlier: TypeAlias = dict[int, bytes]  # by the index of a row: a result that it did not replace


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise unusable(path, error) from error


def unusable(path: Path, error: BaseException) -> JournalError:
    why = getattr(error, "strerror", None) or error
    return JournalError(f"cannot use the journal {str(path)!r}: {why}")


def is_journal(path: Path) -> bool:
    """False for an empty file, and it raises for any other. SQLite could alter what it opens."""
    header = b"no file"
    if path.is_file() or not path.exists():
        with path.open("rb") as file:
            header = file.read(72)
    if header and not (header.startswith(b"SQLite format 3\0") and header[68:] == APPLICATION_ID):
        raise JournalError(f"{str(path)!r} is not a journal, and was left as it is")
    return bool(header)


def has_tables(path: Path, connection: sqlite3.Connection) -> bool:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise JournalError(
            f"the journal {str(path)!r} has format {version}, and this asyncpool knows only "
            f"up to {VERSION}: upgrade it"
        )
    return bool(version)


class JournalFile:
    """An open journal, which the batches of one event loop share.

    A thread makes the commits. Lookups use a connection of their own, and so never wait for one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._loop = asyncio.get_running_loop()
        self._lock = _Lock(path)
        try:
            stamp = "" if path.exists() and is_journal(path) else _STAMP
            self._thread = SqliteThread(path, f"PRAGMA busy_timeout = 10000; {stamp} {_SET_UP}")
        except BaseException:
            self._lock.release()
            raise
        self._reader: sqlite3.Cursor | None = None
        self._users = 0
        self._registered: set[int] = set()  # functions that may be about to get results

    @classmethod
    def acquire(cls, path: Path) -> "JournalFile":
        """Each call needs its `release`."""
        for (loop, _), file in _open.copy().items():
            if loop.is_closed():  # with a batch that was never left
                file._close()  # noqa: SLF001
        with explaining(path):
            key = asyncio.get_running_loop(), path
            file = _open[key] = _open.get(key) or cls(path)
        file._users += 1  # noqa: SLF001
        return file

    def release(self) -> asyncio.Future[None] | None:
        """The last user gets a future for the file's closing. Its commits must be over."""
        self._users -= 1
        return None if self._users else self._close()

    async def register(self, name: str, fingerprint: Fingerprint | None) -> tuple[int, bool]:
        """A function's id, and whether it has results. It raises if those are of other code."""
        with explaining(self.path):
            return await self._thread.run(partial(self._register, name, fingerprint), writes=False)

    def find(self, function: int, item: bytes, repeat: int) -> bytes | None:
        with _reading:
            if self._reader is None:
                self._reader = sqlite3.connect(self.path, check_same_thread=False).cursor()
            row = self._reader.execute(_FIND, (function, item, repeat)).fetchone()
        return row[0] if row else None

    def close_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.connection.close()

    def commit(self, rows: Sequence[Row]) -> asyncio.Future[Earlier]:
        return self._thread.run(partial(_write, rows), writes=False)  # our lock excludes others

    def _register(
        self, name: str, fingerprint: Fingerprint | None, connection: sqlite3.Connection
    ) -> tuple[int, bool]:
        if not has_tables(self.path, connection):
            connection.executescript(SCHEMA)
        connection.execute("INSERT OR IGNORE INTO functions VALUES (NULL, ?, '{}')", [name])
        function, old, has_results = connection.execute(
            """
            SELECT id, fingerprint,
                EXISTS (SELECT 1 FROM outcomes WHERE function = id AND result IS NOT NULL)
            FROM functions WHERE name = ?
            """,
            [name],
        ).fetchone()
        if not (has_results or function in self._registered):
            new = json.dumps(fingerprint or {})
            connection.execute("UPDATE functions SET fingerprint = ? WHERE id = ?", (new, function))
        elif fingerprint is not None and has_changed(json.loads(old), fingerprint):
            raise JournalError(
                f"{name.partition('(')[0]}() has changed since it stored results in "
                f"{str(self.path)!r}. To keep them, pass journal=Journal(path, name={name!r}), "
                "which also stops any check of its source and its bound arguments. "
                "To discard them, pass a new name there, or delete the file"
            )
        self._registered.add(function)
        return function, bool(has_results)

    def _close(self) -> asyncio.Future[None] | None:
        if _open.pop((self._loop, self.path), None) is None:
            return None
        self.close_reader()
        self._lock.release()
        return self._thread.close()


_open: Final[dict[tuple[asyncio.AbstractEventLoop, Path], JournalFile]] = {}
_reading: Final = real_lock()


def _write(rows: Sequence[Row], connection: sqlite3.Connection) -> Earlier:
    before = connection.total_changes
    with connection:  # which commits, or rolls back
        if len(rows) > _ROWS_AT_ONCE:
            connection.execute("BEGIN")
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            sql = _WRITE.format(", ".join(["(?, ?, ?, ?, ?)"] * len(some)))
            connection.execute(sql, list(chain.from_iterable(some)))
    if connection.total_changes - before == len(rows):
        return {}
    stored = [connection.execute(_FIND, row[:3]).fetchone()[0] for row in rows]
    return {index: data for index, data in enumerate(stored) if data != rows[index][3]}


class _Lock:
    """Keeps out other processes until this one lets go or dies. Readers take no notice of it.

    It is a file of its own, since on some systems it would clash with SQLite's locks.
    """

    def __init__(self, journal: Path) -> None:
        self._path = f"{journal}-lock"
        try:
            self._descriptor = self._take()
        except (BlockingIOError, FileExistsError):
            raise JournalError(
                f"the journal {str(journal)!r} is in use by another process or event loop"
            ) from None
        _locks.add(self)

    def release(self) -> None:
        if self in _locks:
            with suppress(OSError):
                os.unlink(self._path)
            self.forget()

    def forget(self) -> None:
        _locks.remove(self)
        os.close(self._descriptor)

    def _take(self) -> int:
        if sys.platform == "win32":  # which deletes such a file when its process dies
            return os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        while True:
            descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(descriptor)
                raise
            if os.fstat(descriptor).st_nlink:  # or else its holder has just deleted it
                return descriptor
            os.close(descriptor)


_locks: Final[set[_Lock]] = set()


def _before_fork() -> None:
    """No connection to SQLite may cross a fork."""
    _reading.acquire()
    for file in _open.copy().values():
        file.close_reader()


def _in_child() -> None:
    """A fork would keep the journal locked after its parent was killed."""
    _reading.release()
    for lock in list(_locks):
        lock.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_reading.release, after_in_child=_in_child
    )
