"""The coroutines that call a job's function from inside its Task, when it needs one.

Their frames end up in tracebacks, so they must not refer to the job: that cycle would put off
logging an unread failure.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from inspect import isawaitable
from typing import Any

from asyncpool._base.durable import NotRetried
from asyncpool._base.errors import JobCancelled, JobPreempted, JobTimeout
from asyncpool._base.functions import name_of
from asyncpool._base.hooks import Attempt, Wrapped, Wrapper, with_own_error
from asyncpool._core.record import CURRENT, PAST_DEADLINE, JobRecord
from asyncpool._scheduling.entry import PREEMPTED, TIMED_OUT


class NotAwaitable(TypeError, NotRetried):
    """A job's function returned something that cannot be awaited."""


async def call(fn: Callable[..., object], args: tuple[Any, ...]) -> object:
    awaitable = fn(*args)
    if not isawaitable(awaitable):
        raise NotAwaitable(
            f"{name_of(fn)}() returned {type(awaitable).__name__}, which cannot be awaited: "
            "a job is an async def with no yield, or asyncpool.in_thread(fn)"
        )
    return await awaitable


async def call_wrapped(
    fn: Callable[..., object],
    args: tuple[Any, ...],
    attempt: Attempt,
    wrappers: tuple[Wrapper, ...],
) -> object:
    wrapped = Wrapped("wrapper", wrappers, attempt)
    own: BaseException | None = None
    seen: BaseException | None = None
    try:
        return await call(fn, args)
    except asyncio.CancelledError:
        seen = interruption_of(CURRENT.get())
        raise
    except BaseException as error:
        own = seen = error
        raise
    finally:
        with_own_error(own, partial(wrapped.leave, seen))
        del own, seen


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
