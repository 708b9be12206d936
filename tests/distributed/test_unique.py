"""`unique`, `debounce` and `is_new`."""

import asyncio
import random
import threading
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg
import psycopg
import pytest
import sqlalchemy

from asyncpool import JobState, Lane, QueueFull, Rate, in_thread
from asyncpool.distributed import App, RemoteError
from tests.distributed.conftest import sql, until
from tests.distributed.test_control import Shop, in_state
from tests.distributed.test_flow import Api
from tests.helpers import logged

in_real_time = pytest.mark.one_real_loop


async def test_a_debounced_job_runs_after_the_last_submit_but_within_ten_times_the_wait():
    api = Api()
    async with api.app.connect() as cluster:
        await cluster.run(api.call, "begin")
        jobs = []
        for number in range(15):
            jobs.append(await cluster.submit(api.call, number, unique="doc", debounce=5))
            await asyncio.sleep(4)
    assert (api.started, api.starts) == (["begin", 12, 14], [0, 50, 61])
    assert [job.is_new for job in jobs] == [True, *[False] * 12, True, False]
    assert len({job.id for job in jobs}) == 2


async def test_one_more_follows_a_job_that_has_started_and_never_runs_beside_it():
    api = Api()
    async with api.app.connect() as cluster:
        debounced = cluster.options(unique="doc", debounce=1)
        await debounced.submit(api.call, "long", seconds=3_600)
        await asyncio.sleep(2)
        with api.app.testing() as submitted:
            jobs = [await debounced.submit(api.call, label) for label in ("second", "third")]
        assert [each.id for each in submitted] == [jobs[0].id] * 2
        assert not (await cluster.submit(api.call, "plain", unique="doc")).is_new
    assert api.started == ["long", "third"]
    assert 3_600 <= api.starts[1] <= 3_605


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"unique": True}, "not a bool"),
        ({"unique": len}, "unique"),
        ({"unique": object()}, "unique must be a str"),
        ({"unique": "x" * 2_000}, "the limit is 1,024"),
        ({"debounce": 5}, "pass unique too"),
        ({"unique": 1, "debounce": -1}, "debounce"),
        ({"unique": 1, "debounce": 5, "delay": 1}, "debounce or delay"),
    ],
)
async def test_bad_options_are_refused(options, complaint):
    async with App("x").connect() as cluster:
        with pytest.raises((TypeError, ValueError), match=complaint):
            cluster.options(**options)


@in_real_time
async def test_is_new_and_a_warning_for_an_id_that_will_not_run(url, caplog):
    shop = Shop()
    async with shop.app.connect(url, workers=1) as cluster:
        await cluster.pause("default")
        jobs = await asyncio.gather(*(cluster.submit(shop.mark, "same", id="a") for _ in range(5)))
        assert sum(job.is_new for job in jobs) == 1
        assert ((await cluster.submit(shop.mark, 1)).is_new, cluster.job("a").is_new) == (
            True,
            False,
        )
        assert not logged(caplog)
        await jobs[0].cancel()
        assert not (await cluster.submit(shop.mark, "same", id="a")).is_new
        (warning,) = logged(caplog, "use unique")
        assert "job_id='a' state='cancelled'" in warning.getMessage()
        await cluster.purge("default")


@in_real_time
async def test_a_value_is_taken_until_its_job_ends_in_any_way(shared_sql_url):
    shop = Shop(lanes={"default": Lane(queue_size=1, overflow="reject"), "other": Lane()})
    async with shop.app.connect(shared_sql_url, workers=5) as cluster:
        unique = cluster.options(unique=("doc", 1))
        failed = await unique.submit(shop.fail, "failed")
        await in_state(failed, JobState.FAILED, 1)
        held = await cluster.submit(shop.hold, "held", unique=("doc", 1), id="chosen")
        await in_state(held, JobState.RUNNING, 1)
        for way in {}, {"lane": "other"}, {"id": "another"}, {"after": [failed]}:
            same = await cluster.submit(shop.mark, "ignored", unique=("doc", 1), **way)
            assert (same.id, same.is_new) == ("chosen", False)
        with pytest.raises(QueueFull):
            await cluster.submit(shop.mark, "full", unique=("doc", 2))
        await held.cancel()
        delayed = await cluster.submit(shop.mark, "delayed", unique=("doc", 1), delay=3_600)
        assert (delayed.is_new, await failed.retry(), len(await cluster.failed())) == (
            True,
            False,
            1,
        )
        await delayed.cancel()
        await cluster.pause("default")
        assert await failed.retry()
        assert (await unique.submit(shop.mark, "ignored")).id == failed.id
    assert shop.started == ["failed", "held"]


