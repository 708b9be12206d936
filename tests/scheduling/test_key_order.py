import asyncio
import random
from collections import defaultdict

import pytest

from asyncpool import Breaker, Lane, Pool, QueueFull, Retry, Snooze, checkpoint
from tests import loops
from tests.helpers import Trace, assert_at_rest, boom, echo, nap, now, quiet, steps


@pytest.mark.parametrize("breaker", [None, Breaker(2, cooldown=1)])
async def test_each_key_keeps_its_order_through_retries_snoozes_delays_and_priorities(breaker):
    rng, handled, running = random.Random(1), defaultdict(list), set()

    async def handle(key, number):
        assert key not in running
        running.add(key)
        await nap(rng.random())
        running.remove(key)
        if rng.random() < 0.4:
            raise rng.choice([OSError(), Snooze(1), Snooze(1, pause=True)])
        handled[key].append(number)

    async with Pool(4, 10, key_order=True, retry=Retry(50, OSError), breaker=breaker) as pool:
        async with pool.group() as group:
            for number in range(300):
                options = {"priority": rng.randint(0, 3), "delay": rng.choice([0, 0, 2])}
                await group.submit(handle, number % 7, number, key=number % 7, **options)
    assert handled == {key: list(range(key, 300, 7)) for key in range(7)}


async def test_priority_ranks_a_key_by_its_first_job_and_no_key_is_no_order():
    pool, trace = Pool(workers=1, key_order=True), Trace()
    for label, key, priority in (
        ("a1", "a", 0),
        ("a2", "a", 9),
        ("b1", "b", 1),
        ("x", None, 0),
        ("y", None, 2),
    ):
        await pool.submit(trace, label, key=key, priority=priority)
    await quiet()
    assert "1 waiting for an earlier job of its key" in pool.dump()
    await pool.close()
    assert trace.order == ["y", "b1", "a1", "a2", "x"]


async def test_a_job_that_has_ended_in_any_way_holds_up_none():
    pool, trace = Pool(key_order=True), Trace()
    failing = await pool.submit(boom, "boom", 1, key="k")
    delayed, middle = [await pool.submit(echo, key="k", delay=60) for _ in range(2)]
    late = await pool.submit(echo, key="k", delay=9, deadline=3)
    await pool.submit(trace, key="k")
    await nap(2)
    middle.cancel()
    delayed.cancel()
    await pool.close()
    assert (trace.times, bool(failing.exception() and late.exception())) == ([3], True)
    assert_at_rest(pool)


@pytest.mark.parametrize("overflow", ["wait", "reject"])
async def test_a_burst_of_callers_is_not_overtaken(overflow):
    pool, trace, tasks = Pool(1, 900, overflow=overflow, key_order=True), Trace(), []
    called = []

    async def call():
        called.append(number := len(called))
        await pool.run(trace, number, 0, key="k")

    for count in 600, 1, 1, 400, 1, 1:
        tasks += [asyncio.create_task(call()) for _ in range(count)]
        await steps(1)
    errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert trace.order == [n for n in called if not isinstance(errors[n], QueueFull)]
    assert len(trace.order) >= 900


async def test_a_producer_yields_and_leaves_no_job_if_it_is_cancelled_then():
    pool, jobs = Pool(queue_size=None, key_order=True), []

    async def produce():
        while True:
            jobs.append(await pool.submit(nap, key="k"))

    task = asyncio.create_task(produce())
    await steps(3)
    task.cancel()
    await asyncio.wait([task])
    assert pool.jobs() == jobs != []
    await pool.close()


async def test_an_awaited_job_takes_the_earlier_ones_of_its_key_along():
    pool, trace = Pool(workers=1, key_order=True), Trace()

    async def parent():
        for label in "bulk", "first", "second":
            await pool.submit(trace, label, key=label == "bulk", preemptible=True)
        await pool.submit(trace, "urgent", priority=5, delay=0.5)
        await pool.run(trace, "awaited", key=False)

    await pool.run(parent)
    await pool.close()
    assert trace.order == ["first", "second", "awaited", "urgent", "bulk"]


async def test_a_first_job_at_a_checkpoint_goes_on_for_an_awaited_one():
    pool = Pool(workers=1, key_order=True)

    async def long():
        await nap(1)
        await checkpoint()

    await pool.submit(long, key="k")
    await quiet()
    assert await pool.run(lambda: pool.run(echo, 5, key="k"), priority=1) == 5


@pytest.mark.parametrize("way", ["run", "map", "group", "through another job"])
async def test_awaiting_a_later_job_of_its_own_key_raises(way):
    pool = Pool(key_order=True)

    async def first():
        if way == "map":
            await pool.map(echo, [1], key="k")
        elif way == "group":
            async with pool.group() as group:
                await group.submit(echo, key="k")
        elif way == "run":
            await pool.run(echo, key="k")
        else:
            await pool.run(lambda: pool.run(echo, key="k"))

    with pytest.raises(RuntimeError, match="key_order runs only after"):
        await pool.run(first, key="k")
    await pool.close()
    assert now() < 1


async def test_two_keys_that_await_each_others_later_jobs_do_not_hang():
    pool = Pool(key_order=True)
    calls = [pool.run(lambda b=b: pool.run(echo, key=b), key=a) for a, b in ("ab", "ba")]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert sorted(type(each).__name__ for each in results) == ["Deadlock", "NoneType"]


async def test_a_job_may_fill_the_queue_with_later_ones_of_its_key():
    pool, trace = Pool(queue_size=2, key_order=True), Trace()

    async def first():
        for number in range(9):
            await pool.submit(trace, number, key="k")

    await pool.run(first, key="k")
    await pool.close()
    assert trace.order == list(range(9))


async def test_jobs_behind_a_delayed_one_count_against_the_bound():
    pool = Pool(queue_size=2, key_order=True)
    pool.submit_nowait(echo, key="k", delay=5)
    pool.submit_nowait(echo, key="k")
    with pytest.raises(QueueFull):
        pool.submit_nowait(echo, key="k")
    await pool.close()


def test_bad_settings():
    with pytest.raises(ValueError, match="drop the limit of 2"):
        Lane(key_order=True, key_limit=2)
    with pytest.raises(TypeError, match="True or False"):
        Pool(key_order="key")


def test_a_wait_that_a_closed_loop_left_does_not_favour_its_key():
    pool, loop, trace = Pool(workers=1, key_order=True), loops.VirtualLoop(), Trace()
    loop.run_until_complete(pool.submit(lambda: pool.run(nap, key="low")))
    loop.run_until_complete(quiet())
    loop.close()

    async def main():
        await pool.submit(trace, "low", key="low", priority=-1)
        await pool.submit(trace, "high", key="high")
        await pool.close()

    with asyncio.Runner(loop_factory=loops.VirtualLoop) as runner:
        runner.run(main())
    assert trace.order == ["high", "low"]


def test_an_executors_map_keeps_the_order_through_a_full_queue():
    trace = Trace()
    with Pool(queue_size=1, key_order=True).executor() as executor:
        list(executor.options(key="k").map(trace, range(600), [0] * 600))
    assert trace.order == list(range(600))
