"""A finished job leaves no reference cycle, so what it held is freed without a collection."""

import asyncio
import gc
import sysconfig
import weakref
from contextlib import asynccontextmanager, suppress

import pytest

from asyncpool import Pool, ResourcePool, Retry, batched, coalesce, in_process, in_thread

pytestmark = pytest.mark.real_time


class Work:
    """It stands for a job's function, its argument and its result."""

    def __init__(self, ending):
        self.ending = ending

    def __call__(self, argument):
        if self.ending == "fails":
            raise KeyError(argument)
        return argument

    async def run(self, argument):
        while self.ending == "times out":
            await asyncio.sleep(0.05)  # the loop holds a cancelled timer until it is due
        await asyncio.sleep(0)
        return self(argument)


async def submit(pool, work):
    await (await pool.submit(work.run, work))


async def as_future(pool, work):
    await (await pool.submit(work.run, work)).as_future()


async def run(pool, work):
    await pool.run(work.run, work)


async def options(pool, work):
    await pool.options(priority=1).run(work.run, argument=work)


async def map_(pool, work):
    await pool.map(work.run, [work] * 2)


async def as_completed(pool, work):
    for job in await pool.as_completed(work.run, [work] * 2):
        job.exception()


async def for_each(pool, work):
    await pool.for_each(work.run, [work])


async def first(pool, work):
    await pool.first(work.run, [work] * 2, stagger=0.001)


async def group(pool, work):
    async with pool.group() as jobs:
        await jobs.submit(work.run, work)


async def batches(pool, work):
    await pool.map(work.run, batched([work] * 2, 2, timeout=1))


async def executor(pool, work):
    await asyncio.to_thread(wait_for, pool.executor().submit, work)


async def executor_map(pool, work):
    await asyncio.to_thread(read, pool.executor().map, work)


def wait_for(submit, work):
    with suppress(KeyError, TimeoutError):
        submit(work.run, work).result()


def read(map_, work):
    with suppress(KeyError, TimeoutError):
        list(map_(work.run, [work]))


async def thread(pool, work):
    await pool.run(in_thread(work), work, timeout=None)


async def process(pool, work):
    await pool.run(in_process(work), work, timeout=None)


async def resource(pool, work):
    @asynccontextmanager
    async def opened():
        yield work

    async def borrow():
        async with resources.acquire() as lent:
            return await lent.run(lent)

    async with ResourcePool(opened, 1) as resources:
        await pool.run(borrow)


async def limit(pool, work):
    await pool.limit(work.run, key=lambda argument: 1)(argument=work)


async def slot(pool, work):
    async with pool.slot():
        await work.run(work)


async def slot_in_job(pool, work):
    await pool.run(slot, pool, work)


async def slot_ends_first(pool, work):
    await pool.run(slot, pool, work, timeout=None)


async def coalesced(pool, work):
    @coalesce(wait=0)
    async def call(items):
        return [await item.run(item) for item in items]

    await pool.run(call, work)


WAYS = [submit, as_future, run, options, map_, as_completed, for_each, first, group, batches]
WAYS += [
    executor,
    executor_map,
    thread,
    resource,
    limit,
    slot,
    slot_in_job,
    slot_ends_first,
    coalesced,
]
ENDINGS = ["succeeds", "fails", "times out"]


@pytest.mark.parametrize(
    ("way", "endings"),
    [*((way, [ending]) for way in WAYS for ending in ENDINGS), (process, ENDINGS[:2])],
    ids=lambda each: getattr(each, "__name__", None) or each[0],
)
async def test_a_finished_job_leaves_no_cycle(way, endings, caplog):
    if way in (executor, executor_map) and sysconfig.get_config_var("Py_GIL_DISABLED"):
        pytest.skip("an object that another thread made is freed only when that one next runs")
    caplog.set_level("CRITICAL", "asyncpool")  # a record would hold its error
    gc.disable()
    try:
        async with Pool(
            retry=Retry(2, backoff=0), timeout=0.001 if "times out" in endings else None
        ) as pool:
            pool.add_observer(id)
            for ending in endings:
                alive = weakref.ref(work := Work(ending))
                with suppress(KeyError, TimeoutError, ExceptionGroup):
                    await way(pool, work)
                del work
                for _ in range(200):  # another thread may take a moment to let go
                    if alive() is not None:
                        await asyncio.sleep(0.005)
                assert alive() is None
    finally:
        gc.enable()
