"""What is kept of a job, and what one job's bad values can and cannot do."""

import asyncio
import json
import time

import pydantic
import pytest

from asyncpool import JobState, Lane, Rate, Retry, in_thread
from asyncpool.distributed import App, JobNotFound, RemoteError
from tests.distributed.conftest import eventually, sql, until
from tests.distributed.test_control import Shop, in_state

pytestmark = pytest.mark.one_real_loop


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


async def test_a_job_keeps_its_times_and_its_last_attempts(shared_sql_url):
    app = App("shop")

    @app.task(retry=Retry(30, backoff=0))
    async def wobble():
        if (attempt := app.current_job().attempt) < 30:
            raise ValueError(attempt)

    async with app.connect(shared_sql_url, workers=1) as cluster:
        await cluster.run(wobble, key="k", priority=2)
    columns = "key, priority, attempts, worker, submitted_at, started_at, claimed_at, ended_at"
    ((key, priority, attempts, worker, *times),) = await sql(
        shared_sql_url, f"SELECT {columns} FROM asyncpool_history"
    )
    attempts = json.loads(attempts)
    assert (key, priority) == ('"k"', 2)
    assert [(x["worker"], x["outcome"], x["error"]["message"]) for x in attempts] == [
        (worker, "failed", str(number)) for number in range(6, 30)
    ]
    times.insert(2, attempts[0]["started_at"])
    assert times == sorted(times)


async def test_arguments_are_kept_unless_the_task_says_otherwise(sql_url):
    app = App("shop")

    @app.task
    async def usual(text): ...

    @app.task(keep_args=False)
    async def private(text):
        assert text == "good"

    async with app.connect(sql_url, workers=1) as cluster:
        jobs = [
            await cluster.submit(*x) for x in [(usual, "a"), (private, "good"), (private, "bad")]
        ]
        await asyncio.gather(*jobs, return_exceptions=True)
        assert [(await job.details()).args for job in jobs] == [["a"], None, ["bad"]]


async def test_a_childs_result_is_kept_until_its_parent_ends(sql_url):
    shop = Shop(result_ttl=1)

    @shop.app.task
    async def order():
        for _ in range(2):
            await shop.app.current_job().cluster.run(shop.mark, "charge", id="charge")
            await asyncio.sleep(0 if shop.go.is_set() else 2.2)
            shop.go.set()

    async def is_gone():
        return isinstance(*await asyncio.gather(job, return_exceptions=True), JobNotFound)

    async with shop.app.connect(sql_url, workers=2) as cluster:
        await cluster.run(order)
        job = cluster.job("charge")
        await eventually(is_gone)
    assert shop.started == ["charge"]


async def test_a_submit_that_races_a_finish_finds_one_job(shared_sql_url):
    shop = Shop()
    async with (
        shop.app.connect(shared_sql_url, workers=20),
        shop.app.connect(shared_sql_url) as other,
    ):

        async def hammer(number):
            job = await other.submit(shop.mark, number, id=str(number))
            while (await job.status()).state is not JobState.SUCCEEDED:
                await other.submit(shop.mark, number, id=str(number))
            await other.run(shop.mark, -1, after=[job])

        await asyncio.gather(*map(hammer, range(150)))
    assert sorted(shop.started) == [-1] * 150 + list(range(150))


async def test_a_retry_keeps_its_place(sql_url):
    shop = Shop()
    async with shop.app.connect(sql_url, workers=1) as cluster:
        await cluster.pause("default")
        first = await cluster.submit(shop.fail, "retried", retry=Retry(2, backoff=0))
        others = await asyncio.gather(*(cluster.submit(shop.mark, n) for n in range(20)))
        await cluster.resume("default")
        await asyncio.gather(first, *others, return_exceptions=True)
    assert shop.started == ["retried", "retried", *range(20)]


async def test_a_result_whose_validator_raises_ends_its_job(url):
    app, runs = App("pages"), []

    class Page(pydantic.BaseModel):
        tags: list[str]

        @pydantic.field_validator("tags", mode="before")
        @classmethod
        def split(cls, text):
            return text.split(",")

    @app.task(retry=Retry(3))
    async def read() -> Page:
        runs.append(1)
        return Page(tags="a,b")

    async with app.connect(url, workers=1) as cluster:
        with pytest.raises(RemoteError, match=r"BadResult.*split"):
            await cluster.run(read)
    assert runs == [1]


