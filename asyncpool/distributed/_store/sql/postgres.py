"""PostgreSQL, through psycopg's libpq.

Each request is one simple query, which the server has whole before it takes a lock. It leaves no
state in the session, so a pooler in transaction mode may give the connection to anybody next.
"""

import asyncio
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from hashlib import blake2s
from math import inf
from typing import Any, Final, Self

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer

from asyncpool._base.cpython import running_loop
from asyncpool._base.functions import noop
from asyncpool._base.threads import run_in_loop
from asyncpool._base.waiting import wake
from asyncpool.distributed._store.retries import RETRY_EVERY, TransientError
from asyncpool.distributed._store.sql import postgres_url
from asyncpool.distributed._store.sql.database import (
    MISSED,
    NOW,
    OUR_SCHEMA,
    POLL_EVERY,
    SERVER,
    BadValue,
    Database,
    LockTimeout,
    MaybeDone,
    NotAllowed,
    Request,
    Rows,
    statements_in,
    step,
)
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.waiting import silence_limit

OLDEST: Final = 13
CONNECTIONS: Final = 3  # at most, and one each for notifications and for the lease
LONGEST_SILENCE: Final = 10.0  # then a connection counts as dead
SHORTEST_SILENCE: Final = 3.0
SLOW_SILENCE: Final = 75.0
SERVERS_SHARE: Final = 0.8  # of that time, so that what we give up on has stopped
SLOWEST_LINK: Final = 50_000  # bytes a second. The kernel hides how far a request has got.
POLL_UNAIDED_EVERY: Final = 0.05
CLOCK_FRESH_FOR: Final = 10.0
NEAR: Final = 0.002
BEGIN: Final = b"BEGIN ISOLATION LEVEL READ COMMITTED;"
# A queue swings between empty and huge faster than its statistics follow, so the planner is left
# only the indexes.
SETTINGS: Final = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
    "extra_float_digits": "1",
}
# A lost connection, a deadlock, no connection free, a lock's timeout, a shutdown, a standby.
PASSING_STATES: Final = ("08", "40", "53300", "55P03", "57", "25006")
BAD_VALUE_STATES: Final = ("22", "54")
LOCK_TIMEOUT: Final = "55P03"
NO_PRIVILEGE: Final = "42501"


