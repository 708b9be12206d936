"""The same app, with a task that records when each run ends as well."""

import asyncio
import os
import time
import uuid

from asyncpool import Retry
from tests.chaos import load
from tests.chaos.app import PlannedFailure, app, ledger


@app.task(retry=Retry(attempts=load.ATTEMPTS, backoff=0.2))
async def ruled(job: dict) -> int:
    run, attempt = uuid.uuid4().hex, app.current_job().attempt
    ledger.append("starts", run=run, attempt=attempt, began=time.time(), pid=os.getpid(), **job)
    succeeded = False
    try:
        await asyncio.sleep(job["seconds"])
        if attempt <= job["failures"] or load.fails_for_good(job):
            raise PlannedFailure(job["label"])
        succeeded = True
        return load.value_of(job["label"])
    finally:
        ledger.append("ends", run=run, ended=time.time(), succeeded=succeeded)