async def test_nesting_has_a_limit(url):
    app = App("deep")

    @app.task
    async def deepen(value, by=0):
        with pytest.raises(ValueError, match="more than 200 deep"):
            await app.current_job().report(nested(201))
        await app.current_job().report(nested(200))
        return [value] if by else value

    async with app.connect(url, workers=1) as cluster:
        for value in nested(200), [[], "[" * 500, '\\"{' * 500, "\\"] * 300:
            assert await cluster.run(deepen, value) == value
        with pytest.raises(TypeError, match="more than 200 deep"):
            await cluster.submit(deepen, ["\\", nested(200)])
        with pytest.raises(RemoteError, match=r"BadResult.*200 deep"):
            await cluster.run(deepen, nested(200), 1)


async def test_a_stored_report_that_cannot_be_read_harms_nothing(sqlite_url):
    shop, report = Shop(), "[" * 100_000 + "]" * 100_000
    async with shop.app.connect(sqlite_url) as cluster:
        job = await cluster.submit(shop.mark, "deep")
        note = f"""CAST('{{"v":1,"report":{report}}}' AS blob)"""
        await sql(sqlite_url, f"UPDATE asyncpool_jobs SET progress = {note}")
        assert (await job.status()).state is JobState.QUEUED
    async with shop.app.connect(sqlite_url, workers=1) as cluster:
        assert await cluster.job(job.id) == "deep"


async def test_absurd_times_and_costs_are_refused_or_cut(url):
    shop = Shop(
        retry=Retry(2, backoff=1e18), lanes={"default": Lane(rate=Rate(1000, weighted=True))}
    )
    async with shop.app.connect(url, workers=1) as cluster:
        with pytest.raises(ValueError, match=r"cost=1e\+18 would close.*limit is 2.592e\+09"):
            await cluster.submit(shop.mark, "", cost=1e18)
        with pytest.raises(ValueError, match="backoff must be under 1,000 years"):
            await cluster.submit(shop.mark, "", retry=Retry(backoff=1e18))
        job = await cluster.submit(shop.fail, "")
        assert 2900 < (await in_state(job, JobState.QUEUED, 1)).ready_at.year < 3100
        await job.cancel()


async def test_a_stored_rate_that_is_absurd_is_forgotten(sqlite_url):
    shop = Shop(lanes={"default": Lane(rate=Rate(1000))})
    async with shop.app.connect(sqlite_url, workers=1) as cluster:
        await sql(sqlite_url, """UPDATE asyncpool_keys SET rates = '{"1000/1/1/0":1e15}'""")
        await cluster.run(shop.mark, "")
    ((rates,),) = await sql(sqlite_url, "SELECT rates FROM asyncpool_keys")
    assert json.loads(rates)["1000/1/1/0"] < time.time() + 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (Lane(key_rate=Rate(1, per=3600)), Lane(key_rate=Rate(100))),
        (Lane(key_rate=Rate(1, per=3600)), Lane()),
        (Lane(rate=Rate(1, per=3600)), Lane(rate=Rate(100))),
        (Lane(key_limit=1), Lane(key_limit=4)),
    ],
)
async def test_waiting_jobs_go_by_new_settings(sqlite_url, old, new):
    before, after = Shop(lanes={"default": old}), Shop(lanes={"default": new})
    # One worker, or it could take a second job once the new settings have reset the rate.
    async with before.app.connect(sqlite_url, workers=1) as cluster:
        await asyncio.gather(*(cluster.submit(before.hold, n, key="k") for n in range(4)))
        await until(lambda: before.started)
        async with after.app.connect(sqlite_url, workers=5):
            await until(lambda: len(after.started) == 3)
            before.go.set(), after.go.set()


@pytest.mark.parametrize("setting", ["rate", "key_rate"])
async def test_a_job_that_never_starts_spends_no_rate(shared_sql_url, setting):
    lanes = {"default": Lane(**{setting: Rate(1, per=3600)})}
    shop, older = Shop(lanes=lanes), App("shop", lanes=lanes)
    async with shop.app.connect(shared_sql_url) as cluster:
        job = await cluster.submit(shop.mark, "late", key="k")

        async def is_put_off():
            return (await job.status()).error

        async with older.connect(shared_sql_url, workers=1):
            await eventually(is_put_off)
        async with asyncio.timeout(30), shop.app.connect(shared_sql_url, workers=1):
            assert await job == "late"


async def test_a_thread_counts_against_its_key_until_it_returns(sql_url):
    app, events = App("shop", lanes={"default": Lane(key_limit=1)}), []

    @app.task
    @in_thread
    def block(seconds):
        events.append("(")
        time.sleep(seconds)
        events.append(")")

    async with app.connect(sql_url, workers=5) as cluster:
        with pytest.raises(RemoteError, match="JobTimeout"):
            await cluster.run(block, 1, key="k", timeout=0.1)
        cancelled = await cluster.submit(block, 0.7, key="k")
        await until(lambda: len(events) == 3)
        await cancelled.cancel()
        await cluster.run(block, 0, key="k")
    assert "".join(events) == "()()()"
