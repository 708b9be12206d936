"""Stops a pool: when it is closed, when its loop has closed, or when a signal has damaged it."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Final

from asyncpool._base.tasks import detach
from asyncpool._base.timers import Timer
from asyncpool._base.waiting import Deadlock
from asyncpool._core.clock import Clock
from asyncpool._core.record import DAMAGED, LOOP_ENDED, POOL_CLOSED, Cancellation, JobRecord
from asyncpool._scheduling.entry import CANCELLED, CANCELLING, NEW, SUCCEEDED, Entry

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore


_STAMPS: Final = "_asyncpool_grace_began"


class GracePeriod:
    """The time that running jobs get when a block is left by cancellation."""

    def __init__(self, clock: Clock, seconds: float | None) -> None:
        self._clock = clock
        self.seconds = seconds

    def left_after(self, error: BaseException) -> float | None:
        """The seconds left. A cancellation that leaves a map and then its pool gets them once."""
        if not self.seconds:
            return self.seconds
        now = self._clock.now()
        began: float = vars(error).setdefault(_STAMPS, {}).setdefault(id(self), now)
        return max(0.0, began + self.seconds - now)


class Shutdown:
    """Closes a pool, or takes it off a loop that has closed."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._clock = core.clock
        self._scheduler = core.scheduler
        self._status = core.status
        self._grace_timer = Timer()

    async def close(
        self, grace: float | None, drain: bool, if_cancelled: GracePeriod | None
    ) -> None:
        """Close, and wait. A cancellation cancels every job; the first grants `if_cancelled`."""

        def on_cancel(error: BaseException) -> None:
            nonlocal if_cancelled
            if isinstance(error, Deadlock):
                raise error  # a job waits for this call, and the rest can go on draining
            self._begin(0 if if_cancelled is None else if_cancelled.left_after(error), drain=False)
            if_cancelled = None

        self._begin(grace, drain)
        try:
            await self._status.changed.wait_through_cancellation(self._is_over, on_cancel)
        finally:
            if self._is_over():  # not if this coroutine was merely thrown away
                self._tidy_up()

    def after_loop_closed(self) -> None:
        """Cancel the jobs that a closed loop left unfinished, and reopen the pool for the next.

        A pool that was closed on purpose, or damaged, stays closed.
        """
        core, status = self._core, self._status
        status.stop_draining()
        # Whoever waited has gone with the loop, and cannot be woken.
        status.changed.waiters.clear()
        status.leaving.clear()
        core.callbacks.forget_all()
        core.idle_threads.forget_all()
        core.dispatcher_task.forget()
        with suppress(Exception):  # if a signal has cut a transition short, the count shows that
            core.nesting.end_all_waits()
        core.watchers.by_job.clear()
        with suppress(Exception):
            self._cancel_without_loop()
        if self._scheduler.unfinished:
            core.recovery.write_off(self._clock.now())
        core.unread.report_all()
        if not status.is_final:
            status.reopen()
            core.dispatcher_task.allow_start()

    def _cancel_without_loop(self) -> None:
        core, now = self._core, self._clock.now()
        core.blocked.forget_all()
        for job in self._scheduler.waiting():
            if isinstance(job, JobRecord) and job not in core.attempts.tasks:
                core.settler.settle(job, CANCELLED, LOOP_ENDED, now)
        for job, task in list(core.attempts.tasks.items()):
            job.outcome = job.outcome if job.phase == CANCELLING else LOOP_ENDED
            self._scheduler.interrupt(job, CANCELLING, now)
            if task is None or job in core.attempts.slots:
                core.attempts.abandon(job)
            elif task.done():  # its outcome still counts
                core.orphans.stop_deferring(job)
                core.attempts.finish(job)
            else:
                core.attempts.abandon(job)
                detach(task)
        core.attempts.slots.clear()
        core.checkpoints.suspended.clear()
        core.orphans.forget_all()

    def _begin(self, grace: float | None, drain: bool) -> None:
        now, was_open = self._clock.now(), not self._status.closing
        self._status.begin_closing()
        if grace == 0:
            self._abort()
        elif not drain:
            self._core.canceller.cancel_waiting(POOL_CLOSED)
        if grace:
            self._grace_timer.set_by(self._clock.loop, now + grace, self._abort)
        self._core.orphans.begin_closing(now)
        if was_open:
            self._scheduler.lift_pauses(now)
            self._core.blocked.refuse_all(spare_nested=True)

    def _abort(self) -> None:
        self._core.canceller.cancel_all(POOL_CLOSED)

    def _is_over(self) -> bool:
        is_busy = (
            self._scheduler.unfinished or self._core.orphans.threads or self._core.idle_threads.idle
        )
        return self._status.is_over or not (is_busy or self._core.dispatcher_task.task is not None)

    def _tidy_up(self) -> None:
        self._grace_timer.cancel()
        self._core.stuck.cleanup.close()
        self._core.workers.stop_all()
        self._scheduler.forget_keys()
        self._core.unread.report_all()


FIRST_POLL: Final = 0.05


class SignalRecovery:
    """Ends a pool whose own code was cut short.

    A signal handler that raises, as `sys.exit()` or a second Ctrl-C does, can do so between any two
    steps of a transition. A job is then counted but is nowhere, and no wait for it would end.
    Guarding each step would slow every job. So a pool that is stopping goes by its tasks instead:
    once none is left, whatever has not settled never will.
    """

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._clock = core.clock
        self._scheduler = core.scheduler
        self._status = core.status
        self._timer = Timer()
        self._began = 0.0
        self._was_quiet = False

    def watch(self) -> None:
        """Begin to look for the end of the last task. Call this once no more jobs will start."""
        self._began, self._was_quiet = self._clock.now(), False
        self._timer.set_by(self._clock.loop, self._began + FIRST_POLL, self._look)

    def _look(self) -> None:
        now, tasks = self._clock.now(), self._core.attempts.tasks.values()
        if self._core.orphans.threads or any(
            task is not None and not task.done() for task in tasks
        ):
            self._timer.set_by(
                self._clock.loop, now + FIRST_POLL + (now - self._began) / 4, self._look
            )
        elif not self._was_quiet:  # the last tasks' callbacks may be yet to run
            self._was_quiet = True
            self._timer.set_by(self._clock.loop, now + FIRST_POLL, self._look)
        else:
            self.write_off(now)

    def write_off(self, now: float) -> None:
        found: list[Entry] = [*self._core.attempts.tasks, *self._core.watchers.by_job]
        with suppress(Exception):
            found += self._scheduler.waiting()
        lost = [job for job in dict.fromkeys(found) if NEW < job.phase < SUCCEEDED]
        self._status.is_final |= self._scheduler.unfinished > 0 or bool(lost)
        self._scheduler.write_off(lost)
        self._core.attempts.tasks.clear()
        for job in lost:
            assert isinstance(job, JobRecord)
            job.finished_at, job.outcome = now, Cancellation(DAMAGED.reason)
            self._core.unread.add_cancellation(job.outcome)
        for job in list(self._core.watchers.by_job):
            with suppress(Exception):
                self._core.watchers.notify(job)
        self._core.dispatcher_task.stop()
        self._status.declare_over()
        self._core.unread.pool_fell_idle()
