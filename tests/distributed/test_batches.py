"""`submit_many`, and the batch that it gives."""

import asyncio
import itertools
import json
import sqlite3
import threading
from contextlib import AsyncExitStack, closing
from dataclasses import astuple

import pytest

from asyncpool import JobCancelled, Lane, QueueFull
from asyncpool.distributed import App, JobNotFound, RemoteError
from tests.distributed import mail
from tests.distributed.conftest import command, eventually, sql, until
from tests.distributed.test_unique import DRIVERS, transaction
from tests.helpers import logged

in_real_time = pytest.mark.one_real_loop


class Campaign:
    def __init__(self, **settings):
        self.app = app = App("campaign", **settings)
        self.sent, self.summaries, self.go = [], [], asyncio.Event()

        @app.task
        async def send(item):
            self.sent.append(item)
            if item == "bad":
                raise ValueError(item)
            if item == "hold":
                await self.go.wait()
            if isinstance(item, float):
                await asyncio.sleep(item)
            return item

        @app.task
        async def summarise(batch_id: str) -> None:
            status = await app.current_job().cluster.batch(batch_id).status()
            self.summaries.append((batch_id, *astuple(status)))

        self.send, self.summarise = send, summarise


def crashing(items):
    yield from items
    raise OSError


async def test_results_come_in_order_and_jobs_as_they_end():
    mails, items = Campaign(), [3.0, 1.0, "x" * 9_000, 2.0]
    with mails.app.testing() as submitted:
        async with mails.app.connect() as cluster:
            batch = await cluster.submit_many(mails.send, items, then=mails.summarise)
            assert [await job async for job in batch] == [items[2], 1.0, 2.0, 3.0]
            assert await batch == items
            assert (
                await (await cluster.submit_many(mails.send, [], id="empty", then=mails.summarise))
                == []
            )
    assert [each.args for each in submitted] == [(item,) for item in items]
    assert mails.summaries == [(batch.id, 4, 0, 0, 4, 0, 0, True), ("empty", *[0] * 6, True)]


async def test_options_may_be_functions_of_the_item():
    mails = Campaign(lanes={"default": Lane(), "slow": Lane()})
    async with mails.app.connect(workers=1) as cluster:
        await cluster.pause("default", 1)
        options = {"priority": abs, "delay": lambda n: 5 * (n == 3), "key": lambda n: n % 2}
        await cluster.submit_many(mails.send, range(4), **options)
        await cluster.submit_many(
            mails.send, "ab", lane={"a": "default", "b": "slow"}.get, priority=9
        )
    assert mails.sent == ["b", "a", 2, 1, 0, 3]


async def test_a_slow_async_input_is_stored_as_it_comes_and_awaited_to_its_end():
    async def trickle():
        for number in range(3):
            yield number
            await asyncio.sleep(10)
            assert mails.sent[-1] == number

    mails = Campaign()
    async with mails.app.connect() as cluster:
        submitting = asyncio.create_task(cluster.submit_many(mails.send, trickle(), id="slow"))
        await asyncio.sleep(1)
        assert not (await cluster.batch("slow").status()).done
        assert await cluster.batch("slow") == [0, 1, 2]
        assert submitting.done()


@pytest.mark.parametrize("overflow", ["wait", "reject"])
async def test_it_leaves_a_tenth_of_the_lane_and_a_cancel_stops_it(overflow):
    mails = Campaign(queue_size=50, overflow=overflow)
    async with mails.app.connect(workers=0) as cluster:
        endless = cluster.submit_many(mails.send, itertools.count(), id="b", then=mails.summarise)
        submitting = asyncio.create_task(endless)
        await asyncio.sleep(5)
        assert (await cluster.batch("b").status()).queued == 45
        await cluster.submit(mails.send, "other")
        assert await cluster.batch("b").cancel() == 45
        with pytest.raises(JobCancelled if overflow == "wait" else QueueFull):
            await submitting
        await cluster.purge("default")


