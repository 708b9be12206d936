"""The dispatcher's task: started on demand, asleep between rounds, and retired when idle."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from math import inf
from typing import Any, Final

from asyncpool._base.detached import detach
from asyncpool._base.nobody import nobody
from asyncpool._base.timing import EPSILON
from asyncpool._core.clock import Clock
from asyncpool._core.status import PoolStatus
from asyncpool._core.timer import Timer
from asyncpool._scheduling.scheduler import Scheduler

# An idle pool gives up its task after this long, so one that is never closed leaks nothing.
LINGER: Final = 1.0


class Standby:
    """`run` is the task's body. `on_end` is told when that has ended, and what stopped it."""

    def __init__(
        self,
        clock: Clock,
        scheduler: Scheduler,
        status: PoolStatus,
        run: Callable[[], Coroutine[Any, Any, None]],
        on_end: Callable[[BaseException | None], None],
    ) -> None:
        self.task: asyncio.Task[None] | None = None
        self._clock = clock
        self._scheduler = scheduler
        self._status = status
        self._run = run
        self._on_end = on_end
        self._bell: asyncio.Future[None] | None = None
        self._retire_at = inf
        self._ending_loop: asyncio.AbstractEventLoop | None = None  # the one that stopped the task
        self._timer = Timer(scheduler.wake)
        scheduler.on_wake = self._wake
        status.is_loop_ending = self._is_stopped
        clock.is_idle = self._is_idle
        clock.on_leaving_loop.insert(0, self._leave_loop)  # before any other can wake us

    def fall_asleep(self, now: float) -> asyncio.Future[None] | None:
        """Set the timer, and return what to wait on. None means that it is time to retire."""
        wake_at = self._scheduler.deadlines.earliest()
        if self._scheduler.unfinished:
            self._retire_at = inf
        elif not self._may_idle():
            return None
        elif wake_at == inf:
            if now + EPSILON >= self._retire_at:
                return None
            wake_at = self._retire_at = min(self._retire_at, now + LINGER)
        if wake_at < inf:
            self._timer.ring_by(self._clock.loop, wake_at)
        self._scheduler.expect_wake()
        self._bell = self._clock.loop.create_future()
        return self._bell

    def stop(self) -> None:
        if self.task is not None:
            self.task.cancel()

    def _wake(self) -> None:
        if self._bell is not None:
            if not self._bell.done():
                self._bell.set_result(None)
        elif self.task is None and self._is_needed():
            loop = self._clock.loop
            self.task = loop.create_task(self._run(), name="asyncpool", context=Context())
            self.task.add_done_callback(self._ended, context=Context())
        else:
            self._scheduler.expect_wake()

    def _is_needed(self) -> bool:
        return not self._is_idle() or (self._scheduler.deadlines.live > 0 and self._may_idle())

    def _may_idle(self) -> bool:
        is_ending = self._status.closing or self._clock.loop is self._ending_loop
        return self._clock.has_loop() and not is_ending

    def _is_stopped(self) -> bool:
        if self.task is None:
            return self._clock.loop is self._ending_loop
        return self.task.done() or self.task.cancelling() > 0

    def _is_idle(self) -> bool:
        return not self._scheduler.unfinished

    def _leave_loop(self) -> None:
        if self.task is not None:  # the loop was closed without cancelling it
            detach(self.task)
        self.task = self._bell = None
        self._retire_at, self._ending_loop = inf, None
        self._scheduler.expect_wake()

    def _ended(self, task: asyncio.Task[None]) -> None:
        # A callback, since a task that is cancelled before its first step runs no `finally`.
        stopped_by = asyncio.CancelledError() if task.cancelled() else task.exception()
        self._timer.cancel()
        if stopped_by is not None:
            self._ending_loop = self._clock.loop
        if task.cancelled() and self._is_idle():
            stopped_by = None  # no job is harmed, so the pool may go on, under the next loop too
        if stopped_by is not None:
            self._scheduler.on_wake = nobody  # for good: nothing may start another
        self.task = self._bell = None
        self._retire_at = inf
        self._status.changed.notify()
        self._on_end(stopped_by)
        self._scheduler.expect_wake()
        self._scheduler.wake()  # work may have come in between its return and this callback
