"""SQLite: in a file, which a thread of its own uses, or in memory, where nothing ever waits."""

import asyncio
import re
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Final, TypeVar

import msgspec

from asyncpool.distributed._store.retries import TransientError
from asyncpool.distributed._store.sql.database import (
    BATCH,
    LIST,
    MISSED,
    SKIP_LOCKED,
    Database,
    Mode,
    Transaction,
    Work,
    columns_of,
)
from asyncpool.distributed._store.sql.sqlite_thread import SqliteThread
from asyncpool.distributed.errors import BrokerError

T = TypeVar("T")

OLDEST: Final = (3, 35)  # for RETURNING
# SQLite's own waits for a lock grow to 100 ms, in which a busy process takes it many times.
BUSY_TIMEOUT: Final = 0.005
LISTEN_EVERY: Final = 0.025
NEWS_KEPT: Final = 256
PRAGMAS: Final = ("journal_mode = WAL", "synchronous = FULL", "journal_size_limit = 16777216")


@cache
def _translate(statement: str) -> tuple[str, frozenset[str]]:
    """With the names of its lists. Each goes as one JSON text, as every step costs the GIL."""

    def table(match: re.Match[str]) -> str:
        columns = []
        for index, (name, kind) in enumerate(columns_of(match[2])):
            value = f"json_extract(value, '$[{index}]')"
            columns.append(f"{f'CAST({value} AS BLOB)' if kind == 'bytea' else value} AS {name}")
        return f"(SELECT {', '.join(columns)} FROM json_each(:{match[1]})) AS batch"

    lists = frozenset(m[1] for kind in (LIST, BATCH) for m in kind.finditer(statement))
    statement = LIST.sub(r"IN (SELECT value FROM json_each(:\1))", BATCH.sub(table, statement))
    return statement.replace(SKIP_LOCKED, ""), lists


def _as_json(items: Iterable[Any]) -> str:
    """All the bytes that are stored are UTF-8."""
    plain = [
        [x.decode() if type(x) is bytes else x for x in item] if isinstance(item, tuple) else item
        for item in items
    ]
    return msgspec.json.encode(plain).decode()


class _Transaction(Transaction):
    dialect = "sqlite"

    def __init__(self, connection: sqlite3.Connection, app: str, now: Callable[[], float]) -> None:
        super().__init__()
        self._connection = connection
        self._app = app
        self._now = now

    async def rows(self, statement: str, /, **parameters: Any) -> Sequence[Any]:
        sql, lists = _translate(statement)
        parameters |= {name: _as_json(parameters[name]) for name in lists}
        parameters |= {"app": self._app, "now": self._now()}
        return self._connection.execute(sql, parameters).fetchall()

    async def lock(self, name: str) -> None:
        """A transaction that writes has the whole database to itself."""


class _Sqlite(Database):
    def __init__(self, name: str, app: str) -> None:
        super().__init__(name, pause=0.001)
        self._app = app
        self._clock: Callable[[], float] = time.time
        if sqlite3.sqlite_version_info < OLDEST:
            raise BrokerError(f"this Python has SQLite {sqlite3.sqlite_version}: 3.35 is needed")

    async def now(self) -> float:
        return self._clock()

    def _transact_here(
        self, work: Work[T], mode: Mode, connection: sqlite3.Connection
    ) -> tuple[T, Iterable[str]]:
        transaction = _Transaction(connection, self._app, self._clock)
        with connection:  # which commits, or rolls back
            connection.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
            value = _without_a_loop(work, transaction)
            if transaction.news:
                self._publish(connection, transaction.news)
        return value, transaction.news

    def _publish(self, connection: sqlite3.Connection, news: Iterable[str]) -> None:
        """For other processes, if there can be any."""

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
                raise TransientError("another process keeps it locked") from None
            raise BrokerError(f"{self.name}: {error}") from None


def _without_a_loop(work: Work[T], transaction: Transaction) -> T:
    try:
        next(work(transaction).__await__())
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a transaction awaited something other than its statements")


