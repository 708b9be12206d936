"""Tells the breakers how attempts went, logs their turns, and fails the jobs that they give up."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING

from asyncpool._base.errors import BreakerOpen, Snooze
from asyncpool._base.log import guarded, log, summary_of
from asyncpool._base.settings import matches
from asyncpool._core.record import PAST_DEADLINE, JobRecord
from asyncpool._scheduling.entry import FAILED, RUNNING, TIMED_OUT
from asyncpool._scheduling.lane import LaneState

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore


class BreakerControl:
    """The part of a `Breaker` that sees errors. `asyncpool._scheduling.breaker` has the rule."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._breakers = core.scheduler.breakers

    def end_attempt(
        self, job: JobRecord, error: BaseException | None, is_own: bool, now: float
    ) -> None:
        was_probe = self._breakers.end_attempt(job, now)
        if error is None or _tells_of_the_service(job, error, is_own):
            lane = self._scheduler.lanes[job.spec.lane]
            self._core.settler.afterwards(partial(self._count, lane, job.key, error, was_probe))

    def reset(self, lane: LaneState, key: Hashable, now: float) -> None:
        if self._breakers.reset(lane, key, now):
            self._closed(lane, key)

    def give_up(self, job: JobRecord, now: float) -> None:
        lane = self._scheduler.lanes[job.spec.lane]
        if self._scheduler.is_blocked(job):
            self._scheduler.admit(job)  # so that its submitter gets the failed job to look at
        error = BreakerOpen(
            f"job {job.spec.name!r} was given up: the breaker of {subject_of(lane, job.key)} "
            f"has been open for {now - lane.open[job.key].opened_at:.0f} s"
        )
        error.__cause__ = self._core.settler.last_errors.pop(job, None)
        self._core.settler.fail(job, FAILED, error, now)

    def _count(
        self, lane: LaneState, key: Hashable, error: BaseException | None, was_probe: bool
    ) -> None:
        settings, now = lane.settings.breaker, self._core.clock.now()
        assert settings is not None
        if error is None or guarded("Breaker.on", matches, settings.on, error) is False:
            if self._breakers.count_success(lane, key, was_probe, now):
                self._closed(lane, key)
        elif self._breakers.count_failure(lane, key, was_probe, now):
            fields = {"cooldown": settings.cooldown, "error": summary_of(error)}
            log.warning("breaker opened", pool=self._core.name, lane=lane.name, key=key, **fields)
        self._scheduler.wake()

    def _closed(self, lane: LaneState, key: Hashable) -> None:
        log.info("breaker closed", pool=self._core.name, lane=lane.name, key=key)


def subject_of(lane: LaneState, key: Hashable) -> str:
    return f"lane {lane.name!r}" if key is None else f"key {key!r} in lane {lane.name!r}"


def _tells_of_the_service(job: JobRecord, error: BaseException, is_own: bool) -> bool:
    """Not a snooze or a cancellation, nor a deadline, which may have run out in the queue."""
    if isinstance(error, Snooze) or not isinstance(error, Exception):
        return False
    if job.phase == TIMED_OUT:
        return job.outcome is not PAST_DEADLINE
    return is_own and job.phase == RUNNING
