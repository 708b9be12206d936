"""The live table of three lanes under a load that comes in waves."""

import argparse
import asyncio
import math
import random

import asyncpool
from asyncpool import Lane, Pool, Rate


async def main(seconds: float) -> None:
    lanes = {
        "premium": Lane(reserved=10, weight=4, target=0.5),
        "free": Lane(target=1),
        "exports": Lane(limit=5, rate=Rate(8)),
    }
    async with Pool(workers=50, lanes=lanes) as pool, asyncpool.monitor.live(pool):
        for tick in range(round(seconds * 10)):
            wave = 1 + math.sin(tick / 8)
            for lane, arrivals in ("premium", 10 * wave), ("free", 18), ("exports", 1):
                for _ in range(round(arrivals)):
                    await pool.submit(asyncio.sleep, random.uniform(0.1, 0.3), lane=lane)
            await asyncio.sleep(0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    asyncpool.run(main(parser.parse_args().seconds))
