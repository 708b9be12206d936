"""Ids, status, cancelling, times and rates, on every store."""

import asyncio
import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest

from asyncpool import JobCancelled, JobExpired, JobState, Lane, Rate, Retry, current_job
from asyncpool.distributed import App, JobNotFound, RemoteError
from tests.distributed.conftest import eventually, until

pytestmark = pytest.mark.one_real_loop


class Shop:
    """An app whose tasks leave their traces here."""

    def __init__(self, **settings):
        self.app = app = App("shop", **settings)
        self.started, self.times, self.stopped = [], [], []
        self.go = asyncio.Event()

        @app.task
        async def mark(label):
            self.started.append(label)
            self.times.append(time.monotonic())
            return label

        @app.task
        async def hold(label):
            await app.current_job().report({"step": label})
            self.started.append(label)
            try:
                await self.go.wait()
            finally:
                self.stopped.append(label)

        @app.task
        async def fail(label):
            self.started.append(label)
            raise ValueError(label)

        self.mark, self.hold, self.fail = mark, hold, fail


async def in_state(job, state, attempts):
    async def check():
        status = await job.status()
        return status if (status.state, status.attempts) == (state, attempts) else None

    return await eventually(check)


@pytest.mark.parametrize("job_id", ["order-42", "a" * 32, "*.> '; -- \0\n" + "😀" * 188])
async def test_an_id_gives_one_job(url, job_id):
    shop = Shop(lanes={"default": Lane(), "other": Lane()})
    async with shop.app.connect(url, workers=5) as cluster:
        ways = [{}, {"lane": "other"}, {"delay": 0.05}] * 5
        jobs = await asyncio.gather(
            *(cluster.submit(shop.mark, n, id=job_id, **way) for n, way in enumerate(ways))
        )
        first = await cluster.job(job_id)
        assert [(job.id, await job) for job in jobs] == [(job_id, first)] * 15
        assert await cluster.run(shop.mark, "afterwards", id=job_id) == first
        await asyncio.sleep(0.1)
    assert shop.started == [first]


async def test_many_connections_that_submit_the_same_ids_make_each_job_once(shared_url):
    shop = Shop()
    async with AsyncExitStack() as stack:
        clusters = [
            await stack.enter_async_context(shop.app.connect(shared_url, workers=5)) for _ in "abc"
        ]
        runs = [each.run(shop.mark, n, id=f"job {n}") for n in range(50) for each in clusters]
        await asyncio.gather(*runs)
    assert sorted(shop.started) == list(range(50))


async def test_an_id_is_known_in_a_full_lane_and_in_one_app_only(shared_url):
    shop, other = Shop(queue_size=1, overflow="reject"), Shop()
    other.app.name = "other"
    async with shop.app.connect(shared_url) as cluster:
        for _ in range(3):
            await cluster.submit(shop.mark, "mine", id="x")
    async with other.app.connect(shared_url, workers=1) as cluster:
        with pytest.raises(JobNotFound, match="no job 'x'"):
            await cluster.job("x").status()
        assert await cluster.run(other.mark, "theirs", id="x") == "theirs"


async def test_status_follows_a_job(url):
    shop = Shop()
    async with shop.app.connect(url, workers=1) as cluster:
        first = await cluster.submit(shop.hold, "first")
        await until(lambda: shop.started)
        second = await cluster.submit(
            shop.fail, "second", retry=Retry(2, backoff=1.5, jitter=False)
        )
        status = await first.status()
        assert (status.state, status.attempts) == (JobState.RUNNING, 1)
        assert status.progress == {"step": "first"}
        status = await second.status()
        assert (status.state, status.attempts, status.ready_at) == (JobState.QUEUED, 0, None)

        shop.go.set()
        status = await in_state(second, JobState.QUEUED, 1)
        assert str(status.error) == "ValueError: second"
        assert abs(status.ready_at - datetime.now(UTC)) < timedelta(seconds=5)
        status = await in_state(second, JobState.FAILED, 2)
        assert "in fail" in status.error.traceback
        status = await cluster.job(first.id).status()
        assert (status.state, status.attempts, status.error) == (JobState.SUCCEEDED, 1, None)
        assert status.progress == {"step": "first"}


