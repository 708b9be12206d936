"""Stores jobs on callers' own connections, and so in their transactions.

Such a submit sends no notification, which on PostgreSQL would make the callers' commits go one at
a time. Workers find its job by polling.
"""

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Final, NamedTuple, Protocol, TypeVar, cast
from weakref import WeakValueDictionary

from asyncpool import QueueFull
from asyncpool.distributed import format
from asyncpool.distributed._store.bound import FRESH_FOR
from asyncpool.distributed._store.interface import NewJob, StoredSchedule, StoreSettings
from asyncpool.distributed._store.sql import duplicates, history, jobs, schedules, schema
from asyncpool.distributed._store.sql.batches import SqlBatchWriter
from asyncpool.distributed._store.sql.connections import Connection, adapt
from asyncpool.distributed._store.sql.database import (
    DEPENDENCIES,
    MESSAGE,
    NOW,
    SCHEDULES,
    SERVER,
    Database,
    Rows,
    Step,
    statements_in,
    step,
)
from asyncpool.distributed._store.sql.messages import Send, outcome_in
from asyncpool.distributed._store.sql.sqlite import InMemory, SqliteFile
from asyncpool.distributed.errors import BrokerError, JobNotFound

T = TypeVar("T")

# The SQLSTATEs for no such schema, function or table.
_NO_TABLES: Final = ("3F000", "42883", "42P01")
_NOT_MIGRATED: Final = (
    "the database lacks asyncpool's present tables: run `asyncpool migrate`, "
    "or `manage.py migrate` with asyncpool.django in INSTALLED_APPS"
)
_SUBMIT: Final = """
asyncpool_submit_v1(:app, CAST(CAST(:jobs AS text) AS json), CAST(CAST(:after AS text) AS json),
    CAST(:batch AS text))
"""
_HAS_PRESENT_TABLES: Final = "SELECT 1 FROM sqlite_master WHERE name = 'asyncpool_key_settings'"
_BEGIN_WRITING: Final = "DELETE FROM asyncpool_pauses WHERE false"


class Transactions(ABC):
    """One app's way into its callers' transactions. Any thread may use it."""

    _vendor: str | None

    def __init__(self, app: StoreSettings, statements: type[Database]) -> None:
        self._app = app
        self._statements = statements
        self._spare: dict[str, tuple[float, float]] = {}  # by lane: places, and until when

    def join(self, given: object, is_blocking: bool) -> "Transaction":
        connection = adapt(given)
        if is_blocking and connection.is_async:
            raise TypeError("this connection is async: submit through app.connect() on its loop")
        if self._vendor not in (None, vendor := connection.vendor):
            raise _elsewhere(f"it leads to {vendor}, and the store is {self._vendor}")
        return Transaction(self, connection)

    async def now(self, connection: Connection) -> float:
        return float((await self.read(connection, step("SELECT :now")))[0][0])

    async def submit(self, connection: Connection, job: NewJob) -> None:
        """It never waits for room, as the jobs that fill the lane may need the caller's locks."""
        lane = self._app.lanes[job.lane]
        size = lane.queue_size if job.needs_room and lane.overflow == "reject" else None
        if isinstance(size, int) and not await self._take_a_place(connection, job.lane, size):
            if not await self._finds(connection, job):
                raise QueueFull(f"lane {job.lane!r} has reached its queue_size")
        elif refusal := await self._store(connection, job):
            raise refusal

    def batch_writer(self, connection: Connection) -> SqlBatchWriter:
        async def run(writes: list[Step], read: Step, words: list[str]) -> Rows:
            for writing in writes:
                await self.write(connection, writing, words)
            return await self.read(connection, read)

        now = partial(self.now, connection)
        return SqlBatchWriter(self._app, self._statements, run, now, may_wait=False)

    async def send(self, connection: Connection, send: Send) -> bool:
        return await send.through(partial(self._send, connection), self._statements.dialect)

    async def _send(self, connection: Connection, sending: Step) -> Rows:
        return await self.read(connection, sending)

    @abstractmethod
    async def write(self, connection: Connection, writing: Step, words: list[str]) -> None:
        """A step from `jobs.submitting`, or one statement that has a RETURNING."""

    async def record(self, connection: Connection, handle: str) -> history.Record | None:
        rows = await self.read(connection, step(history.RECORD, handle=handle))
        return history.Record.of(rows[0]) if rows else None

    @abstractmethod
    async def read(self, connection: Connection, reading: Step) -> Rows: ...

    async def _insert(self, connection: Connection, submitting: Step) -> Rows:
        return await self.read(connection, submitting)

    async def _store(self, connection: Connection, job: NewJob) -> JobNotFound | None:
        async def run(steps: list[Step]) -> list[Rows]:
            inserted = await self._insert(connection, steps[0])
            return [inserted, *[await self.read(connection, each) for each in steps[1:]]]

        return await jobs.store_with(run, self._statements, [job])

    async def _finds(self, connection: Connection, job: NewJob) -> bool:
        reads = duplicates.finding([job])
        return duplicates.is_found(job, [await self.read(connection, each) for each in reads])

    async def _take_a_place(self, connection: Connection, lane: str, size: int) -> bool:
        """One count is good for a tenth of the lane's size."""
        places, until = self._spare.get(lane, (0, 0))
        if places < 1 or time.monotonic() > until:
            taken = await self._count(connection, jobs.counting(self._statements, lane, size))
            places, until = min(size - taken, max(size / 10, 1)), time.monotonic() + FRESH_FOR
        self._spare[lane] = places - 1, until
        return places >= 1

    async def _count(self, connection: Connection, counting: Step) -> int:
        return int((await self.read(connection, counting))[0][0])


