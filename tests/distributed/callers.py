"""Each kind of connection that a caller may pass, behind one face for the tests of transactions."""

import sqlite3
import uuid
from contextlib import asynccontextmanager, contextmanager
from inspect import isawaitable
from urllib.parse import urlsplit

import asyncpg
import django.conf
import psycopg
import psycopg2.extras
import sqlalchemy
from django import db
from psycopg.rows import dict_row
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_async


async def done(value):
    return await value if isawaitable(value) else value


class Caller:
    """`atomic()` is a transaction, or a savepoint inside one, in the library's own way."""

    def __init__(self, connection, atomic, execute, is_async=False):
        self.connection, self.is_async = connection, is_async
        self._atomic, self._execute, self._depth = atomic, execute, 0

    @asynccontextmanager
    async def atomic(self):
        manager, self._depth = self._atomic(self._depth > 0), self._depth + 1
        try:
            if self.is_async:
                async with manager:
                    yield
            else:
                with manager:
                    yield
        finally:
            self._depth -= 1

    async def execute(self, sql):
        await done(self._execute(sql))


def plain(connection, execute):
    """For a driver that knows no savepoints."""

    @contextmanager
    def atomic(is_nested):
        if not is_nested:
            with connection:
                yield
            return
        execute("SAVEPOINT mine")
        try:
            yield
        except BaseException:
            execute("ROLLBACK TO mine")
            raise
        finally:
            execute("RELEASE mine")

    return Caller(connection, atomic, execute)


@asynccontextmanager
async def on_sqlite3(url):
    connection = sqlite3.connect(url.removeprefix("sqlite:///"))
    connection.row_factory = lambda cursor, row: {"row": row}
    yield plain(connection, connection.execute)
    connection.close()


@asynccontextmanager
async def on_psycopg2(url):
    connection = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
    yield plain(connection, lambda sql: connection.cursor().execute(sql))
    connection.close()


@asynccontextmanager
async def on_psycopg(url):
    with psycopg.connect(url, row_factory=dict_row, prepare_threshold=None) as connection:
        yield Caller(connection, lambda _: connection.transaction(), connection.execute)


@asynccontextmanager
async def on_async_psycopg(url):
    options = {"row_factory": dict_row, "prepare_threshold": None}
    async with await psycopg.AsyncConnection.connect(url, **options) as connection:
        yield Caller(connection, lambda _: connection.transaction(), connection.execute, True)


@asynccontextmanager
async def on_asyncpg(url):
    connection = await asyncpg.connect(url, statement_cache_size=0)
    yield Caller(connection, lambda _: connection.transaction(), connection.execute, True)
    await connection.close()


def through_sqlalchemy(given, is_async=False):
    return Caller(
        given,
        lambda is_nested: given.begin_nested() if is_nested else given.begin(),
        lambda sql: given.execute(sqlalchemy.text(sql)),
        is_async,
    )


def engine_for(url, driver):
    """It uses no named prepared statement twice, as a pooler demands."""
    options = {
        "psycopg": {"prepare_threshold": None},
        "asyncpg": {
            "statement_cache_size": 0,
            "prepared_statement_cache_size": 0,
            "prepared_statement_name_func": lambda: uuid.uuid4().hex,
        },
    }
    return {
        "url": url.replace("://", f"+{driver}://"),
        "connect_args": options.get(driver, {}),
        "poolclass": sqlalchemy.NullPool,
    }


def sync_engine(url, driver):
    return sqlalchemy.create_engine(**engine_for(url, "pysqlite" if "sqlite" in url else driver))


def async_engine(url, driver):
    driver = "aiosqlite" if "sqlite" in url else driver
    return sqlalchemy_async.create_async_engine(**engine_for(url, driver))


@asynccontextmanager
async def on_session(url):
    scoped = orm.scoped_session(orm.sessionmaker(sync_engine(url, "psycopg2")))
    yield through_sqlalchemy(scoped)
    scoped.remove()


@asynccontextmanager
async def on_connection(url):
    with sync_engine(url, "psycopg").connect() as connection:
        yield through_sqlalchemy(connection)


@asynccontextmanager
async def on_async_session(url):
    async with sqlalchemy_async.AsyncSession(async_engine(url, "asyncpg")) as session:
        yield through_sqlalchemy(session, True)


@asynccontextmanager
async def on_async_connection(url):
    async with async_engine(url, "psycopg").connect() as connection:
        yield through_sqlalchemy(connection, True)


@asynccontextmanager
async def on_django(url):
    """Django is not set up, or every worker in this process would treat its tasks as requests."""
    if not django.conf.settings.configured:
        django.conf.settings.configure()
    if url.startswith("sqlite"):
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": url.removeprefix("sqlite:///")}
    else:
        parts = urlsplit(url)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.path[1:]}
        database |= {"USER": parts.username, "HOST": parts.hostname, "PORT": parts.port}
    db.connections["default"] = db.ConnectionHandler({"default": database})["default"]
    atomic = db.transaction.atomic
    yield Caller(db.connection, lambda _: atomic(), lambda sql: db.connection.cursor().execute(sql))
    db.connection.close()


ORMS = [on_session, on_connection, on_async_session, on_async_connection, on_django]
POSTGRES_DRIVERS = [on_psycopg, on_async_psycopg, on_psycopg2, on_asyncpg]