async def test_a_task_knows_its_job(url):
    app, seen = App("shop"), []

    @app.task(retry=Retry(2, backoff=0))
    async def parent():
        run = app.current_job()
        seen.append((run.id, run.attempt, current_job().attempts))
        with pytest.raises(ValueError, match="limit is 16,384"):
            await run.report("x" * 20_000)
        with pytest.raises(TypeError, match="JSON"):
            await run.report(object())
        assert run.attempt == 2
        return await run.cluster.run(child)

    @app.task
    async def child():
        return app.current_job() is not None

    async with app.connect(url, workers=1) as cluster:
        assert await cluster.run(parent, id="mine")
    assert seen == [("mine", 1, 1), ("mine", 2, 2)]
    assert not await child()


async def test_a_job_is_cancelled_wherever_it_is(url):
    shop = Shop()
    async with shop.app.connect(url, workers=1) as cluster:
        backing_off = await cluster.submit(shop.fail, "backing off", retry=Retry(2, backoff=1))
        running = await cluster.submit(shop.hold, "running", retry=Retry(5))
        await until(lambda: "running" in shop.started)
        ready = await cluster.submit(shop.mark, "ready")
        delayed = await cluster.submit(shop.mark, "delayed", delay=0.5)
        for job, attempts in (backing_off, 1), (ready, 0), (delayed, 0), (running, 1):
            waiting = asyncio.ensure_future(job)
            assert await cluster.job(job.id).cancel()
            with pytest.raises(JobCancelled):
                await waiting
            assert not await job.cancel()
            status = await job.status()
            assert (status.state, status.attempts) == (JobState.CANCELLED, attempts)
        done = await cluster.submit(shop.mark, "last", delay=1.1)
        assert (await done, await done.cancel(), await done) == ("last", False, "last")
        with pytest.raises(JobNotFound):
            await cluster.job("none").cancel()
    assert (shop.started, shop.stopped) == (["backing off", "running", "last"], ["running"])


async def test_another_connection_cancels_jobs_as_they_start(shared_url):
    shop = Shop()
    async with shop.app.connect(shared_url, workers=3), shop.app.connect(shared_url) as cluster:
        for number in range(20):
            job = await cluster.submit(shop.hold, number)
            await asyncio.sleep(number / 1000)
            assert await job.cancel()
        async with asyncio.timeout(4):  # sooner than a lease's renewal would tell
            await until(lambda: sorted(shop.started) == sorted(shop.stopped))
            assert await cluster.run(shop.mark, "free") == "free"


async def test_delay_and_at(url):
    shop = Shop()
    async with shop.app.connect(url, workers=5) as cluster:
        began, at = time.monotonic(), datetime.now(UTC) + timedelta(seconds=0.6)
        timed = await cluster.submit(shop.mark, "at", at=at)
        assert abs((await timed.status()).ready_at - at) < timedelta(milliseconds=1)
        await cluster.submit(shop.mark, "delay", delay=timedelta(seconds=0.3))
        await cluster.run(shop.mark, "past", at=datetime(2000, 1, 1, tzinfo=UTC))
        await timed
        await until(lambda: len(shop.started) == 3)
    times = dict(zip(shop.started, shop.times, strict=True))
    assert times["delay"] - began > 0.29 and times["at"] - began > 0.59


async def test_a_job_expires_though_no_worker_is_free(url):
    shop = Shop(lanes={"default": Lane(), "brief": Lane(expires=0.2)})
    async with shop.app.connect(url, workers=1) as cluster:
        await cluster.run(shop.mark, "first")  # a worker's start may outlast a time limit
        started = await cluster.submit(shop.hold, "started", expires=0.5)
        await until(lambda: "started" in shop.started)
        jobs = [
            await cluster.submit(shop.mark, "expires", expires=0.1),
            await cluster.submit(shop.mark, "deadline", deadline=0.1, delay=500),
            await cluster.submit(shop.mark, "by its lane", lane="brief", id="named"),
        ]
        unwatched = await cluster.submit(shop.mark, "unwatched", expires=0.1)
        exempt = await cluster.submit(shop.mark, "exempt", lane="brief", expires=None)
        waiting = asyncio.ensure_future(started)
        for job in jobs:
            with pytest.raises(JobExpired):
                await job
            assert (await job.status()).state is JobState.EXPIRED
        shop.go.set()
        await asyncio.gather(waiting, exempt, cluster.run(shop.mark, "last"))
        assert (await unwatched.status()).state is JobState.EXPIRED
    assert sorted(shop.started) == ["exempt", "first", "last", "started"]


