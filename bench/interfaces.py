"""Each interface that users call, beside what it replaces, on little work and on much."""

import asyncio
import os
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from importlib import import_module
from inspect import iscoroutinefunction
from itertools import islice
from statistics import median as middle
from time import perf_counter

import anyio
import uvloop

from asyncpool import Pool, ResourcePool, Retry, batched, in_thread
from bench.harness import ROOT, measure, median, print_table

REPEATS = 5
JOBS = 20_000


async def echo(value):
    await asyncio.sleep(0)
    return value


async def fail(value):
    await asyncio.sleep(0)
    raise KeyError(value)


async def from_callers(width, count, call):
    """`width` callers share `count` calls, and check each result."""

    async def caller():
        for number in numbers:
            assert await call(number) == number

    numbers = iter(range(count))
    await asyncio.gather(*(caller() for _ in range(width)))


def limited(width, fn):
    """What a pool replaces: a task for each call, behind a semaphore."""

    async def call(number):
        async with semaphore:
            return await asyncio.create_task(fn(number))

    semaphore = asyncio.Semaphore(width)
    return call


async def run(width, count):
    async with Pool(width) as pool:
        await from_callers(width, count, lambda number: pool.run(echo, number))


async def run_peer(width, count):
    await from_callers(width, count, limited(width, echo))


async def options(width, count):
    async with Pool(width) as pool:
        await from_callers(width, count, lambda n: pool.options(timeout=60).run(echo, value=n))


async def options_peer(width, count):
    async def timed(number):
        async with asyncio.timeout(60):
            return await echo(value=number)

    await from_callers(width, count, limited(width, timed))


