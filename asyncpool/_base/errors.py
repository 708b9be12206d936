"""The pool's own exceptions."""

import asyncio

from asyncpool._base import checks


class PoolError(Exception):
    """The base of every exception that the pool itself raises."""


class PoolClosed(PoolError):
    """The pool is closing or closed, and takes no more work."""


class QueueFull(PoolError, asyncio.QueueFull):
    """There is no room for the job, and the caller may not wait for any."""


class JobCancelled(PoolError):
    """The job was cancelled.

    Not a `CancelledError`, which would silently end the task that awaits the job.
    """


class JobPreempted(JobCancelled):
    """The attempt gave way to a more urgent job. Only hooks see this: the job runs again."""


class JobTimeout(PoolError, TimeoutError):
    """An attempt ran for longer than its `timeout`, or a started job met its `deadline`."""


class JobExpired(PoolError):
    """The job did not start within `expires` or `deadline`, and never ran."""


class JobDropped(PoolError):
    """The job ranked lowest in a full queue with `overflow="drop_lowest"`, and never ran."""


class BreakerOpen(PoolError):
    """The job was waiting for a `Breaker` that had been open for `give_up` seconds."""


class JournalError(PoolError):
    """A journal cannot be used or written, or holds the results of a function that has changed."""


SNOOZES_TO_A_WARNING = 100  # of one job


class Snooze(Exception):
    """Raise it in a job to run that again in `seconds`, with no attempt used.

    With `pause`, the job's key pauses as long, or its lane if it has no key.
    """

    def __init__(self, seconds: float, pause: bool = False) -> None:
        super().__init__(seconds)
        checks.flag("pause", pause)
        self.seconds = float(checks.not_negative("seconds", seconds))
        self.pause = pause
