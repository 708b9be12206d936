"""What the pool keeps about one job. Users hold a `Job`, which shows a part of it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any, Final, cast

from asyncpool._base.errors import JobCancelled, JobPreempted, JobTimeout
from asyncpool._base.numbers import Number
from asyncpool._core.unread import Failure
from asyncpool._scheduling.entry import NOT_YET, PREEMPTED, TIMED_OUT, Entry, JobSpec

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore


class Cancellation:
    """The outcome of a cancelled job. Its `reason` is None if a caller asked for it."""

    __slots__ = ("reason", "cause", "is_read")

    def __init__(self, reason: str | None, cause: Failure | None = None) -> None:
        self.reason = reason
        self.cause = cause  # the error that it was to be retried for
        self.is_read = False  # `UnreadErrors` looks at this, in a copy that is one job's alone


BY_CALLER: Final = Cancellation(None)
POOL_CLOSED: Final = Cancellation("its pool closed")
LOOP_ENDED: Final = Cancellation("its pool's dispatcher stopped, as it does when the loop ends")
DAMAGED: Final = Cancellation("its pool's own code was interrupted, as by a signal handler")
PAST_DEADLINE: Final = object()  # the outcome of a job that is being interrupted for that


class JobRecord(Entry):
    """One job. Each field costs every waiting job 8 bytes, so a feature keeps a table instead."""

    __slots__ = ("args", "fn", "context", "handle", "finished_at", "outcome")

    def __init__(
        self,
        fn: Callable[..., object],
        args: tuple[Any, ...],
        context: Context,
        spec: JobSpec,
        rank: Number,
        now: float,
    ) -> None:
        Entry.__init__(self, spec, rank, now)
        self.args = args
        # A finished job lets go of these three.
        self.fn: Callable[..., object] | None = fn
        self.context = context or None  # an empty one is not worth its memory
        self.handle: object = None  # its `Job`, which imports this module
        self.finished_at = NOT_YET
        # The value, a Failure or a Cancellation. The last is known while the task still cleans up.
        self.outcome: object = None


def core_of(job: JobRecord) -> PoolCore:
    return cast("PoolCore", job.spec.owner)


def failure_of(job: JobRecord) -> Failure | None:
    """What is logged if nobody reads this finished job."""
    outcome = job.outcome
    if isinstance(outcome, Cancellation):
        return outcome.cause
    return outcome if isinstance(outcome, Failure) else None


def interruption_of(job: JobRecord | None) -> Exception:
    """The error that the cancellation of a job's task stands for."""
    if job is not None and job.phase == TIMED_OUT:
        if job.outcome is PAST_DEADLINE:
            return missed_deadline(job)
        spec = job.spec
        return JobTimeout(f"job {spec.name!r} ran longer than its timeout of {spec.timeout:g} s")
    if job is not None and job.phase == PREEMPTED:
        return JobPreempted(f"job {job.spec.name!r} gave way")
    return JobCancelled("the attempt was cancelled")


def missed_deadline(job: JobRecord) -> JobTimeout:
    spec = job.spec
    return JobTimeout(f"job {spec.name!r} did not end within its deadline of {spec.deadline:g} s")


# The job whose attempt this code is part of, or was started by.
CURRENT: Final[ContextVar[JobRecord | None]] = ContextVar("asyncpool.job", default=None)
