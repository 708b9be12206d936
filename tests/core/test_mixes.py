"""Seeded mixes of every feature through the public API. Nothing may hang, leak or be lost."""

import asyncio
import random
import re
import threading
import time
from collections import Counter

import pytest

from asyncpool import (
    Adaptive,
    JobState,
    JobTimeout,
    Lane,
    Pool,
    PoolError,
    Rate,
    Retry,
    checkpoint,
    in_thread,
)
from tests.helpers import (
    assert_at_rest,
    assert_no_tasks,
    broken,
    deaf,
    forever,
    future,
    logged,
    now,
)

CLEANUP = 2


def random_pool(rng, **settings):
    def maybe(*values):
        return rng.choice(values) if rng.random() < 0.4 else None

    lanes = {
        name: Lane(
            reserved=maybe(1) or 0,
            limit=maybe(1, 2, Adaptive(max=3)),
            weight=rng.choice([1, 3]),
            queue_size=rng.choice([2, 3, None]),
            overflow=maybe("reject", "drop_lowest") or "wait",
            aging=maybe(1),
            rate=maybe(Rate(3), Rate(5, burst=3, weighted=True)),
            key_limit=maybe(1, 2),
            key_rate=maybe(Rate(2)),
            key_queue_size=maybe(1, 2),
            target=maybe(5),
        )
        for name in "abc"[: rng.randint(1, 3)]
    }
    workers = sum(lane.reserved for lane in lanes.values()) + rng.randint(1, 3)
    rate = maybe(Rate(4))
    if rate or any(lane.rate or lane.key_rate for lane in lanes.values()):  # so that costs count
        rate = [*filter(None, [rate]), Rate(50, burst=20, weighted=True)]
    return Pool(workers, lanes=lanes, rate=rate, grace=maybe(2) or 0, **settings), lanes


class Chaos:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.done = Counter()
        self.pool, self.lanes = random_pool(self.rng, on_done=self.on_done, cleanup=CLEANUP)
        self.release = future()  # of the jobs that ignore cancellation
        if seed % 2:
            self.pool.add_observer(broken)
            self.pool.add_wrapper(broken)
        self.depth = seed % 3

    def on_done(self, job):
        self.done[job] += 1
        job.exception()

    def options(self, depth):
        rng = self.rng
        extras = {
            "priority": rng.randint(0, 3),
            "key": rng.randint(1, 2),
            "timeout": rng.choice([1, 20]),
            "expires": 6,
            "deadline": rng.choice([2, 9]),
            "delay": 1,
            "cost": 4,
            "retry": Retry(2, backoff=rng.choice([0, 1]), jitter=False),
            "preemptible": True,
            "unique": (depth, rng.randint(1, 3)),
        }
        chosen = {name: value for name, value in extras.items() if rng.random() < 0.3}
        return {"lane": rng.choice(list(self.lanes)), **chosen}

    async def job(self, depth):
        try:
            await self.work(depth)
        except asyncio.CancelledError:
            manner = self.rng.randrange(8)
            if manner < 2:
                await (forever() if manner else deaf(self.release))
            raise

    async def work(self, depth):
        for _ in range(self.rng.randint(0, 2)):
            await asyncio.sleep(self.rng.choice([0, 0.5, 1]))
            await checkpoint()
            if depth:
                await self.use_pool(depth - 1)
        if self.rng.random() < 0.2:
            raise KeyError

    async def use_pool(self, depth):
        pool, way = self.pool, self.rng.randrange(5)
        try:
            if way == 0:
                await pool.submit(self.job, depth, **self.options(depth))
            elif way == 1:
                calls = [pool.run(self.job, depth, **self.options(depth)) for _ in range(2)]
                await asyncio.gather(*calls, return_exceptions=True)
            elif way == 2:
                async with pool.group() as group:
                    for _ in range(3):
                        await group.submit(self.job, depth, **self.options(depth))
            elif way == 3:
                options = {**self.options(depth), "unique": None}
                async with pool.map(self.job, [depth] * 3, **options) as results:
                    async for _ in results:
                        pass
            else:
                await pool.submit_nowait(self.job, depth, **self.options(depth))
        except* (PoolError, KeyError):
            pass

    def check_limits(self):
        if self.depth:
            return  # limits bend for nested jobs
        running = [job for job in self.pool.jobs() if job.state is JobState.RUNNING]
        assert len(running) == self.pool.stats().running
        for (lane, key), count in Counter((job.lane, job.key) for job in running).items():
            assert key is None or count <= (self.lanes[lane].key_limit or count)

    async def run(self):
        rng, pool, callers = self.rng, self.pool, []
        for _ in range(25):
            callers.append(asyncio.create_task(self.use_pool(self.depth)))
            await asyncio.sleep(rng.choice([0, 0, 0.5]))
            self.check_limits()
            event, jobs = rng.randrange(12), pool.jobs()
            if event == 0:
                rng.choice(callers).cancel()
            elif event == 1 and jobs:
                rng.choice(jobs).cancel()
            elif event == 2 and jobs:
                rng.choice(jobs).priority = rng.randint(0, 5)
                rng.choice(jobs).cost = rng.randint(0, 5)
            elif event == 3:
                rng.choice([pool, *pool.lanes.values()]).pause(2, key=rng.choice([None, 1]))
        if rng.random() < 0.5:
            await asyncio.wait(callers)
        grace, began = rng.choice([None, None, 0, 3]), now()
        await pool.close(grace, drain=rng.random() < 0.7)
        assert grace is None or now() - began <= grace + CLEANUP + 1 + 1e-6
        await asyncio.wait(callers)
        assert [c.exception() for c in callers if not c.cancelled() and c.exception()] == []
        self.release.set_result(None)
        await asyncio.sleep(1)


