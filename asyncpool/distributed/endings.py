"""The results of jobs that did not succeed, and the exceptions that they stand for."""

import traceback

from asyncpool import JobCancelled
from asyncpool.distributed import format
from asyncpool.distributed.errors import (
    DependencyFailed,
    PermanentFailure,
    RemoteError,
    RemoteJobExpired,
)


def describe(error: BaseException, limit: int) -> format.Error:
    """An exception as text, cut to fit in `limit` bytes of JSON."""
    if isinstance(error, PermanentFailure):
        return format.Error(error.type, format.storable(error.message)[: limit // 32])
    report = traceback.TracebackException.from_exception(error)  # copes with a broken __str__
    text = "".join(report.format())
    return format.Error(
        (RemoteError if type(error) is RemoteJobExpired else type(error)).__qualname__,
        format.storable(str(report))[: limit // 32],
        format.storable(text)[-(limit // 12) :],
    )


def failure(
    task: str, error: format.Error, progress: format.Progress, cause: format.Cause | None = None
) -> format.Result:
    return format.Result(
        1, task[:256], error=error, cause=cause, attempts=progress.attempts, report=progress.report
    )


def cancelled(task: str, progress: format.Progress, how: str = "cancelled") -> format.Result:
    error = format.Error("JobCancelled", f"job {task[:256]!r} was {how}")
    return failure(task, error, progress, "cancelled")


def purged(task: str, progress: format.Progress) -> format.Result:
    return cancelled(task, progress, "purged from its lane")


def too_late(task: str, progress: format.Progress) -> format.Result:
    """For a job that was still waiting at `format.gives_up_at`."""
    if progress.has_started:
        text = f"job {task[:256]!r} did not end within its deadline"
        return failure(task, format.Error("JobTimeout", text), progress)
    text = f"job {task[:256]!r} did not start in time"
    return failure(task, format.Error("JobExpired", text), progress, "expired")


def dependency_failed(task: str, what_happened: str) -> format.Result:
    error = format.Error(DependencyFailed.__name__, what_happened)
    return failure(task, error, format.NO_PROGRESS, "dependency")


def exception_for(error: format.Error, cause: format.Cause | None = None) -> Exception:
    if cause == "cancelled":
        return JobCancelled(error.message)
    kind = {"expired": RemoteJobExpired, "dependency": DependencyFailed, None: RemoteError}[cause]
    return kind(error.type, error.message, error.traceback)
