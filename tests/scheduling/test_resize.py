import asyncio
import tracemalloc

import pytest

from asyncpool import Lane, Pool, Rate, current_job
from tests.helpers import Trace, echo, nap


@pytest.mark.parametrize("scope", ["pool", "lane", "key_rate", "key"])
@pytest.mark.parametrize(
    ("old", "new", "times"),
    [
        (Rate(1, per=1000), Rate(1), [0, 1.999, 2.999]),
        (Rate(1, per=1000), None, [0, 1, 1]),
        (Rate(1, per=2), Rate(1, per=10), [0, 6, 16]),
        (Rate(1, per=2), Rate(1, per=2), [0, 2, 4]),
        (Rate(1, per=2), [Rate(9), Rate(1, per=2)], [0, 2, 4]),
        (Rate(1, per=2), Rate(1, per=2, burst=2), [0, 1, 2]),
    ],
)
async def test_a_new_rate_holds_at_once_and_what_was_spent_stays_spent(scope, old, new, times):
    pool, trace = Pool(), Trace()
    target = pool.lanes["default"] if scope == "lane" else pool
    name, key = (
        "key_rate" if scope == "key_rate" else "rate",
        {"key": "k"} if scope == "key" else {},
    )
    target.resize(**{name: old}, **key)
    for _ in range(3):
        await pool.submit(trace, key="k")
    await nap(1)
    target.resize(**{name: new}, **key)
    await pool.close()
    assert trace.times == times


async def test_a_job_may_set_its_keys_rate_each_time_without_escaping_it():
    pool, trace = Pool(key_limit=1), Trace()

    async def visit(host):
        pool.resize(key=host, rate=Rate(1, per=5))
        await trace(host, 0)

    await pool.map(visit, "aaaa", key=str)
    assert trace.times == [0, 0, 5, 10]


async def test_a_keys_own_limit_outlasts_the_key_and_the_lanes_changes():
    pool = Pool(lanes={"a": Lane(key_limit=1), "b": Lane(key_limit=2)})

    async def peaks(lane="a"):
        traces = {"x": Trace(), "y": Trace()}
        await pool.map(lambda key: traces[key](), "xy" * 6, key=str, lane=lane)
        return [trace.peak for trace in traces.values()]

    pool.lanes["a"].resize(key="x", limit=3)
    assert (await peaks(), await peaks("b")) == ([3, 1], [2, 2])
    pool.resize(key_limit=4)
    pool.resize(key="x", rate=Rate(100))
    assert (await peaks(), await peaks("b")) == ([3, 4], [4, 4])
    pool.resize(key="x", limit=None)
    pool.lanes["a"].resize(key_limit=None)
    assert await peaks() == [6, 6]


async def test_waiting_jobs_follow_a_new_limit_and_running_ones_go_on():
    pool, trace = Pool(key_limit=1), Trace()
    for _ in range(6):
        await pool.submit(trace, None, 2, key="k")
    await nap(1)
    pool.resize(key="k", limit=3)
    await nap(0.5)
    pool.resize(key="k", limit=None)
    await pool.close()
    assert trace.times == [0, 1, 1, 3, 5, 7]


async def test_an_empty_list_frees_one_key_from_the_lanes_rate():
    pool, trace = Pool(key_rate=Rate(1)), Trace()
    pool.resize(key="ours", rate=[])
    await pool.map(trace, ["ours"] * 3, key=str)
    assert trace.times == [0, 0, 0]


async def test_a_weighted_rate_that_comes_later_counts_cost():
    pool = Pool(rate=Rate(100))
    pool.resize(key="k", rate=Rate(10, weighted=True))

    async def started():
        return current_job().started_at

    assert await asyncio.gather(*(pool.run(started, key="k", cost=30) for _ in "ab")) == [0, 3]


def test_keys_with_their_own_limits_take_little_memory_and_give_it_back():
    pool, rate, keys = Pool(), Rate(1), list(range(20_000))
    tracemalloc.start()
    try:
        for key in keys:
            pool.resize(key=key, limit=2, rate=rate)
        held = tracemalloc.get_traced_memory()[0]
        for key in keys:
            pool.resize(key=key, limit=None, rate=None)
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held / len(keys) < 200
    assert left < 250_000  # Python keeps some tuples for reuse


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"key": None, "rate": Rate(1)}, "None is no key"),
        ({"key": [], "limit": 1}, "key must be hashable"),
        ({"key": "k"}, "only a limit and a rate"),
        ({"key": "k", "key_limit": 1}, "only a limit and a rate"),
        ({"key": "k", "workers": 1, "limit": 1}, "only a limit and a rate"),
        ({"key": "k", "limit": 0}, "limit must be at least 1"),
        ({"key": "k", "limit": 2, "rate": Rate(1)}, "key_order runs one job"),
        ({"workers": 1, "key_limit": 2}, "key_order runs one job"),
        ({"workers": 1, "rate": 5}, r"like Rate\(10"),
        ({"limit": 2}, "pass key="),
    ],
)
async def test_a_bad_change_changes_nothing(changes, complaint):
    pool = Pool(lanes={"default": Lane(), "ordered": Lane(key_order=True)})
    with pytest.raises((TypeError, ValueError), match=complaint):
        pool.resize(**changes)
    jobs = [await pool.submit(echo, key="k") for _ in range(3)]
    await pool.close()
    assert (pool.workers, jobs[-1].finished_at) == (100, 0)
