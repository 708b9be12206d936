"""The app that the tests' workers run. Tasks leave their traces in files."""

import asyncio
import json
import os
import signal
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from asyncpool import Adaptive, Lane, Rate, Retry, current_job, in_process, in_thread
from asyncpool.distributed import App

clusters = []


@asynccontextmanager
async def lifespan(cluster):
    if path := os.environ.get("HANG_AT_START"):
        note(path)
        await asyncio.Event().wait()
    clusters.append(cluster)
    yield
    clusters.remove(cluster)


LANES = {
    "default": Lane(),
    "premium": Lane(weight=4),
    "small": Lane(queue_size=2, limit=1),
    "strict": Lane(queue_size=2, overflow="reject", limit=Adaptive(max=4)),
    "slow": Lane(rate=Rate(1, per=3600, burst=2)),
    "a.b *>ü": Lane(rate=Rate(5)),
}
# The released code imports this module too, and has no such setting.
IMPATIENCE = {"unknown_after": 0} if os.environ.get("UNKNOWN_AFTER") else {}
app = App("mail", lanes=LANES, lifespan=lifespan, **IMPATIENCE)
impatient = App("mail", nats_options={"max_reconnect_attempts": 1})
NATS_OPTIONS = json.loads(os.environ.get("NATS_OPTIONS", "{}"))
replicated = App("mail", replicas=3, queue_size=50, nats_options=NATS_OPTIONS)
plain = App("mail", queue_size=50, nats_options=NATS_OPTIONS)
roomy = App("mail")


@dataclass
class Receipt:
    to: str
    copies: int


def note(path, label=""):
    with open(path, "a") as file:
        print(label, os.getpid(), time.time(), sep=",", file=file)


def notes(path):
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return [(label, int(pid), float(at)) for label, pid, at in (x.split(",") for x in lines)]


@app.task(timeout=30, retry=Retry(attempts=5))
async def send(to: str, copies: int = 1) -> Receipt:
    return Receipt(to, copies)


@app.task
async def forward(*receipts: Receipt) -> list[Receipt]:
    current_job().name = "renamed"  # which must not change the task that its result belongs to
    return [await clusters[-1].run(send, receipt.to.upper()) for receipt in receipts]


@roomy.task
@plain.task
@replicated.task
@app.task
async def work(path: str, label: str, seconds: float) -> int:
    note(path, label)
    await asyncio.sleep(seconds)
    return os.getpid()


@roomy.task
@plain.task
async def inflate(path: str, size: int, padding: str = "") -> str:
    note(path)
    return "x" * size


@plain.task
@app.task
async def wait_for_file(path: str, release: str) -> int:
    note(path)
    while not os.path.exists(f"{release}{os.getpid()}") and not os.path.exists(release):
        await asyncio.sleep(0.02)
    return os.getpid()


@roomy.task(retry=Retry(attempts=3, backoff=0.3))
@app.task(retry=Retry(attempts=3, backoff=0.3, jitter=False, on=ConnectionError))
async def flaky(path: str, failures: int) -> int:
    note(path, f"{current_job().name} {current_job().attempts}")
    if len(notes(path)) <= failures:
        raise ConnectionError(len(notes(path)))
    return len(notes(path))


@app.task
async def misbehave(how: str) -> str:
    if how == "kill":
        await asyncio.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "cancel itself":
        asyncio.current_task().cancel()
        await asyncio.sleep(1)
    errors = {
        "raise": ValueError("no such\nuser \x1b[31m"),
        "shout": ValueError("\udcff\x00" * 1_000_000),
        "cancel": asyncio.CancelledError(),
        "exit": SystemExit(3),
    }
    if how in errors:
        raise errors[how]
    return {"huge": "x" * 2_000_000, "object": object(), "wrong": 5}[how]


@app.task
@in_thread
def block_for(path: str, seconds: float) -> None:
    note(path, "began")
    time.sleep(seconds)
    note(path, "ended")


@app.task
@in_process
def compute_for(path: str, seconds: float) -> int:
    note(path, "began")
    time.sleep(seconds)
    return os.getpid()


@app.task
async def await_two() -> list:
    run = app.current_job()
    return [(await run.receive("first", Receipt)).copies, await run.receive("second")]
