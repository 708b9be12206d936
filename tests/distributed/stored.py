"""An app that a release and the present code both run, and what the release stores with it."""

import asyncio
import logging
import sys
import threading
import time
from contextlib import suppress

from asyncpool import JobState, Lane, Rate, Retry
from asyncpool.distributed import App, BrokerError

HOURLY = Rate(1, per=3600)
LANES = {
    "default": Lane(key_limit=1),
    "paced": Lane(rate=HOURLY),
    "keyed": Lane(key_rate=HOURLY),
    "paused": Lane(),
}
app = App("stored", lanes=LANES)
started, mended = [], threading.Event()


@app.task
async def echo(value):
    started.append(value)
    return value


@app.task
async def fail():
    await app.current_job().report("half")
    if not mended.is_set():
        raise KeyError


@app.task
async def hold():
    started.append("hold")
    while not mended.is_set():
        await asyncio.sleep(0.01)


@app.task(every=1e9)
async def tick(): ...


async def work_until_told(url):
    async with app.connect(url, workers=10) as cluster:
        await cluster.submit(echo, "waiting", id="waiting", key="k", delay=500)
        await cluster.run(echo, "ended", id="ended", key="k")
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.readline)


async def fill(url):
    async with app.connect(url, workers=10) as cluster:
        submit = cluster.submit
        await cluster.run(echo, {"any": ["value"]}, id="succeeded ☃")
        ended = [await submit(fail, id=name) for name in ("failed", "discarded")]
        ended.append(await submit(echo, "orphaned", id="orphaned", after=["failed"]))
        ended.append(await submit(echo, 0, id="expired", delay=500, deadline=0.01))
        await asyncio.gather(*ended, return_exceptions=True)
        await cluster.job("discarded").discard()
        await (await submit(echo, 0, id="cancelled", delay=500)).cancel()
        await submit(echo, 0, id="delayed", delay=500)
        retried = await submit(fail, id="backing off", retry=Retry(2, backoff=1000))
        while (status := await retried.status()).state is JobState.RUNNING or not status.attempts:
            await asyncio.sleep(0.01)
        await cluster.run(echo, 0, lane="paced")
        await submit(echo, 0, lane="paced", id="over its rate")
        await cluster.run(echo, 0, lane="keyed", key="slow")
        await submit(echo, 0, lane="keyed", key="slow", id="over its key's rate")
        await cluster.pause("paused")
        for label in "a1", "a2", "b1":
            await submit(echo, label, lane="paused", key=label[0])
        await submit(echo, "urgent", lane="paused", priority=1)
        await submit(hold, id="holds a key", key="k")
        await submit(echo, "behind", id="behind a key", key="k")
        await submit(hold, id="cut short")
        await submit(hold, id="running")
        await submit(echo, "blocked", id="blocked", after=["running", "succeeded ☃"])
        while started.count("hold") < 3:
            await asyncio.sleep(0.01)
        await asyncio.to_thread(app.connect_sync(url).stats)
        app.connect_sync(url).job("cut short").cancel()  # which this loop never gets to hear of
        print("ready", flush=True)
        time.sleep(500)


async def produce(url):
    acknowledged = 0
    async with app.connect(url) as cluster:
        print("ready", flush=True)
        with suppress(BrokerError):
            while True:
                await cluster.submit(echo, 0)
                acknowledged += 1
                await asyncio.sleep(0.002)
    print(acknowledged, flush=True)


async def submit_one(url):
    async with app.connect(url) as cluster:
        await cluster.submit(echo, "old", id="one")
    print("ready", flush=True)


if __name__ == "__main__":
    logging.disable()
    asyncio.run(globals()[sys.argv[1]](sys.argv[2]))
