"""One no-op task in each distributed queue: `python -m bench.brokers NAME ROLE URL ARG`."""

import asyncio
import mmap
import sys
from time import perf_counter

import uvloop

CONCURRENCY = 100
counter = None  # shared with the driver, which watches it


async def noop() -> int:
    counter[0] += 1
    return 1


async def enqueue_all(enqueue, count):
    async def producer():
        for _ in range(count // CONCURRENCY):
            await enqueue()

    began = perf_counter()
    await asyncio.gather(*(producer() for _ in range(CONCURRENCY)))
    print(perf_counter() - began)


async def asyncpool(url, count):
    from asyncpool.distributed import App

    app = App("bench")
    app.task(noop)
    if count:
        async with app.connect(url) as cluster:
            await enqueue_all(lambda: cluster.submit(noop), count)
    else:
        async with app.connect(url, workers=CONCURRENCY):
            await asyncio.Event().wait()


async def taskiq(url, count):
    from taskiq.receiver import Receiver
    from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

    broker = RedisStreamBroker(url).with_result_backend(
        RedisAsyncResultBackend(url, prefix_str="result")
    )
    task = broker.register_task(noop, "noop")
    await broker.startup()
    if not count:
        receiver = Receiver(broker, max_async_tasks=CONCURRENCY, run_startup=False)
        return await receiver.listen(asyncio.Event())
    await enqueue_all(task.kiq, count)


async def saq(url, count):
    from saq import Queue, Worker

    async def task(_):
        return await noop()

    queue = Queue.from_url(url)
    if not count:
        return await Worker(queue, [("noop", task)], concurrency=CONCURRENCY).start()
    await enqueue_all(lambda: queue.enqueue("noop"), count)


async def streaq(url, count):
    from streaq import Worker

    worker = Worker(redis_url=url, concurrency=CONCURRENCY)
    task = worker.task(noop)
    if not count:
        return await worker.run_async()
    async with worker:
        await enqueue_all(task.enqueue, count)


if __name__ == "__main__":
    name, role, url, argument = sys.argv[1:]
    if role == "work":
        with open(argument, "r+b") as file:
            counter = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
    uvloop.run(globals()[name](url, int(argument) if role == "enqueue" else 0))
