"""`connection=`: a job exists if and only if its caller's transaction commits."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, suppress

import psycopg
import pytest
import sqlalchemy
from sqlalchemy import orm

from asyncpool import Lane, QueueFull
from asyncpool.distributed import JobNotFound
from tests.distributed import callers
from tests.distributed.callers import ORMS, POSTGRES_DRIVERS, done, on_sqlite3
from tests.distributed.conftest import sql, until
from tests.distributed.test_control import Shop
from tests.helpers import script
from tests.rig.pgbouncer import PgBouncer

pytestmark = [
    pytest.mark.one_real_loop,
    pytest.mark.filterwarnings("ignore:Accessing the database during app initialization"),
]

LANES = {
    "default": Lane(key_limit=1),
    "waits": Lane(queue_size=1),
    "rejects": Lane(queue_size=2, overflow="reject"),
}
TABLE = [
    *((store, x) for store in ("postgres", "pgbouncer") for x in ORMS + POSTGRES_DRIVERS),
    *(("sqlite", x) for x in [*ORMS, on_sqlite3]),
    *(("memory", x) for x in ORMS),
]


class Undo(Exception):
    pass


class Scene:
    """A label that begins with "no" is of a job, or a row, that must not exist in the end."""

    def __init__(self, caller, cluster, shop, orders):
        self.atomic, self.caller, self.cluster = caller.atomic, caller, cluster
        self.shop, self.orders, self.jobs = shop, orders, {}

    async def write(self, label):
        await self.caller.execute(f"INSERT INTO {self.orders} VALUES ('{label}')")

    async def submit(self, label, **options):
        options["connection"] = self.caller.connection
        self.jobs[label] = await done(self.cluster.submit(self.shop.mark, label, **options))
        return self.jobs[label]


async def commit_and_rollback(scene):
    async with scene.atomic():
        await scene.write("commit")
        await scene.submit("commit")
        await scene.submit("delayed, and 100% 'text' :too", delay=0.01, expires=500)
    with suppress(Undo):
        async with scene.atomic():
            await scene.write("no commit")
            await scene.submit("no commit")
            raise Undo


async def the_first_statement(scene):
    for options in {}, {"id": "first", "key": 1}, {"lane": "rejects"}:
        with suppress(Undo):
            async with scene.atomic():
                await scene.submit(f"no first {options}", **options)
                raise Undo
    async with scene.atomic():
        await scene.submit("first")


async def savepoints(scene):
    async with scene.atomic():
        await scene.write("savepoints")
        await scene.submit("before")
        with suppress(Undo):
            async with scene.atomic():
                await scene.submit("no savepoint", key=1)
                raise Undo
        async with scene.atomic():
            await scene.submit("released")
    with suppress(Undo):
        async with scene.atomic():
            await scene.write("no savepoints")
            async with scene.atomic():
                await scene.submit("no release", key=1)
            raise Undo


async def ids_keys_and_after(scene):
    async with scene.atomic():
        first = await scene.submit("id", id="same", key="k")
        await scene.submit("after", after=[first], key="k")
        for cause in "nothing", scene.jobs["no commit"]:
            with pytest.raises(JobNotFound):
                await scene.submit("no cause", after=[cause])
    async with scene.atomic():
        assert (await scene.submit("no second id", id="same")).id == "same"
    del scene.jobs["no second id"]


async def full_lanes(scene):
    for number in range(2):
        async with scene.atomic():
            await scene.submit(f"waits {number}", lane="waits")
            await scene.submit(f"rejects {number}", lane="rejects", id=f"rejects {number}")
    async with scene.atomic():
        with pytest.raises(QueueFull):
            await scene.submit("no room", lane="rejects")
        await scene.submit("rejects 0", lane="rejects", id="rejects 0")
        await scene.write("it goes on")


async def a_failed_transaction(scene):
    with pytest.raises(Exception, match=r"(?i)unique|aborted") as caught:
        async with scene.atomic():
            await scene.submit("no survivor")
            try:
                await scene.write("commit")
            except Exception:
                await scene.submit("no later one")  # which only SQLite accepts
                raise
    assert not type(caught.value).__module__.startswith("asyncpool")


async def messages(scene):
    async def send(name, job=None):
        job = job or scene.jobs["commit"]
        return await done(job.send(name, "100% :text", connection=scene.caller.connection))

    with suppress(Undo):
        async with scene.atomic():
            assert await send("a")
            raise Undo
    async with scene.atomic():
        assert [await send("a"), await send("a")] == [True, False]
        assert await send("a", await scene.submit("with a message"))
        with pytest.raises(JobNotFound):
            await send("a", scene.jobs["no commit"])
    for label in "commit", "with a message":
        assert not await done(scene.jobs[label].send("a"))


SCENES = [commit_and_rollback, the_first_statement, savepoints, ids_keys_and_after, full_lanes]
SCENES += [a_failed_transaction, messages]


@pytest.fixture(autouse=True)
def blocking_orm(monkeypatch):
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")


@pytest.mark.parametrize(("store", "connect"), TABLE)
async def test_each_kind_of_connection_on_each_store(store, connect, request):
    url, shop = request.getfixturevalue(f"{store}_url"), Shop(lanes=LANES)
    database = request.getfixturevalue("sqlite_url") if store == "memory" else url
    await sql(database, "CREATE TABLE orders (label text UNIQUE)")
    server, _, schema = database.partition("?search_path=")  # so the caller's path is another
    async with AsyncExitStack() as stack:
        caller = await stack.enter_async_context(connect(server))
        if caller.is_async:
            cluster = await stack.enter_async_context(shop.app.connect(url, workers=5))
        else:
            cluster = stack.enter_context(shop.app.connect_sync(url, workers=5))
        for lane in LANES:
            await done(cluster.pause(lane))
        scene = Scene(caller, cluster, shop, f"{schema or 'main'}.orders")
        for each in SCENES:
            await each(scene)
        for lane in LANES:
            await done(cluster.resume(lane))
        wanted = sorted(label for label in scene.jobs if not label.startswith("no"))
        await until(lambda: len(shop.started) >= len(wanted))
        for label in scene.jobs.keys() - wanted:
            with pytest.raises(JobNotFound):
                await done(scene.jobs[label].status())
    assert (len(wanted), sorted(shop.started)) == (12, wanted)
    rows = await sql(database, "SELECT label FROM orders ORDER BY label")
    assert rows == [("commit",), ("it goes on",), ("savepoints",)]


def in_autocommit(url):
    server = url.partition("?search_path")[0]
    if url.startswith("sqlite"):
        return sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
    return psycopg.connect(server, autocommit=True, prepare_threshold=None)


async def test_in_autocommit_an_idle_worker_gets_the_job_unasked(shared_sql_url):
    shop = Shop()
    async with shop.app.connect(shared_sql_url, workers=1) as cluster:
        await cluster.run(shop.mark, "warm")
        with closing(in_autocommit(shared_sql_url)) as connection:
            for options in {}, {"id": "a", "key": 1}:
                assert await cluster.run(shop.mark, "x", connection=connection, **options) == "x"


async def test_a_commit_notifies_nobody(postgres_url):
    """NOTIFY takes a lock that covers the commit, for the whole server."""
    shop = Shop()
    async with shop.app.connect(postgres_url, workers=1) as cluster:
        await cluster.run(shop.mark, "warm")
        listening = "SELECT query FROM pg_stat_activity WHERE query LIKE 'NOTIFY asyncpool%'"
        with closing(in_autocommit(postgres_url)) as connection:
            for (query,) in await sql(postgres_url, listening):
                connection.execute(f"LISTEN {query.split()[1].rstrip(',')}")
            await cluster.submit(shop.mark, "", delay=500, connection=connection)
            await cluster.submit(shop.mark, "", delay=500)
            heard = list(connection.notifies(timeout=10, stop_after=1))
            assert [each.pid == connection.info.backend_pid for each in heard] == [False]


async def test_another_database_is_refused(shared_postgres, own_postgres, sqlite_url, tmp_path):
    shop = Shop(overflow="reject")
    own_postgres.sql("CREATE DATABASE empty")
    empty = f"{own_postgres.url}?dbname=empty"
    async with shop.app.connect(own_postgres.url):  # which has the same name and tables
        pass
    async with shop.app.connect(shared_postgres.url) as on_server:
        async with shop.app.connect(sqlite_url) as in_file:
            for url in own_postgres.url, empty, f"sqlite:///{tmp_path}/other.db":
                for cluster in on_server, in_file:
                    with closing(in_autocommit(url)) as connection:
                        with pytest.raises(ValueError, match="another database"):
                            await cluster.submit(shop.mark, "", connection=connection)
    assert own_postgres.sql("SELECT count(*) FROM asyncpool_jobs") == "0"


def test_a_restarted_server_is_the_same_database(own_postgres):
    with (shop := Shop()).app.connect_sync(own_postgres.url) as jobs:
        for _ in range(2):
            with closing(in_autocommit(own_postgres.url)) as connection:
                jobs.submit(shop.mark, "", connection=connection)
            own_postgres.stop(), own_postgres.start()
        assert jobs.stats().lanes["default"].ready == 2


def test_once_connected_it_needs_no_second_connection_from_a_pooler(shared_postgres, postgres_url):
    pooler = PgBouncer(shared_postgres, default_pool_size=1)
    url, shop = postgres_url.replace(shared_postgres.url, pooler.url), Shop(overflow="reject")
    try:
        with shop.app.connect_sync(url) as jobs, psycopg.connect(pooler.url) as connection:
            jobs.stats()
            connection.execute("SELECT 1")
            for options in {"delay": 5}, {"id": "a"}, {}:
                jobs.submit(shop.mark, "", connection=connection, **options)
            connection.commit()
            assert jobs.stats().lanes["default"].ready == 2
    finally:
        pooler.remove()


def test_the_first_use_of_a_file_may_be_inside_a_transaction(sqlite_url):
    shop, path = Shop(), sqlite_url.removeprefix("sqlite:///")
    with shop.app.connect_sync(sqlite_url, workers=1) as jobs, closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE orders (label)")
        for end in db.rollback, db.commit:
            db.execute("INSERT INTO orders VALUES (1)")
            job = jobs.submit(shop.mark, end.__name__, connection=db)
            end()
        assert (job.result(30), shop.started) == ("commit", ["commit"])


def test_first_uses_of_a_file_may_race(sqlite_url):
    shop, together = Shop(), threading.Barrier(8)

    def submit(_):
        with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"), timeout=60)) as db, db:
            together.wait()
            jobs.submit(shop.mark, "", connection=db)

    with shop.app.connect_sync(sqlite_url) as jobs, ThreadPoolExecutor(8) as threads:
        list(threads.map(submit, range(8)))
        assert jobs.stats().lanes["default"].ready == 8


async def test_what_is_no_connection_is_refused(sqlite_url):
    shop, engine = Shop(), sqlalchemy.create_engine(sqlite_url)
    async with shop.app.connect() as cluster:
        with pytest.raises(TypeError, match="not Engine"):
            await cluster.submit(shop.mark, "", connection=engine)
        with closing(in_autocommit(sqlite_url)) as connection:
            with pytest.raises(TypeError, match="memory:// cannot tell"):
                await cluster.submit(shop.mark, "", connection=connection)
    async with callers.on_async_session(sqlite_url) as caller:
        with pytest.raises(TypeError, match="is async"):
            shop.app.connect_sync(sqlite_url).submit(shop.mark, "", connection=caller.connection)


def test_in_memory_a_commit_that_fails_stores_nothing(postgres_url):
    server, _, schema = postgres_url.partition("?search_path=")
    shop, engine = Shop(), callers.sync_engine(server, "psycopg")
    with shop.app.connect_sync() as jobs, orm.Session(engine) as session:
        table = f"CREATE TABLE {schema}.t (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)"
        session.execute(sqlalchemy.text(f"{table}; INSERT INTO {schema}.t VALUES (1), (1)"))
        jobs.submit(shop.mark, "lost", connection=session)
        with pytest.raises(sqlalchemy.exc.IntegrityError):
            session.commit()
        session.rollback()
        jobs.submit(shop.mark, "lost too", connection=session)
        with pytest.raises(sqlalchemy.exc.DataError):
            session.execute(sqlalchemy.text("SELECT 1 / 0"))
        session.commit()  # which the server turns into a rollback
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            jobs.submit(shop.mark, "at once", connection=connection)
    assert shop.started == ["at once"]


def test_no_library_is_imported_unless_its_object_is_passed(sqlite_url):
    result = script(
        """
        import sqlite3, sys
        from asyncpool.distributed import App

        app = App("lean")

        @app.task
        async def noop(): ...

        with app.connect_sync(sys.argv[1], workers=1) as jobs:
            connection = sqlite3.connect(sys.argv[1][10:], isolation_level=None)
            jobs.run(noop, connection=connection)
        print({"sqlalchemy", "django", "asgiref", "psycopg", "asyncpg", "gevent"} & {*sys.modules})
        """,
        sqlite_url,
    )
    assert result.stdout == "set()\n", result.stderr


def test_the_synchronous_client_works_under_gevent(shared_url):
    result = script(
        """
        from gevent import monkey; monkey.patch_all()
        import asyncio, sys, gevent.pool
        from asyncpool.distributed import App

        app = App("green")

        @app.task
        async def echo(number): return number

        def request(number):
            found = [jobs.run(echo, number) for _ in range(5)]
            return found == [number] * 5 and asyncio._get_running_loop() is None

        with app.connect_sync(sys.argv[1], workers=10) as jobs:
            print(request(0) and all(gevent.pool.Group().map(request, range(30))))
        print(request(1))  # and it exits without a close
        """,
        shared_url.replace("127.0.0.1", "localhost"),
    )
    assert (result.stdout, result.stderr) == ("True\nTrue\n", "")
