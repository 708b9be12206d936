"""What the scheduling features cost, and whether they do their job in real time."""

import asyncio
import bisect
import itertools
from collections import Counter
from time import perf_counter

from asyncpool import Adaptive, JobTimeout, Lane, Pool, Rate
from bench.harness import measure, median, print_table


async def short(_):
    await asyncio.sleep(0)


async def cost(count, featured, all_waiting):
    """Featured: 8 lanes, 10,000 keys and aging."""
    names = [str(n) for n in range(8)]
    lanes = {name: Lane(aging=1, key_limit=2) for name in names} if featured else None
    began = perf_counter()
    async with Pool(1000, None if all_waiting else 1000, lanes=lanes) as pool:
        if all_waiting:
            pool.pause()  # until the block is left
        for i in range(count):
            if featured:
                await pool.submit(short, i, lane=names[i % 8], key=i % 10_000)
            else:
                await pool.submit(short, i)
    assert pool.stats().succeeded == count
    return {"seconds": (perf_counter() - began) / count}


async def flood(contender, seconds):
    """100 workers and 20 ms jobs take 5,000 a second. Bulk offers 10,000 and urgent 200."""
    waits, bulk_done = [], 0

    async def job(lane, submitted):
        nonlocal bulk_done
        if lane == "urgent":
            waits.append(perf_counter() - submitted)
        await asyncio.sleep(0.02)
        bulk_done += lane == "bulk"

    if contender == "asyncpool":
        pool = Pool(100, None, lanes={"urgent": Lane(reserved=10), "bulk": Lane()})
        drain = pool.close

        async def submit(lane):
            await pool.submit(job, lane, perf_counter(), lane=lane)
    elif contender == "aiojobs":
        import aiojobs

        scheduler = aiojobs.Scheduler(limit=100, pending_limit=0)
        drain = scheduler.wait_and_close

        async def submit(lane):
            await scheduler.spawn(job(lane, perf_counter()))
    else:
        semaphore, tasks = asyncio.Semaphore(100), []

        async def limited(*args):
            async with semaphore:
                await job(*args)

        async def submit(lane):
            tasks.append(asyncio.create_task(limited(lane, perf_counter())))

        async def drain():
            await asyncio.wait(tasks)

    began, ticks = perf_counter(), int(seconds * 200)
    for tick in range(ticks):
        await asyncio.sleep(began + tick / 200 - perf_counter())
        for lane in ("bulk",) * 50 + ("urgent",):
            await submit(lane)
    bulk_rate = bulk_done / (perf_counter() - began)
    await drain()
    assert len(waits) == ticks
    return {"p99": sorted(waits)[int(ticks * 0.99)], "bulk": bulk_rate}


async def adaptive(overload, informed, seconds):
    """A service of 20 ms calls whose capacity goes 100, 50, 100. `informed` is told each change."""
    capacity, active, calls = 100, 0, Counter()

    async def call(_):
        nonlocal active
        active += 1
        load = active / capacity
        try:
            await asyncio.sleep(0.02 * max(1, load) if overload == "slows down" else 0.02)
        finally:
            active -= 1
        if overload == "refuses" and load > 1:
            raise ConnectionError

    async def consume():
        async with pool.as_completed(call, itertools.count()) as jobs:
            async for job in jobs:
                calls[job.exception() is None] += 1

    limit = Adaptive(max=500, on=(JobTimeout, ConnectionError))
    async with Pool(500, limit=limit, timeout=0.03) as pool:
        consumer = asyncio.create_task(consume())
        for capacity in (100, 50, 100):
            if informed:
                pool.lanes["default"].resize(limit=capacity)
            await asyncio.sleep(seconds)
        consumer.cancel()
        await asyncio.wait([consumer])
    return {"good": calls[True], "overloaded": calls[False] / calls.total()}


async def rate(per_second, seconds):
    starts = []

    async def job():
        starts.append(perf_counter())

    async with Pool(1000, rate=Rate(per_second)) as pool:
        for _ in range(per_second * seconds + 1):
            await pool.submit(job)
    busiest = max(bisect.bisect_left(starts, start + 1) - i for i, start in enumerate(starts))
    return {"reached": (len(starts) - 1) / (starts[-1] - starts[0]), "busiest": busiest}


def microseconds(count, featured, all_waiting, package):
    args = "scheduling:cost", count, featured, all_waiting
    repeats = 3 if count < 1_000_000 else 1
    runs = [measure(*args, collector="tuned", package=package) for _ in range(repeats)]
    return f"{median(runs)['seconds'] * 1e6:.1f} µs"


def report(scale, builds):
    rows = [
        [
            label,
            "8 lanes, 10,000 keys, aging" if featured else "plain",
            *(microseconds(int(count * scale), featured, waiting, p) for p in builds.values()),
        ]
        for label, count, waiting in [
            ("steady stream", 200_000, False),
            ("100,000 waiting", 100_000, True),
            ("1,000,000 waiting", 1_000_000, True),
        ]
        for featured in (False, True)
    ]
    print_table("Cost of a job", ["", "pool", *builds], rows)

    rows = []
    for name in ("asyncpool", "Semaphore", "aiojobs"):
        run = measure("scheduling:flood", name, max(0.5, 5 * scale), collector="default")
        rows.append([name, f"{run['p99'] * 1000:,.1f} ms", f"{run['bulk']:,.0f}"])
    print_table(
        "A flood of twice the capacity", ["", "urgent p99 wait", "bulk jobs a second"], rows
    )

    rows = []
    for overload in ("refuses", "slows down"):
        best, run = (
            measure("scheduling:adaptive", overload, told, max(0.5, 6 * scale))
            for told in (True, False)
        )
        rows.append([overload, f"{run['good'] / best['good']:.0%}", f"{run['overloaded']:.1%}"])
    print_table(
        "Adaptive", ["an overloaded service", "of the best throughput", "calls overloaded"], rows
    )

    rows = []
    for per_second in (10, 1000, 50_000):
        run = measure("scheduling:rate", per_second, max(1, int(5 * scale)))
        rows.append(
            [f"{per_second:,}", f"{run['reached'] / per_second:.1%}", f"{run['busiest']:,}"]
        )
    print_table("Rates", ["starts a second", "reached", "most in any second"], rows)
