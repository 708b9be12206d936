"""What code inside a job can ask of its pool. Adapters use nothing else of the core."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from asyncpool._base.carried import carried_by
from asyncpool._base.loans import Loans
from asyncpool._core.borrowers import Gates as Gates
from asyncpool._core.cleanup import LAST_CHANCE as LAST_CHANCE
from asyncpool._core.control import control_of
from asyncpool._core.job import Job
from asyncpool._core.line import Line as Line
from asyncpool._core.lingering import Straggler
from asyncpool._core.record import CURRENT, JobRecord
from asyncpool._scheduling.phases import RUNNING, SUCCEEDED, SUSPENDED

Borrower: TypeAlias = JobRecord | None  # adapters only pass it back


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
    called = job.fn if (carried := carried_by(job.fn)) is None else carried.function
    while isinstance(called, partial):
        called = called.func
    return getattr(called, "__func__", called) is fn


def leave_thread_behind(outcome: asyncio.Future[Any], fn: object, stack: Callable[[], str]) -> bool:
    """Hand the pool the thread of a cancelled call of `fn`. If it declines, the caller must wait.

    It takes one only when it has interrupted the job itself.
    """
    job = CURRENT.get()
    if job is None or not RUNNING < job.phase < SUCCEEDED:
        return False
    is_whole_job = is_the_whole_job(fn)
    if (carried := carried_by(job.fn)) is not None:
        carried.threads += ((outcome, is_whole_job),)
    control_of(job).lingering.add(job, Straggler(outcome, is_whole_job, stack))
    return True


def borrower() -> Borrower:
    """The job that asks for a process or a resource."""
    job = CURRENT.get()
    return job if job is not None and control_of(job).borrowers.runs_here(job) else None


def loans_of(job: Borrower) -> Loans | None:
    """What stops its timeout clock, if it has one. Ask in the job's context."""
    if job is None or job.spec.timeout is None:
        return None
    return control_of(job).borrowers.loans_of(job)


def gates_of(job: Borrower) -> Gates | None:
    return None if job is None else control_of(job).borrowers.gates_for(job)


def count_holding(job: Borrower, change: int) -> None:
    if job is not None:
        control_of(job).borrowers.count_holding(job, change)


@contextmanager
def parked(job: Borrower) -> Iterator[None]:
    """Around a wait for what another job may hold while it awaits a job that has no worker."""
    parking = None if job is None else control_of(job).park(job)
    try:
        yield
    finally:
        if parking is not None:
            parking.end()


def cleanup_of(job: Borrower, otherwise: float | None) -> float | None:
    """The seconds that its pool allows cancelled work."""
    return otherwise if job is None else control_of(job).borrowers.cleanup


def leave_job() -> None:
    """Make this context no part of the job that it was copied from."""
    CURRENT.set(None)
