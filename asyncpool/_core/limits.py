"""Changing a pool's limits while it runs: pauses and sizes."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Any

from asyncpool._base import checks
from asyncpool._base.errors import PoolClosed
from asyncpool._base.settings import Lane, check_together
from asyncpool._scheduling.lane import LaneState

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore


class LimitControl:
    """Pauses, resumes and resizes.

    A `lane` of None is the pool. Only a timed pause needs a loop.
    """

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._clock = core.clock
        self._scheduler = core.scheduler
        self._status = core.status

    def pause(self, lane: LaneState | None, key: Hashable, seconds: float | None) -> None:
        checks.hashable("key", checks.not_a_function("key", key))
        if seconds is not None:
            seconds = checks.not_negative("seconds", seconds)
            # A job is passing on a server's Retry-After, which the end of a batch must not lift.
            survives_close = self._core.nesting.caller() is not None
            now = self._clock.bind().time()
            self._scheduler.pause(lane, key, now + seconds, survives_close, now)
            return
        now = self._clock.now_if_bound()
        if self._status.closing:
            raise PoolClosed(
                "a closing pool takes only timed pauses, or it would never finish: pass seconds, "
                "or await pool.join() before you leave its block"
            )
        self._scheduler.pause(lane, key, inf, False, now)

    def resume(self, lane: LaneState | None, key: Hashable) -> None:
        checks.hashable("key", key)
        self._scheduler.unpause(lane, key, self._clock.now_if_bound())

    def resize(self, workers: int) -> None:
        check_together(checks.count("workers", workers), self._settings())
        self._clock.check_if_bound()
        self._scheduler.resize(workers)

    def resize_lane(self, lane: LaneState, changes: dict[str, Any]) -> None:
        settings = replace(lane.settings, **changes)
        check_together(self._scheduler.capacity.workers, self._settings() | {lane.name: settings})
        self._clock.check_if_bound()
        self._scheduler.configure(lane, settings)

    def _settings(self) -> dict[str, Lane]:
        return {lane.name: lane.settings for lane in self._scheduler.lanes}
