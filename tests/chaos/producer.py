"""A process that keeps the lane full, and awaits a sample of its jobs."""

import asyncio
import os
import signal
import sys
import time
from contextlib import asynccontextmanager, suppress
from itertools import count
from random import Random

from asyncpool.distributed import BrokerError
from tests.chaos import load
from tests.chaos.app import answer_of, app, ledger, work


@asynccontextmanager
async def producing(url, name):
    """SIGUSR1 asks it to stop submitting and finish its tasks. SIGTERM cancels everything."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGUSR1, stopping.set)
    loop.add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    async with app.connect(url) as cluster, asyncio.TaskGroup() as tasks:
        ledger.append("ready", pid=os.getpid())
        yield cluster, tasks, stopping
        ledger.append("stopped_submitting", name=name)


async def produce(url, name, seed, longest_delay):
    random, pid = Random(f"{seed} {name}"), os.getpid()
    jobs = (load.draw_job(f"{name}.{pid}-{n}", random, float(longest_delay)) for n in count())

    async def await_live(handle):
        ledger.append("live_answers", id=handle.id, answer=await answer_of(handle))

    async def keep_submitting():
        while not stopping.is_set():
            job = next(jobs) | {"submitted": time.time(), "pid": pid}
            try:
                handle = await cluster.submit(
                    work, job["label"], job["failures"], delay=job["delay"]
                )
            except BrokerError as error:  # not accepted, though it may still run
                ledger.append("refused", error=str(error), **job)
                await asyncio.sleep(0.1)
                continue
            ledger.append("accepted", id=handle.id, accepted=time.time(), **job)
            if job["awaited"]:
                waiters.create_task(await_live(handle))

    async with producing(url, name) as (cluster, waiters, stopping):
        await asyncio.gather(*(keep_submitting() for _ in range(load.SUBMITTERS)))


if __name__ == "__main__":
    with suppress(asyncio.CancelledError):
        asyncio.run(produce(*sys.argv[1:]))
