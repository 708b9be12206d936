"""Logs the failures and cancellations that nobody reads."""

from __future__ import annotations

import atexit
from math import inf
from typing import TYPE_CHECKING, Final
from weakref import WeakKeyDictionary, WeakSet

from asyncpool._base.log import log
from asyncpool._base.numbers import CLOCK_TICK
from asyncpool._base.timers import Timer

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore
    from asyncpool._core.record import Cancellation, JobRecord


class ErrorReader:
    """A block, such as a group, that will come to its jobs' failures while it is open."""

    def __init__(self) -> None:
        self.is_reading = True


class Failure:
    """A job's exception, which is logged if nobody reads it.

    Only its job refers to it, so it is finalised when the job's handle is dropped.
    """

    __slots__ = ("error", "traceback", "is_unread", "reader", "_fields", "__weakref__")

    def __init__(self, error: BaseException, **fields: object) -> None:
        self.error = error
        self.traceback = error.__traceback__  # each raise would lengthen the error's own
        self._fields = fields
        self.reader: ErrorReader | None = None
        self.is_unread = True

    def read(self) -> BaseException:
        self.is_unread = False
        return self.error

    def report(self) -> None:
        if getattr(self, "is_unread", False):  # not set, if a signal cut `__init__` short
            log.error("job failed and nobody read it", **self._fields, exc_info=self.read())

    __del__ = report


# Together they make less than a minute.
TIME_TO_READ: Final = 54.0
POLL_INTERVAL: Final = 5.0


class UnreadErrors:
    """Logs the failures whose handles are held unread, and counts unread cancellations."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._clock = core.clock
        self._scheduler = core.scheduler
        # Those whose handles are still held, and when they are due.
        self._failures: WeakKeyDictionary[Failure, float] = WeakKeyDictionary()
        self._cancellations: list[Cancellation] = []
        self._failure_timer = Timer()
        self._cancellation_timer = Timer()
        _of_every_pool.add(self)

    def failure(self, job: JobRecord, error: BaseException) -> Failure:
        spec, now = job.spec, self._clock.now()
        failure = Failure(
            error, job=spec.name, pool=self._core.name, lane=spec.lane_name, attempts=job.attempts
        )
        self._failures[failure] = now + TIME_TO_READ
        self._failure_timer.set_by(self._clock.loop, now + TIME_TO_READ, self._report_due_failures)
        return failure

    def add_cancellation(self, cancellation: Cancellation) -> None:
        """Count a cancellation, so that one close gives one warning."""
        if not self._cancellations:
            self._cancellation_timer.set_by(
                self._clock.loop, self._clock.now() + TIME_TO_READ, self._report_cancellations
            )
        self._cancellations.append(cancellation)

    def pool_fell_idle(self) -> None:
        if self._cancellations and not self._clock.loop.is_closed():
            # Two steps on, when the last job's done callbacks have had their turn to read.
            loop = self._clock.loop
            loop.call_soon(loop.call_soon, self._report_cancellations)

    def report_all(self) -> None:
        """Log all but the failures that an open block will come to."""
        self._report_cancellations()
        self._report_failures(inf)
        if not self._failures:
            self._failure_timer.cancel()

    def report_at_exit(self) -> None:
        self._report_cancellations()
        for failure in list(self._failures):
            failure.report()
        self._warn(self._scheduler.unfinished, "the program ended before its pool was closed")

    def _report_due_failures(self) -> None:
        now = self._clock.now()
        self._report_failures(now + CLOCK_TICK)
        if self._failures:
            self._failure_timer.set_by(
                self._clock.loop, now + POLL_INTERVAL, self._report_due_failures
            )

    def _report_failures(self, due_by: float) -> None:
        for failure, due in list(self._failures.items()):
            if due > due_by:
                break
            if not (failure.is_unread and failure.reader and failure.reader.is_reading):
                self._failures.pop(failure, None)
                failure.report()

    def _report_cancellations(self) -> None:
        self._cancellation_timer.cancel()
        reasons = [each.reason or "" for each in self._cancellations if not each.is_read]
        self._cancellations.clear()
        self._warn(len(reasons), "; ".join(dict.fromkeys(reasons)))

    def _warn(self, count: int, reason: str) -> None:
        if count:
            event = "jobs were cancelled and nobody was waiting for them"
            log.warning(event, jobs=count, reason=reason, pool=self._core.name)


_of_every_pool: Final[WeakSet[UnreadErrors]] = WeakSet()


@atexit.register
def _report_for_unclosed_pools() -> None:
    """Log what is unread now, as logging no longer works when Python finalises objects."""
    for unread in list(_of_every_pool):
        unread.report_at_exit()
