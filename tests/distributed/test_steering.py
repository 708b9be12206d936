"""Stats, pauses, purges and the list of failed jobs, on every store and from the command."""

import asyncio
import json
import os
import signal

import pytest

from asyncpool import JobCancelled, JobState, Lane, QueueFull, Retry
from asyncpool.distributed import DependencyFailed, JobNotFound, LaneBacklog
from tests.distributed import mail
from tests.distributed.conftest import command, eventually, until
from tests.distributed.test_control import Shop, in_state

pytestmark = pytest.mark.one_real_loop

TWO_LANES = {"default": Lane(), "other": Lane()}


async def ends_of(jobs):
    return await asyncio.gather(*jobs, return_exceptions=True)


async def test_stats_give_each_lane_and_the_live_workers(url):
    shop = Shop(lanes=TWO_LANES)
    async with shop.app.connect(url, workers=1) as cluster:
        await ends_of([cluster.run(shop.fail, "x")])
        await cluster.submit(shop.hold, "running")
        await until(lambda: "running" in shop.started)
        await cluster.submit(shop.mark, "oldest")
        await asyncio.sleep(0.2)
        await cluster.submit(shop.mark, "newer")
        delayed = await cluster.submit(shop.mark, "delayed", delay=500)
        stats = await cluster.stats()
        await delayed.cancel()
        shop.go.set()
    wait = stats.lanes["default"].oldest_wait
    assert 0.19 < wait < 60
    assert dict(stats.lanes) == {
        "default": LaneBacklog(2, 1, 1, 1, wait, paused=False),
        "other": LaneBacklog(0, 0, 0, 0, 0, paused=False),
    }
    assert [(x.pid, x.workers, x.lanes) for x in stats.workers] == [(os.getpid(), 1, (*TWO_LANES,))]


async def test_a_job_that_was_handed_back_counts_its_wait(shared_url):
    shop = Shop()
    with pytest.raises(KeyError):
        async with shop.app.connect(shared_url, workers=1) as cluster:
            await in_state(
                await cluster.submit(shop.fail, 0, retry=Retry(2, backoff=500)), JobState.QUEUED, 1
            )
            await cluster.submit(shop.hold, "x")
            await until(lambda: "x" in shop.started)
            await asyncio.sleep(0.1)
            raise KeyError
    async with shop.app.connect(shared_url) as cluster:
        stats = await cluster.stats()
    lane = stats.lanes["default"]
    assert (lane.ready, lane.delayed, lane.oldest_wait > 0.09, stats.workers) == (1, 1, True, ())


async def test_a_killed_worker_leaves_the_list(sqlite_url, start_worker):
    async def pids():
        return [worker.pid for worker in (await cluster.stats()).workers]

    async def is_gone():
        return not await pids()

    worker = await start_worker(sqlite_url, "--lease=1")
    async with mail.app.connect(sqlite_url) as cluster:
        assert await pids() == [worker.pid]
        worker.send_signal(signal.SIGKILL)
        assert await eventually(is_gone)


async def test_a_pause_holds_one_lane_on_present_and_later_workers(shared_url):
    shop = Shop(lanes=TWO_LANES)
    async with shop.app.connect(shared_url) as cluster:
        async with shop.app.connect(shared_url, workers=5):
            running = await cluster.submit(shop.hold, "running")
            await until(lambda: shop.started)
            for _ in range(2):
                await cluster.pause("default")
            jobs = [await cluster.submit(shop.mark, n, delay=n / 100) for n in range(3)]
            shop.go.set()
            await running
            async with shop.app.connect(shared_url, workers=5):
                await cluster.run(shop.mark, "other", lane="other", delay=0.3)
                lanes = (await cluster.stats()).lanes
                assert shop.started == ["running", "other"]
                assert (lanes["default"].paused, lanes["other"].paused) == (True, False)
                await cluster.resume("default")
                assert await asyncio.gather(*jobs) == [0, 1, 2]
        assert not (await cluster.stats()).lanes["default"].paused


async def test_a_worker_that_misses_the_word_finds_that_a_pause_is_over(server, js):
    shop = Shop()
    async with shop.app.connect(server.url, workers=1) as cluster:
        await cluster.pause("default")
        job = await cluster.submit(shop.mark, "x")
        await js.purge_stream("KV_asyncpool_shop_progress")
        assert await job == "x"


async def test_a_paused_lane_does_not_hang_a_store_in_memory(caplog):
    shop = Shop()
    async with shop.app.connect() as cluster:
        await cluster.pause("default")
        await cluster.submit(shop.mark, "x")
    assert shop.started == []
    assert "dropped, as they await a resume or a message jobs=1" in caplog.text