class Postgres(Database):
    dialect = "postgres"
    is_notified, poll_every = False, POLL_UNAIDED_EVERY

    complete = """
    SELECT * FROM asyncpool_complete_v1(
        :app, :ended, :requeued, :slots, :ttl, :channel, :origin)
    """
    claim = """
    SELECT * FROM asyncpool_claim_v1(
        :app, :lane, :worker, :claim, :count, :lookahead, :priority, :queued_at)
    """
    candidates = """
    SELECT asyncpool_candidates_v1(
        :app, :lane, :count, :lookahead, :most_slots, :deep_keys, :depth, :mark, :priority, :turn)
    """
    take = """
    SELECT asyncpool_take_v1(:app, :lane, :worker, :claim, :keys, :keyless, :lane_version, :read_at)
    """
    debounce = """
    SELECT * FROM asyncpool_debounce_v1(:app, :value, :handle, :debounce, :longest, :task, :message,
        :cost, :gives_up_at)
    """
    giving_way = "SELECT set_config('lock_timeout', '20', true)"
    notify = "SELECT pg_notify(:channel, :origin || ' ' || :word)"
    handles_in_json = "json_each_text(CAST(CAST(:handles AS text) AS json)) AS given"
    for_update, skip_locked = "FOR UPDATE", "FOR UPDATE SKIP LOCKED"
    # An entry takes at least 44 bytes in the first, and 6 in the second.
    most_jobs = """
    pg_relation_size('asyncpool_jobs_ready') / 44 + pg_relation_size('asyncpool_jobs_running') / 6
    """

    def __init__(self, url: str, app: str, lease: float) -> None:
        super().__init__("PostgreSQL", app)
        self._url = url
        self._silence = max(SHORTEST_SILENCE, min(lease / 3, LONGEST_SILENCE))
        self._turns = asyncio.Semaphore(CONNECTIONS)
        self._connections: set[_Connection] = set()
        self._idle: list[_Connection] = []
        self._reserved: list[_Connection] = []
        self._following: asyncio.Task[None] | None = None
        self._begin: dict[float, bytes] = {}  # by the time limit
        self._offset, self._clock_read_at = 0.0, -inf  # of the server's clock from the loop's
        self._most_offset = inf

    @staticmethod
    def submit(
        has_ids: bool, has_keys: bool, has_after: bool, has_batch: bool, is_plain: bool
    ) -> str:
        return "SELECT asyncpool_submit_v1(:app, :jobs, :after, :batch)"

    @staticmethod
    def in_json(record: bytes) -> bytes:
        return record  # and so as base64, which fits whatever the database's encoding

    async def open(self) -> None:
        """A first connection fails quickly. Neither its error nor a cause may quote a password."""
        self._loop = asyncio.get_running_loop()
        where, self._hosts, self._settings = postgres_url.parse(self._url)
        try:
            self._idle.append(connection := await self._connect())
            async with silence_limit(self._silence):
                asking = f";SELECT {OUR_SCHEMA}, {SERVER}".encode()
                answers = await connection.query(_setting(connection, self._settings) + asking)
        except (psycopg.Error, OSError) as error:
            why = _text(error)
            if ":***@" in self._url:
                why += ". Its password is ***, as str() writes SQLAlchemy's URLs"
            raise BrokerError(f"cannot connect to PostgreSQL at {where!r}: {why}") from None
        ((self.schema, self.server),) = answers[-1]
        if (version := connection.server_version // 10_000) < OLDEST:
            raise BrokerError(f"this is PostgreSQL {version}: {OLDEST} or newer is needed")
        if self.schema is None:
            raise BrokerError("no schema on the search_path of this PostgreSQL user exists")
        self._settings["search_path"] = self.schema
        for limit in self._silence, SLOW_SILENCE:
            ours = SETTINGS | {"statement_timeout": f"{1000 * SERVERS_SHARE * limit:.0f}"}
            setting = _setting(connection, self._settings | ours)
            self._begin[limit] = BEGIN + setting
        digest = blake2s(f"{self.schema} {self._constants['app']}".encode(), digest_size=8)
        self._constants["channel"] = f"asyncpool_{digest.hexdigest()}"
        await self._read_clock(patience=LONGEST_SILENCE)

    async def now(self) -> float:
        loop = asyncio.get_running_loop()
        if loop.time() > self._clock_read_at + CLOCK_FRESH_FOR:
            self._clock_read_at = loop.time()
            with suppress(BrokerError):  # the last reading will do
                await self._read_clock(patience=0)
        return loop.time() + self._offset

    async def _read_clock(self, patience: float) -> None:
        loop = asyncio.get_running_loop()
        before = loop.time()
        (((now,),),) = await self.run(Request(reads=[step("SELECT :now")]), patience)
        self._clock_read_at = loop.time()
        self.is_near |= self._clock_read_at - before < NEAR
        # A slow answer says little, so the offset moves only as far as the answer demands.
        least, most = now - self._clock_read_at, now - before
        self._offset = min(max(self._offset, least), most)
        self._most_offset = min(max(self._most_offset, least), most)
        self.clock_lag = self._most_offset - self._offset

    async def identify_again(self) -> None:
        """From any thread."""
        reading = partial(self.read, f"SELECT {SERVER}")
        if running_loop() is self._loop:
            ((self.server,),) = await reading()
        else:
            ((self.server,),) = run_in_loop(self._loop.call_soon_threadsafe, reading).result()

    async def run_script(self, script: str) -> None:
        with self._explaining(BrokerError):
            connection = await self._connect()
            try:
                setting = _setting(connection, self._settings)
                await connection.query(BEGIN + setting + b";" + script.encode())
            finally:
                self._drop(connection)

    async def _run(self, request: Request) -> list[Rows]:
        idle = self._reserved if request.is_urgent else self._idle
        limit = SLOW_SILENCE if request.is_slow else self._silence
        async with nullcontext() if request.is_urgent else self._turns:
            self.check_open()
            while idle and idle[-1].is_closed:
                self._drop(idle.pop())
            if idle:
                connection = idle.pop()
            else:
                with self._explaining(TransientError):
                    connection = await self._connect()
            try:
                begin = self._begin[SLOW_SILENCE if request.is_large else limit]
                query, spans = self._render(connection, request, begin)
                with self._explaining(MaybeDone):
                    async with silence_limit(limit + len(query) / SLOWEST_LINK) as start_afresh:
                        results = await connection.query(query, start_afresh)
            except BaseException:
                self._drop(connection)
                raise
            idle.append(connection)
        return [[row for rows in results[span] for row in rows] for span in spans]

    def _render(
        self, connection: "_Connection", request: Request, begin: bytes
    ) -> tuple[bytes, list[slice]]:
        """The query, and which of its results belong to each step."""
        parts, spans, count = [], [], 0
        for steps in filter(None, (request.writes, request.reads)):
            parts.append(begin)
            count += 2
            for sql, parameters in steps:
                parts.append(_bind(connection, sql, {**self._constants, **parameters}))
                spans.append(slice(count, count := count + len(statements_in(sql))))
            parts.append(b"COMMIT")
            count += 1
        return b";".join(parts), spans

    @contextmanager
    def _explaining(self, transient: type[Exception]) -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, OSError) as error:
            self.check_open()
            if (state := getattr(error, "sqlstate", None)) is None:
                while self._idle:  # they would each fail in turn
                    self._drop(self._idle.pop())
            if state == LOCK_TIMEOUT and transient is MaybeDone:
                raise LockTimeout(_text(error)) from None
            if state is None or state.startswith(PASSING_STATES):
                raise transient(_text(error)) from None
            why = f"PostgreSQL refused a request: {_text(error)}"
            if state.startswith(BAD_VALUE_STATES):
                raise BadValue(why) from None
            raise (NotAllowed if state == NO_PRIVILEGE else BrokerError)(why) from None

    async def _connect(self) -> "_Connection":
        """To the first host that is the primary, starting with the one that was last time."""
        hosts, reasons = self._hosts, []
        for host in hosts:
            try:
                usual = self._silence if len(hosts) == 1 else SHORTEST_SILENCE
                async with silence_limit(host.connect_timeout or usual):
                    connection = await _Connection.open(host.conninfo)
                break
            except (psycopg.Error, TimeoutError) as error:
                reasons.append(_text(error) if str(error) else f"{host.name} does not answer")
        else:
            raise psycopg.OperationalError("; ".join(reasons))
        self._hosts = sorted(hosts, key=lambda each: each is not host)
        self._connections.add(connection)
        if self._is_closed:
            self._drop(connection)
        self.check_open()
        return connection

    def _drop(self, connection: "_Connection") -> None:
        self._connections.discard(connection)
        connection.close()

    def _follow_others(self) -> None:
        self._following = asyncio.create_task(self._follow())

    async def _follow(self) -> None:
        while True:
            with suppress(TransientError, BrokerError), self._explaining(TransientError):
                connection = await self._connect()
                try:
                    return await self._listen(connection)
                finally:
                    self.is_notified, self.poll_every = False, POLL_UNAIDED_EVERY
                    self._drop(connection)
            await asyncio.sleep(RETRY_EVERY)

    async def _listen(self, connection: "_Connection") -> None:
        """Until the connection is lost. It returns at once where that would not work."""
        channel, origin = self._constants["channel"], self._constants["origin"]
        heard: list[str] = []

        def on_notification(text: str) -> None:
            heard[:] = [text] if text == origin else heard
            self._hear(text)

        connection.on_notification = on_notification
        async with silence_limit(self._silence):
            # A pooler hides the server's process, and would pass our notifications to others.
            if await connection.query(b"SELECT pg_backend_pid()") != [[(connection.backend_pid,)]]:
                return
            await connection.query(f"LISTEN {channel}".encode())
            await connection.query(f"NOTIFY {channel}, '{origin}'".encode())
        if not heard:
            return
        self.is_notified, self.poll_every = True, POLL_EVERY
        self.tell([MISSED])
        while True:
            await asyncio.wait([connection.lost], timeout=self._silence)
            async with silence_limit(self._silence):
                await connection.query(b"SELECT")

    async def _close(self) -> None:
        for connection in list(self._connections):
            self._drop(connection)
        if self._following is not None:
            self._following.cancel()
            await asyncio.wait([self._following])


