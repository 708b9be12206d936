"""Lanes, aging and adaptive limits."""

import asyncio
from collections import Counter

import pytest

from asyncpool import Adaptive, Lane, Pool, QueueFull, Rate, Retry
from tests.helpers import Trace, boom, echo, forever, nap, now, quiet


def running(pool):
    return {name: lane.running for name, lane in pool.stats().lanes.items()}


def flood(pool, fn, count, *args):
    for lane in pool.lanes.values():
        for _ in range(count):
            lane.submit_nowait(fn, lane.name, *args)


async def test_reserved_workers_wait_for_their_lane_and_a_limit_caps_it():
    lanes = {"vip": Lane(reserved=2, limit=3), "bulk": Lane()}
    async with Pool(6, lanes=lanes) as pool:
        for _ in range(10):
            await pool.submit(nap, 10, lane="bulk")
        await quiet()
        assert running(pool) == {"vip": 0, "bulk": 4}
        assert [(s.workers, s.idle) for s in pool.stats().lanes.values()] == [(3, 2), (4, 0)]
        for _ in range(10):
            await pool.lanes["vip"].submit(nap, 100)
        await quiet()
        assert running(pool) == {"vip": 2, "bulk": 4}
        await asyncio.sleep(50)
        assert pool.lanes["vip"].stats().running == 3


@pytest.mark.parametrize(
    "settings", [{"workers": 1}, {"workers": 7}, {"workers": 70}, {"rate": Rate(5)}]
)
async def test_lanes_share_workers_or_a_rate_by_weight(settings):
    trace = Trace()
    lanes = {"a": Lane(weight=4), "b": Lane(weight=2), "c": Lane()}
    async with Pool(lanes=lanes, **settings) as pool:
        flood(pool, trace, 150)
    shares = Counter(trace.order[:140])
    assert [shares[name] for name in "abc"] == pytest.approx([80, 40, 20], abs=2)


async def test_an_idle_lane_saves_up_no_turns():
    trace = Trace()
    async with Pool(1, lanes={"a": Lane(), "b": Lane()}) as pool:
        for _ in range(20):
            await pool.run(echo, lane="a")
        flood(pool, trace, 4)
    assert Counter(trace.order[:4]) == {"a": 2, "b": 2}


async def test_each_lane_has_its_own_queue_and_defaults():
    lanes = {"small": Lane(queue_size=1, retry=None), "default": Lane()}
    async with Pool(1, retry=Retry(3), lanes=lanes) as pool:
        pool.pause()
        once, thrice = pool.submit_nowait(boom, lane="small"), pool.submit_nowait(boom)
        with pytest.raises(QueueFull, match="'small'"):
            pool.submit_nowait(boom, lane="small")
        pool.lanes["small"].resize(queue_size=2)
        pool.submit_nowait(echo, lane="small")
    assert (once.attempts, thrice.attempts) == (1, 3)


async def test_a_lane_is_paused_and_resized_while_it_runs():
    pool = Pool(4, lanes={"a": Lane(limit=1), "b": Lane()})
    a, b = pool.lanes.values()
    b.pause()
    flood(pool, Trace(), 20)
    await asyncio.sleep(0.5)
    assert running(pool) == {"a": 1, "b": 0}
    a.resize(limit=None)
    await quiet()
    b.resume()
    b.resize(reserved=3)
    await quiet()
    assert running(pool) == {"a": 4, "b": 0}  # a new reserve never exceeds the pool's workers
    await asyncio.sleep(1.2)
    assert running(pool) == {"a": 1, "b": 3}
    await pool.close(0)


@pytest.mark.parametrize(("aging", "served_at"), [(None, 30), (2, 10)])
async def test_aging_serves_a_low_priority_in_the_end(aging, served_at):
    async with Pool(1, aging=aging) as pool:
        low = await pool.submit(echo)
        for _ in range(30):
            await pool.submit(nap, 1, priority=4.9)
            await asyncio.sleep(0.999)
    assert low.started_at == pytest.approx(served_at)


async def test_priority_range_clamps():
    async with Pool(priority_range=(1, 5)) as pool:
        jobs = [pool.submit_nowait(echo, priority=99), pool.submit_nowait(echo)]
        assert [job.priority for job in jobs] == [5, 1]
        jobs[0].priority = -3
        assert jobs[0].priority == 1


async def test_an_adaptive_limit_follows_a_capacity_that_halves_and_doubles():
    class Service:
        capacity, active = 40, 0

    served = Counter()

    async def call(_):
        Service.active += 1
        overloaded = Service.active > Service.capacity
        await asyncio.sleep(1)
        Service.active -= 1
        served[int(now() // 300), overloaded] += 1
        if overloaded:
            raise ConnectionError

    async with Pool(200, limit=Adaptive(max=200, on=ConnectionError)) as pool:
        async with pool.as_completed(call, iter(int, 1)) as jobs:
            async for job in jobs:
                job.exception()
                if now() >= 900:
                    break
                Service.capacity = (40, 20, 40)[int(now() // 300)]
    for period, capacity in enumerate((40, 20, 40)):
        assert served[period, False] > 0.83 * capacity * 300
        assert served[period, True] < 0.05 * served[period, False]
    assert sum(served[period, False] for period in range(3)) > 0.85 * 100 * 300


async def test_an_adaptive_limit_keeps_to_its_bounds_and_ignores_other_errors():
    async with Pool(limit=Adaptive(min=2, max=8)) as pool:
        lane = pool.lanes["default"]
        for _ in range(50):
            await pool.run(nap)
        assert lane.stats().workers == 3  # a light load is no reason to grow
        await asyncio.gather(*(pool.run(nap) for _ in range(50)))
        await asyncio.gather(*(pool.run(boom) for _ in range(50)), return_exceptions=True)
        lane.resize(weight=2)
        assert lane.stats().workers == 8
        timeouts = (pool.run(forever, timeout=1) for _ in range(50))
        await asyncio.gather(*timeouts, return_exceptions=True)
        assert lane.stats().workers == 2
