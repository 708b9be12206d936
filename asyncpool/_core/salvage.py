"""Ends a pool whose own code was cut short.

A signal handler that raises, as `sys.exit()` or a second Ctrl-C does, can do so between any two
steps of a transition. A job is then counted but is nowhere, and no wait for it would end.
Guarding each step would slow every job. So a pool that is stopping goes by its tasks instead: once
none is left, whatever has not settled never will.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Final

from asyncpool._base.nobody import nobody
from asyncpool._core.attempts import Attempts
from asyncpool._core.clock import Clock
from asyncpool._core.lingering import Lingering
from asyncpool._core.record import Cancellation, JobRecord
from asyncpool._core.status import PoolStatus
from asyncpool._core.timer import Timer
from asyncpool._core.unread import Unread
from asyncpool._core.watchers import Watchers
from asyncpool._scheduling.entry import Entry
from asyncpool._scheduling.phases import NEW, SUCCEEDED
from asyncpool._scheduling.scheduler import Scheduler

FIRST_LOOK: Final = 0.05
DAMAGED: Final = Cancellation("its pool's own code was interrupted, as by a signal handler")


class Salvage:
    def __init__(
        self,
        clock: Clock,
        scheduler: Scheduler,
        status: PoolStatus,
        attempts: Attempts,
        lingering: Lingering,
        watchers: Watchers,
        unread: Unread,
    ) -> None:
        self.on_over: Callable[[], object] = nobody
        self._clock = clock
        self._scheduler = scheduler
        self._status = status
        self._attempts = attempts
        self._lingering = lingering
        self._watchers = watchers
        self._unread = unread
        self._timer = Timer(self._look)
        self._began = 0.0
        self._was_quiet = False

    def watch(self) -> None:
        """Call this once no more jobs will start."""
        self._began, self._was_quiet = self._clock.now(), False
        self._timer.ring_by(self._clock.loop, self._began + FIRST_LOOK)

    def _look(self) -> None:
        now, tasks = self._clock.now(), self._attempts.tasks.values()
        if self._lingering.threads or any(task is not None and not task.done() for task in tasks):
            self._timer.ring_by(self._clock.loop, now + FIRST_LOOK + (now - self._began) / 4)
        elif not self._was_quiet:  # the last tasks' callbacks may be yet to run
            self._was_quiet = True
            self._timer.ring_by(self._clock.loop, now + FIRST_LOOK)
        else:
            self._write_off(now)

    def _write_off(self, now: float) -> None:
        found: list[Entry] = [*self._attempts.tasks, *self._watchers.by_job]
        with suppress(Exception):
            found += self._scheduler.waiting()
        lost = [job for job in dict.fromkeys(found) if NEW < job.phase < SUCCEEDED]
        self._scheduler.write_off(lost)
        self._attempts.tasks.clear()
        for job in lost:
            assert isinstance(job, JobRecord)
            job.finished_at, job.outcome = now, Cancellation(DAMAGED.reason)
            self._unread.add_cancellation(job.outcome)
        for job in list(self._watchers.by_job):
            with suppress(Exception):
                self._watchers.notify(job)
        self.on_over()
        self._status.declare_over()
        self._unread.pool_fell_idle()
