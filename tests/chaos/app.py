"""The app that every child process loads. They all run in the folder of their run."""

import asyncio
import json
import os
import time
from contextlib import asynccontextmanager
from pathlib import Path

from asyncpool import Retry, current_job
from asyncpool.distributed import App, RemoteError
from tests.chaos import load
from tests.chaos.ledger import Ledger
from tests.chaos.rules import plan
from tests.chaos.rules.lanes import all_lanes

ledger = Ledger(Path.cwd())


class PlannedFailure(Exception):
    pass


@asynccontextmanager
async def announce_ready(cluster):
    ledger.append("ready", pid=os.getpid())
    yield


app = App(
    load.APP_NAME,
    lanes=all_lanes(),
    queue_size=load.QUEUE_SIZE,
    lifespan=announce_ready,
    **json.loads(os.environ["CHAOS_APP_OPTIONS"]),
)


async def note_failure(job):
    ledger.append("heard", id=job.id)


if "on_failure" in plan.rules_of_this_child()[1]:
    app.on_failure(note_failure)


@app.task(retry=Retry(attempts=load.ATTEMPTS, backoff=0.2))
async def work(label: str, failures: int) -> int:
    attempt = current_job().attempts
    run = {"label": label, "failures": failures, "attempt": attempt}
    ledger.append("runs", time=time.time(), pid=os.getpid(), **run)
    await asyncio.sleep(load.JOB_SECONDS)
    if attempt <= failures or failures >= load.ATTEMPTS:
        raise PlannedFailure(label)
    return load.value_of(label)


async def answer_of(handle, time_limit=None):
    """What awaiting a job comes to, in the form of `load.right_answer`."""
    try:
        async with asyncio.timeout(time_limit):
            return {"value": await handle}
    except RemoteError as error:
        return {"error": error.type, "message": error.message}
    except Exception as error:
        return {"missing": type(error).__name__, "message": str(error)}