@in_real_time
@pytest.mark.parametrize("debounce", [None, 0.002])
async def test_racing_submits_never_run_side_by_side_and_the_last_change_runs(
    shared_sql_url, debounce
):
    app, rng = App("x"), random.Random(1)
    latest, seen, running, overlaps, runs = Counter(), Counter(), set(), [], []

    @app.task
    async def reindex(doc: int) -> None:
        overlaps.extend(running & {doc})
        running.add(doc)
        seen[doc] = latest[doc]
        runs.append(app.current_job().id)
        await asyncio.sleep(rng.random() / 200)
        running.discard(doc)

    async def edit(cluster):
        for _ in range(40):
            latest[doc := rng.randrange(4)] += 1
            key = doc % 2 or None
            jobs.append(await cluster.submit(reindex, doc, unique=doc, debounce=debounce, key=key))

    jobs = []
    async with AsyncExitStack() as stack:
        connecting = [app.connect(shared_sql_url, workers=3) for _ in range(3)]
        clusters = [await stack.enter_async_context(each) for each in connecting]
        await asyncio.gather(*map(edit, clusters * 2))
        await asyncio.gather(*jobs)
    assert sorted(job.id for job in jobs if job.is_new) == sorted(runs)
    assert (overlaps, len(runs) < len(jobs), debounce is None or seen == latest) == ([], True, True)


@asynccontextmanager
async def transaction(driver, url):
    """Gives a connection, and commits."""
    server = url.partition("?")[0]
    if driver == "asyncpg":
        connection = await asyncpg.connect(server)
        async with connection.transaction():
            yield connection
        await connection.close()
    elif driver == "psycopg":
        async with await psycopg.AsyncConnection.connect(server) as connection:
            yield connection
    else:
        engine = sqlalchemy.create_engine("sqlite://" if driver == "memory" else url)
        with engine.begin() as connection:
            yield connection
        engine.dispose()


DRIVERS = {"asyncpg": "postgres", "psycopg": "postgres", "sqlite": "sqlite", "memory": "memory"}


@in_real_time
@pytest.mark.parametrize("driver", DRIVERS)
async def test_in_a_transaction(request, driver):
    shop, url = Shop(), request.getfixturevalue(f"{DRIVERS[driver]}_url")
    async with shop.app.connect(url, workers=5) as cluster:
        await cluster.pause("default")
        ways = {"unique": "a"}, {"unique": "b", "debounce": 0}, {"id": "c"}
        first = [await cluster.submit(shop.mark, "first", **way) for way in ways]
        await cluster.submit(shop.mark, "expired", unique="e", expires=1e-9)
        async with transaction(driver, url) as connection:
            twice = [
                await cluster.submit(shop.mark, n, unique="e", connection=connection)
                for n in range(2)
            ]
            assert [(job.id, job.is_new) for job in twice] == [
                (twice[0].id, x) for x in (True, False)
            ]
            again = [
                await cluster.submit(shop.mark, "again", connection=connection, **x) for x in ways
            ]
            new = await cluster.submit(shop.mark, "new", id="d", connection=connection)
        assert [(job.id, job.is_new) for job in again] == [(job.id, False) for job in first]
        await cluster.resume("default")
        assert await asyncio.gather(*again, new) == ["first", "again", "first", "new"]
        assert (new.is_new, await twice[1]) == (True, 0)


@in_real_time
@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("commits", [True, False])
async def test_a_debounced_run_waits_for_the_commit_and_no_worker_does(postgres_url, key, commits):
    shop = Shop(lanes={"default": Lane(key_rate=Rate(1_000))})
    async with shop.app.connect(postgres_url, workers=1) as cluster, asyncio.timeout(60):
        options = {"unique": "doc", "debounce": 0, "key": key}
        await cluster.pause("default")
        await cluster.submit(shop.hold, "hold", priority=1)
        job = await cluster.submit(shop.mark, "before", **options)
        await cluster.resume("default")
        await until(lambda: shop.started)  # and so the other is ready
        async with transaction("psycopg", postgres_url) as connection:
            await cluster.submit(shop.mark, "after", connection=connection, **options)
            shop.go.set()
            await cluster.run(shop.mark, "other", key="other")
            assert shop.started == ["hold", "other"]
            if not commits:
                await connection.rollback()
        assert await job == ("after" if commits else "before")


