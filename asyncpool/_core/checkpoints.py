"""Lets a long job step aside for urgent work without losing its progress."""

import asyncio

from asyncpool._core.job import current_job
from asyncpool._scheduling import preemption
from asyncpool._scheduling.entry import RUNNING, SUSPENDED


async def checkpoint() -> None:
    """Yield to the loop. In a job, also give up the worker if it is needed or the lane is paused.

    The job's timeout clock stops until it goes on. It keeps its place under `key_limit`.
    If cancelled here, it takes a worker back at once for its clean-up.
    """
    await asyncio.sleep(0)
    job = current_job()
    if job is None or job.phase != RUNNING or job._task is not asyncio.current_task():
        return
    engine = job.plan.engine
    scheduler, now = engine.scheduler, engine.now()
    if not preemption.should_give_way(scheduler.capacity, job, now):
        return
    scheduler.suspend(job, now)
    resumed = engine.suspended[job] = engine.loop.create_future()
    engine.dispatcher.wake()
    try:
        await resumed
    finally:
        engine.suspended.pop(job, None)
        if job.phase == SUSPENDED:
            scheduler.occupy(job, engine.now())
            engine.dispatcher.wake()
