"""The same app, with a task that records when each run ends as well."""

import asyncio
import os
import time
import uuid

from asyncpool import Retry
from asyncpool.distributed import BrokerError
from tests.chaos import load
from tests.chaos.app import PlannedFailure, answer_of, app, ledger
from tests.chaos.rules import plan


@app.task(retry=Retry(attempts=load.ATTEMPTS, backoff=0.2))
async def ruled(job: dict) -> int:
    run, attempt = uuid.uuid4().hex, app.current_job().attempt
    ledger.append("starts", run=run, attempt=attempt, began=time.time(), pid=os.getpid(), **job)
    succeeded, interrupted = False, True
    try:
        await asyncio.sleep(job["seconds"])
        if job["child"]:
            ledger.append("waits", run=run, began=time.time())
            answer = await run_child(job["child"])
            ledger.append("resumes", run=run, resumed=time.time(), answer=answer)
            await asyncio.sleep(job["child"]["seconds"])
        interrupted = False
        if attempt <= job["failures"] or load.fails_for_good(job):
            raise PlannedFailure(job["label"])
        succeeded = True
        return load.value_of(job["label"])
    finally:
        outcome = {"succeeded": succeeded, "interrupted": interrupted}
        ledger.append("ends", run=run, ended=time.time(), **outcome)


@app.task(lane="unique" if "unique" in app.lanes else None)
async def under_its_id(job: dict) -> int:
    """For a job whose submitter cannot label it: a tick, or one of a batch."""
    return await ruled(job | {"label": app.current_job().id})


@app.task(lane="unique" if "unique" in app.lanes else None)
async def follow(batch_id: str) -> int:
    return await under_its_id(new_job("", "unique") | {"rule": "then", "group": batch_id})


def new_job(label, lane, key=None, name=None):
    plain = {"failures": 0, "priority": None, "after": None, "child": None}
    seconds = plan.LANES[lane].seconds
    return {"label": label, "lane": lane, "key": key, "name": name, "seconds": seconds, **plain}


async def run_child(child):
    """It has an id, so every run of its parent awaits the same job."""
    options = {"id": child["label"], "lane": child["lane"], "key": child["key"]}
    while True:
        try:
            handle = await app.current_job().cluster.submit(ruled, child, **options)
        except BrokerError:
            await asyncio.sleep(0.1)
        else:
            return await answer_of(handle)
