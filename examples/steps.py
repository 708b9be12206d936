"""An order that is charged once and waits for approval, and an export that resumes from its cursor.

It starts a worker on a temporary SQLite store, kills it half way, and lets another finish.
"""

import asyncio
import subprocess
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import asyncpool
from asyncpool import JobState
from asyncpool.distributed import App

app = App("shop")


@dataclass
class Receipt:
    order: int
    cents: int


@dataclass
class Approval:
    by: str


async def charge(order: int) -> Receipt:
    print(f"charged order {order}", flush=True)
    return Receipt(order, 1999)


async def ship(receipt: Receipt, approval: Approval) -> None:
    print(f"shipped order {receipt.order}, approved by {approval.by}", flush=True)


@app.task
async def fulfil(order: int) -> None:
    run = app.current_job()
    assert run is not None
    receipt = await run.step("charge", charge, order)
    approval = await run.receive("approval", Approval, timeout=timedelta(days=3))
    await run.step("ship", ship, receipt, approval)


@app.task
async def export(pages: int) -> None:
    run = app.current_job()
    assert run is not None
    first = run.progress or 0
    print(f"exporting from page {first}", flush=True)
    for page in range(first, pages):
        await asyncio.sleep(0.05)  # write the page here
        await run.report(page + 1)


async def main(url: str) -> None:
    async with app.connect(url) as cluster:
        order = await cluster.submit(fulfil, 42, id="order-42")
        rows = await cluster.submit(export, 30)
        command = [sys.executable, "-m", "asyncpool", "worker", "steps:app", "--url", url]
        with subprocess.Popen([*command, "--lease=1"], cwd=Path(__file__).parent) as worker:
            try:
                while worker.poll() is None and (
                    ((await rows.status()).progress or 0) < 15
                    or (await order.status()).state is JobState.RUNNING
                ):
                    await asyncio.sleep(0.02)
            finally:
                worker.kill()
        print("killed the worker", flush=True)

    async with app.connect(url, workers=10) as cluster:
        await cluster.job(rows.id)
        await cluster.job("order-42").send("approval", Approval(by="accounts"))
        await cluster.job("order-42")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        asyncpool.run(main(f"sqlite:///{folder}/jobs.db"))
