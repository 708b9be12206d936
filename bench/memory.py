"""What a waiting job weighs, and whether `map` grows with its input."""

import contextvars
import random

import psutil

from asyncpool import Pool
from bench.harness import measure, print_table

request_id = contextvars.ContextVar("request_id")


async def nothing(_):
    pass


async def waiting(count, priorities, with_context):
    if with_context:
        request_id.set("r")
    pool, rng = Pool(queue_size=None), random.Random(0)
    pool.pause()
    before = psutil.Process().memory_info().rss
    for i in range(count):
        priority = rng.random() if priorities is None else i % priorities
        pool.submit_nowait(nothing, i, priority=priority)
    used = psutil.Process().memory_info().rss - before
    assert pool.stats().queued == count
    await pool.close(0)
    return {"bytes": used / count}


async def mapping(count):
    seen = 0
    async with Pool(1000) as pool, pool.map(nothing, range(count)) as results:
        async for _ in results:
            seen += 1
    assert seen == count
    return {}


def bytes_each(count, case, package):
    return f"{measure('memory:waiting', count, *case, package=package)['bytes']:.0f}"


def report(scale, builds):
    count = int(1_000_000 * scale)
    cases = {
        "one priority": (1, False),
        "one priority, a context variable set": (1, True),
        "three priorities": (3, False),
        "all priorities differ": (None, False),
    }
    rows = [
        [name, *(bytes_each(count, case, package) for package in builds.values())]
        for name, case in cases.items()
    ]
    print_table("Waiting jobs", ["bytes each", *builds], rows)
    rows = [
        [f"{items:,}", f"{measure('memory:mapping', items, time_limit=300)['megabytes']:.1f} MB"]
        for items in (count, 10 * count)
    ]
    print_table("A long map", ["items", "peak memory"], rows)
