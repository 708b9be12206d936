import asyncio
import dataclasses
import gc
import logging
import random
import tracemalloc

import pytest

from asyncpool import Lane, Percentiles, Pool, Retry
from tests.helpers import boom, echo, logged, nap, quiet


async def test_percentiles_are_within_five_percent():
    rng = random.Random(0)
    lengths = sorted(rng.lognormvariate(-4, 2) % 20 for _ in range(3000))
    async with Pool(3000, lanes={"a": Lane(), "b": Lane()}) as pool:
        pool.pause(2)
        pool.lanes["b"].pause(30)
        await asyncio.gather(*(pool.run(nap, n, lane=rng.choice("aaab")) for n in lengths))
        stats = pool.stats()
    exact = [lengths[int(share * 3000) - 1] for share in (0.5, 0.95, 0.99, 1)]
    assert dataclasses.astuple(stats.run) == pytest.approx(exact, rel=0.05)
    assert dataclasses.astuple(stats.wait) == pytest.approx((2, 30, 30, 30), rel=0.05)
    assert stats.lanes["a"].wait.max == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.running = 1


async def test_figures_cover_about_the_last_minute():
    async with Pool(10) as pool:
        await pool.run(nap, 9)
        for _ in range(1200):
            await pool.submit(nap, 1)
        await pool.join()
        stats = pool.stats()
        assert (stats.throughput, stats.run.max) == (pytest.approx(10, rel=0.05), 1)
        await asyncio.sleep(70)
        stats = pool.stats()
        assert (stats.throughput, stats.run, stats.succeeded) == (0, Percentiles(), 1201)


async def test_delays_and_backoff_are_not_waits():
    async with Pool() as pool:
        job = await pool.submit(boom, delay=5, retry=Retry(2, backoff=5))
        await asyncio.sleep(3)
        assert pool.stats().oldest_wait == 0
        await pool.join()
        assert (job.exception() is not None, pool.stats().wait.max) == (True, 0)


@pytest.mark.parametrize("options", [{}, {"priority": -1}, {"key": "k"}])
async def test_oldest_wait(options):
    async with Pool() as pool:
        pool.pause()
        jobs = [await pool.submit(echo)]
        await asyncio.sleep(1)
        jobs.append(await pool.submit(echo, **options))
        await asyncio.sleep(2)
        await pool.submit(echo, priority=5)
        for job, expected in zip(jobs, (3, 2), strict=True):
            assert pool.stats().oldest_wait == expected
            job.cancel()


async def test_a_lane_logs_once_when_it_starts_and_stops_missing_its_target(caplog):
    caplog.set_level(logging.INFO, "asyncpool")
    async with Pool(target=2) as pool:
        await asyncio.gather(*(pool.run(nap, 1 if n < 30 else 3) for n in range(40)))
        assert pool.stats().within_target == 0.75
        for _ in range(100):
            await pool.run(nap, 1)
        assert pool.stats().within_target == 1
    assert [record.levelname for record in logged(caplog, "lane='default'")] == ["WARNING", "INFO"]


async def test_the_figures_take_constant_memory():
    async def memory_after(jobs):
        for _ in range(jobs):
            await pool.submit(echo)
        await pool.join()
        await quiet()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    async with Pool() as pool:
        tracemalloc.start()
        try:
            assert -await memory_after(2048) + await memory_after(4 * 2048) < 100_000
        finally:
            tracemalloc.stop()
