"""The work that every contender is given. Each checks that all of it was done."""

import asyncio
import importlib
from time import perf_counter

from bench.contenders import CONTENDERS

PEER_MODULES = {"aiojobs": "aiojobs", "asyncio-pool": "asyncio_pool", "aiometer": "aiometer"}


def contender(name):
    if name in PEER_MODULES:
        importlib.import_module(PEER_MODULES[name])  # outside the timed part
    return CONTENDERS[name]


async def sleepers(name, count, limit, seconds, timeout=None):
    run, finished = contender(name), 0

    async def job(i):
        nonlocal finished
        await asyncio.sleep(seconds)
        finished += 1

    began = perf_counter()
    await run(job, count, limit, timeout)
    assert finished == count
    return {"seconds": perf_counter() - began}


async def all_at_once(name, count):
    """No job may finish until all have started. Also times the longest stall until then."""
    run, arrived, finished = contender(name), 0, 0
    barrier = asyncio.Event()

    async def job(i):
        nonlocal arrived, finished
        arrived += 1
        if arrived == count:
            barrier.set()
        await barrier.wait()
        finished += 1

    async def longest_stall():
        longest = 0
        while not barrier.is_set():
            before = perf_counter()
            await asyncio.sleep(0)
            longest = max(longest, perf_counter() - before)
        return longest

    heartbeat = asyncio.create_task(longest_stall())
    await asyncio.sleep(0)
    began = perf_counter()
    await run(job, count, count)
    assert finished == count
    return {"seconds": perf_counter() - began, "stall": await heartbeat}


async def cancel_all(name, count):
    run, arrived, finished = contender(name), 0, 0
    loop, all_running = asyncio.get_running_loop(), asyncio.Event()

    async def job(i):
        nonlocal arrived, finished
        arrived += 1
        if arrived == count:
            all_running.set()
        try:
            await loop.create_future()
        finally:
            finished += 1

    owner = asyncio.create_task(run(job, count, count))
    await all_running.wait()
    began = perf_counter()
    owner.cancel()
    await asyncio.wait([owner])
    assert finished == count
    return {"seconds": perf_counter() - began}