async def test_a_purge_cancels_what_waits_and_nothing_else(url):
    shop = Shop(lanes=TWO_LANES)
    async with shop.app.connect(url, workers=1) as cluster:
        await ends_of([cluster.run(shop.fail, "failed")])
        backing_off = await cluster.submit(shop.fail, "again", retry=Retry(2, backoff=500))
        await in_state(backing_off, JobState.QUEUED, 1)
        running = await cluster.submit(shop.hold, "running")
        await until(lambda: "running" in shop.started)
        other = await cluster.submit(shop.mark, "other", lane="other")
        count = 100 if url.startswith("nats") else 600  # more than one batch
        delays = [500 * (n % 9 == 0) for n in range(count)]
        jobs = await asyncio.gather(*(cluster.submit(shop.mark, 0, delay=x) for x in delays))
        waiters = asyncio.ensure_future(ends_of([backing_off, *jobs]))
        assert await cluster.purge("default") == count + 1
        assert {(type(end), "purged" in str(end)) for end in await waiters} == {
            (JobCancelled, True)
        }
        assert (await cluster.stats()).lanes["default"] == LaneBacklog(0, 0, 1, 1, 0, False)
        shop.go.set()
        assert await asyncio.gather(running, other) == [None, "other"]
        assert await cluster.purge("default") == 0
    assert shop.started == ["failed", "again", "running", "other"]


async def test_a_purge_beside_a_busy_worker_cuts_no_job_short(shared_url):
    shop, ended = Shop(), []

    @shop.app.task
    async def nap(number):
        shop.started.append(number)
        await asyncio.sleep(0.05)
        ended.append(number)

    async with shop.app.connect(shared_url, workers=20) as cluster:
        await cluster.pause("default")
        delays = [0 if n % 4 else n / 300 for n in range(400)]  # which fall due meanwhile
        jobs = await asyncio.gather(
            *(cluster.submit(nap, n, delay=x) for n, x in enumerate(delays))
        )
        await cluster.resume("default")
        counts = await asyncio.gather(cluster.purge("default"), cluster.purge("default"))
        ends = await ends_of(jobs)
    assert sorted(shop.started) == sorted(ended)
    assert sum(counts) == 400 - len(ended) == 400 - ends.count(None) > 0


async def test_two_retries_at_once_run_a_job_once(shared_url):
    shop = Shop()

    @shop.app.task
    async def once(number):
        shop.started.append(number)
        assert shop.go.is_set()

    async def retry(job, wait):
        await asyncio.sleep(wait)
        await job.retry()

    async with shop.app.connect(shared_url, workers=20) as cluster:
        await ends_of(jobs := [await cluster.submit(once, n) for n in range(30)])
        shop.go.set()
        for number, job in enumerate(jobs):
            await asyncio.gather(retry(job, 0), retry(job, number / 3000))
        assert await ends_of(jobs) == [None] * 30
    assert sorted(shop.started) == sorted([*range(30)] * 2)


async def test_a_purge_frees_keys_and_tells_dependent_jobs(sql_url):
    shop = Shop(lanes={"default": Lane(key_limit=1), "other": Lane()})
    async with shop.app.connect(sql_url, workers=2) as cluster:
        await cluster.pause("default")
        first = await cluster.submit(shop.mark, 1, key="k")
        after = [await cluster.submit(shop.mark, 2, after=[first], lane=x) for x in TWO_LANES]
        assert await cluster.purge("default") == 2
        assert list(map(type, await ends_of(after))) == [JobCancelled, DependencyFailed]
        await cluster.resume("default")
        assert await cluster.run(shop.mark, 3, key="k") == 3


async def test_a_lane_that_has_left_the_code_can_be_purged(shared_url):
    before = Shop(lanes=TWO_LANES)
    async with before.app.connect(shared_url) as cluster:
        await cluster.submit(before.mark, 1, lane="other")
    async with Shop().app.connect(shared_url) as cluster:
        assert await cluster.purge("other") == 1
        for action in cluster.purge, cluster.pause, cluster.resume:
            with pytest.raises(ValueError, match=r"no lane 'other': the lanes are \['default'\]"):
                await action("other")


