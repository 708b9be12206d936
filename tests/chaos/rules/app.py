"""The same app, with a task that records when each run ends as well."""

import asyncio
import os
import random
import time
import uuid
from contextlib import suppress
from functools import partial

from asyncpool import Retry
from asyncpool.distributed import BrokerError
from tests.chaos import load
from tests.chaos.app import PlannedFailure, answer_of, app, ledger
from tests.chaos.rules import plan

_, IN_FORCE = plan.rules_of_this_child()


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


@app.task(lane="steps" if "steps" in app.lanes else None)
async def workflow(label: str) -> dict:
    """Its branches come in another order in each process, as after a deploy."""
    run, values = app.current_job(), {}
    note = partial(ledger.append, "steps", label=label, pid=os.getpid(), began=time.time())

    async def work(name):
        note(event="called", name=name, at=time.time())
        await asyncio.sleep(random.uniform(0, 2 * plan.LANES["steps"].seconds))
        return uuid.uuid4().hex

    async def call_messengers(_):
        for name, number in ("sure", 0), ("race", 1), ("race", 2):
            options = {"id": f"{label}/{number}", "delay": random.uniform(0, 2 * plan.RACE)}
            await insisting(partial(run.cluster.submit, messenger, run.id, label, name, **options))

    def keep(name, value):
        values[name] = value
        note(event="returned", name=name, value=value, at=time.time())

    async def step(name, fn=work):
        keep(name, await (run.step(name, fn, name) if "steps" in IN_FORCE else fn(name)))

    async def branch(name):
        await step(f"{name}1")
        await run.sleep(name, random.uniform(0, plan.RACE))
        await step(f"{name}2")

    async def receive(name, timeout):
        try:
            keep(name, await run.receive(name, str, timeout=timeout))
        except TimeoutError:
            keep(name, None)

    await step("messengers", call_messengers)
    branches = [branch("a"), branch("b"), receive("sure", None), receive("race", plan.RACE)]
    random.Random(os.getpid()).shuffle(branches)
    await asyncio.gather(*branches)
    return values


@app.task(lane="steps" if "steps" in app.lanes else None)
async def messenger(job_id: str, label: str, name: str) -> None:
    """A job, so that no kill leaves a workflow without its message."""
    job = app.current_job().cluster.job(job_id)

    async def race():
        note = partial(ledger.append, "steps", event="sent", label=label)
        note(value=(value := uuid.uuid4().hex), is_taken=None)
        note(value=value, is_taken=await job.send(name, value))

    await insisting(race if name == "race" else partial(job.send, name, label))


async def insisting(call):
    while True:
        with suppress(BrokerError):
            return await call()
        await asyncio.sleep(0.1)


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
