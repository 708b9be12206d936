"""The coroutines that call a job's function from inside its Task, when it needs one."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from inspect import isawaitable
from typing import Any

from asyncpool._base.errors import JobCancelled, JobPreempted, JobTimeout
from asyncpool._base.hooks import Attempt, Wrapper
from asyncpool._base.log import guarded
from asyncpool._core.job import CURRENT, Job, name_of
from asyncpool._scheduling.entry import PREEMPTED, TIMED_OUT


class NotAwaitable(TypeError):
    """A mistake in the program, which a retry would only repeat, side effects and all."""


# These two frames end up in tracebacks, so they must not refer to the job: that cycle would put
# off logging an unread failure.


async def call(fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    awaitable = fn(*args)
    if not isawaitable(awaitable):
        raise NotAwaitable(
            f"{name_of(fn)}() returned {type(awaitable).__name__}, which cannot be awaited: "
            "a job is an async def with no yield, or asyncpool.in_thread(fn)"
        )
    return await awaitable


async def call_wrapped(
    fn: Callable[..., Any], args: tuple[Any, ...], attempt: Attempt, wrappers: tuple[Wrapper, ...]
) -> Any:
    entered = [guarded("wrapper", _enter, wrapper, attempt) for wrapper in wrappers]
    seen: BaseException | None = None
    try:
        return await call(fn, args)
    except asyncio.CancelledError:
        seen = error_for_phase(CURRENT.get()) or cancellation(True)  # type: ignore[arg-type]
        raise
    except BaseException as error:
        seen = error
        raise
    finally:
        details = (None, None, None) if seen is None else (type(seen), seen, seen.__traceback__)
        for manager in reversed(entered):
            if manager is not None:
                guarded("wrapper", _exit, manager, details)
        del seen, details


def _enter(wrapper: Wrapper, attempt: Attempt) -> AbstractContextManager[object]:
    stack = ExitStack()
    stack.enter_context(wrapper(attempt))
    return stack


def _exit(manager: AbstractContextManager[object], details: Any) -> None:
    manager.__exit__(*details)  # its verdict is ignored: a wrapper cannot swallow an error


def cancellation(cancelled: bool) -> JobCancelled | None:
    return JobCancelled("the attempt was cancelled") if cancelled else None


def error_for_phase(job: Job[Any]) -> BaseException | None:
    if job.phase == TIMED_OUT:
        return JobTimeout(
            f"job {job.name!r} ran longer than its timeout of {job.terms.timeout:g} s"
        )
    return JobPreempted(f"job {job.name!r} gave way") if job.phase == PREEMPTED else None
