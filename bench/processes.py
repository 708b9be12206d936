"""Calls in other processes, beside `ProcessPoolExecutor`, aiomultiprocess and one loop."""

import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from itertools import product

import uvloop

from asyncpool import Pool, Processes, in_process
from bench.harness import measure, median, print_table

CORES = 2
WORKERS = 100  # a default pool's


def tiny(number):
    return number


async def tiny_async(number):
    return number


async def wait_then_compute(number):
    await asyncio.sleep(0.01)
    end = time.thread_time() + 0.001
    while time.thread_time() < end:
        pass
    return number


def started_at(_):
    start = time.monotonic()
    time.sleep(0.005)
    return start


async def with_semaphore(call, items):
    async def limited(item):
        async with room:
            return await call(item)

    room = asyncio.Semaphore(WORKERS)
    return await asyncio.gather(*map(limited, items))


@asynccontextmanager
async def asyncpool_processes(fn):
    async with Processes(CORES) as cores, Pool(WORKERS) as pool:
        yield partial(pool.map, in_process(fn, cores))


@asynccontextmanager
async def one_loop(fn):
    async with Pool(WORKERS) as pool:
        yield partial(pool.map, fn)


@asynccontextmanager
async def executor(fn):
    loop = asyncio.get_running_loop()
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as processes:
        yield lambda items: asyncio.gather(*(loop.run_in_executor(processes, fn, n) for n in items))


def aiomultiprocess_pool():
    import aiomultiprocess

    return aiomultiprocess.Pool(
        CORES, childconcurrency=WORKERS // CORES, loop_initializer=uvloop.new_event_loop
    )


@asynccontextmanager
async def aiomultiprocess_map(fn):
    async with aiomultiprocess_pool() as pool:
        yield partial(pool.map, fn)


@asynccontextmanager
async def aiomultiprocess_apply(fn):
    async with aiomultiprocess_pool() as pool:
        yield partial(with_semaphore, lambda item: pool.apply(fn, (item,)))


async def timed(runner, fn, count):
    async with globals()[runner](globals()[fn]) as run_all:
        await run_all(range(200))  # until every process has started
        await asyncio.sleep(0.5)
        start = time.perf_counter()
        results = await run_all(range(count))
        seconds = time.perf_counter() - start
    assert results == list(range(count))
    return {"seconds": seconds}


async def overtaking(workers, count):
    """How many waiting calls start between an urgent call's submission and its own start."""
    async with Processes(CORES) as cores, Pool(workers, None) as pool:
        call, overtaken_by = in_process(started_at, cores), []
        jobs = [await pool.submit(call, n) for n in range(count + 1_000)]
        for _ in range(20):
            await asyncio.sleep(0.023)
            submitted = time.monotonic()
            started = await pool.run(call, None, priority=1)
            await asyncio.sleep(0.02)
            starts = [job.result() for job in jobs if job.done()]
            # A call that had its process before the submission gets a millisecond to start, and
            # one that went to the other process in the same step may win the race by as much.
            overtaken_by.append(sum(submitted + 0.001 < at < started - 0.001 for at in starts))
        await pool.close(0, drain=False)
    return {"most": max(overtaken_by)}


CONTESTS = {
    "tiny plain calls": ("tiny", 50_000, {"executor": "`ProcessPoolExecutor`"}),
    "tiny async calls": (
        "tiny_async",
        200_000,
        {
            "aiomultiprocess_map": "aiomultiprocess, `map`",
            "aiomultiprocess_apply": "aiomultiprocess, `apply`",
        },
    ),
    "wait 10 ms, compute 1 ms": (
        "wait_then_compute",
        5_000,
        {"one_loop": "one loop", "aiomultiprocess_map": "aiomultiprocess, `map`"},
    ),
}


def report(scale, builds):
    rows, default_build = [], next(iter(builds.values()))
    for work, (fn, count, peers) in CONTESTS.items():
        count = max(1, int(count * scale))
        entrants = {label: ("asyncpool_processes", package) for label, package in builds.items()}
        entrants |= {label: (runner, default_build) for runner, label in peers.items()}
        runs = {label: [] for label in entrants}
        for _, (label, (runner, package)) in product(range(5), entrants.items()):
            arguments = "processes:timed", runner, fn, count
            runs[label].append(measure(*arguments, collector="default", package=package))
        each = {label: median(runs[label])["seconds"] / count * 1e6 for label in runs}
        for peer in peers.values():
            ratios = [f"{each[build] / each[peer]:.2f}x ({each[build]:.1f} µs)" for build in builds]
            rows.append([work, f"{peer} ({each[peer]:.1f} µs)", *ratios])
    print_table("Processes: time for each call", ["work", "against", *builds], rows)
    rows = [
        [where, measure("processes:overtaking", workers, 10_000, package=default_build)["most"]]
        for where, workers in {"in the pool's queue": WORKERS, "for a process": 20_000}.items()
    ]
    print_table("An urgent call", ["10,000 calls wait", "most that start before it"], rows)