class Transaction(NamedTuple):
    """A `Destination` on one caller's connection."""

    transactions: Transactions
    connection: Connection
    size_limit: int = jobs.SIZE_LIMIT

    async def now(self) -> float:
        return await self.transactions.now(self.connection)

    async def submit(self, job: NewJob) -> None:
        await self.transactions.submit(self.connection, job)

    async def save_schedule(self, schedule: StoredSchedule) -> None:
        await self.transactions.write(self.connection, schedules.saving(schedule), [SCHEDULES])

    async def remove_schedule(self, schedule_id: str) -> bool:
        transactions, connection = self.transactions, self.connection
        await transactions.write(connection, schedules.touching(schedule_id), [])
        rows = await transactions.read(connection, schedules.finding(schedule_id))
        await transactions.write(connection, schedules.removing(schedule_id), [])
        return bool(rows)

    def batch_writer(self) -> SqlBatchWriter:
        return self.transactions.batch_writer(self.connection)

    async def send(self, handle: str, name: str, value: bytes) -> bool:
        send = Send(handle, name, value, format.new_handle())
        return await self.transactions.send(self.connection, send)


class Home(Protocol):
    """Where our own connection has found the tables."""

    schema: str
    server: str  # the value of `SERVER`

    async def identify_again(self) -> None: ...


