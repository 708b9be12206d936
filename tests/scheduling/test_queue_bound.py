"""A full queue."""

import asyncio

import pytest

from asyncpool import Job, JobDropped, JobState, Lane, Pool, QueueFull, Rate
from tests.helpers import CountingCalls, Trace, assert_at_rest, echo, nap, now, quiet, steps


async def test_free_workers_count_as_room_before_the_dispatcher_has_run():
    async with Pool(3, 2) as pool:
        for _ in range(5):
            pool.submit_nowait(nap)
        with pytest.raises(asyncio.QueueFull):
            pool.submit_nowait(nap)
        await quiet()
        stats = pool.stats()
        assert (stats.running, stats.queued, stats.rejected, stats.submitted) == (3, 2, 1, 5)


@pytest.mark.parametrize(
    ("settings", "options", "accepted"),
    [
        ({"rate": Rate(1, burst=2)}, {}, 4),
        ({"key_limit": 3}, {"key": "a"}, 5),
        ({"key_rate": Rate(1)}, {"key": "a"}, 3),
        ({"key_limit": 2, "key_queue_size": 1}, {"key": "a"}, 3),
        ({"limit": 1}, {}, 3),
        ({}, {"delay": 1}, 2),
    ],
)
async def test_workers_that_a_job_could_not_use_are_no_room(settings, options, accepted):
    async with Pool(10, 2, **settings) as pool:
        with pytest.raises(QueueFull):
            for _ in range(20):
                pool.submit_nowait(nap, **options)
        assert pool.stats().submitted == accepted


async def test_two_lanes_do_not_both_count_the_same_free_workers():
    async with Pool(2, 1, lanes={"a": Lane(), "b": Lane()}) as pool:
        for lane in "aaab":
            pool.submit_nowait(nap, lane=lane)
        with pytest.raises(QueueFull):
            pool.submit_nowait(nap, lane="b")


async def test_a_job_that_can_start_passes_a_queue_full_of_delayed_ones():
    async with Pool(1, 1, overflow="reject") as pool:
        await pool.submit(echo, delay=10)
        assert (await pool.run(echo, 1), now()) == (1, 0)


async def test_submit_waits_for_room():
    async with Pool(1, 1) as pool:
        returned = []
        for _ in range(4):
            await pool.submit(nap)
            returned.append(now())
    assert returned == [0, 0, 1, 2]


async def test_reject():
    async with Pool(1, 1, overflow="reject") as pool:
        await pool.submit(nap)
        await pool.submit(nap)
        with pytest.raises(QueueFull, match="queue_size"):
            await pool.submit(nap)


async def test_drop_lowest_drops_the_lowest_and_newest_even_the_newcomer():
    async with Pool(1, 2, overflow="drop_lowest") as pool:
        await pool.submit(nap, priority=-9)
        await quiet()
        old, new = await pool.submit(echo), await pool.submit(echo, delay=5)
        equal = await pool.submit(echo)
        urgent = pool.submit_nowait(echo, priority=5)
        assert equal.state is new.state is JobState.DROPPED
        urgent.priority = -1
        await pool.submit(echo)
        for job in equal, new, urgent:
            with pytest.raises(JobDropped):
                await job
    assert (old.state, pool.stats().dropped) == (JobState.SUCCEEDED, 3)


async def test_a_newcomer_cannot_steal_a_freed_place():
    async with Pool(1, 1) as pool:
        await pool.submit(nap)
        queued = await pool.submit(nap)
        waiter = asyncio.create_task(pool.submit(echo))
        await quiet()
        assert pool.stats().blocked == 1
        queued.cancel()
        with pytest.raises(QueueFull):
            pool.submit_nowait(echo, priority=9)
        await waiter
        assert now() < 1


@pytest.mark.parametrize("loop_steps", range(4))
async def test_a_cancelled_submit_leaves_no_job(loop_steps):
    trace = Trace()
    async with Pool(1, 1) as pool:
        await pool.submit(nap)
        queued = await pool.submit(nap)
        waiter = asyncio.create_task(pool.submit(trace))
        await quiet()
        queued.cancel()
        await steps(loop_steps)
        cancelled = waiter.cancel()
        await asyncio.wait([waiter])
    assert len(trace.order) == (not cancelled)
    assert_at_rest(pool)


@pytest.mark.parametrize("settings", [{"queue_size": None}, {"overflow": "reject"}])
async def test_a_producer_never_starves_the_loop(settings):
    async with Pool(1, **settings) as pool:
        pool.pause()
        beats = []
        asyncio.get_running_loop().call_soon(beats.append, 1)
        for _ in range(2000):
            try:
                await pool.submit(echo)
            except QueueFull:
                pass
        assert beats


async def test_a_job_that_is_about_to_start_is_not_dropped():
    async with Pool(9, 1, overflow="drop_lowest", key_limit=1) as pool:
        hot = [pool.submit_nowait(nap, key="hot", priority=5) for _ in range(2)]
        await quiet()
        cold = [pool.submit_nowait(nap, key="cold"), pool.submit_nowait(nap)]
        pool.submit_nowait(nap, key="hot", priority=9)
        assert isinstance(hot[1].exception(), JobDropped)
    assert [job.state for job in cold] == [JobState.SUCCEEDED] * 2


async def test_a_producer_does_not_outrun_the_dispatcher():
    queued = []
    async with Pool(10_000, 1) as pool:
        for number in range(10_000):
            await pool.submit(nap)
            if number > 9_500:
                queued.append(pool.stats().queued)
    assert max(queued) <= 260


@pytest.mark.parametrize("shape", ["many keys", "one wide key"])
async def test_a_drop_does_not_look_at_every_job_that_is_about_to_start(shape):
    async def calls_for_each_drop(size):
        is_wide = shape == "one wide key"
        pool = Pool(4 * size, 1, overflow="drop_lowest", key_limit=size if is_wide else 1)
        low = [pool.submit_nowait(echo, key=0 if is_wide else n) for n in range(size)]
        with CountingCalls() as counter:
            for _ in range(size):
                pool.submit_nowait(echo, priority=1, delay=1).add_done_callback(Job.exception)
        assert pool.stats().dropped == size - 1
        await pool.close()
        assert {job.state for job in low} == {JobState.SUCCEEDED}
        return counter.calls / size

    assert await calls_for_each_drop(800) < 1.2 * await calls_for_each_drop(80)


async def test_a_spared_job_is_dropped_once_another_takes_its_keys_place():
    async with Pool(9, 1, overflow="drop_lowest", key_limit=1, on_done=Job.exception) as pool:
        spared = pool.submit_nowait(echo, key="k")
        delayed = [pool.submit_nowait(echo, priority=1, delay=1) for _ in range(2)]
        urgent = pool.submit_nowait(echo, key="k", priority=2)
    states = [job.state.value for job in (spared, *delayed, urgent)]
    assert states == ["dropped", "succeeded", "dropped", "succeeded"]


async def test_a_job_whose_delay_is_over_does_not_shield_one_that_is_still_delayed():
    async with Pool(1, 2, overflow="drop_lowest", on_done=Job.exception) as pool:
        pool.pause()
        due, delayed = (pool.submit_nowait(echo, priority=n, delay=1 + 9 * n) for n in (0, 1))
        await asyncio.sleep(2)
        pool.resume()
        higher = [pool.submit_nowait(echo, priority=9, delay=1) for _ in range(2)]
    states = [job.state.value for job in (due, delayed, *higher)]
    assert states == ["succeeded", "dropped", "succeeded", "succeeded"]
