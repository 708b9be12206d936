"""PostgreSQL, through asyncpg. News goes by NOTIFY."""

import asyncio
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from hashlib import blake2s
from math import inf
from operator import itemgetter
from typing import Any, Final, TypeVar
from urllib.parse import urlsplit

import asyncpg

from asyncpool._base.nobody import nobody
from asyncpool.distributed._store.retries import PATIENCE, RETRY_EVERY, TransientError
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
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.waiting import silence_limit, wait_at_most

T = TypeVar("T")

OLDEST: Final = 13
CONNECTIONS: Final = 3  # at most, and one each for news and for urgent writes
LONGEST_SILENCE: Final = 10.0  # then a connection counts as dead
SHORTEST_SILENCE: Final = 3.0
CLOCK_FRESH_FOR: Final = 10.0
LONGEST_NOTIFICATION: Final = 7000  # the server takes 8,000 bytes
NOW: Final = "date_part('epoch', statement_timestamp())"
# A queue swings between empty and huge faster than its statistics follow, so the planner is left
# only the indexes. A process that freezes in a transaction must not keep its locks. And the server
# must give up on a lock before we do, or it would keep a connection that we have left.
SETTINGS: Final = """
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off;
    SET enable_hashjoin = off; SET enable_mergejoin = off; SET jit = off;
    SET idle_in_transaction_session_timeout = {idle:.0f}; SET lock_timeout = {lock:.0f}
"""
# Every other worker may wait for this one, so it has less time.
LOCK: Final = """
SELECT set_config('idle_in_transaction_session_timeout', '2s', true), pg_advisory_xact_lock(:number)
"""
# A lost connection, a deadlock, no connection free, a lock's timeout, a shutdown, a standby.
PASSING_STATES: Final = ("08", "40", "53300", "55P03", "57", "25P03", "25006")
_LOST: Final = (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError)


@cache
def _translate(statement: str, prefix: str) -> tuple[str, list[tuple[str, int | None]]]:
    """With what each `$n` is: a parameter, or one column of it."""
    order: dict[tuple[str, int | None], int] = {}

    def number(name: str, column: int | None = None) -> str:
        return f"${order.setdefault((name, column), len(order) + 1)}"

    def table(match: re.Match[str]) -> str:
        names, kinds = zip(*columns_of(match[2]), strict=True)
        arrays = [f"CAST({number(match[1], n)} AS {kind}[])" for n, kind in enumerate(kinds)]
        return f"unnest({', '.join(arrays)}) AS batch({', '.join(names)})"

    sql = LIST.sub(r"= ANY(CAST(:\1 AS text[]))", BATCH.sub(table, statement))
    sql = re.sub(r":(\w+)", lambda m: NOW if m[1] == "now" else number(m[1]), sql)
    sql = sql.replace(SKIP_LOCKED, "FOR UPDATE SKIP LOCKED")
    return sql.replace(" asyncpool_", f" {prefix}asyncpool_"), list(order)


class _Transaction(Transaction):
    dialect = "postgres"

    def __init__(
        self, connection: Any, app: str, prefix: str, on_statement: Callable[[], None]
    ) -> None:
        super().__init__()
        self._connection = connection
        self._app = app
        self._prefix = prefix
        self._on_statement = on_statement

    async def rows(self, statement: str, /, **parameters: Any) -> Sequence[Any]:
        sql, order = _translate(statement, self._prefix)
        self._on_statement()
        parameters["app"] = self._app
        values = [
            parameters[name] if column is None else list(map(itemgetter(column), parameters[name]))
            for name, column in order
        ]
        return await self._connection.fetch(sql, *values)  # type: ignore[no-any-return]

    async def lock(self, name: str) -> None:
        number = int.from_bytes(blake2s(f"asyncpool {name}".encode()).digest()[:8], signed=True)
        await self.rows(LOCK, number=number)

    async def publish(self, channel: str, origin: str) -> None:
        if self.news:
            parts = re.findall(rf"\S.{{0,{LONGEST_NOTIFICATION}}}(?= |$)", " ".join(self.news))
            await self.rows(
                "SELECT pg_notify(:channel, words) FROM {parts: words text}",
                channel=channel,
                parts=[(f"{origin} {part}",) for part in parts],
            )