class OnPostgres(Transactions):
    """With no `home`, the store is wherever the connection leads."""

    _vendor = "postgresql"

    def __init__(self, app: StoreSettings, statements: type[Database], home: Home | None) -> None:
        super().__init__(app, statements)
        self._home = home

    async def read(self, connection: Connection, reading: Step) -> Rows:
        sql = _for_postgres(reading.sql, self._home.schema if self._home else None)
        try:
            return await connection.execute(sql, {"app": self._app.name, **reading.parameters})
        except Exception as error:
            if _state_of(error) not in _NO_TABLES:
                raise
            if self._home is None:
                raise BrokerError(_NOT_MIGRATED) from error
            raise _elsewhere("it finds none of the store's tables") from error

    async def write(self, connection: Connection, writing: Step, words: list[str]) -> None:
        if "jobs" in writing.parameters:
            await self._insert(connection, writing)
        else:
            await self._at_home(connection, "0", {})
            await self.read(connection, writing)

    async def _insert(self, connection: Connection, submitting: Step) -> Rows:
        return await self._at_home(connection, _SUBMIT, submitting.parameters)

    async def _send(self, connection: Connection, sending: Step) -> Rows:
        return await self._at_home(connection, f"({sending.sql})", sending.parameters)

    async def _at_home(self, connection: Connection, value: str, given: Mapping[str, Any]) -> Rows:
        """Select that value, but raise if this is not the store's database."""
        if (home := self._home) is None:
            return await self.read(connection, Step(f"SELECT {value}", given))
        sql = f"SELECT CASE WHEN {SERVER} = :server THEN {value} END"
        for is_last_try in False, True:
            rows = await self.read(connection, step(sql, server=home.server, **given))
            if rows[0][0] is not None:
                return rows
            if not is_last_try:  # the server may have been restarted, or have failed over
                await home.identify_again()
        raise _elsewhere("it leads to another server, or has another name")


class OnSqlite(Transactions):
    """With no `path`, the store is wherever the connection leads."""

    _vendor = "sqlite"

    def __init__(self, app: StoreSettings, path: Path | None) -> None:
        super().__init__(app, SqliteFile)
        self._path = None if path is None else os.path.realpath(path)

    async def now(self, connection: Connection) -> float:
        return time.time()

    async def read(self, connection: Connection, reading: Step) -> Rows:
        given, rows = {"app": self._app.name, "now": time.time(), **reading.parameters}, []
        for sql in statements_in(reading.sql):
            rows += await connection.execute(sql, given)
        return rows

    async def submit(self, connection: Connection, job: NewJob) -> None:
        await self._with_tables(connection, partial(super().submit, connection, job))

    async def write(self, connection: Connection, writing: Step, words: list[str]) -> None:
        await self._with_tables(connection, partial(self._insert, connection, writing))

    async def _send(self, connection: Connection, sending: Step) -> Rows:
        return await self._with_tables(connection, partial(self.read, connection, sending))

    async def _with_tables(self, connection: Connection, work: Callable[[], Awaitable[T]]) -> T:
        if self._path is not None:
            (_, _, file), *_ = await connection.execute("PRAGMA database_list", {})
            if file != self._path and not _is_same_file(file, self._path):
                raise _elsewhere(f"it has {file or 'memory'!r} open, not {self._path!r}")
        try:
            return await work()
        except Exception as error:
            if not re.search(
                "no such table: asyncpool_|asyncpool_jobs has no column|no such column", str(error)
            ):
                raise
        if self._path is not None:
            await self._create_tables(connection)
        if not await self.read(connection, step(_HAS_PRESENT_TABLES)):
            raise BrokerError(_NOT_MIGRATED)
        return await work()

    async def _create_tables(self, connection: Connection) -> None:
        """Here, since any other connection would wait for this transaction."""

        async def create() -> Rows:
            first, *rest = schema.statements("sqlite", 0)
            try:
                await connection.execute(first, {})
            except Exception as error:
                # No rollback: on a connection that last saw the file empty, that empties it again.
                if "already exists" in str(error):
                    return []
                raise
            for sql in rest:
                await connection.execute(sql, {})
            return []

        await self._atomically(connection, create)

    async def _insert(self, connection: Connection, submitting: Step) -> Rows:
        if len(statements_in(submitting.sql)) == 1:
            return await self.read(connection, submitting)
        await connection.execute(_BEGIN_WRITING, {})  # sqlite3 begins nothing for a savepoint
        return await self._atomically(connection, partial(self.read, connection, submitting))

    async def _count(self, connection: Connection, counting: Step) -> int:
        await connection.execute(_BEGIN_WRITING, {})  # one that has read cannot wait to write
        return await super()._count(connection, counting)

    async def _atomically(
        self, connection: Connection, work: Callable[[], Awaitable[Rows]]
    ) -> Rows:
        await connection.execute("SAVEPOINT asyncpool", {})
        try:
            rows = await work()
        except BaseException:
            with suppress(Exception):  # the whole transaction is gone
                await connection.execute("ROLLBACK TO asyncpool", {})
                await connection.execute("RELEASE asyncpool", {})
            raise
        await connection.execute("RELEASE asyncpool", {})
        return rows


