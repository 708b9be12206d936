"""What `group`, `map` and `as_completed` share: a set of jobs that must not outlive a block."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from asyncpool.engine import Engine
from asyncpool.job import Job
from asyncpool.planning import Planner
from asyncpool.scheduling.entry import CANCELLING, SUCCEEDED
from asyncpool.waiting import Signal

if TYPE_CHECKING:
    from asyncpool.progress import ProgressBar


class Scope:
    def __init__(self, engine: Engine, lane: Planner | None, progress: ProgressBar | None) -> None:
        self._engine = engine
        self._lane = lane
        self._progress = progress
        self._pending: dict[Job[Any], int] = {}  # above 1 if `unique` gave us a job again
        self._changed = Signal()
        self._entered = self._left = self._abandoned = False
        self._watcher: Callable[[Job[Any]], object] = self._on_settled  # bound once, not once a job

    def _enter(self) -> None:
        if self._entered:
            raise RuntimeError("this block has been entered already: make a new one")
        self._engine.bind()
        self._entered = True
        if self._progress is not None:
            self._progress.start()

    def _leave(self) -> None:
        self._left = True
        self._watcher = id  # it was a cycle, which would keep unread failures from being logged
        if self._progress is not None:
            self._progress.stop()

    def _adopt(self, job: Job[Any]) -> None:
        if job in self._pending:
            self._pending[job] += 1
            return
        self._pending[job] = 1
        if job.phase >= SUCCEEDED:
            self._on_settled(job)
        else:
            job._watch(self._watcher)

    def _see_out(self, job: Job[Any]) -> None:
        """Wait for a job that got a worker in the very step in which its submitter gave up."""
        if job.phase == CANCELLING:
            self._adopt(job)

    def _on_settled(self, job: Job[Any]) -> None:
        times = self._pending.pop(job, 0)
        if self._progress is not None and not job.cancelled():
            self._progress.advance(times, failed=job.phase != SUCCEEDED)
        self._finished(job, times)
        if self._changed.waiters:
            self._changed.notify()

    def _finished(self, job: Job[Any], times: int) -> None:
        raise NotImplementedError

    def _abandon(self) -> None:
        """Cancel our jobs. One that others share lives on, and is no longer waited for."""
        if self._abandoned:
            return
        self._abandoned = True
        for job, times in list(self._pending.items()):
            self._give_up(job, times)

    def _give_up(self, job: Job[Any], times: int) -> None:
        if not any(job.cancel() for _ in range(times)) and not job.done():
            job._unwatch(self._watcher)
            del self._pending[job]
            self._changed.notify()