async def first(width, count):
    async with Pool() as pool:
        for _ in range(count // (width + 1)):
            assert await pool.first(echo, range(width + 1)) == 0


async def first_peer(width, count):
    for _ in range(count // (width + 1)):
        tasks = [asyncio.create_task(echo(number)) for number in range(width + 1)]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        assert (await asyncio.gather(*tasks, return_exceptions=True))[0] == 0


async def failing(width, count):
    async with Pool(width) as pool:
        await from_callers(width, count, caught(lambda number: pool.run(fail, number)))


async def failing_peer(width, count):
    await from_callers(width, count, caught(limited(width, fail)))


def caught(call):
    async def catch(number):
        try:
            await call(number)
        except KeyError as error:
            return error.args[0]

    return catch


def flaky():
    async def fails_once(number):
        if number in seen:
            return await echo(number)
        seen.add(number)
        await fail(number)

    seen = set()
    return fails_once


async def retried(width, count):
    fn = flaky()
    async with Pool(width, retry=Retry(backoff=0)) as pool:
        await from_callers(width, count, lambda number: pool.run(fn, number))


async def retried_peer(width, count):
    async def call(number):
        for _ in range(3):
            with suppress(KeyError):
                return await attempt(number)

    attempt = limited(width, flaky())
    await from_callers(width, count, call)


async def arriving(count):
    for number in range(count):
        yield number


async def batches(width, count):
    lists = batched(arriving(count), 10 * width, timeout=60)
    assert sum([len(batch) async for batch in lists]) == count


async def batches_peer(width, count):
    """A task fills a queue, since a read that is cancelled would end the generator."""

    async def read():
        async for number in arriving(count):
            await queue.put(number)

    queue, left = asyncio.Queue(10 * width), count
    reader = asyncio.create_task(read())
    while left:
        batch = [await queue.get()]
        async with asyncio.timeout(60):
            while len(batch) < min(10 * width, left):
                batch.append(await queue.get())
        left -= len(batch)
    await reader


@asynccontextmanager
async def connection():
    yield object()


async def resources(width, count):
    async def use(number):
        async with connections.acquire():
            return await echo(number)

    async with ResourcePool(connection, width) as connections:
        await from_callers(2 * width, count, use)


async def resources_peer(width, count):
    @asynccontextmanager
    async def acquire():
        lent = await idle.get()
        try:
            yield lent
        finally:
            idle.put_nowait(lent)

    async def use(number):
        async with turns, acquire():  # a queue alone would let a caller jump it
            return await echo(number)

    idle, turns = asyncio.Queue(), asyncio.Semaphore(width)
    for _ in range(width):
        idle.put_nowait(object())
    await from_callers(2 * width, count, use)


async def thread(width, count):
    fn = in_thread(int)
    async with Pool(width) as pool:
        await from_callers(width, count, lambda number: pool.run(fn, number))


async def thread_peer(width, count):
    limiter = anyio.CapacityLimiter(width)
    await from_callers(width, count, lambda n: anyio.to_thread.run_sync(int, n, limiter=limiter))


async def thread_executor(width, count):
    loop = asyncio.get_running_loop()
    with ThreadPoolExecutor(width) as executor:
        await from_callers(width, count, lambda n: loop.run_in_executor(executor, int, n))


def executor_map(width, count):
    with Pool(width).executor() as executor:
        assert list(executor.map(echo, range(count))) == list(range(count))


def executor_map_lazy(width, count):
    with Pool(width).executor() as executor:
        assert list(executor.map(echo, iter(range(count)))) == list(range(count))


def executor_map_peer(width, count):
    """It too keeps twice the workers ahead of its reader."""
    with other_loop() as loop:
        call = limited(width, echo)
        futures = (asyncio.run_coroutine_threadsafe(call(n), loop) for n in range(count))
        ahead = deque(islice(futures, 2 * width))
        for number in range(count):
            assert ahead.popleft().result() == number
            ahead.extend(islice(futures, 1))


def executor_map_eager(width, count):
    with other_loop() as loop:
        futures = [asyncio.run_coroutine_threadsafe(echo(n), loop) for n in range(count)]
        assert [future.result() for future in futures] == list(range(count))


def executor_submit(width, count):
    with Pool(width).executor() as executor:
        in_rounds(width, count, lambda number: executor.submit(echo, number))


def executor_submit_peer(width, count):
    with other_loop() as loop:
        in_rounds(width, count, lambda n: asyncio.run_coroutine_threadsafe(echo(n), loop))


def in_rounds(width, count, submit):
    for _ in range(count // width):
        futures = [submit(number) for number in range(width)]
        assert [future.result() for future in futures] == list(range(width))


@contextmanager
def other_loop():
    loop = uvloop.new_event_loop()
    (runner := threading.Thread(target=loop.run_forever)).start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    runner.join()
    loop.close()


ROWS = [
    ("`run`", run, "A Task behind a `Semaphore`", run_peer),
    ("`options(timeout=60).run`", options, "The same, with `asyncio.timeout`", options_peer),
    ("A job that fails", failing, "A Task behind a `Semaphore`", failing_peer),
    ("A job that is retried", retried, "The same, in a loop", retried_peer),
    ("`first`", first, "`asyncio.wait`, and cancelling", first_peer),
    ("`batched`", batches, "A Task and a `Queue`", batches_peer),
    ("`ResourcePool`", resources, "A `Queue` and a `Semaphore`", resources_peer),
    ("`in_thread`", thread, "`anyio.to_thread.run_sync`", thread_peer),
    ("`in_thread`", thread, "`ThreadPoolExecutor`", thread_executor),
    ("`executor.map`", executor_map, "`run_coroutine_threadsafe`, with limits", executor_map_peer),
    ("`executor.map`", executor_map, "The same, with none", executor_map_eager),
    (
        "`executor.map` of an iterator",
        executor_map_lazy,
        "The same, with the limits",
        executor_map_peer,
    ),
    ("`executor.submit`", executor_submit, "`run_coroutine_threadsafe`", executor_submit_peer),
]


async def timed(module, name, width, count):
    work = getattr(import_module(module), name)
    if not iscoroutinefunction(work):
        work = partial(asyncio.to_thread, work)
    await work(width, 2 * width + 2)  # which loads what is imported late
    began = perf_counter()
    await work(width, count)
    return {"seconds": perf_counter() - began}


def compare(ours, peer, width, count, package):
    """The two take turns, so that drift hits both."""
    once = partial(measure, "interfaces:timed", collector="default", package=package)
    runs = [
        [once(each.__module__, each.__name__, width, count) for each in (ours, peer)]
        for _ in range(REPEATS)
    ]
    mine, theirs = (median(each)["seconds"] / count * 1e6 for each in zip(*runs, strict=True))
    return f"{mine:.1f} µs, {mine / theirs:.2f}x"


def import_time(module, package):
    source = f"import asyncio, time; t = time.perf_counter(); import {module}"
    command = [sys.executable, "-P", "-c", f"{source}; print(time.perf_counter() - t)"]
    environment = {**os.environ, "PYTHONPATH": str(package), "PYTHONDONTWRITEBYTECODE": ""}
    runs = [float(subprocess.check_output(command, env=environment)) for _ in range(21)]
    return f"{middle(runs) * 1000:.0f} ms"


def report(scale, builds):
    package, count = next(iter(builds.values())), max(202, int(JOBS * scale))
    rows = [
        [title, replaced, *(compare(ours, peer, width, count, package) for width in (1, 100))]
        for title, ours, replaced, peer in ROWS
    ]
    print_table("Interfaces", ["", "against", "1 at once", "100 at once"], rows)
    rows = [[f"asyncpool, {name}", import_time("asyncpool", path)] for name, path in builds.items()]
    rows += [[module, import_time(module, ROOT)] for module in ("anyio.to_thread", "structlog")]
    print_table("Import", ["", "beyond `import asyncio`"], rows)
