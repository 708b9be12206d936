"""What code inside a job can call."""

from __future__ import annotations

import asyncio
from collections.abc import MutableMapping
from typing import Any

from asyncpool._base.durable import JOB_ID
from asyncpool._core.job import Job
from asyncpool._core.record import CURRENT, core_of
from asyncpool._scheduling.entry import SUCCEEDED, SUSPENDED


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
    if (job := CURRENT.get()) is not None and core_of(job).nesting.is_in_task_of(job):
        await core_of(job).checkpoints.give_way(job)


def add_job_fields(
    _logger: object, _method: str, event: MutableMapping[str, Any]
) -> MutableMapping[str, Any]:
    """Add `job`, `lane` and `attempt` to events that are logged inside a job."""
    if (job := current_job()) is not None:
        event.setdefault("job", job.name)
        event.setdefault("lane", job.lane)
        event.setdefault("attempt", job.attempts)
    if (job_id := JOB_ID.get()) is not None:
        event.setdefault("job_id", job_id)
    return event
