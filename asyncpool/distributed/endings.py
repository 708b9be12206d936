"""The results of jobs that did not succeed, and the exceptions that they stand for."""

import traceback

from asyncpool import JobCancelled
from asyncpool.distributed import wire
from asyncpool.distributed.errors import DependencyFailed, RemoteError, RemoteJobExpired, Verdict


def describe(error: BaseException, limit: int) -> wire.Error:
    """An exception as text, cut to fit in `limit` bytes of JSON."""
    if isinstance(error, Verdict):
        return wire.Error(error.type, wire.storable(error.message)[: limit // 32])
    report = traceback.TracebackException.from_exception(error)  # copes with a broken __str__
    text = "".join(report.format())
    return wire.Error(
        (RemoteError if type(error) is RemoteJobExpired else type(error)).__qualname__,
        wire.storable(str(report))[: limit // 32],
        wire.storable(text)[-(limit // 12) :],
    )


def failure(
    task: str, error: wire.Error, progress: wire.Progress, cause: wire.Cause | None = None
) -> wire.Result:
    return wire.Result(
        1, task[:256], error=error, cause=cause, attempts=progress.attempts, report=progress.report
    )


def cancelled(task: str, progress: wire.Progress, how: str = "cancelled") -> wire.Result:
    error = wire.Error("JobCancelled", f"job {task[:256]!r} was {how}")
    return failure(task, error, progress, "cancelled")


def purged(task: str, progress: wire.Progress) -> wire.Result:
    return cancelled(task, progress, "purged from its lane")


def too_late(task: str, progress: wire.Progress) -> wire.Result:
    """For a job that was still waiting at `wire.gives_up_at`."""
    if progress.has_started:
        text = f"job {task[:256]!r} did not end within its deadline"
        return failure(task, wire.Error("JobTimeout", text), progress)
    text = f"job {task[:256]!r} did not start in time"
    return failure(task, wire.Error("JobExpired", text), progress, "expired")


def dependency_failed(task: str, what_happened: str) -> wire.Result:
    error = wire.Error(DependencyFailed.__name__, what_happened)
    return failure(task, error, wire.Progress(1), "dependency")


def exception_for(error: wire.Error, cause: wire.Cause | None = None) -> Exception:
    if cause == "cancelled":
        return JobCancelled(error.message)
    kind = {"expired": RemoteJobExpired, "dependency": DependencyFailed, None: RemoteError}[cause]
    return kind(error.type, error.message, error.traceback)