async def test_a_deadline_covers_every_attempt(url):
    shop = Shop()
    async with shop.app.connect(url, workers=2) as cluster:
        await cluster.run(shop.mark, "first")  # a worker's start may outlast a time limit
        with pytest.raises(RemoteError, match=r"JobTimeout.*deadline"):
            await cluster.run(shop.hold, "slow", deadline=0.5, retry=Retry(5, backoff=0))
        with pytest.raises(RemoteError, match="ValueError"):  # its retry would come too late
            await cluster.run(shop.fail, "fails", deadline=5, retry=Retry(5, backoff=50))
        retry = Retry(2, backoff=0.7, jitter=False)
        with pytest.raises(RemoteError, match="ValueError"):  # expires is met by the first start
            await cluster.run(shop.fail, "twice", expires=0.5, retry=retry)
    assert shop.started == ["first", "slow", "fails", "twice", "twice"]


async def test_a_retry_that_waits_past_its_deadline_fails(url):
    shop = Shop()
    async with shop.app.connect(url, workers=1) as cluster:
        retry = Retry(2, backoff=0.3, jitter=False)
        job = await cluster.submit(shop.fail, "once", deadline=1, retry=retry)
        await cluster.submit(shop.hold, "in the way")
        with pytest.raises(RemoteError, match=r"JobTimeout.*deadline"):
            await job
        shop.go.set()
    assert shop.started == ["once", "in the way"]


@pytest.mark.parametrize(("weighted", "cost", "seconds"), [(False, None, 0.5), (True, 2, 1.0)])
async def test_a_rate_holds_across_workers(url, weighted, cost, seconds):
    shop = Shop(lanes={"default": Lane(rate=Rate(40, weighted=weighted))})
    async with AsyncExitStack() as stack:
        for _ in range(3):
            cluster = await stack.enter_async_context(shop.app.connect(url, workers=10))
        began = time.monotonic()
        await asyncio.gather(*(cluster.run(shop.mark, n, cost=cost) for n in range(21)))
    # No job starts before its turn, however late the one before it was.
    for number, at in enumerate(shop.times):
        assert at - began > number * seconds / 20 - 0.01


async def test_expired_jobs_use_none_of_a_rate(url):
    shop = Shop(lanes={"default": Lane(rate=Rate(2))})
    async with asyncio.timeout(10), shop.app.connect(url, workers=5) as cluster:
        await cluster.run(shop.mark, "first")
        await asyncio.gather(*(cluster.submit(shop.mark, n, expires=0.01) for n in range(60)))
        await cluster.run(shop.mark, "fresh")
    assert shop.started == ["first", "fresh"]


@pytest.mark.parametrize("lane", [Lane(), Lane(limit=2), Lane(queue_size=20)])
async def test_parents_cannot_starve_their_children(url, lane):
    app, at_work, most = App("family", lanes={"default": lane}), 0, 0

    async def work():
        nonlocal at_work, most
        most = max(most, at_work := at_work + 1)
        await asyncio.sleep(0.002)
        at_work -= 1

    @app.task
    async def child(number: int) -> int:
        await work()
        return number

    @app.task
    async def parent(number: int) -> int:
        await work()
        value = await app.current_job().cluster.run(child, number)
        await work()
        return value

    async with app.connect(url, workers=4) as cluster:
        assert await asyncio.gather(*(cluster.run(parent, n) for n in range(60))) == list(range(60))
    assert most <= (lane.limit or 4)


async def test_a_waiting_parent_can_time_out_or_be_cancelled(url):
    shop = Shop()

    @shop.app.task
    async def parent(label):
        await shop.app.current_job().cluster.run(shop.hold, label)

    async with shop.app.connect(url, workers=2) as cluster:
        with pytest.raises(RemoteError, match="JobTimeout"):
            await cluster.run(parent, "a", timeout=0.3)
        job = await cluster.submit(parent, "b")
        await until(lambda: len(shop.started) == 2)
        assert await job.cancel()
        shop.go.set()
        assert await asyncio.gather(*(cluster.run(shop.mark, n) for n in range(3))) == [0, 1, 2]


