"""Jobs that wait for each other in a ring raise, and waits that only look so are left alone."""

import asyncio
import random
from contextlib import asynccontextmanager, suppress

import anyio
import pytest

from asyncpool import Pool, current_job
from tests.helpers import CountingCalls, assert_at_rest, nap, now


async def directly(job):
    return await job


async def in_gather(job):
    return await asyncio.gather(job, nap(0))


async def in_a_task(job):
    return await asyncio.create_task(directly(job))


async def in_a_task_that_is_awaited_later(job):
    task = asyncio.create_task(directly(job))
    await nap(0.5)
    return await task


async def as_future(job):
    return await job.as_future()


async def in_wait(job):
    (task,), _ = await asyncio.wait([asyncio.create_task(directly(job))])
    return task.result()


async def in_a_task_group(job):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(directly(job))
    except* RuntimeError as caught:
        raise caught.exceptions[0] from None


async def in_an_anyio_group(job):
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(directly, job)
    except* RuntimeError as caught:
        raise caught.exceptions[0] from None


async def in_a_group_in_a_manager(job):
    @asynccontextmanager
    async def grouped():
        async with asyncio.TaskGroup() as group:
            yield group

    try:
        async with grouped() as group:
            group.create_task(directly(job))
    except* RuntimeError as caught:
        raise caught.exceptions[0] from None


WAYS = [directly, in_gather, in_a_task, in_a_task_that_is_awaited_later, as_future, in_wait]


@pytest.mark.parametrize(
    "wait", [*WAYS, in_a_task_group, in_an_anyio_group, in_a_group_in_a_manager]
)
@pytest.mark.parametrize("length", [1, 2, 7])
@pytest.mark.parametrize("workers", [1, 9])
async def test_a_ring_through_unique_raises(wait, length, workers):
    async def link(number):
        following = (number + 1) % length
        await wait(await pool.submit(link, following, unique=following))

    async with Pool(workers) as pool:
        with pytest.raises(RuntimeError, match="its own end"):
            await pool.run(link, 0, unique=0)
    assert now() < 6
    assert_at_rest(pool)


@pytest.mark.parametrize("block", ["group", "map", "wait"])
async def test_a_ring_of_blocks_raises(block):
    async def link(number):
        await nap(number)
        if block == "map":
            await pool.map(link, [1 - number], unique=int)
        elif block == "wait":
            await asyncio.wait([jobs[1 - number]])
        else:
            async with pool.group() as group:
                await group.submit(link, 1 - number, unique=1 - number)

    async with Pool() as pool:
        jobs = [pool.submit_nowait(link, n, unique=n, name=f"link {n}") for n in (0, 1)]
        await asyncio.gather(*jobs, return_exceptions=True)
    assert "cannot await 'link 0', which in turn waits for it" in str(jobs[1].exception())


@pytest.mark.parametrize("method", [Pool.join, Pool.close])
async def test_a_job_cannot_wait_for_its_pool_through_gather(method):
    async with Pool() as pool:
        with pytest.raises(RuntimeError, match="its own end"):
            await pool.run(lambda: asyncio.gather(method(pool)))


async def test_many_rings_all_raise():
    async with Pool(500) as pool:
        calls = [pool.run(lambda: in_gather(current_job())) for _ in range(500)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(error, RuntimeError) for error in errors)


async def test_a_stray_task_may_await_the_job_that_started_it():
    async def job():
        strays.extend(asyncio.create_task(way(current_job())) for way in WAYS)
        return await nap(9, "done")

    strays = []
    async with Pool() as pool:
        assert await pool.run(job) == "done"
    assert await asyncio.gather(*strays) == ["done", ["done", None], *["done"] * 4]


async def under_timeout(job):
    async with asyncio.timeout(5):
        await in_gather(job)


async def under_fail_after(job):
    with anyio.fail_after(5):
        await job


async def under_wait_for(job):
    await asyncio.wait_for(job, 5)


async def in_a_timed_wait_in_a_generator(job):
    async def waits():
        yield await asyncio.wait([job], timeout=5)

    return [each async for each in waits()]


async def until_the_first_is_done(job):
    await asyncio.wait([job, asyncio.ensure_future(nap(5))], return_when=asyncio.FIRST_COMPLETED)


async def in_an_anyio_race(job):
    async def wins():
        await nap(5)
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(directly, job)
        group.start_soon(wins)


@pytest.mark.parametrize(
    "wait",
    [
        under_timeout,
        under_fail_after,
        under_wait_for,
        in_a_timed_wait_in_a_generator,
        until_the_first_is_done,
        in_an_anyio_race,
    ],
)
async def test_a_wait_with_a_way_out_is_no_ring(wait):
    async def first():
        with suppress(TimeoutError):
            await wait(jobs[1])
        return "done"

    async with Pool() as pool:
        jobs = [pool.submit_nowait(first), pool.submit_nowait(lambda: jobs[0])]
    assert ([job.result() for job in jobs], now()) == (["done", "done"], 5)


async def test_a_reader_that_takes_the_first_result_is_in_no_ring():
    async def first():
        async with pool.as_completed(lambda n: nap(n) if n else parent, [0, 5]) as jobs:
            return (await anext(jobs)).args

    async with Pool() as pool:
        parent = pool.submit_nowait(first)
    assert parent.result() == (5,)


async def test_a_dense_web_of_rings_is_cut_at_once():
    async def visit(page):
        await nap(0.01)
        links = random.Random(page).sample(range(150), 8)
        await asyncio.gather(*(pool.run(visit, n, unique=n) for n in links), return_exceptions=True)

    async with Pool(200, None) as pool:
        for page in range(150):
            pool.submit_nowait(visit, page, unique=page)
    assert (pool.stats().succeeded, now() < 10) == (150, True)


async def test_shared_children_are_no_ring_and_cost_no_more_in_a_large_graph():
    async def calls_for_each_job(side):
        async def paths(x, y):
            if not (x and y):
                return 1
            before = [(x - 1, y), (x, y - 1)]
            jobs = [
                cells.get(c) or cells.setdefault(c, pool.submit_nowait(paths, *c)) for c in before
            ]
            return sum(await asyncio.gather(*jobs))

        cells = {}
        async with Pool(9999, None) as pool:
            with CountingCalls() as counter:
                assert await pool.run(paths, side, side) > 0
        return counter.calls / len(cells)

    assert await calls_for_each_job(30) < 1.3 * await calls_for_each_job(8)
