"""What `group`, `map` and `as_completed` share: a set of jobs that must not outlive a block."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from asyncpool._base.errors import JobCancelled
from asyncpool._base.waiting import Signal
from asyncpool._core.admission import WhenFull
from asyncpool._core.blocked import Ticket
from asyncpool._core.engine import Engine
from asyncpool._core.job import Job, Watcher, waits_for_itself
from asyncpool._core.maker import Planner
from asyncpool._core.nesting import Parking
from asyncpool._scheduling.entry import CANCELLING, SUCCEEDED

if TYPE_CHECKING:
    from asyncpool._api.progress import ProgressBar


class Scope:
    def __init__(self, engine: Engine, lane: Planner | None, progress: ProgressBar | None) -> None:
        self._engine = engine
        self._lane = lane
        self._progress = progress
        self._owner: Job[Any] | None = None  # the job of this pool that runs the block, if any
        self._pending: dict[Job[Any], int] = {}  # above 1 if `unique` gave us a job again
        self._tickets: set[Ticket] = set()
        self._parkings: dict[Job[Any], Parking | None] = {}
        self._changed = Signal()
        self._entered = self._leaving = self._left = self._abandoned = False
        self._watcher: Watcher | None = None  # bound once, not once a job

    def _enter(self) -> None:
        if self._entered:
            raise RuntimeError("this block has been entered already: make a new one")
        self._engine.bind()
        self._entered = True
        self._watcher = self._on_settled
        self._owner = self._engine.caller()
        if self._owner is not None:
            self._pending = OrderedDict()  # whose oldest is quick to find
        if self._progress is not None:
            self._progress.start()

    async def _leave(self, is_over: Callable[[], bool]) -> None:
        self._leaving = True
        self._park_on_all()
        try:
            await self._changed.wait_out(is_over, self._abandon)
        finally:
            self._unpark()
            self._left = True
            self._watcher = None  # a cycle, which would keep unread failures from being logged
            if self._progress is not None:
                self._progress.stop()

    async def _submit_to_pool(self, job: Job[Any], when_full: WhenFull) -> Job[Any]:
        try:
            return await self._engine.intake.submit(job, when_full, self)
        except BaseException:
            if job.phase == CANCELLING:  # it got a worker in the step in which we gave up
                self._adopt(job)
            raise

    def _check_not_stopping(self) -> None:
        if self._abandoned:
            raise _stopping()

    def _adopt(self, job: Job[Any]) -> None:
        if job.extras is not None:
            if job is self._owner:  # through `unique`
                self._engine.leave(job)
                raise waits_for_itself("a block that it is a job of")
            self._engine.hold(job, 1)
            if job in self._pending:
                self._pending[job] += 1
                return
        self._pending[job] = 1
        if job.phase >= SUCCEEDED:
            self._on_settled(job)
            return
        assert self._watcher is not None
        job._watch(self._watcher)
        if self._leaving:
            self._park_on(job)

    def _on_settled(self, job: Job[Any]) -> None:
        times = self._pending.pop(job, 0)
        if self._parkings:
            self._parkings.pop(job, None)
        if self._progress is not None and not job.cancelled():
            self._progress.advance(times, failed=job.phase != SUCCEEDED)
        self._finished(job, times)
        if self._changed.waiters:
            self._changed.notify()

    def _finished(self, job: Job[Any], times: int) -> None:
        raise NotImplementedError

    def _park_on(self, job: Job[Any]) -> None:
        if self._owner is not None and job not in self._parkings:
            self._parkings[job] = self._engine.park(job, self._owner)

    def _park_on_all(self) -> None:
        if self._owner is not None:
            # The newest wait is served first, so the most urgent job is awaited last.
            for job in sorted(self._pending, key=lambda j: (j.rank, j.sequence), reverse=True):
                self._park_on(job)

    def _unpark(self) -> None:
        while self._parkings:
            if (unpark := self._parkings.popitem()[1]) is not None:
                unpark()

    def _abandon(self) -> None:
        """Cancel our jobs. One that others share lives on, and is no longer waited for."""
        if self._abandoned:
            return
        self._abandoned = True
        for ticket in list(self._tickets):
            ticket.refuse(_stopping())
        for job, times in list(self._pending.items()):
            self._give_up(job, times)

    def _give_up(self, job: Job[Any], times: int) -> None:
        for _ in range(times):
            self._engine.hold(job, -1)
            if job.done() or self._engine.leave(job):
                return
        assert self._watcher is not None
        job._unwatch(self._watcher)
        del self._pending[job]
        if (unpark := self._parkings.pop(job, None)) is not None:
            unpark()
        self._changed.notify()


def _stopping() -> JobCancelled:
    return JobCancelled("the block is stopping, and takes no more jobs")
