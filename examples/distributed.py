"""Durable lanes. With no store, `python examples/distributed.py` runs the jobs in-process.

With one, from this directory:

    export ASYNCPOOL_URL=sqlite:///jobs.db    # or postgresql://..., or nats://...
    asyncpool worker distributed:app &
    python distributed.py
"""

import asyncio
import os
from dataclasses import dataclass

import asyncpool
from asyncpool import Lane, Retry
from asyncpool.distributed import App, RemoteError

app = App("mail", lanes={"premium": Lane(weight=4), "bulk": Lane(queue_size=100_000)})


@dataclass
class Receipt:
    to: str
    worker: int


@app.task(lane="bulk", timeout=30, retry=Retry(attempts=5, on=OSError))
async def send(to: str) -> Receipt:
    if "@" not in to:
        raise ValueError(f"{to!r} is no address")
    await asyncio.sleep(0.1)
    return Receipt(to, os.getpid())


async def main() -> None:
    async with app.connect(os.environ.get("ASYNCPOOL_URL", "memory://")) as cluster:
        newsletter = [await cluster.submit(send, f"{n}@example.com") for n in range(500)]
        urgent = await cluster.submit(send, "reset@example.com", lane="premium")
        print(await cluster.job(urgent.id))  # any process could do this with the id
        print(len(await asyncio.gather(*newsletter)), "newsletters sent")
        try:
            await cluster.run(send, "nobody")
        except RemoteError as error:
            print("failed:", error)


if __name__ == "__main__":
    asyncpool.run(main())
