"""Higher priorities start first, even past a flood of earlier jobs."""

import asyncio

import asyncpool
from asyncpool import Pool


async def say(text: str) -> None:
    print(text)


async def main() -> None:
    async with Pool(workers=1) as pool:
        for priority in (88, 11, 66):
            pool.submit_nowait(say, f"priority {priority}", priority=priority)

    async with Pool(workers=10) as pool:
        for _ in range(500):
            await pool.submit(asyncio.sleep, 0.01)
        await asyncio.sleep(0.02)
        await pool.run(say, "urgent job", priority=100)
        print(f"it overtook {pool.stats().queued} waiting jobs")


if __name__ == "__main__":
    asyncpool.run(main())