@in_real_time
async def test_a_shorter_debounce_does_not_lose_a_job_that_is_ready(shared_sql_url):
    shop = Shop()
    async with shop.app.connect(shared_sql_url, workers=1) as cluster, asyncio.timeout(60):
        await cluster.pause("default")
        await cluster.submit(shop.hold, "hold", priority=1)
        await cluster.submit(shop.mark, "first", unique=1, debounce=0.01, key="k")
        await asyncio.sleep(0.02)
        await cluster.resume("default")
        await until(lambda: shop.started)
        job = await cluster.submit(shop.mark, "last", unique=1, debounce=0, key="k")
        shop.go.set()
        assert await job == "last"


@in_real_time
async def test_an_open_transaction_holds_up_only_the_submits_of_its_value(postgres_url):
    shop = Shop()
    async with shop.app.connect(postgres_url, workers=5) as cluster, asyncio.timeout(60):
        ours = {"unique": "doc", "debounce": 3_600}
        job, running = (
            await cluster.submit(shop.mark, 1, **ours),
            await cluster.submit(shop.hold, 0),
        )
        async with transaction("psycopg", postgres_url) as connection:
            await cluster.submit(shop.mark, 2, connection=connection, **ours)
            waiting = asyncio.create_task(cluster.submit(shop.mark, 3, **ours))
            assert await cluster.run(shop.mark, "other", unique="other") == "other"
            both = await cluster.submit(shop.mark, "both", after=[running, job])
            shop.go.set()
            assert await cluster.run(shop.mark, "after", after=[running]) == "after"
            assert not waiting.done()
        await (await waiting).run_now()
        assert (await job, await both) == (3, "both")


@in_real_time
async def test_a_value_is_free_to_a_snapshot_that_still_sees_its_job(postgres_url):
    shop = Shop()
    async with shop.app.connect(postgres_url, workers=1) as cluster:
        first = await cluster.submit(shop.hold, "first", unique=1)
        async with transaction("psycopg", postgres_url) as connection:
            await connection.set_isolation_level(psycopg.IsolationLevel.REPEATABLE_READ)
            await connection.execute("SELECT 1")
            shop.go.set()
            await first
            second = await cluster.submit(shop.mark, "second", unique=1, connection=connection)
        assert (second.is_new, await second) == (True, "second")


@in_real_time
@pytest.mark.parametrize("ending", ["timeout", "cancel"])
async def test_a_debounced_job_waits_for_the_thread_of_the_one_before(shared_sql_url, ending):
    shop, may_return = Shop(), threading.Event()

    @shop.app.task
    @in_thread
    def slow() -> None:
        shop.started.append("slow")
        may_return.wait(60)
        shop.started.append("returned")

    async with shop.app.connect(shared_sql_url, workers=5) as cluster:
        debounced = {"unique": 1, "debounce": 0}
        first = await cluster.submit(
            slow, timeout=0.5 if ending == "timeout" else None, **debounced
        )
        await until(lambda: shop.started)
        second = await cluster.submit(shop.mark, "second", **debounced)
        if ending == "cancel":
            await first.cancel()
        await asyncio.gather(first, return_exceptions=True)
        await asyncio.sleep(0.5)
        may_return.set()
        await second
    assert shop.started == ["slow", "returned", "second"]
    for table in "key_slots", "dirty_keys":
        assert await sql(shared_sql_url, f"SELECT * FROM asyncpool_{table}") == []


async def test_a_job_that_has_expired_unseen_holds_no_value():
    api = Api()
    async with api.app.connect() as cluster:
        await cluster.pause("default", 10)
        await cluster.submit(api.call, "expired", unique=1, expires=1)
        await asyncio.sleep(2)
        assert (await cluster.submit(api.call, "new", unique=1)).is_new
    assert api.started == ["new"]


async def test_a_task_that_awaits_the_job_which_follows_it_raises():
    app = App("x")

    @app.task
    async def reindex(is_first: bool) -> None:
        if is_first:
            await cluster.run(reindex, False, unique=1, debounce=1)

    async with app.connect() as cluster:
        with pytest.raises(RemoteError, match="comes later under key_order or debounce"):
            await cluster.run(reindex, True, unique=1, debounce=1)