class Postgres(Database):
    takes_connections = True

    def __init__(self, url: str, app: str, lease: float) -> None:
        super().__init__("PostgreSQL")
        self._url = url
        self._app = app
        self._silence = max(SHORTEST_SILENCE, min(lease / 3, LONGEST_SILENCE))
        self._settings = SETTINGS.format(idle=1000 * min(lease, PATIENCE), lock=700 * self._silence)
        self._turns = asyncio.Semaphore(CONNECTIONS)
        self._connections: set[Any] = set()
        self._handshakes: set[asyncio.Task[Any]] = set()
        self._idle: list[Any] = []
        self._reserved: list[Any] = []
        self._following: asyncio.Task[None] | None = None
        self._schema = self._channel = ""
        self._offset, self._clock_read_at = 0.0, -inf  # of the server's clock from the loop's

    async def open(self) -> None:
        """A first connection fails quickly. Neither its error nor a cause may quote a password."""
        where = "this URL"
        try:
            parts = urlsplit(self._url)
            if self._url.count("@") > min(1, parts.netloc.count("@")):
                raise ValueError
            async with asyncio.timeout(LONGEST_SILENCE):
                where = repr(parts.netloc.rpartition("@")[2] + parts.path)
                self._idle.append(connection := await self._connect())
                self._schema = await connection.fetchval("SELECT quote_ident(current_schema())")
        except (ValueError, OverflowError):
            raise BrokerError(
                "cannot connect to PostgreSQL: the URL is not valid. "
                "In a password, write @ / ? and # as %40 %2F %3F and %23"
            ) from None
        except (asyncpg.PostgresError, *_LOST) as error:
            raise BrokerError(f"cannot connect to PostgreSQL at {where}: {_text(error)}") from None
        if (version := connection.get_server_version().major) < OLDEST:
            raise BrokerError(f"this is PostgreSQL {version}: {OLDEST} or newer is needed")
        if self._schema is None:
            raise BrokerError("no schema on the search_path of this PostgreSQL user exists")
        digest = blake2s(f"{self._schema} {self._app}".encode(), digest_size=8).hexdigest()
        self._channel = f"asyncpool_{digest}"
        await self.read(self._read_clock)

    async def now(self) -> float:
        loop = asyncio.get_running_loop()
        if loop.time() > self._clock_read_at + CLOCK_FRESH_FOR:
            self._clock_read_at = loop.time()
            with suppress(BrokerError):  # the last reading will do
                await self.read(self._read_clock, patience=0)
        return loop.time() + self._offset

    async def _read_clock(self, transaction: Transaction) -> None:
        loop = asyncio.get_running_loop()
        before = loop.time()
        ((now,),) = await transaction.rows("SELECT :now")
        self._clock_read_at = loop.time()
        # A slow answer says little, so the offset moves only as far as the answer demands.
        self._offset = min(max(self._offset, now - self._clock_read_at), now - before)

    async def write_within(self, connection: Any, work: Work[T]) -> T:
        """Its errors are the caller's, as they end the caller's transaction."""
        if not isinstance(connection, asyncpg.Connection):  # a pool's proxy passes
            raise TypeError(f"connection must be asyncpg's, not {type(connection).__name__}")
        self.check_open()
        transaction = _Transaction(connection, self._app, f"{self._schema}.", nobody)
        async with nullcontext() if connection.is_in_transaction() else connection.transaction():
            value = await work(transaction)
            await transaction.publish(self._channel, "-")
        return value

    async def _transact(self, work: Work[T], mode: Mode) -> tuple[T, Iterable[str]]:
        idle = self._reserved if mode == "urgent" else self._idle
        async with nullcontext() if mode == "urgent" else self._turns:
            self.check_open()
            connection = None
            try:
                with self._explaining():
                    async with silence_limit(self._silence) as start_afresh:
                        connection = self._take(idle) or await self._connect()
                        transaction = _Transaction(connection, self._app, "", start_afresh)
                        if mode == "write":
                            await connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
                        value = await work(transaction)
                        if mode == "write":
                            await transaction.publish(self._channel, self._origin)
                            await connection.execute("COMMIT")
            except BaseException:
                self._drop(connection)
                raise
            idle.append(connection)
            return value, transaction.news

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except asyncpg.PostgresError as error:
            if (error.sqlstate or "").startswith(PASSING_STATES):
                raise TransientError(_text(error)) from None
            raise BrokerError(f"PostgreSQL refused a request: {_text(error)}") from None
        except _LOST as error:
            if isinstance(error, ValueError):
                raise BrokerError(f"PostgreSQL cannot take a value: {error}") from None
            while self._idle:  # they would each fail in turn
                self._drop(self._idle.pop())
            raise TransientError(_text(error)) from None

    def _take(self, idle: list[Any]) -> Any:
        while idle and idle[-1].is_closed():
            self._drop(idle.pop())
        return idle.pop() if idle else None

    async def _connect(self) -> Any:
        """A cancelled handshake is left to finish, since asyncpg would log an unread error."""
        self._handshakes.add(handshake := asyncio.create_task(asyncpg.connect(self._url)))
        handshake.add_done_callback(self._handshakes.discard)
        try:
            self._connections.add(connection := await asyncio.shield(handshake))
        except asyncio.CancelledError:
            handshake.add_done_callback(_hang_up)
            raise
        try:
            self.check_open()
            await connection.execute(self._settings)
        except BaseException:
            self._drop(connection)
            raise
        return connection

    def _drop(self, connection: Any) -> None:
        if connection is not None:
            self._connections.discard(connection)
            connection.terminate()

    def _follow_others(self) -> None:
        self._following = asyncio.create_task(self._follow())

    async def _follow(self) -> None:
        while True:
            with (
                suppress(TransientError, BrokerError),
                self._explaining(),
            ):  # listeners poll as well
                await self._listen_until_lost()
            await asyncio.sleep(RETRY_EVERY)

    async def _listen_until_lost(self) -> None:
        connection, lost = None, asyncio.Event()
        try:
            async with silence_limit(self._silence):
                connection = await self._connect()
                connection.add_termination_listener(lambda _: lost.set())
                await connection.add_listener(self._channel, lambda *what: self._hear(what[-1]))
            self._tell([MISSED])
            while not await wait_at_most(lost, self._silence):
                async with silence_limit(self._silence):
                    await connection.execute("SELECT")
        finally:
            self._drop(connection)

    async def _close(self) -> None:
        for connection in list(self._connections):
            self._drop(connection)
        if self._following is not None:
            self._following.cancel()
            await asyncio.wait([self._following])
        if self._handshakes:
            for handshake in (await asyncio.wait(self._handshakes, timeout=1))[1]:
                handshake.cancel()


def _hang_up(handshake: asyncio.Task[Any]) -> None:
    if not handshake.cancelled() and handshake.exception() is None:
        handshake.result().terminate()


def _text(error: Exception) -> str:
    """Without the server's detail, which can quote a row."""
    return str(error).partition("\n")[0] or type(error).__name__
