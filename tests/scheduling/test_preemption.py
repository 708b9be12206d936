import asyncio

import pytest

from asyncpool import JobState, JobTimeout, Lane, Pool, Rate, checkpoint
from tests.helpers import CountingCalls, Trace, assert_at_rest, echo, nap, now, quiet


async def test_the_lowest_job_gives_way_one_for_each_waiter_and_uses_no_attempt():
    trace = Trace()

    async def slow_to_stop(label):
        try:
            await trace(label, 10)
        finally:
            await asyncio.sleep(2)

    async with Pool(4) as pool:
        jobs = [await pool.submit(slow_to_stop, n, priority=n, preemptible=True) for n in range(4)]
        await quiet()
        jobs[0].priority = 4
        for label in "xy":
            await asyncio.sleep(0.5)
            await pool.submit(trace, label, priority=9)
    assert trace.order[4:] == ["x", "y", 2, 1]
    assert [(job.state, job.attempts) for job in jobs] == [(JobState.SUCCEEDED, 1)] * 4


@pytest.mark.parametrize(
    ("settings", "waiter"),
    [
        ({}, {"priority": 0}),
        ({"rate": Rate(1, per=100)}, {"priority": 9}),
        ({"key_limit": 1}, {"priority": 9, "key": "k"}),
        ({"lanes": {"default": Lane(), "b": Lane()}}, {"priority": 9, "lane": "b"}),
    ],
    ids=["equal", "lacks a token", "lacks its key", "other lane"],
)
async def test_who_does_not_preempt(settings, waiter):
    async with Pool(1, **settings) as pool:
        job = await pool.submit(nap, 10, preemptible=True, key="k")
        await asyncio.sleep(1)
        await pool.submit(echo, **waiter)
    assert job.finished_at == 10


async def test_the_freed_worker_goes_to_the_preemptor_not_another_lane():
    trace = Trace()
    async with Pool(2, lanes={"a": Lane(), "b": Lane(weight=9)}) as pool:
        for label in "12":
            await pool.submit(trace, label, 10, lane="a", preemptible=True)
        await asyncio.sleep(1)
        await pool.submit(trace, "b", lane="b")
        await pool.submit(trace, "urgent", lane="a", priority=1)
    assert trace.order == ["1", "2", "urgent", "b", "2"]


async def test_a_job_is_not_preempted_by_its_own_children():
    async def parent():
        child = await pool.submit(echo, "child", priority=9)
        await asyncio.sleep(1)
        return await child

    async with Pool(1) as pool:
        assert await pool.run(parent, preemptible=True) == "child"
        assert pool.stats().submitted == 2


async def test_an_awaited_job_is_spared_as_it_would_only_start_again():
    async def parent():
        await pool.run(nap, 5, preemptible=True)

    async with Pool(2) as pool:
        job = await pool.submit(parent)
        await asyncio.sleep(1)
        await pool.submit(echo, priority=9)
    assert job.finished_at == 5


async def test_a_victim_of_a_pool_that_stops_draining_is_cancelled():
    async def slow_to_stop():
        try:
            await asyncio.sleep(10)
        finally:
            await asyncio.sleep(2)

    pool = Pool(1)
    victim = await pool.submit(slow_to_stop, preemptible=True)
    await quiet()
    await pool.submit(echo, priority=1)
    await asyncio.sleep(1)
    await pool.close(drain=False)
    assert victim.cancelled()


async def long_job(log, rounds=4):
    for n in range(rounds):
        await asyncio.sleep(1)
        await checkpoint()
        log.append((n, round(now())))


async def test_a_checkpoint_gives_way_stops_the_clock_and_goes_on():
    log = []
    async with Pool(1, rate=Rate(1, per=100, burst=2)) as pool:
        job = await pool.submit(long_job, log, timeout=3.5)
        await asyncio.sleep(1.5)
        urgent = await pool.submit(nap, 10, priority=1)
        await asyncio.sleep(5)
        assert (job.state, urgent.started_at, pool.stats().queued) == (JobState.QUEUED, 2, 1)
        with pytest.raises(JobTimeout):
            await job
    assert (log, now(), job.attempts) == ([(0, 1), (1, 12), (2, 13)], 13.5, 1)


async def test_only_one_of_several_checkpoints_gives_way_to_one_waiter():
    logs = [[], [], []]
    async with Pool(3) as pool:
        for log in logs:
            await pool.submit(long_job, log)
        await asyncio.sleep(0.5)
        await pool.submit(nap, 2, priority=1)
    assert sorted(log[-1][1] for log in logs) == [4, 4, 6]


async def test_a_checkpoint_waits_out_a_pause_and_keeps_its_keys_place():
    log = []
    async with Pool(key_limit=1) as pool:
        await pool.submit(long_job, log, 2, key="k")
        await quiet()
        same_key = await pool.submit(echo, key="k", priority=9)
        pool.lanes["default"].pause(5)
        await pool.join()
    assert (log, round(same_key.started_at)) == ([(0, 5), (1, 6)], 6)


@pytest.mark.parametrize("how", ["job", "task", "close"])
async def test_a_suspended_job_can_be_cancelled_and_is_drained(how):
    tasks = []

    async def job():
        tasks.append(asyncio.current_task())
        await long_job([])

    pool = Pool(1)
    handle = await pool.submit(job, key="k", preemptible=True)
    await quiet()
    pool.pause()
    await asyncio.sleep(2)
    assert pool.jobs() == [handle]
    if how != "close":
        (handle if how == "job" else tasks[0]).cancel()
    await pool.close(drain=False)
    assert handle.cancelled() == (how != "close")
    assert_at_rest(pool)


async def test_outside_a_job_a_checkpoint_only_yields():
    ran = []
    asyncio.get_running_loop().call_soon(ran.append, 1)
    await checkpoint()
    assert ran == [1]


async def test_a_suspended_job_keeps_its_key_even_from_an_awaited_job():
    log = []

    async def parent():
        await pool.run(lambda: echo(log.append("same key")), key="k")

    async with Pool(1, key_limit=1) as pool:
        await pool.submit(long_job, log, 2, key="k")
        await quiet()
        await pool.run(parent, priority=1)
    assert log == [(0, 1), (1, 2), "same key"]


async def test_a_checkpoint_does_not_walk_past_waiters_that_could_not_take_its_place():
    async def calls_at_a_checkpoint(free):
        async def job():
            for _ in range(2 * free):
                pool.submit_nowait(nap)
            with CountingCalls() as counter:
                await checkpoint()
            return counter.calls

        async with Pool(free, None) as pool:
            return await pool.run(job)

    assert await calls_at_a_checkpoint(8000) < 1.2 * await calls_at_a_checkpoint(2000)
