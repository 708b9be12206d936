"""Each contender runs `job(i)` for `count` items, at most `limit` at once."""

import asyncio

import asyncpool

QUEUE = 1000  # a pool's default


async def pool_submit(job, count, limit, timeout=None):
    async with asyncpool.Pool(limit, QUEUE) as pool:
        if timeout is None:
            for i in range(count):
                await pool.submit(job, i)
        else:
            for i in range(count):
                await pool.submit(job, i, timeout=timeout)


async def pool_group(job, count, limit, timeout=None):
    async with asyncpool.Pool(limit, QUEUE, timeout=timeout) as pool, pool.group() as group:
        for i in range(count):
            await group.submit(job, i)


async def pool_map(job, count, limit, timeout=None):
    async with asyncpool.Pool(limit, QUEUE, timeout=timeout) as pool:
        async with pool.map(job, range(count)) as results:
            async for _ in results:
                pass


def timed(job, timeout):
    async def with_timeout(i):
        async with asyncio.timeout(timeout):
            await job(i)

    return job if timeout is None else with_timeout


async def task_group(job, count, limit, timeout=None):
    semaphore, job = asyncio.Semaphore(limit), timed(job, timeout)

    async def release_after(i):
        try:
            await job(i)
        finally:
            semaphore.release()

    async with asyncio.TaskGroup() as group:
        for i in range(count):
            await semaphore.acquire()
            group.create_task(release_after(i))


async def gather(job, count, limit, timeout=None):
    semaphore, job = asyncio.Semaphore(limit), timed(job, timeout)

    async def limited(i):
        async with semaphore:
            await job(i)

    await asyncio.gather(*(limited(i) for i in range(count)))


async def bare_tasks(job, count, limit, timeout=None):
    job = timed(job, timeout)
    for task in [asyncio.create_task(job(i)) for i in range(count)]:
        await task


async def one_consumer(job, count, limit, timeout=None):
    queue, job = asyncio.Queue(QUEUE), timed(job, timeout)

    async def consume():
        while (i := await queue.get()) is not None:
            await job(i)

    consumer = asyncio.create_task(consume())
    for i in (*range(count), None):
        await queue.put(i)
    await consumer


async def aiojobs(job, count, limit, timeout=None):
    from aiojobs import Scheduler

    scheduler, job = Scheduler(limit=limit, pending_limit=QUEUE), timed(job, timeout)
    for i in range(count):
        await scheduler.spawn(job(i))
    await scheduler.wait_and_close(timeout=3600)


async def asyncio_pool(job, count, limit, timeout=None):
    from asyncio_pool import AioPool

    job = timed(job, timeout)
    async with AioPool(size=limit) as pool:
        for i in range(count):
            await pool.spawn(job(i))


async def aiometer(job, count, limit, timeout=None):
    from aiometer import run_on_each

    await run_on_each(timed(job, timeout), range(count), max_at_once=limit)


CONTENDERS = {
    "asyncpool submit": pool_submit,
    "asyncpool group": pool_group,
    "asyncpool map": pool_map,
    "TaskGroup + Semaphore": task_group,
    "gather + Semaphore": gather,
    "aiojobs": aiojobs,
    "asyncio-pool": asyncio_pool,
    "aiometer": aiometer,
    "bare Tasks, no limit": bare_tasks,
    "one consumer": one_consumer,
}
