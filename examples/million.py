"""A million jobs through a small queue, then a million running at the same moment."""

import argparse
import asyncio
import sys
import time

import psutil

import asyncpool
from asyncpool import Pool


def show(pool: Pool, end: str) -> None:
    stats, megabytes = pool.stats(), psutil.Process().memory_info().rss / 1e6
    counts = f"running {stats.running:>9,}  queued {stats.queued:>4,}"
    print(
        f"  {counts}  finished {stats.succeeded:>9,}  memory {megabytes:>5,.0f} MB",
        end=end,
        flush=True,
    )


async def live_line(pool: Pool) -> None:
    while True:
        show(pool, end="\r" if sys.stdout.isatty() else "\n")
        await asyncio.sleep(0.2 if sys.stdout.isatty() else 2)


async def run_all(pool: Pool, count: int, job, *args) -> None:
    began, display = time.perf_counter(), asyncio.create_task(live_line(pool))
    async with pool:
        for _ in range(count):
            await pool.submit(job, *args)  # waits while the queue is full
    display.cancel()
    show(pool, end=f"\n  done in {time.perf_counter() - began:.1f} s\n")


async def main(jobs: int, workers: int, queue: int, seconds: float, at_once: int) -> None:
    print(f"{jobs:,} jobs of {seconds:g} s through {workers:,} workers and a queue of {queue:,}")
    await run_all(Pool(workers, queue), jobs, asyncio.sleep, seconds)

    print(f"{at_once:,} jobs, none of which may finish until all have started")
    pool, barrier, arrived = Pool(at_once, queue), asyncio.Event(), 0

    async def meet() -> None:
        nonlocal arrived
        arrived += 1
        if arrived == at_once:
            show(pool, end="  <- all at the barrier\n")
            barrier.set()
        await barrier.wait()

    await run_all(pool, at_once, meet)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--workers", type=int, default=200_000)
    parser.add_argument("--queue", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--at-once", type=int, default=1_000_000, help="a million need about 2 GB")
    asyncpool.run(main(**vars(parser.parse_args())))