class _Connection:
    """A connection that the loop always watches.

    psycopg's own `execute` cannot say that bytes are still coming, and when it is cancelled it
    waits for a server that may be dead.
    """

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._connection, self._libpq = connection, connection.pgconn
        self.server_version, self.backend_pid = self._libpq.server_version, self._libpq.backend_pid
        self.on_notification: Callable[[str], None] = noop
        self.is_closed = False
        self._loop = asyncio.get_running_loop()
        self.lost: asyncio.Future[None] = self._loop.create_future()
        self._escaping, self._transformer = pq.Escaping(self._libpq), Transformer(connection)
        self._answered, self._on_progress = self.lost, noop
        self._results: list[pq.abc.PGresult] = []
        self._error: psycopg.Error = psycopg.OperationalError("the connection is closed")
        self._socket = os.dup(self._libpq.socket)  # libpq closes its own without a word
        self._loop.add_reader(self._socket, self._pump)

    @classmethod
    async def open(cls, conninfo: str) -> Self:
        return cls(await psycopg.AsyncConnection.connect(conninfo, client_encoding="utf8"))

    async def query(self, sql: bytes, on_progress: Callable[..., None] = noop) -> list[Rows]:
        """The rows of each statement. After an error or a cancellation, it must be closed."""
        self._libpq.send_query(sql)
        self._answered, self._on_progress = self._loop.create_future(), on_progress
        if self._libpq.flush():
            self._loop.add_writer(self._socket, self._flush)
        await self._answered
        results, self._results = self._results, []
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
        if self.is_closed:
            raise self._error
        return [self._rows_of(result) if result.ntuples else [] for result in results]

    def literal(self, value: object) -> bytes:
        if isinstance(value, str):
            if "\0" in value:
                raise BadValue("PostgreSQL cannot hold text that has a zero byte")
            return bytes(self._escaping.escape_literal(value.encode()))
        if isinstance(value, bytes):
            return b"decode('%s', 'hex')" % value.hex().encode()
        if isinstance(value, list):
            return b",".join(map(self.literal, value or [None]))
        assert isinstance(value, int | float | None)
        return b"NULL" if value is None else b"(%r)" % value

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            os.close(self._socket)
            self._libpq.finish()
            wake(self._answered)
            wake(self.lost)

    def _rows_of(self, result: pq.abc.PGresult) -> Rows:
        self._transformer.set_pgresult(result)
        rows = self._transformer.load_rows(0, result.ntuples, tuple)
        self._transformer.set_pgresult(None)
        return rows

    def _flush(self) -> None:
        self._on_progress()
        with self._closing_on_errors():
            if not self._libpq.flush():
                self._loop.remove_writer(self._socket)

    def _pump(self) -> None:
        libpq = self._libpq
        self._on_progress()
        with self._closing_on_errors():
            libpq.consume_input()
            while not (self._answered is self.lost or self._answered.done() or libpq.is_busy()):
                if (result := libpq.get_result()) is None:
                    wake(self._answered)
                else:
                    self._results.append(result)
            while notification := libpq.notifies():
                self.on_notification(notification.extra.decode())

    @contextmanager
    def _closing_on_errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            self._error = error
            self.close()


def _setting(connection: _Connection, settings: Mapping[str, str]) -> bytes:
    """A statement that applies them until the transaction ends."""
    pairs = (connection.literal(list(pair)) for pair in settings.items())
    return b"SELECT " + b",".join(b"set_config(%s,true)" % pair for pair in pairs)


def _bind(connection: _Connection, sql: str, parameters: Mapping[str, Any]) -> bytes:
    template, names = _template(sql)
    return template % tuple([connection.literal(parameters[name]) for name in names])


@cache
def _template(sql: str) -> tuple[bytes, Sequence[str]]:
    sql = ";".join(statements_in(sql)).replace(":now", NOW["postgres"]).replace("%", "%%")
    return re.sub(r":(\w+)", "%s", sql).encode(), re.findall(r":(\w+)", sql)


def _text(error: Exception) -> str:
    """Without the server's detail, which can quote a row."""
    return str(error).partition("\n")[0] or type(error).__name__