async def test_a_parent_that_holds_a_lock_goes_on_though_every_worker_waits_for_it(memory_url):
    shop, lock = Shop(lanes={"default": Lane(), "children": Lane(reserved=1)}), asyncio.Lock()

    @shop.app.task
    async def parent(number):
        async with lock:
            cluster = shop.app.current_job().cluster
            return await cluster.run(shop.mark, number, lane="children", delay=0.05)

    async with asyncio.timeout(15), shop.app.connect(memory_url, workers=2) as cluster:
        assert await asyncio.gather(*(cluster.run(parent, n) for n in range(20))) == list(range(20))


async def test_a_job_that_was_handed_back_has_started(shared_url):
    shop = Shop()
    with pytest.raises(KeyError):
        async with shop.app.connect(shared_url, workers=2) as cluster:
            late = await cluster.submit(shop.hold, "deadline", deadline=1)
            in_time = await cluster.submit(shop.hold, "expires", expires=1)
            await until(lambda: len(shop.started) == 2)
            raise KeyError
    await asyncio.sleep(1)
    shop.go.set()
    async with shop.app.connect(shared_url, workers=2) as cluster:
        with pytest.raises(RemoteError, match="JobTimeout"):
            await cluster.job(late.id)
        assert await cluster.job(in_time.id) is None


async def test_an_id_that_waited_for_room_is_looked_for_again(shared_url):
    shop = Shop(queue_size=1, result_ttl=1)  # on NATS, its reservation is soon gone

    @shop.app.task
    async def slow_failure():
        shop.started.append("once")
        await asyncio.sleep(1.5)
        raise ValueError

    async with shop.app.connect(shared_url, workers=2) as cluster:
        await cluster.submit(shop.hold, "filler")
        twice = asyncio.gather(*(cluster.submit(slow_failure, id="order") for _ in "ab"))
        await asyncio.sleep(0.1)
        shop.go.set()
        await twice
        await cluster.run(shop.mark, "last")
    assert shop.started == ["filler", "once", "last"]


async def test_a_job_that_waits_for_its_rate_holds_up_no_other_lane(url):
    shop = Shop(lanes={"default": Lane(), "paced": Lane(rate=Rate(1, burst=500, weighted=True))})
    async with shop.app.connect(url, workers=1) as cluster:
        await cluster.run(shop.mark, "first", lane="paced", cost=500)
        costly = await cluster.submit(shop.mark, "costly", lane="paced", cost=500)
        await asyncio.sleep(0.1)
        assert await cluster.run(shop.mark, "other") == "other"
        assert await costly.cancel()


@pytest.mark.parametrize("at_once", [False, True])
async def test_parents_that_fill_their_lane_can_submit_any_number_of_children(url, at_once):
    shop = Shop(queue_size=2)

    @shop.app.task
    async def parent():
        cluster = shop.app.current_job().cluster
        if at_once:
            return await asyncio.gather(*(cluster.run(shop.mark, n) for n in range(7)))
        return [await job for job in [await cluster.submit(shop.mark, n) for n in range(7)]]

    async with shop.app.connect(url, workers=2) as cluster:
        assert await asyncio.gather(cluster.run(parent), cluster.run(parent)) == [[*range(7)]] * 2


async def test_a_task_that_awaits_itself_fails(memory_url):
    app = App("shop")

    @app.task
    async def again():
        await app.current_job().cluster.run(again, id="same")

    async with app.connect(memory_url) as cluster:
        with pytest.raises(RemoteError, match="'same' awaits itself"):
            await cluster.run(again, id="same", deadline=timedelta(minutes=1))
    shop = Shop()
    shop.app.name = "other"

    @app.task
    async def across():
        async with shop.app.connect(memory_url) as other:
            return await other.run(shop.mark, "a namesake", id="same")

    async with app.connect(memory_url) as cluster:
        assert await cluster.run(across, id="same") == "a namesake"
