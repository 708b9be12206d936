"""The decorator, the slot and the limits that follow a service, beside what they replace."""

import asyncio
import tracemalloc
from collections import defaultdict
from time import perf_counter

from asyncpool import Breaker, Pool, Rate, Retry, Snooze, coalesce
from bench.harness import measure, print_table
from bench.interfaces import JOBS, compare, echo, from_callers, run

QUOTA = 10_000_000  # a minute, so that the rate is counted but never reached


async def limit(width, count):
    pool = Pool(width, rate=Rate(QUOTA, per=60, burst=QUOTA), timeout=30, retry=Retry(5))
    await from_callers(width, count, pool.limit(echo))


async def limit_by_key(width, count):
    pool = Pool(width, rate=Rate(QUOTA, per=60, burst=QUOTA), timeout=30, retry=Retry(5))
    call = pool.limit(echo, key=lambda value: value % 1000)
    await from_callers(width, count, lambda number: call(value=number))


async def limit_peer(width, count):
    from aiolimiter import AsyncLimiter
    from tenacity import retry, stop_after_attempt, wait_exponential_jitter

    @retry(stop=stop_after_attempt(5), wait=wait_exponential_jitter(max=30), reraise=True)
    async def call(number):
        async with semaphore, limiter, asyncio.timeout(30):
            return await echo(number)

    semaphore, limiter = asyncio.Semaphore(width), AsyncLimiter(QUOTA, 60)
    await from_callers(width, count, call)


def holding(block):
    async def call(number):
        async with block():
            return await echo(number)

    return call


async def slot(width, count):
    async with Pool(width) as pool:
        await from_callers(width, count, holding(pool.slot))


async def slot_peer(width, count):
    semaphore = asyncio.Semaphore(width)
    await from_callers(width, count, holding(lambda: semaphore))


async def coalesced(width, count):
    await from_callers(width, count, coalesce(size=64, wait=0)(echo))


async def coalesced_peer(width, count):
    from aiodataloader import DataLoader

    await from_callers(width, count, DataLoader(echo, max_batch_size=64, cache=False).load)


async def ordered(width, count):
    async with Pool(width, key_order=True) as pool:
        await from_callers(4 * width, count, lambda n: pool.run(echo, n, key=n % width))


async def ordered_peer(width, count):
    async def call(number):
        async with locks[number % width], semaphore:
            return await asyncio.create_task(echo(number))

    locks, semaphore = defaultdict(asyncio.Lock), asyncio.Semaphore(width)
    await from_callers(4 * width, count, call)


async def with_breaker(width, count):
    async with Pool(width, breaker=Breaker()) as pool:
        await from_callers(width, count, lambda number: pool.run(echo, number))


ROWS = [
    ("`limit`", limit, "tenacity, aiolimiter, `asyncio.timeout` and a `Semaphore`", limit_peer),
    ("`limit`, with a keyword and a computed key", limit_by_key, "The same", limit_peer),
    ("`slot`", slot, "`pool.run`", run),
    ("`slot`", slot, "`async with semaphore`", slot_peer),
    ("`coalesce`", coalesced, "aiodataloader", coalesced_peer),
    ("`key_order`", ordered, "A Task behind a `Lock` for each key and a `Semaphore`", ordered_peer),
    ("`run`, with a closed breaker", with_breaker, "`run`", run),
]


async def outage(remedy, count, seconds):
    """The service takes 10 ms either way, and is down from when a tenth of the jobs are done."""
    calls, up_at = 0, 0.0

    async def call(_):
        nonlocal calls, up_at
        calls += 1
        if calls == count // 10:
            up_at = perf_counter() + seconds
        is_down = perf_counter() < up_at
        await asyncio.sleep(0.01)
        if is_down:
            raise Snooze(seconds / 6, pause=True) if remedy == "snooze" else ConnectionError()

    began = perf_counter()
    breaker = Breaker(cooldown=seconds) if remedy == "breaker" else None
    async with Pool(retry=Retry(attempts=5), breaker=breaker) as pool:
        failed = await pool.for_each(call, range(count), max_failures=None)
        assert all(job.exception() for job in failed)
    return {"failed": len(failed), "calls": calls, "seconds": perf_counter() - began}


async def own_limits(count):
    pool, keys = Pool(), list(range(count))
    tracemalloc.start()
    for key in keys:
        pool.resize(key=key, limit=2, rate=Rate(1, per=5))
    held = tracemalloc.get_traced_memory()[0]
    for key in keys:
        pool.resize(key=key, limit=None, rate=None)
    return {"held": held / count, "left": tracemalloc.get_traced_memory()[0] / count}


def report(scale, builds):
    package, count = next(iter(builds.values())), max(404, int(JOBS * scale))
    rows = [
        [title, replaced, *(compare(ours, peer, width, count, package) for width in (1, 100))]
        for title, ours, replaced, peer in ROWS
    ]
    print_table("Retrofit", ["", "against", "1 at once", "100 at once"], rows)

    rows = []
    for title, remedy in (
        ("Retries alone", None),
        ("`Breaker()`", "breaker"),
        ("`Snooze`", "snooze"),
    ):
        arguments = remedy, count, 30 * scale
        done = measure("retrofit:outage", *arguments, package=package, time_limit=120)
        rows.append(
            [title, f"{done['failed']:,}", f"{done['calls']:,}", f"{done['seconds']:.0f} s"]
        )
    print_table("Outage", ["", "jobs that failed", "calls", "time"], rows)

    keys = int(1_000_000 * scale)
    done = measure("retrofit:own_limits", keys, package=package, time_limit=300)
    row = [f"{keys:,}", f"{done['held']:.0f}", f"{done['left']:.1f}"]
    print_table("Own limits", ["keys", "bytes for each", "after a reset"], [row])
