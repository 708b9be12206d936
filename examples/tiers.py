"""Premium and free customers under overload: one strict queue, aging, and lanes.

Ten workers do 200 jobs a second. Premium jobs alone would fill them, and free ones add a quarter.
"""

import argparse
import asyncio
import statistics

import asyncpool
from asyncpool import Lane, Pool

WORK, TICK = 0.05, 0.02
ARRIVALS = {"premium": 4, "free": 1}  # in each tick
PRIORITY = {"premium": 10, "free": 0}


async def waits_under_load(pool: Pool, seconds: float) -> dict[str, list[float]]:
    jobs = {tier: [] for tier in ARRIVALS}
    loop = asyncio.get_running_loop()
    began = loop.time()
    async with pool:
        for tick in range(round(seconds / TICK)):
            await asyncio.sleep(began + tick * TICK - loop.time())
            for tier, count in ARRIVALS.items():
                target = pool.lanes.get(tier, pool)
                for _ in range(count):
                    jobs[tier].append(
                        await target.submit(asyncio.sleep, WORK, priority=PRIORITY[tier])
                    )
    return {tier: [job.started_at - job.submitted_at for job in jobs[tier]] for tier in jobs}


async def main(seconds: float) -> None:
    pools = {
        "strict": Pool(10),
        "aging": Pool(10, aging=0.05),  # a free job that has waited 0.5 s ranks as a premium one
        "lanes": Pool(10, lanes={"premium": Lane(reserved=2, weight=7), "free": Lane()}),
    }
    results = await asyncio.gather(*(waits_under_load(pool, seconds) for pool in pools.values()))
    print(f"{'wait in seconds':16}" + "".join(f"{name:>8}" for name in pools))
    for tier in ARRIVALS:
        for label, summary in ("median", statistics.median), ("worst", max):
            print(
                f"{tier:8}{label:8}" + "".join(f"{summary(waits[tier]):8.2f}" for waits in results)
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4)
    asyncpool.run(main(parser.parse_args().seconds))