async def test_failed_jobs_are_narrowed_retried_and_discarded(url):
    shop = Shop(lanes=TWO_LANES)
    is_mended = False

    @shop.app.task(aliases=["older"])
    async def look(up: str) -> str:
        return up if is_mended else {}[up]

    async def ids(**which):
        return [job.id for job in await cluster.failed(**which)]

    async with shop.app.connect(url, workers=1) as cluster:
        for job_id, task, lane in ("a\0", look, None), ("b", shop.fail, None), ("c", look, "other"):
            await ends_of([cluster.run(task, "x", id=job_id, lane=lane)])
        assert await ids() == ["a\0", "b", "c"]
        assert await ids(task="older") == await ids(error="builtins.KeyError") == ["a\0", "c"]
        assert (await ids(task="look", lane="other"), await ids(error="Error")) == (["c"], [])
        details = await cluster.job("b").details()
        assert (details.task, details.lane, details.args) == ("fail", "default", ["x"])
        is_mended, job = True, cluster.job("a\0")
        assert (await job.retry(), await job, await job.retry()) == (True, "x", False)
        details = await job.details()
        args = None if url.startswith("nats") else ["x"]
        assert (details.result, details.args, details.status.attempts) == ("x", args, 1)
        assert [await cluster.job("b").discard() for _ in range(2)] == [True, False]
        assert await ids() == ["c"]
        with pytest.raises(JobNotFound):
            await cluster.job("none").details()


async def test_retrying_many_stops_at_a_full_lane(shared_url):
    shop = Shop(queue_size=20)
    async with shop.app.connect(shared_url, workers=20) as cluster:
        await ends_of(cluster.run(shop.fail, n) for n in range(25))
    async with shop.app.connect(shared_url) as cluster:
        with pytest.raises(QueueFull):
            for failure in await cluster.failed():
                await cluster.job(failure.id).retry()
        lane = (await cluster.stats()).lanes["default"]
    assert (lane.ready, lane.failed) == (20, 5)


async def test_the_commands_that_delete_say_how_many_and_ask(sqlite_url):
    async def asked(*arguments, typed):
        done = await command(arguments[0], sqlite_url, *arguments[1:], typed=typed)
        return done.returncode, done.stderr, done.stdout

    async with mail.app.connect(sqlite_url, workers=1) as cluster:
        await ends_of(
            cluster.run(mail.misbehave, how, id=how) for how in ("raise", "exit", "wrong")
        )
    async with mail.app.connect(sqlite_url) as cluster:
        jobs = [await cluster.submit(mail.send, "a", id=str(n)) for n in range(3)]
        jobs.append(await cluster.submit(mail.send, "a", delay=500))
        question = "Purge 4 jobs from lane 'default' (3 ready and 1 delayed)"
        question += ", and any that come before you answer? [y/N] "
        assert await asked("purge", "default", typed="n\n") == (
            1,
            f"{question}asyncpool: nothing was changed\n",
            "",
        )
        code, said, _ = await asked("failed", "--discard", "--all", typed="")
        assert (code, "Discard 3 jobs" in said, "--yes" in said) == (1, True, True)
        assert await asked("cancel", "0", "raise", "1", typed="y\n") == (
            1,
            "Cancel 2 jobs? [y/N] asyncpool: ended already, or not found: raise\n",
            "cancelled 0\ncancelled 1\n",
        )
        assert await asked("purge", "default", "--yes", typed="") == (0, "", "purged 2 jobs\n")
        assert set(map(type, await ends_of(jobs))) == {JobCancelled}
        discarded = await asked("failed", "--discard", "--all", "--error=BadResult", typed="YES\n")
        assert discarded[2] == "discarded wrong\ndiscarded 1 job\n"
        retried = await asked("failed", "--all", "--task=misbehave", "--retry", typed="")
        assert retried == (0, "", "queued raise again\nqueued exit again\nretried 2 jobs\n")


async def test_the_commands_that_pause_and_show(sqlite_url):
    async with mail.app.connect(sqlite_url, workers=1) as cluster:
        await ends_of([cluster.run(mail.misbehave, "raise", id="bad")])
        assert (await command("pause", sqlite_url, "premium")).stdout == "paused lane 'premium'\n"
        job = await cluster.options(lane="premium").submit(mail.send, "\x1b[2J", copies=2)
        table = [x.split() for x in (await command("status", sqlite_url)).stdout.splitlines()]
        assert (table[2][:2], table[2][-1], table[-1][1]) == (
            ["premium", "1"],
            "yes",
            str(os.getpid()),
        )
        shown = json.loads((await command("show", sqlite_url, job.id, "--json")).stdout)
        assert (shown["state"], shown["args"], shown["kwargs"]) == (
            "queued",
            ["\x1b[2J"],
            {"copies": 2},
        )
        await command("resume", sqlite_url, "premium")
        await job
    lines = (await command("show", sqlite_url, "bad")).stdout.splitlines()
    assert lines[:8] == [
        "id        bad",
        "task      misbehave",
        "lane      default",
        "state     failed",
        "attempts  1",
        'args      ["raise"]',
        r"error     ValueError: no such\nuser \x1b[31m",
        "    Traceback (most recent call last):",
    ]