@dataclass(eq=False)
class _Uncommitted:
    handle: str
    name: str | None
    store: Callable[[], None]

    def __call__(self) -> None:
        self.store()


class OnMemory(Transactions):
    """The connection may lead anywhere. The job is stored once that commits."""

    _vendor = None

    def __init__(self, app: StoreSettings, database: InMemory) -> None:
        super().__init__(app, InMemory)
        self._database = database
        # By handle, unique value, or a message's handle and name. A rollback drops the callback,
        # and so its entries here.
        self._uncommitted: WeakValueDictionary[object, _Uncommitted] = WeakValueDictionary()

    async def read(self, connection: Connection, reading: Step) -> Rows:
        return self._database.run_now([reading])[0]

    async def write(self, connection: Connection, writing: Step, words: list[str]) -> None:
        await connection.on_commit(partial(self._run, [writing], words))

    async def send(self, connection: Connection, send: Send) -> bool:
        """It answers as things stand."""
        place, rows = (send.handle, send.name), await self.read(connection, send.looking())
        is_its_own = send.handle in self._uncommitted and rows == [("missing",)]
        if place in self._uncommitted or not (is_its_own or outcome_in(rows) == "free"):
            return False
        store = partial(self._run, [send.sending("sqlite")], [MESSAGE + send.handle])
        self._uncommitted[place] = uncommitted = _Uncommitted(send.handle, None, store)
        await connection.on_commit(uncommitted)
        return True

    async def _store(self, connection: Connection, job: NewJob) -> JobNotFound | None:
        needed = [each for each in job.after if each not in self._uncommitted]
        if missing := [each for each in needed if await self.record(connection, each) is None]:
            return jobs.not_found(len(missing))
        steps = [*duplicates.freeing([job]), jobs.submitting(InMemory, [job])]
        steps += duplicates.finding([job], InMemory)
        store = partial(self._run, steps, [DEPENDENCIES, *jobs.work_in([job.lane])])
        names = [job.handle, job.unique] if job.unique else [job.handle]
        first = next(filter(None, map(self._uncommitted.get, names)), None)
        if not await self._finds(connection, job) and first is not None:  # as things stand
            job.handle, job.name, job.is_new = first.handle, first.name, False
        uncommitted = _Uncommitted(job.handle, job.name, store)
        if job.is_new:
            self._uncommitted.update(dict.fromkeys(names, uncommitted))
        await connection.on_commit(uncommitted)
        return None

    def _run(self, steps: list[Step], words: list[str]) -> None:
        with suppress(BrokerError):  # it is closed, and has lost all its jobs
            self._database.run_now(steps, words)


def transactions_in(app: StoreSettings, database: Database) -> Transactions:
    if isinstance(database, InMemory):
        return OnMemory(app, database)
    if isinstance(database, SqliteFile):
        return OnSqlite(app, database.path)
    return OnPostgres(app, type(database), cast(Home, database))


@lru_cache(256)
def _for_postgres(sql: str, schema: str | None) -> str:
    """The caller's search_path may lead elsewhere."""
    sql = sql.replace(":now", NOW["postgres"])
    return re.sub(r"\basyncpool_", lambda name: f"{schema}.{name[0]}", sql) if schema else sql


def _state_of(error: BaseException | None) -> object:
    """The SQLSTATE of a driver's error, which an ORM may have wrapped."""
    if error is None:
        return None
    state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    return state or _state_of(error.__cause__)


def _is_same_file(one: str, other: str) -> bool:
    return os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other)


def _elsewhere(why: str) -> ValueError:
    return ValueError(f"connection is to another database than the store: {why}")