class InMemory(_Sqlite):
    """It goes by the loop's clock, so that a test on a virtual one need not wait."""

    poll_every = 60.0

    def __init__(self) -> None:
        super().__init__("SQLite in memory", "")

    async def open(self) -> None:
        loop = asyncio.get_running_loop()
        offset = time.time() - loop.time()
        self._clock = lambda: offset + loop.time()
        self._connection = sqlite3.connect(":memory:", isolation_level=None)

    async def _transact(self, work: Work[T], mode: Mode) -> tuple[T, Iterable[str]]:
        await asyncio.sleep(0)
        self.check_open()
        with self._explaining():
            return self._transact_here(work, mode, self._connection)

    def _follow_others(self) -> None:
        """There are none."""

    async def _close(self) -> None:
        self._connection.close()


def path_of(location: str) -> Path:
    """From what follows `sqlite://`."""
    if not location.startswith("/") or location in ("/", "/:memory:"):
        raise ValueError(
            "write sqlite:///jobs.db for a file in this directory, "
            "sqlite:////var/lib/jobs.db for an absolute path, or memory:// for no file"
        )
    if "?" in location:
        raise ValueError("a sqlite:// URL takes no options: it is only a path")
    return Path(location[1:]).absolute()


class SqliteFile(_Sqlite):
    """News goes through a table, which listeners poll."""

    def __init__(self, location: str, app: str) -> None:
        self._path = path_of(location)
        super().__init__(f"SQLite at {str(self._path)!r}", app)
        self._thread = SqliteThread(self._connect)
        self._following: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self._retrier.with_retries(lambda: self._in_thread(bool))

    def _connect(self) -> sqlite3.Connection:
        if not self._path.parent.is_dir():
            raise BrokerError(
                f"there is no directory {str(self._path.parent)!r} for the store. "
                "An absolute path takes four slashes: sqlite:////var/lib/jobs.db"
            )
        connection = sqlite3.connect(
            self._path, timeout=BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
        )
        try:
            for pragma in PRAGMAS:
                connection.execute(f"PRAGMA {pragma}").fetchall()
        except BaseException:
            connection.close()
            raise
        return connection

    async def _in_thread(self, call: Callable[[sqlite3.Connection], T]) -> T:
        with self._explaining():
            return await self._thread.run(call)

    async def _transact(self, work: Work[T], mode: Mode) -> tuple[T, Iterable[str]]:
        return await self._in_thread(partial(self._transact_here, work, mode))

    def _publish(self, connection: sqlite3.Connection, news: Iterable[str]) -> None:
        execute, text = connection.execute, " ".join((self._origin, *news))
        added = execute("INSERT INTO asyncpool_news (app, words) VALUES (?, ?)", (self._app, text))
        if (seq := added.lastrowid or 0) % 32 == 0:
            execute("DELETE FROM asyncpool_news WHERE seq <= ?", (seq - NEWS_KEPT,))

    def _follow_others(self) -> None:
        self._following = asyncio.create_task(self._follow())

    async def _follow(self) -> None:
        last = None
        while True:
            with suppress(TransientError, BrokerError):  # whoever needs the news polls as well
                seq, texts = await self._in_thread(partial(self._news_after, last))
                if last is None or seq - last > NEWS_KEPT:
                    self._tell([MISSED])
                for text in texts:
                    self._hear(text)
                last = seq
            await asyncio.sleep(LISTEN_EVERY)

    def _news_after(
        self, last: int | None, connection: sqlite3.Connection
    ) -> tuple[int, list[str]]:
        seq, words = connection.execute(
            "SELECT max(seq), group_concat(CASE app WHEN ? THEN words END, char(10))"
            " FROM asyncpool_news WHERE seq > ?",
            (self._app, last or 0),
        ).fetchone()
        return seq or last or 0, words.split("\n") if words and last is not None else []

    async def _close(self) -> None:
        if self._following is not None:
            self._following.cancel()
        await asyncio.wait(filter(None, (self._thread.close(), self._following)))
