"""A process that keeps the lane full until SIGTERM, and awaits a sample of its jobs."""

import asyncio
import os
import signal
import sys
import time
from itertools import count
from random import Random

from asyncpool.distributed import BrokerError
from tests.chaos import load
from tests.chaos.app import answer_of, app, ledger, work


async def produce(url, name, seed):
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    random = Random(f"{seed} {name}")
    jobs = (load.draw_job(f"{name}-{number}", random) for number in count())

    async def await_live(handle):
        ledger.append("live_answers", id=handle.id, answer=await answer_of(handle))

    async def keep_submitting():
        while not stopping.is_set():
            job = next(jobs) | {"submitted": time.time()}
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

    async with app.connect(url) as cluster, asyncio.TaskGroup() as waiters:
        ledger.append("ready", pid=os.getpid())
        await asyncio.gather(*(keep_submitting() for _ in range(load.SUBMITTERS)))
        ledger.append("stopped_submitting", name=name)


if __name__ == "__main__":
    asyncio.run(produce(*sys.argv[1:]))
