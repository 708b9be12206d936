"""What the store needs from SQLite or PostgreSQL.

Statements are written once, with these parts filled in for each database:

:name                  a parameter; `:app` and `:now` need no value
IN {names}             a parameter that is a list of text
{rows: a text, b ...}  a table `batch` with these columns, from a parameter that is a list of tuples
{skip locked}          at the end of a SELECT, takes only the rows that no other transaction has
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from math import inf
from typing import Any, Final, Literal, TypeVar

from asyncpool.distributed._store.retries import PATIENCE, RETRY_EVERY, Retrier
from asyncpool.distributed.errors import BrokerError

T = TypeVar("T")

LIST: Final = re.compile(r"IN \{(\w+)\}")
BATCH: Final = re.compile(r"\{(\w+): ([^}]+)\}")
SKIP_LOCKED: Final = "{skip locked}"

# News is words: one of these, and then a lane's token or a job's handle where it says so.
WORK: Final = "w"  # in that lane
ENDED: Final = "e"  # that job
CALLED_OFF: Final = "c"
LINKS: Final = "l"
MISSED: Final = "?"  # any news may have been missed


def columns_of(declared: str) -> list[tuple[str, str]]:
    return [(name, kind) for name, kind in map(str.split, declared.split(","))]


class Transaction(ABC):
    dialect: Literal["sqlite", "postgres"]

    def __init__(self) -> None:
        self.news: dict[str, None] = {}

    @abstractmethod
    async def rows(self, statement: str, /, **parameters: Any) -> Sequence[Any]: ...

    @abstractmethod
    async def lock(self, name: str) -> None:
        """Until this transaction ends. The statements that follow see all that came before."""

    def announce(self, kind: str, subjects: Iterable[str] = ("",)) -> None:
        """To every process of the app, once this is committed."""
        self.news |= dict.fromkeys([kind + subject for subject in subjects])


# It may run more than once, and in another thread. So it awaits nothing but its transaction.
Work = Callable[[Transaction], Awaitable[T]]
Mode = Literal["read", "write", "urgent"]


class Database(ABC):
    takes_connections = False  # in `write_within`
    poll_every = 1.0  # seconds between looks for what no news has told of

    def __init__(self, name: str, pause: float = RETRY_EVERY) -> None:
        self.name = name
        self._origin = os.urandom(8).hex()  # our own news is told here, with no round trip
        self._listeners: list[Callable[[Sequence[str]], None]] = []
        self._retrier = Retrier(name, pause)
        self._is_closed = False

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def now(self) -> float: ...

    async def close(self) -> None:
        self._is_closed = True
        await self._close()

    def check_open(self) -> None:
        if self._is_closed:
            raise BrokerError(f"the connection to {self.name} is closed")

    async def read(self, work: Work[T], patience: float = PATIENCE) -> T:
        return await self._retrier.with_retries(lambda: self._try(work, "read"), patience)

    async def write(self, work: Work[T], patience: float = PATIENCE) -> T:
        return await self._retrier.with_retries(lambda: self._try(work, "write"), patience)

    async def write_urgently(self, statement: str, /, **parameters: Any) -> Sequence[Any]:
        """It waits for no other and needs few turns of the loop, so it gets through a busy one.

        One at a time. It is tried until it succeeds.
        """
        return await self._retrier.with_retries(
            lambda: self._try(lambda tx: tx.rows(statement, **parameters), "urgent"), inf
        )

    async def write_within(self, connection: Any, work: Work[T]) -> T:
        """In a transaction of the caller's."""
        raise NotImplementedError

    def listen(self, listener: Callable[[Sequence[str]], None]) -> None:
        self.check_open()
        self._listeners.append(listener)
        if len(self._listeners) == 1:
            self._follow_others()

    async def _try(self, work: Work[T], mode: Mode) -> T:
        self.check_open()
        value, news = await self._transact(work, mode)
        if news:
            self._tell(list(news))
        return value

    def _tell(self, news: Sequence[str]) -> None:
        for listener in self._listeners:
            listener(news)

    def _hear(self, text: str) -> None:
        origin, *news = text.split(" ")
        if origin != self._origin:
            self._tell(news)

    @abstractmethod
    async def _transact(self, work: Work[T], mode: Mode) -> tuple[T, Iterable[str]]:
        """One try, which returns its news too."""

    @abstractmethod
    def _follow_others(self) -> None:
        """From now on, pass other processes' news to `_hear`."""

    @abstractmethod
    async def _close(self) -> None: ...