async def test_tasks_that_fill_their_lane_can_still_fan_out():
    mails = Campaign(lanes={"default": Lane(queue_size=3, key_limit=1)})

    @mails.app.task
    async def parent(key: int) -> list:
        batch = await cluster.submit_many(mails.send, range(9), key=key)
        return sorted([await job async for job in batch]) if key else await batch

    async with mails.app.connect(workers=1) as cluster:
        results = await asyncio.gather(*(cluster.run(parent, n, key=n) for n in range(3)))
    assert results == [list(range(9))] * 3


async def test_a_task_that_reads_a_batch_of_its_own_ordered_key_raises():
    mails = Campaign(lanes={"default": Lane(key_order=True)})

    @mails.app.task
    async def parent() -> list:
        return [job async for job in await cluster.submit_many(mails.send, "ab", key=1)]

    async with mails.app.connect() as cluster:
        with pytest.raises(RemoteError, match="comes later under key_order"):
            await cluster.run(parent, key=1)


async def test_results_are_kept_until_the_batch_is_old_and_an_endless_one_is_forgotten(caplog):
    mails = Campaign(result_ttl=100)
    async with mails.app.connect() as cluster:
        batch = await cluster.submit_many(mails.send, [1, 1_000.0], id="b")
        with pytest.raises(OSError):
            await cluster.submit_many(
                mails.send, crashing([500.0]), id="endless", then=mails.summarise
            )
        await asyncio.sleep(590)
        assert not logged(caplog)
        await asyncio.sleep(490)
        assert await batch == [1, 1_000.0]
        await asyncio.sleep(200)
        for name in "b", "endless":
            with pytest.raises(JobNotFound, match=f"no batch '{name}'"):
                await cluster.batch(name)
        assert await (await cluster.submit_many(mails.send, [1], id="b")) == [1]
    assert (mails.sent.count(1), mails.summaries) == (2, [])
    assert len(logged(caplog, "forgot a batch whose input never ended batch='endless'")) == 1


@pytest.mark.parametrize(
    ("items", "options", "complaint"),
    [
        (5, {}, "must be iterable"),
        ([object()], {}, "cannot encode"),
        ([object()], {"id": "b"}, "cannot know an item"),
        ([1], {"unique": str}, "unique cannot be used here"),
        ([1], {"priority": str}, "priority"),
        ([1], {"then": print}, "is no task"),
    ],
)
async def test_bad_input_is_refused(items, options, complaint):
    mails = Campaign()
    async with mails.app.connect() as cluster:
        with pytest.raises((TypeError, ValueError), match=complaint):
            await cluster.submit_many(mails.send, items, **options)
    assert not mails.sent


@in_real_time
async def test_it_resumes_and_then_runs_once_however_many_workers_run(shared_sql_url):
    mails, items = Campaign(), [*range(1_200), "same", "same", "bad"]
    options = {"id": "it's\0", "then": mails.summarise}
    async with AsyncExitStack() as stack:
        for _ in range(3):
            cluster = await stack.enter_async_context(mails.app.connect(shared_sql_url, workers=50))
        with pytest.raises(OSError):
            await cluster.submit_many(mails.send, crashing(items[:-2]), **options)
        await until(lambda: len(mails.sent) == 1_201)
        racing = [cluster.submit_many(mails.send, items, **options) for _ in range(2)]
        batch, _ = await asyncio.gather(*racing)
        with pytest.raises(RemoteError, match="for item 1202 of batch"):
            await batch
        assert len({job.id async for job in batch}) == 1_203
        await until(lambda: mails.summaries)
        await cluster.submit_many(mails.send, reversed(items), **options)
        with pytest.raises(RemoteError, match="for item 0 of batch"):
            await batch
        with pytest.raises(ValueError, match="takes no new item"):
            await cluster.submit_many(mails.send, [*items, "same"], **options)
        (failure,) = await cluster.failed()
        assert await cluster.job(failure.id).retry()
        await eventually(cluster.failed)
        assert astuple(await batch.status()) == mails.summaries[0][1:]
    assert sorted(map(str, mails.sent)) == sorted(map(str, [*items, "bad"]))
    assert mails.summaries == [("it's\0", 1_203, 0, 0, 1_202, 1, 0, True)]


