"""Whether a default costs anything: `map` against `gather`, and `asyncpool.run`'s garbage."""

import asyncio
from collections import defaultdict
from functools import partial
from time import perf_counter

from asyncpool import Pool
from bench.harness import measure, median, print_table

REPEATS = 3


async def long_tail(name, count):
    """10 workers and 10 ms items, of which one in 200 takes a second."""

    async def work(number):
        await asyncio.sleep(1 if number % 200 == 0 else 0.01)
        return number

    async def limited(number):
        async with slots:
            return await work(number)

    slots, began = asyncio.Semaphore(10), perf_counter()
    if name == "gather":
        results = await asyncio.gather(*map(limited, range(count)))
    else:
        async with Pool(10) as pool, pool.map(work, range(count)) as stream:
            results = [result async for result in stream]
    assert results == list(range(count))
    return {"seconds": perf_counter() - began}


async def sorted_keys(name, count):
    """10 hosts in order, 2 at once for each, 20 in all, and 40 ms items."""

    async def work(host):
        await asyncio.sleep(0.04)
        return host

    async def limited(host):
        async with by_host[host], slots:
            return await work(host)

    hosts = [number * 10 // count for number in range(count)]
    by_host, slots = defaultdict(lambda: asyncio.Semaphore(2)), asyncio.Semaphore(20)
    began = perf_counter()
    if name == "gather":
        results = await asyncio.gather(*map(limited, hosts))
    else:
        async with Pool(20, key_limit=2) as pool, pool.map(work, hosts, key=int) as stream:
            results = [result async for result in stream]
    assert results == hosts
    return {"seconds": perf_counter() - began}


class Page:
    def __init__(self, size):
        self.text, self.me = b"x" * size, self


async def leave_cycles(workers, count, size, is_held, delayed):
    """No job goes on until all the workers are busy. A held page lives as long as its job."""
    arrived, all_busy = 0, asyncio.Event()

    async def job():
        nonlocal arrived
        page = Page(size) if is_held else None
        if (arrived := arrived + 1) == workers:
            all_busy.set()
        await all_busy.wait()
        await asyncio.sleep(0.001 if workers <= 100 else 1)
        return len((page or Page(size)).text)

    began = perf_counter()
    async with Pool(workers, delayed + 1000) as pool:
        for _ in range(delayed):
            await pool.submit(job, delay=3600)
        async with pool.group() as group:
            for _ in range(count):
                await group.submit(job)
        for waiting in pool.jobs():
            waiting.cancel()
    assert pool.stats().succeeded == count
    return {"seconds": perf_counter() - began}


def idle_rows(scale, package):
    count = max(20, int(1000 * scale))
    for title, work in ("Long-tailed latencies", "long_tail"), ("Sorted keys", "sorted_keys"):
        run = partial(measure, f"defaults:{work}", collector="default", package=package)
        peer, ours = (
            median([run(name, count) for _ in range(REPEATS)])["seconds"]
            for name in ("gather", "map")
        )
        yield [title, f"{peer:.2f} s", f"{ours:.2f} s ({ours / peer:.2f}x)"]


def garbage_rows(scale, package):
    few, many = max(100, int(20_000 * scale)), max(101, int(200_000 * scale))
    cases = {
        "100 running, 100 KB each": (100, few, 100_000, False, 0),
        f"The same, beside {many:,} delayed": (100, few, 100_000, False, many),
        f"{many:,} running, 10 KB each": (many, 2 * many, 10_000, False, 0),
        f"{many:,} running, 2 KB held throughout": (many, 3 * many, 2_000, True, 0),
    }
    for title, case in cases.items():
        plain, ours = (
            measure("defaults:leave_cycles", *case, collector=by, package=package, time_limit=300)
            for by in ("asyncio.run", "paced")
        )
        ratio = ours["megabytes"] / plain["megabytes"]
        cells = [f"{run['megabytes']:,.0f} MB, {run['seconds']:.1f} s" for run in (plain, ours)]
        yield [title, *cells, f"{ratio:.2f}x"]


def report(scale, builds):
    package = next(iter(builds.values()))
    header = ["", "`gather` + Semaphore", "`map`"]
    print_table("Idle workers", header, list(idle_rows(scale, package)))
    header = ["jobs that leave a cycle", "`asyncio.run`", "`asyncpool.run`", "memory"]
    print_table("Garbage", header, list(garbage_rows(scale, package)))
