"""The work that every queue is given, and the two stopwatches."""

import asyncio
import itertools
import time

from asyncpool import Lane, Rate
from asyncpool.distributed import App

CONCURRENCY = 100
KEY_LIMIT = 10
MANY_KEYS = 1000
FILLERS = 1000  # producers of a backlog, which is not timed
LONGEST_DRAIN = 3  # seconds, which are enough to tell a slow queue's pace

plain = App("bench")
# Bounded, as the default is, since keeping to a bound has a cost of its own.
roomy = App("bench", queue_size=1_000_000)
limited = App("bench", queue_size=1_000_000, lanes={"default": Lane(key_limit=KEY_LIMIT)})
paired = App("bench", queue_size=1_000_000, lanes={"default": Lane(key_limit=2)})
serial = App("bench", lanes={"default": Lane(key_limit=1)})
rated = App("bench", lanes={"default": Lane(rate=Rate(100))})
APPS = {
    "plain": plain,
    "roomy": roomy,
    "limited": limited,
    "paired": paired,
    "serial": serial,
    "rated": rated,
}

starts = []
drained = asyncio.Event()


def task(fn):
    for app in APPS.values():
        app.task(fn)
    return fn


def plain_noop():
    starts.append(time.perf_counter())
    return 1


@task
async def noop() -> int:
    return plain_noop()


@task
async def hold() -> None:
    """Keeps its key at the limit for as long as a drain is timed."""
    await drained.wait()


@task
async def nap(seconds: float) -> float:
    """Returns when it started, on a clock that all processes share."""
    started = time.monotonic()
    await asyncio.sleep(seconds)
    return started


@task
async def await_message() -> float:
    await plain.current_job().receive("go", timeout=86_400)
    return time.monotonic()


@task
async def cpu_seconds() -> float:
    return time.process_time()


def submitter(cluster, keys=0):
    """A function that submits a no-op job, under each of so many keys in turn."""
    if not keys:
        return lambda: cluster.submit(noop)
    turns = itertools.cycle(range(keys))
    return lambda: cluster.submit(noop, key=next(turns))


async def time_submits(submit, count, producers=CONCURRENCY):
    """Seconds for each job. A producer waits until one is stored before it submits the next."""
    left = iter(range(count))

    async def produce():
        for _ in left:
            await submit()

    began = time.perf_counter()
    await asyncio.gather(*(produce() for _ in range(producers)))
    return (time.perf_counter() - began) / count


async def until_started(count):
    while len(starts) < count:
        await asyncio.sleep(0.01)


async def time_drain(count):
    """Seconds for each job, from the first start to the last, while a worker runs here."""
    while len(starts) < count and not (starts and starts[-1] - starts[0] > LONGEST_DRAIN):
        await asyncio.sleep(0.01)
    drained.set()
    timed = starts[:count]
    return (timed[-1] - timed[0]) / (len(timed) - 1)
