"""The second half of `run`."""

from typing import TypeVar

from asyncpool._core.control import control_of
from asyncpool._core.job import Job, record_of

T = TypeVar("T")


async def result_or_leave(job: Job[T]) -> T:
    """Await a job as one of its callers, which leaves if it is cancelled."""
    record = record_of(job)
    control = control_of(record)
    control.hold(record)
    try:
        return await job
    finally:
        control.release(record)
