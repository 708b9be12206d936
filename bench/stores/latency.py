"""The time from a submit to the job's start, in a worker that is another process."""

import asyncio
import random
import statistics
import time

from asyncpool import JobState
from bench.harness import print_table
from bench.stores.rig import SQL_STORES, fresh, run, verdict, worker
from bench.stores.tasks import (
    APPS,
    CONCURRENCY,
    FILLERS,
    KEY_LIMIT,
    cpu_seconds,
    nap,
    plain,
    time_submits,
)

JOB_SECONDS = 0.02  # of the big tenant
BUSY_SECONDS = 4  # at least, before its backlog falls below the size that is asked for
BEHIND_TARGET, IDLE_TARGETS, CPU_TARGET = 0.1, {"PostgreSQL": 0.01, "SQLite": 0.05}, 0.02


async def time_to_start(cluster, **options):
    await asyncio.sleep(random.uniform(0.025, 0.075))  # out of step with any polling
    began = time.monotonic()
    return await cluster.run(nap, 0, **options) - began


async def behind_a_tenant(url, app, count, probes):
    async with APPS[app].connect(url) as cluster:
        big = cluster.options(key="big")

        async def add(jobs):
            await time_submits(lambda: big.submit(nap, JOB_SECONDS), jobs, FILLERS)

        first = await big.submit(nap, 0)
        await add(int(BUSY_SECONDS * CONCURRENCY / JOB_SECONDS))
        marker = await big.submit(nap, 0)
        await add(count)
        waits = []
        with worker(app, url):
            await first
            while len(waits) < probes and (await marker.status()).state is JobState.QUEUED:
                waits.append(await time_to_start(cluster, key="small"))
    return {"waits": waits}


async def when_idle(url, probes, seconds):
    async with plain.connect(url) as cluster:
        with worker("plain", url):
            await cluster.run(cpu_seconds)  # it has started, and met this task
            used, began = await cluster.run(cpu_seconds), time.monotonic()
            await asyncio.sleep(seconds)
            share = (await cluster.run(cpu_seconds) - used) / (time.monotonic() - began)
            return {"cpu": share, "waits": [await time_to_start(cluster) for _ in range(probes)]}


def cells(waits, target):
    middle = statistics.median(waits)
    met = verdict(f"{middle * 1000:.1f} ms", middle <= target)
    return [f"{target * 1000:.0f} ms", met, f"{max(waits) * 1000:.1f} ms"]


def report(scale, package):
    count, probes = int(50_000 * scale), max(5, int(50 * scale))
    behind, idle = [], []
    for store in SQL_STORES:
        for app, limit in ("plain", "none"), ("limited", KEY_LIMIT):
            with fresh(store) as url:
                result = run(package, "latency:behind_a_tenant", url, app, count, probes)
            waits = result["waits"]
            behind.append([store, limit, *cells(waits, BEHIND_TARGET), len(waits)])
        with fresh(store) as url:
            result = run(package, "latency:when_idle", url, probes, max(1, 5 * scale))
        cpu = verdict(f"{result['cpu']:.2%}", result["cpu"] < CPU_TARGET)
        idle.append([store, *cells(result["waits"], IDLE_TARGETS[store]), cpu])
    times = ["target", "median", "worst"]
    title = "Submit to start, behind another key"
    print_table(title, ["", "`key_limit`", *times, "probes"], behind)
    header = ["", *times, f"idle worker's share of a core (target {CPU_TARGET:.0%})"]
    print_table("Submit to start, when idle", header, idle)