@pytest.mark.parametrize("batch", range(6))
async def test_every_job_settles_exactly_once(batch, on_log):
    events = []
    if batch % 2:
        on_log(broken)
        asyncio.get_running_loop().set_exception_handler(lambda _, event: events.append(event))
    for seed in range(batch * 25, batch * 25 + 25):
        chaos = Chaos(seed)
        await chaos.run()
        assert set(chaos.done.values()) == {1}, seed
        assert len(chaos.done) == chaos.pool.stats().submitted
        errors = (job.exception() for job in chaos.done)
        assert all(isinstance(error, PoolError | KeyError | None) for error in errors)
        assert_at_rest(chaos.pool)
        assert_no_tasks()
    expected = "asyncpool could not log: (hook|job|work|lane)(?!.*own code was interrupted)"
    assert [event for event in events if not re.match(expected, event["message"])] == []


@pytest.mark.real_time
@pytest.mark.parametrize("seed", range(3))
async def test_threads_that_outlive_their_jobs_keep_the_limits_and_lose_no_error(seed, caplog):
    rng, lock = random.Random(seed), threading.Lock()
    active, finished, raised, errors = Counter(), Counter(), [], []

    def work(number, key, seconds):
        with lock:
            active.update([None, key])
            assert active[None] <= 4 and active[key] <= 2
        time.sleep(seconds)
        with lock:
            active.subtract([None, key])
        if number % 5 == 0:
            raised.append(KeyError(number))
            raise KeyError(number)
        finished[number] += 1

    async with Pool(4, key_limit=2, on_done=lambda job: errors.append(job.exception())) as pool:
        for number in range(100):
            key = rng.randrange(3)
            options = pool.options(
                key=key,
                priority=rng.randrange(3),
                timeout=rng.choice([None, 0.003]),
                retry=rng.choice([None, Retry(on=JobTimeout, backoff=0)]),
                preemptible=rng.random() < 0.3,
            )
            await options.submit(in_thread(work), number, key, rng.random() / 100)
            await asyncio.sleep(0.001)
            if rng.random() < 0.3 and pool.jobs():
                rng.choice(pool.jobs()).cancel()
    errors += [record.exc_info[1] for record in logged(caplog)]
    own = [error for error in errors if not isinstance(error, PoolError | None)]
    assert sorted(map(repr, own)) == sorted(map(repr, raised))
    assert (set(finished.values()), active[None]) == ({1}, 0)
    assert_at_rest(pool)
