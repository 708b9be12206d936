"""Mixed jobs that fail, time out, retry, are cancelled and make cycles: `python -m bench.soak`.

It fails unless memory levels off and the totals add up.
"""

import argparse
import asyncio
import random
import statistics
from collections import Counter, deque

import psutil

import asyncpool
from asyncpool import Lane, Pool, Rate, Retry


async def soak(seconds):
    rng, loop = random.Random(0), asyncio.get_running_loop()
    ended, submitted, recent, samples = Counter(), 0, deque(maxlen=3000), []

    async def job(kind):
        if kind < 0.3:
            cycle = [bytes(2000), asyncpool.current_job()]
            cycle.append(cycle)
        await asyncio.sleep(rng.random() * 0.2)
        if kind > 0.9:
            raise ValueError(kind)
        await asyncpool.checkpoint()

    def on_done(job):
        job.exception()
        ended[job.state.value] += 1

    lanes = {
        "urgent": Lane(reserved=200, weight=4, target=60),
        "hosts": Lane(key_limit=2, key_rate=Rate(20), aging=1, expires=0.1),
        "bulk": Lane(overflow="drop_lowest", queue_size=100),
    }
    retry = Retry(attempts=2, backoff=0.05)
    async with Pool(2000, lanes=lanes, timeout=0.18, retry=retry, on_done=on_done) as pool:
        began = loop.time()
        while (elapsed := loop.time() - began) < seconds:
            options = {"lane": rng.choice(list(lanes)), "priority": rng.randrange(5)}
            options |= {"key": submitted // 10, "preemptible": rng.random() < 0.1}
            recent.append(await pool.submit(job, rng.random(), **options))
            submitted += 1
            if rng.random() < 0.05:
                rng.choice(recent).cancel()
            if elapsed >= len(samples) * seconds / 200:
                samples.append(psutil.Process().memory_info().rss / 1e6)

    stats = pool.stats()
    quarters = [statistics.median(samples[n * 50 : n * 50 + 50]) for n in range(4)]
    print(f"{submitted:,} jobs: {dict(ended)}, {stats.retried:,} retries")
    print("median memory in each quarter:", ", ".join(f"{mb:.0f} MB" for mb in quarters))
    assert submitted == stats.submitted == ended.total(), "a job was lost or settled twice"
    assert all(getattr(stats, state) == count for state, count in ended.items())
    assert stats.running == stats.queued == stats.blocked == 0
    assert quarters[3] < 1.1 * quarters[1], "memory is still growing"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    asyncpool.run(soak(parser.parse_args().seconds))