@in_real_time
async def test_a_cancel_ends_every_job_and_skips_then(shared_sql_url):
    mails = Campaign()
    async with mails.app.connect(shared_sql_url, workers=1) as cluster:
        items = ["first", *["hold"] * 1_100]
        batch = await cluster.submit_many(mails.send, items, id="b", then=mails.summarise)
        await until(lambda: len(mails.sent) == 2)
        assert astuple(await batch.status()) == (1_101, 1_099, 1, 1, 0, 0, False)
        assert await batch.cancel() == 1_100
        assert astuple(await batch.status()) == (1_101, 0, 0, 1, 0, 1_100, True)
        for again in batch, cluster.submit_many(mails.send, items, id="b"):
            with pytest.raises(JobCancelled):
                await again
        await eventually(
            lambda: sql(shared_sql_url, "SELECT 1 FROM asyncpool_batches WHERE state = 'cancelled'")
        )
        await cluster.run(mails.send, "last")
    assert mails.summaries == []


@in_real_time
async def test_a_worker_finishes_a_cancel_that_was_cut_short(sqlite_url):
    mails = Campaign()
    async with mails.app.connect(sqlite_url, workers=1) as cluster:
        batch = await cluster.submit_many(mails.send, "ab", delay=3_600)
        await sql(sqlite_url, "UPDATE asyncpool_batches SET state = 'cancelling', touched_at = 0")
        with pytest.raises(JobCancelled):
            await batch


@in_real_time
@pytest.mark.parametrize("driver", DRIVERS)
async def test_a_batch_commits_with_its_transaction(request, driver):
    mails, url = Campaign(queue_size=2), request.getfixturevalue(f"{DRIVERS[driver]}_url")
    options = {"id": "b", "then": mails.summarise, "key": lambda n: n % 2, "expires": 600}
    async with mails.app.connect(url, workers=5) as cluster:
        for items in range(9), range(8, -1, -1):
            async with transaction(driver, url) as connection:
                batch = await cluster.submit_many(
                    mails.send, items, connection=connection, **options
                )
            assert await batch == list(items)
        await until(lambda: mails.summaries)
    assert (len(mails.sent), len(mails.summaries)) == (9, 1)


@in_real_time
async def test_the_synchronous_client_reads_in_its_own_thread_and_the_command_cancels(sqlite_url):
    def items():
        threads.add(threading.current_thread())
        yield from "ab"

    mails, threads = Campaign(), set()
    with mails.app.connect_sync(sqlite_url, workers=2) as sync:
        batch = sync.submit_many(mails.send, items(), expires=600)
        assert (batch.results(60), threads) == (["a", "b"], {threading.current_thread()})
        assert sorted(job.result() for job in sync.batch(batch.id)) == ["a", "b"]
        assert (batch.status().done, batch.cancel()) == (True, 0)
    with mail.app.connect_sync(sqlite_url) as sync:
        with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as db, db:
            batch = sync.submit_many(mail.send, "abc", id="b", connection=db)
        with pytest.raises(TimeoutError, match="batch 'b' did not end"):
            batch.results(0.01)
    assert (
        await command("batch", sqlite_url, "b", "--cancel", "-y")
    ).stdout == "cancelled 3 jobs\n"
    plain, as_json = await asyncio.gather(
        command("batch", sqlite_url, "b"), command("batch", sqlite_url, "b", "--json")
    )
    assert (
        plain.stdout == "done: 3 total, 0 queued, 0 running, 0 succeeded, 0 failed, 3 cancelled\n"
    )
    assert json.loads(as_json.stdout)["cancelled"] == 3
