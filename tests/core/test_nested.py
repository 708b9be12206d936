"""Jobs that use their own pool."""

import asyncio
import itertools
import weakref

import pytest

from asyncpool import Lane, Pool, PoolClosed, Rate, current_job
from tests.helpers import Trace, assert_at_rest, echo, nap, now, quiet


async def by_await(pool, fn, items, **options):
    return [await pool.run(fn, item, **options) for item in items]


async def by_gather(pool, fn, items, **options):
    return await asyncio.gather(*(pool.run(fn, item, **options) for item in items))


async def by_wait(pool, fn, items, **options):
    jobs = [await pool.submit(fn, item, **options) for item in items]
    await asyncio.wait(jobs)
    return [job.result() for job in jobs]


async def by_future(pool, fn, items, **options):
    return [await (await pool.submit(fn, item, **options)).as_future() for item in items]


async def by_group(pool, fn, items, **options):
    async with pool.group() as group:
        jobs = [await group.submit(fn, item, **options) for item in items]
    return [job.result() for job in jobs]


async def by_map(pool, fn, items, **options):
    async with pool.map(fn, items, **options) as results:
        return [result async for result in results]


async def by_as_completed(pool, fn, items, **options):
    async with pool.as_completed(fn, items, **options) as jobs:
        return [job.result() async for job in jobs]


@pytest.mark.parametrize(
    "wait", [by_await, by_gather, by_wait, by_future, by_group, by_map, by_as_completed]
)
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"workers": 1}, {}),
        ({"limit": 2}, {}),
        ({"key_limit": 1}, {"key": "k"}),
        ({"key_limit": 1, "key_queue_size": 1, "queue_size": 9}, {"key": "k"}),
        ({"workers": 2, "lanes": {"default": Lane(), "idle": Lane(reserved=1)}}, {}),
    ],
    ids=["worker", "lane", "key", "key queue", "reserve"],
)
async def test_a_tree_of_jobs_finishes_under_each_limit_while_draining(wait, settings, options):
    async def leaves(depth):
        if depth == 0:
            return await nap(1, 1)
        return sum(await wait(pool, leaves, [depth - 1] * 4, **options))

    async with Pool(**{"queue_size": 1, **settings}) as pool:
        root = await pool.submit(leaves, 3, **options)
    assert root.result() == 64
    assert_at_rest(pool)


async def test_a_limit_bends_only_for_awaited_jobs_the_newest_wait_first():
    trace = Trace()

    async def parent(label, after):
        await asyncio.sleep(after)
        await pool.run(trace, label)
        await asyncio.sleep(10)

    async with Pool(2) as pool:
        await pool.submit(parent, "older", 1)
        await pool.submit(parent, "newer", 2)
        await quiet()
        await pool.submit(trace, "unrelated", priority=99)
    # While "newer" works on, not every holder is parked, so "older" waits for its worker.
    assert trace.started == {"newer": 2, "older": 13, "unrelated": 14}


async def test_pauses_rates_and_delays_never_bend():
    trace = Trace()

    async def parent():
        await pool.run(trace, "rate", 0)
        await pool.run(trace, "delay", 0, delay=15)
        pool.pause(20)
        await pool.run(trace, "pause", 0)

    async with Pool(1, rate=Rate(1, per=10)) as pool:
        await pool.run(parent)
    assert trace.started == {"rate": 10, "delay": 25, "pause": 45}


async def test_a_done_callback_is_no_wait():
    trace = Trace()

    async def parent():
        (await pool.submit(trace, "child")).add_done_callback(id)
        await trace("parent", 5)

    async with Pool(1) as pool:
        await pool.submit(parent)
    assert trace.peak == 1


async def test_a_wait_that_is_given_up_stops_bending():
    trace = Trace()

    async def parent():
        child = await pool.submit(trace, "child", delay=2)
        await asyncio.wait([child], timeout=1)
        await trace("parent", 5)

    async with Pool(1) as pool:
        await pool.submit(parent)
    assert trace.started == {"parent": 1, "child": 6}


