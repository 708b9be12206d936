"""What code inside a job can ask of its pool. Adapters use nothing else of the core."""

import asyncio
from functools import partial
from typing import Any

from asyncpool._core.control import control_of
from asyncpool._core.job import Job
from asyncpool._core.record import CURRENT
from asyncpool._scheduling.phases import SUCCEEDED, SUSPENDED


def current_job() -> Job[Any] | None:
    """The job that this code runs in, tasks that it started included, or None."""
    job = CURRENT.get()
    if job is None or not SUSPENDED <= job.phase < SUCCEEDED:
        return None
    handle = job.handle  # gone by now, if a thread asks just as the job ends
    return handle if isinstance(handle, Job) else None


async def checkpoint() -> None:
    """Yield to the loop. In a job, also give up the worker if it is needed or the lane is paused.

    The job's timeout clock stops until it goes on. It keeps its place under `key_limit`.
    If cancelled here, it takes a worker back at once for its clean-up.
    """
    await asyncio.sleep(0)
    if (job := CURRENT.get()) is not None:
        await control_of(job).checkpoint(job)


def is_the_whole_job(fn: object) -> bool:
    """Whether this is the task of a job that consists of one call of `fn`."""
    job = CURRENT.get()
    if job is None or not control_of(job).is_in_task_of(job):
        return False
    return (job.fn.func if isinstance(job.fn, partial) else job.fn) is fn
