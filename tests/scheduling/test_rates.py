import asyncio
import bisect
import random

import pytest

from asyncpool import Lane, Pool, Rate
from tests import loops
from tests.helpers import Trace, echo


@pytest.mark.parametrize(
    ("rate", "costs", "expected"),
    [
        (Rate(1, per=60), [None] * 3, [0, 60, 120]),
        ([Rate(2, burst=3), Rate(99, burst=99, weighted=True)], [9] * 5, [0, 0, 0, 0.5, 1]),
        ([Rate(10), Rate(3, per=30, burst=3)], [None] * 5, [0, 0.1, 0.2, 10, 20]),
        (Rate(10, burst=10, weighted=True), [6, 4, 5, 0], [0, 0, 0.5, 0.5]),
        (Rate(10, burst=10, weighted=True), [50, 1, 50], [0, 4.1, 5.1]),
    ],
)
@pytest.mark.parametrize("where", ["rate", "key_rate"])
async def test_starts_keep_to_the_rate(where, rate, costs, expected):
    trace = Trace()
    async with Pool(**{where: rate}) as pool:
        for cost in costs:
            await pool.submit(trace, key="k", **({} if cost is None else {"cost": cost}))
    assert trace.times == expected


async def test_a_lull_saves_up_no_more_than_the_burst():
    trace = Trace()
    async with Pool(rate=Rate(1000, burst=2)) as pool:
        await pool.run(echo)
        await asyncio.sleep(100)
        for _ in range(4):
            await pool.submit(trace)
    assert trace.times == [100, 100, 100.001, 100.002]


async def test_a_job_waiting_on_its_lanes_rate_holds_no_worker():
    trace = Trace()
    async with Pool(1, rate=Rate(1), lanes={"a": Lane(rate=Rate(1, per=10)), "b": Lane()}) as pool:
        for label in ("a1", "a2", "b1", "b2"):
            await pool.submit(trace, label, 0, lane=label[0])
    assert trace.started == {"a1": 0, "b1": 1, "b2": 2, "a2": 10}


class CoarseLoop(loops.VirtualLoop):
    """A clock that counts milliseconds, with timers that fire early or late, as uvloop's do."""

    jitter = random.Random(0)

    def call_at(self, when, callback, *args, context=None):
        late = self.jitter.choice([0, 0, 0, 0.001, 0.002])
        return super().call_at(round(when + late, 3), callback, *args, context=context)


@pytest.mark.parametrize(("n", "per"), [(1, 60), (7, 1), (30, 1), (900, 1), (5000, 0.1), (7000, 1)])
def test_a_rate_is_reached_and_never_exceeded_on_a_coarse_clock(n, per):
    async def main():
        async with Pool(1000, rate=Rate(n, per)) as pool:
            return [await pool.submit(echo) for _ in range(3 * n + 1)]

    with asyncio.Runner(loop_factory=CoarseLoop) as runner:
        starts = [job.started_at for job in runner.run(main())]
    busiest = max(bisect.bisect(starts, t + per - 1e-6) - i for i, t in enumerate(starts))
    assert busiest <= n
    assert starts[-1] - starts[0] <= 3 * per * 1.05