async def test_a_crawler_keeps_every_worker_busy():
    trace = Trace()

    async def crawl(depth):
        await trace()
        for _ in range(5 if depth else 0):
            await pool.submit(crawl, depth - 1)

    async with Pool(5, 5) as pool:
        await pool.submit(crawl, 3)
    assert (len(trace.order), trace.peak, now()) == (156, 5, 32)


async def test_an_endless_producer_is_held_back():
    async def produce():
        while True:
            await pool.submit(nap)

    async with Pool(3, 10) as pool:
        producer = await pool.submit(produce)
        await asyncio.sleep(100)
        assert pool.stats().queued <= 20
        producer.cancel()


async def test_parents_in_one_lane_await_children_in_another():
    async def parent(depth):
        if depth:
            return 1 + await pool.run(parent, depth - 1, lane="ab"[depth % 2])
        return 0

    async with Pool(2, lanes={"a": Lane(limit=1), "b": Lane(limit=1)}) as pool:
        assert await by_gather(pool, parent, [5, 6], lane="a") == [5, 6]


@pytest.mark.parametrize("what", [lambda pool: current_job(), Pool.join, Pool.close])
async def test_a_job_cannot_wait_for_its_own_end(what):
    async def job():
        await what(pool)

    async with Pool() as pool:
        with pytest.raises(RuntimeError, match="its own end"):
            await pool.run(job)
        assert not pool.closed


async def test_a_pool_that_is_not_draining_refuses_its_own_jobs_too():
    async def parent():
        await asyncio.sleep(1)
        await pool.submit(echo)

    pool = Pool()
    job = await pool.submit(parent)
    await quiet()
    await pool.close(drain=False)
    assert isinstance(job.exception(), PoolClosed)


async def test_a_job_may_run_a_pool_of_its_own():
    async def job():
        async with Pool(1) as inner:
            return await inner.run(echo, 1)

    async with Pool(1) as pool:
        assert await pool.run(job) == 1


@pytest.mark.parametrize("wait", [by_await, by_wait, by_group, by_map])
async def test_a_job_cannot_wait_for_itself_through_unique(wait):
    async def job(_):
        await wait(pool, job, ["u"], unique=str if wait is by_map else "u")

    async with Pool() as pool:
        with pytest.raises(RuntimeError, match="its own end"):
            await pool.run(job, "u", unique="u")


async def test_a_job_that_leaves_a_map_lets_its_children_clean_up_through_the_pool():
    async def child(_):
        try:
            await asyncio.sleep(100)
        finally:
            await pool.run(echo)

    async def parent():
        async with pool.map(child, [1]) as results:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(results), 1)

    async with Pool(2) as pool:
        await pool.run(parent)
    assert now() == 1


async def test_a_paused_key_holds_up_no_other_item_of_a_nested_map():
    trace = Trace()
    async with Pool(1) as pool:
        pool.pause(100, key="a")
        await pool.run(lambda: by_as_completed(pool, trace, "abc", key=str, buffer=3))
    assert trace.started == {"b": 0, "c": 1, "a": 100}


async def test_a_nested_map_does_not_starve_urgent_work():
    async with Pool(4) as pool:
        await pool.submit(by_as_completed, pool, nap, [1] * 100)
        await asyncio.sleep(5.5)
        await pool.run(echo, priority=1)
        assert now() == 6


async def test_a_nested_group_keeps_no_finished_result():
    class Result:
        pass

    alive, counts = weakref.WeakSet(), []

    async def link(group, left):
        counts.append(len(alive))
        if left:
            await group.submit(link, group, left - 1)
        alive.add(result := Result())
        return result

    async def parent():
        async with pool.group() as group:
            await group.submit(link, group, 50)

    async with Pool(1) as pool:
        await pool.run(parent)
    assert max(counts) < 3


async def test_blocked_submissions_of_a_job_are_released_in_batches():
    async def parent():
        await asyncio.gather(*(pool.submit(echo) for _ in range(3000)))

    accepted = [0]
    async with Pool(1, 1) as pool:
        job = await pool.submit(parent)
        while not job.done():
            await asyncio.sleep(0)
            accepted.append(pool.stats().submitted)
    assert max(b - a for a, b in itertools.pairwise(accepted)) < 1000
