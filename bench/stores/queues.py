"""Submitting and draining in each queue. Each returns the seconds that a job took."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

from bench.stores import tasks
from bench.stores.tasks import CONCURRENCY, noop, submitter, time_drain, time_submits


async def asyncpool(url, count, drains, app="plain", keys=0):
    async with tasks.APPS[app].connect(url, workers=CONCURRENCY if drains else 0) as cluster:
        if drains:
            return await time_drain(count)
        return await time_submits(submitter(cluster, keys), count)


async def pgqueuer(url, count, drains, connections=1, **settings):
    import asyncpg
    from pgqueuer import Queries, QueueManager

    async def keep_session(_):
        """asyncpg would otherwise spend a round trip on resetting it after each statement."""

    async with AsyncExitStack() as stack:
        if connections == 1:
            stack.push_async_callback((connection := await asyncpg.connect(url)).close)
            queries = Queries.from_asyncpg_connection(connection)
        else:
            sizes = {"min_size": connections, "max_size": connections}
            pool = asyncpg.create_pool(url, reset=keep_session, **sizes)
            queries = Queries.from_asyncpg_pool(await stack.enter_async_context(pool))
        if not drains:
            await queries.install()
            return await time_submits(lambda: queries.enqueue("noop", None), count)
        manager = QueueManager(queries)

        @manager.entrypoint("noop")
        async def _(job):
            tasks.plain_noop()

        async with asyncio.TaskGroup() as group:
            group.create_task(manager.run(**settings))
            seconds = await time_drain(count)
            manager.shutdown.set()
        return seconds


async def procrastinate(url, count, drains):
    from procrastinate import App, PsycopgConnector

    app = App(connector=PsycopgConnector(conninfo=url))
    task = app.task(name="noop")(noop)
    async with app.open_async():
        await app.connector.pool.wait()
        if not drains:
            await app.schema_manager.apply_schema_async()
            return await time_submits(task.defer_async, count)
        async with asyncio.TaskGroup() as group:
            working = group.create_task(app.run_worker_async(concurrency=CONCURRENCY))
            seconds = await time_drain(count)
            working.cancel()  # which lets its jobs finish
        return seconds


async def huey(url, count, drains, threads=CONCURRENCY):
    from huey import SqliteHuey

    app = SqliteHuey(filename=url.removeprefix("sqlite:///"))
    task = app.task()(tasks.plain_noop)
    if drains:
        consumer = app.create_consumer(workers=threads)
        consumer.start()
        try:
            return await time_drain(count)
        finally:
            consumer.stop(graceful=True)

    def produce(share):
        for _ in range(share):
            task()

    with ThreadPoolExecutor(threads) as producers:
        began = time.perf_counter()
        list(producers.map(produce, [count // threads] * threads))
        return (time.perf_counter() - began) / count


async def timed(name, url, count, drains, settings):
    seconds = await globals()[name](url, count, drains, **settings)
    return {"seconds": seconds, "started": len(tasks.starts)}
