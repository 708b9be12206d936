"""What the store needs from SQLite or PostgreSQL.

Statements are plain SQL with `:name` parameters. A list stands for its items, as in `IN (:ids)`.
The database fills in `:app` and `:now`. Each call of `run` is one round trip, so no lock is held
while a client thinks.
"""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Final, Literal, NamedTuple, TypeAlias

from asyncpool.distributed._store.retries import PATIENCE, RETRY_EVERY, Retrier, TransientError
from asyncpool.distributed.errors import BrokerError, Disconnected

Dialect: TypeAlias = Literal["sqlite", "postgres"]
Rows: TypeAlias = list[Any]

NOW: Final = {
    "postgres": "date_part('epoch', statement_timestamp())",
    "sqlite": "((julianday('now') - 2440587.5) * 86400)",
}
HAS_TABLES: Final = {
    "postgres": "SELECT 1 WHERE to_regclass('asyncpool_schema') IS NOT NULL",
    "sqlite": "SELECT 1 FROM sqlite_master WHERE name = 'asyncpool_schema'",
}
# Tells one database of one running PostgreSQL from any other, copies included.
SERVER: Final = """
concat(current_database(), ' ',
    CAST(date_part('epoch', pg_postmaster_start_time()) * 1e6 AS bigint))
"""
# Tables that the connection can see are used, even if new ones would go elsewhere.
OUR_SCHEMA: Final = """coalesce(
    (SELECT CAST(CAST(relnamespace AS regnamespace) AS text) FROM pg_class
        WHERE oid = to_regclass('asyncpool_schema')),
    quote_ident(current_schema()))"""
# Seconds between looks for what no notification tells of, such as a job in a caller's transaction.
POLL_EVERY: Final = 0.4

# A notification is words: one of these, and then a lane's token or a job's handle where it says so.
WORK: Final = "w"  # in that lane, or with none in any
ENDED: Final = "e"  # that job
CANCELLED: Final = "c"  # some job that was running
DEPENDENCIES: Final = "d"
SCHEDULES: Final = "s"
BATCHES: Final = "b"
MESSAGE: Final = "m"  # for that job
MISSED: Final = "?"  # any may have been missed


class Step(NamedTuple):
    """Statements with semicolons between them. It gives the rows of them all."""

    sql: str
    parameters: Mapping[str, Any]


def step(sql: str, /, **parameters: Any) -> Step:
    return Step(sql, parameters)


def stored_name(name: str) -> str:
    """Of a step or a message."""
    return json.dumps(name)


@cache
def statements_in(sql: str) -> list[str]:
    return [statement for statement in sql.split(";") if statement.strip()]


class Request(NamedTuple):
    writes: Sequence[Step] = ()  # in one transaction
    reads: Sequence[Step] = ()  # which see the writes, and may be large, as they hold no lock
    notify: Iterable[str] = ()
    is_repeatable: bool = True  # if it is not known whether it took effect
    is_urgent: bool = False  # so that it waits for no other
    gives_way: bool = False  # to a caller's transaction, rather than hold up others behind it
    is_slow: bool = False  # it reads whole lanes, and has a longer time limit
    is_large: bool = False  # so has the sending of its rows, for as long as they keep coming


class MaybeDone(TransientError):
    """The request was sent, and may have taken effect."""


class LockTimeout(MaybeDone):
    """Another transaction has a row that it needs."""


class GaveWay(BrokerError):
    """The same, for a request that `gives_way`. It has done nothing."""


class BadValue(BrokerError):
    """The database cannot hold one of the request's values."""


class NotAllowed(BrokerError):
    """The user lacks a privilege."""


class Database(ABC):
    dialect: Dialect
    poll_every = POLL_EVERY
    clock_lag = 0.0  # seconds by which `now` may be behind
    is_near = False  # it works beside this process, and a round trip costs little
    is_notified = True  # by other processes, at present
    queues_notices = False  # for `on_failure`

    # The statements that differ between the databases. `postgres_functions.sql` explains them.
    complete: str
    claim: str
    candidates: str
    take: str
    debounce: str
    giving_way = ""
    notify: str
    handles_in_json: str  # a table of the keys and values in `:handles`
    for_update = skip_locked = ""
    most_jobs: str  # an expression that is quick, and at least the number of ready and running jobs

    def __init__(self, name: str, app: str, pause: float = RETRY_EVERY) -> None:
        self.name = name
        # Our own notifications are delivered here, with no round trip.
        self._constants = {"app": app, "origin": os.urandom(8).hex()}
        self._listeners: list[Callable[[Sequence[str]], None]] = []
        self._retrier = Retrier(name, pause)
        self._is_closed = False

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def now(self) -> float: ...

    @abstractmethod
    async def run_script(self, script: str) -> None:
        """Run SQL that has a transaction of its own, with no time limit."""

    @staticmethod
    @abstractmethod
    def submit(
        has_ids: bool, has_keys: bool, has_after: bool, has_batch: bool, is_plain: bool
    ) -> str:
        """The statements that store such jobs. Plain ones have neither `key_order` nor `unique`."""

    @staticmethod
    @abstractmethod
    def in_json(record: bytes) -> bytes | str:
        """A stored record, in the form that its statements take inside JSON."""

    async def close(self) -> None:
        self._is_closed = True
        await self._close()

    def check_open(self) -> None:
        if self._is_closed:
            raise Disconnected(f"the connection to {self.name} is closed")

    async def read(self, sql: str, /, **parameters: Any) -> Rows:
        return (await self.run(Request(reads=[Step(sql, parameters)])))[0]

    async def write(self, sql: str, /, **parameters: Any) -> Rows:
        return (await self.run(Request([Step(sql, parameters)])))[0]

    async def run(self, request: Request, patience: float = PATIENCE) -> list[Rows]:
        """The rows of each of the request's writes, and then of each of its reads."""
        words, count = list(request.notify), len(request.writes)
        first = [step(self.giving_way)] if request.gives_way and self.giving_way else []
        notes = [step(self.notify, word=word) for word in words] if self.notify else []
        if first or notes:
            request = request._replace(writes=[*first, *request.writes, *notes])

        async def attempt() -> list[Rows]:
            self.check_open()
            try:
                return await self._run(request)
            except MaybeDone as error:
                if request.gives_way and isinstance(error, LockTimeout):
                    raise GaveWay("an open transaction has the same id, value or message") from None
                if request.is_repeatable:
                    raise
                raise BrokerError(f"a request to {self.name} failed: {error}") from None

        answers = await self._retrier.with_retries(attempt, patience)
        del answers[len(first) + count : len(request.writes)], answers[: len(first)]
        if words:
            self.tell(words)
        return answers

    def listen(self, listener: Callable[[Sequence[str]], None]) -> None:
        self.check_open()
        self._listeners.append(listener)
        if len(self._listeners) == 1:
            self._follow_others()

    def tell(self, words: Sequence[str]) -> None:
        """Notify the listeners in this process."""
        for listener in self._listeners:
            listener(words)

    def _hear(self, text: str) -> None:
        origin, *words = text.split(" ")
        if origin != self._constants["origin"]:
            self.tell(words)

    @abstractmethod
    async def _run(self, request: Request) -> list[Rows]:
        """One try. Raises `TransientError` if another is worth making."""

    @abstractmethod
    def _follow_others(self) -> None:
        """From now on, pass other processes' notifications to `_hear`."""

    @abstractmethod
    async def _close(self) -> None: ...
