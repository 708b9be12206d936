"""Per-key limits and `unique`."""

import asyncio
import gc
import tracemalloc

import pytest

from asyncpool import JobState, Pool, QueueFull, Rate
from tests.helpers import CountingCalls, Trace, assert_at_rest, boom, echo, forever, nap, now, quiet


async def test_a_key_at_its_limit_holds_up_no_other():
    trace = Trace()
    async with Pool(3, key_limit=2) as pool:
        for label in ("a1", "a2", "a3", "a4", "b1"):
            await pool.submit(trace, label, key=label[0], priority=int(label == "a4"))
    assert trace.started == {"a4": 0, "a1": 0, "b1": 0, "a2": 1, "a3": 1}


async def test_a_key_rate_is_remembered_while_the_key_is_idle():
    trace = Trace()
    async with Pool(key_rate=Rate(1, per=10)) as pool:
        for key in "aba":
            await pool.run(trace, key, key=key)
    assert (trace.times, now()) == ([0, 1, 10], 11)


async def test_pausing_one_key():
    trace = Trace()
    async with Pool() as pool:
        pool.pause(5, key="a")
        pool.lanes["default"].pause(key="b")
        for key in "abc":
            await pool.submit(trace, key, key=key)
        await asyncio.sleep(8)
        pool.resume(key="b")
        await quiet()
    assert trace.started == {"c": 0, "a": 5, "b": 8}


async def test_one_key_cannot_fill_the_queue_or_block_the_line():
    async with Pool(1, 3, key_queue_size=1) as pool:
        pool.pause(key="hog")
        await pool.submit(echo, key="hog")
        with pytest.raises(QueueFull, match="key_queue_size"):
            pool.submit_nowait(echo, key="hog")
        hogs = [asyncio.create_task(pool.submit(echo, key="hog", priority=9)) for _ in range(3)]
        await quiet()
        for key in range(6):
            await pool.submit(nap, key=key)
        assert not any(hog.done() for hog in hogs)
        hogs.pop(0).cancel()
        pool.resume(key="hog")
        await asyncio.gather(*hogs)
    assert_at_rest(pool)


async def test_a_full_key_drops_its_own_lowest():
    async with Pool(1, overflow="drop_lowest", key_queue_size=1) as pool:
        pool.pause()
        other = await pool.submit(echo, key="b", priority=-9)
        first = await pool.submit(echo, key="a")
        await pool.submit(echo, key="a", priority=1)
        assert (first.state, other.state) == (JobState.DROPPED, JobState.QUEUED)


async def test_blocked_jobs_are_never_scanned():
    async def cost_beside(blocked):
        pool = Pool(queue_size=None, key_limit=1)
        for _ in range(blocked):
            pool.submit_nowait(forever, key="busy", priority=9)
        await quiet()
        with CountingCalls() as counter:
            for key in range(20):
                await pool.run(echo, key=key)
        await pool.close(0)
        return counter.calls

    assert await cost_beside(5000) < 1.1 * await cost_beside(5)


async def test_finished_keys_leave_nothing_behind():
    async def burst(pool):
        for key in range(5000):
            pool.submit_nowait(echo, key=key, unique=key)
        await asyncio.sleep(200)
        await pool.run(echo)
        gc.collect()

    async with Pool(10, None, key_limit=1, key_rate=Rate(1, per=5)) as pool:
        tracemalloc.start()
        try:
            await burst(pool)
            assert tracemalloc.get_traced_memory()[0] < 30_000
        finally:
            tracemalloc.stop()


async def test_unique_shares_an_unfinished_job_and_raises_its_priority():
    async with Pool() as pool:
        job = await pool.submit(nap, 1, "first", unique="u", priority=1)
        assert await pool.submit(echo, unique="u", priority=5) is job
        assert pool.submit_nowait(echo, unique="u") is job
        assert (job.priority, await job, pool.stats().submitted) == (5, "first", 1)
        assert await pool.run(echo, "again", unique="u") == "again"


async def test_a_shared_job_is_cancelled_when_its_last_caller_leaves():
    async with Pool() as pool:
        callers = [asyncio.create_task(pool.run(forever, unique="u")) for _ in range(2)]
        await quiet()
        job = await pool.submit(forever, unique="u")
        with pytest.raises(ExceptionGroup):
            async with pool.group() as group:
                await group.submit(forever, unique="u")
                await group.submit(boom)
        for caller in callers:
            caller.cancel()
        await quiet()
        assert job.state is JobState.RUNNING
        assert job.cancel()
        assert await pool.run(echo, "not doomed", unique="u") == "not doomed"


async def test_blocked_submitters_share_one_job():
    trace = Trace()
    async with Pool(1, 1) as pool:
        await pool.submit(nap)
        await pool.submit(nap)
        callers = [asyncio.create_task(pool.run(trace, n, unique="u")) for n in range(3)]
        await quiet()
        with pytest.raises(QueueFull):
            pool.submit_nowait(trace, unique="u")
        callers.pop(0).cancel()
        assert await asyncio.gather(*callers) == [0, 0]
    assert trace.order == [0]


async def test_one_caller_cannot_leave_twice():
    async with Pool() as pool:
        other = asyncio.create_task(pool.run(nap, 5, "kept", unique="u"))
        await quiet()
        with pytest.raises(TimeoutError):
            async with pool.group() as group:
                job = await group.submit(echo, unique="u")
                await asyncio.wait_for(job.as_future(), 1)
        assert await other == "kept"
