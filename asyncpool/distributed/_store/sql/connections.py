"""One face for the connections and sessions that callers pass as `connection=`.

They are known by the names of their classes, so no library is imported unless it is in use.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import lru_cache
from importlib import import_module
from typing import Any, Final, TypeVar
from weakref import WeakKeyDictionary

from asyncpool.distributed._store.sql.database import Rows

T = TypeVar("T")

_PARAMETER: Final = re.compile(r"(?<![:\w]):(\w+)")


class Connection(ABC):
    """A caller's connection. Its errors are the library's own, as they end the transaction."""

    is_async = False  # otherwise its methods never suspend

    def __init__(self, given: Any) -> None:
        self._given = given

    @property
    @abstractmethod
    def vendor(self) -> str:
        """Such as "postgresql" or "sqlite"."""

    @abstractmethod
    async def execute(self, sql: str, parameters: Mapping[str, Any]) -> Rows:
        """One statement, with `:name` parameters."""

    async def on_commit(self, callback: Callable[[], None]) -> None:
        """Call it if what is written now is committed."""
        raise TypeError(
            "memory:// cannot tell when a driver's connection commits: "
            "pass SQLAlchemy's or Django's, or test on a real store"
        )


class _Sqlite3(Connection):
    vendor = "sqlite"

    async def execute(self, sql: str, parameters: Mapping[str, Any]) -> Rows:
        with closing(self._given.cursor()) as cursor:
            cursor.row_factory = None
            return list(cursor.execute(sql, parameters))


class _Psycopg(Connection):
    vendor = "postgresql"

    async def execute(self, sql: str, parameters: Mapping[str, Any]) -> Rows:
        from psycopg import Cursor, rows

        with Cursor(self._given, row_factory=rows.tuple_row) as cursor:
            return cursor.execute(_with_percents(sql), parameters).fetchall()


class _AsyncPsycopg(Connection):
    vendor, is_async = "postgresql", True

    async def execute(self, sql: str, parameters: Mapping[str, Any]) -> Rows:
        from psycopg import AsyncCursor, rows

        async with AsyncCursor(self._given, row_factory=rows.tuple_row) as cursor:
            return await (await cursor.execute(_with_percents(sql), parameters)).fetchall()


class _Psycopg2(Connection):
    vendor = "postgresql"

    async def execute(self, sql: str, parameters: Mapping[str, Any]) -> Rows:
        plain = import_module("psycopg2.extensions").cursor
        return _execute(self._given.cursor(cursor_factory=plain), sql, parameters)


class _Asyncpg(Connection):
    vendor, is_async = "postgresql", True

    async def execute(self, sql: str, parameters: Mapping[str, Any]) -> Rows:
        if not self._given.is_in_transaction():
            raise RuntimeError(
                "this asyncpg connection is in no transaction, so the job would outlive a "
                "rollback: begin one, or pass the ORM's own session or connection"
            )
        numbered, names = _with_numbers(sql)
        return list(await self._given.fetch(numbered, *(parameters[name] for name in names)))


class _Django(Connection):
    @property
    def vendor(self) -> str:
        return str(self._given.vendor)

    async def execute(self, sql: str, parameters: Mapping[str, Any]) -> Rows:
        return _execute(self._given.cursor(), sql, parameters)

    async def on_commit(self, callback: Callable[[], None]) -> None:
        self._given.validate_no_broken_transaction()
        self._given.on_commit(callback)


class _SqlAlchemy(Connection):
    """A session or a connection, of either kind."""

    def __init__(self, given: Any) -> None:
        super().__init__(given() if callable(given) else given)  # a scoped session gives its own
        self.is_async = hasattr(self._given, "run_sync")
        self._is_session = hasattr(self._given, "get_bind")

    @property
    def vendor(self) -> str:
        return str((self._given.get_bind() if self._is_session else self._given).dialect.name)

    async def execute(self, sql: str, parameters: Mapping[str, Any]) -> Rows:
        def execute(connection: Any) -> Rows:
            result = connection.execute(_as_text(sql), parameters)
            return list(result) if result.returns_rows else []

        return await self._call(execute)

    async def on_commit(self, callback: Callable[[], None]) -> None:
        await self._call(lambda connection: _Commits.add(connection, callback))

    async def _call(self, work: Callable[[Any], T]) -> T:
        def call(given: Any) -> T:
            return work(given.connection() if self._is_session else given)

        result: T = await self._given.run_sync(call) if self.is_async else call(self._given)
        return result


class _Commits:
    """What waits for one SQLAlchemy connection to commit, in a list for each savepoint."""

    _of: Final[WeakKeyDictionary[Any, "_Commits"]] = WeakKeyDictionary()

    def __init__(self, connection: Any) -> None:
        self._levels: list[list[Callable[[], None]]] = [[]]
        for name in "commit", "rollback", "savepoint", "release_savepoint", "rollback_savepoint":
            import_module("sqlalchemy.event").listen(connection, name, getattr(self, f"_{name}"))

    @classmethod
    def add(cls, connection: Any, callback: Callable[[], None]) -> None:
        if connection._is_autocommit_isolation():  # noqa: SLF001
            return callback()
        connection.exec_driver_sql("SELECT 1")  # which begins a transaction, or finds it failed
        if connection not in cls._of:
            cls._of[connection] = cls(connection)
        cls._of[connection]._levels[-1].append(callback)  # noqa: SLF001

    def _commit(self, connection: Any) -> None:
        """The event comes just before the commit, so we make that here."""
        levels, self._levels, dialect = self._levels, [[]], connection.dialect
        try:
            with closing(connection.connection.cursor()) as cursor:
                cursor.execute("SELECT 1")
        except dialect.loaded_dbapi.Error:
            return  # the transaction has failed, so its commit is a rollback
        try:
            dialect.do_commit(connection.connection)
        except dialect.loaded_dbapi.Error as error:
            as_usual = import_module("sqlalchemy.exc").DBAPIError.instance
            raise as_usual(
                None, None, error, dialect.loaded_dbapi.Error, dialect=dialect
            ) from error
        for callback in (callback for level in levels for callback in level):
            callback()

    def _rollback(self, _: Any) -> None:
        self._levels = [[]]

    def _savepoint(self, *_: Any) -> None:
        self._levels.append([])

    def _release_savepoint(self, *_: Any) -> None:
        self._levels[-2:] = [[callback for level in self._levels[-2:] for callback in level]]

    def _rollback_savepoint(self, *_: Any) -> None:
        self._levels = self._levels[:-1] or [[]]


_ADAPTERS: Final[dict[str, type[Connection]]] = {
    "sqlite3.Connection": _Sqlite3,
    "psycopg.Connection": _Psycopg,
    "psycopg.AsyncConnection": _AsyncPsycopg,
    "psycopg2.connection": _Psycopg2,
    "asyncpg.Connection": _Asyncpg,
    "asyncpg.PoolConnectionProxy": _Asyncpg,
    "django.BaseDatabaseWrapper": _Django,
    "django.ConnectionProxy": _Django,
    "sqlalchemy.Connection": _SqlAlchemy,
    "sqlalchemy.AsyncConnection": _SqlAlchemy,
    "sqlalchemy.Session": _SqlAlchemy,
    "sqlalchemy.AsyncSession": _SqlAlchemy,
    "sqlalchemy.scoped_session": _SqlAlchemy,
    "sqlalchemy.async_scoped_session": _SqlAlchemy,
}


def adapt(given: object) -> Connection:
    for kind in given.__class__.__mro__:  # which a tracing proxy passes on, unlike type()
        if adapter := _ADAPTERS.get(f"{kind.__module__.partition('.')[0]}.{kind.__name__}"):
            return adapter(given)
    raise TypeError(
        "connection must be a session or a connection of SQLAlchemy, or a connection of Django, "
        f"psycopg, asyncpg or sqlite3, not {type(given).__name__}"
    )


def _execute(cursor: Any, sql: str, parameters: Mapping[str, Any]) -> Rows:
    with cursor:
        cursor.execute(_with_percents(sql), parameters)
        return list(cursor.fetchall()) if cursor.description else []


@lru_cache(256)
def _with_percents(sql: str) -> Any:
    return _PARAMETER.sub(r"%(\1)s", sql.replace("%", "%%"))


@lru_cache(256)
def _with_numbers(sql: str) -> tuple[str, list[str]]:
    names = list(dict.fromkeys(_PARAMETER.findall(sql)))
    return _PARAMETER.sub(lambda found: f"${names.index(found[1]) + 1}", sql), names


@lru_cache(256)
def _as_text(sql: str) -> Any:
    return import_module("sqlalchemy").text(sql)
