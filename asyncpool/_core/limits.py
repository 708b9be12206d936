"""Changing a pool's limits while it runs: pauses, sizes and rates."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Any

from asyncpool._base import checks
from asyncpool._base.errors import PoolClosed
from asyncpool._base.settings import UNSET, check_key_limit, check_together, rate_list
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
        now = self._clock.now_if_bound()
        self._scheduler.unpause(lane, key, now)
        for each in self._lanes(lane):
            self._core.breakers.reset(each, key, now)

    def resize(self, lane: LaneState | None, key: Hashable, **given: Any) -> None:
        """Change the settings that are not UNSET. If one is refused, none changes."""
        changes = {name: value for name, value in given.items() if value is not UNSET}
        rates = {
            name: rate_list(name, changes[name])
            for name in ("rate", "key_rate")
            if changes.get(name) is not None
        }
        if key is UNSET:
            self._resize(lane, changes | rates)
        else:
            self._resize_key(self._lanes(lane), key, changes | rates)
        if any(rate.weighted for each in rates.values() for rate in each):
            self._core.ignores_cost = False

    def _resize(self, lane: LaneState | None, changes: dict[str, Any]) -> None:
        scheduler, lanes = self._scheduler, self._lanes(lane)
        workers = checks.count("workers", changes.pop("workers", scheduler.capacity.workers))
        shared = changes.pop("rate", UNSET) if lane is None else UNSET
        if "limit" in changes and len(lanes) > 1:
            raise ValueError("limit is a key's or a lane's: pass key=, or use pool.lanes[name]")
        changed = {each.name: replace(each.settings, **changes) for each in lanes if changes}
        check_together(workers, {each.name: each.settings for each in scheduler.lanes} | changed)
        now = self._clock.now_if_bound()
        scheduler.resize(workers)
        if shared is not UNSET:
            scheduler.set_rates(scheduler.capacity, shared or (), now)
        for each in lanes if changes else ():
            scheduler.configure(each, changed[each.name], now)

    def _resize_key(self, lanes: list[LaneState], key: Hashable, changes: dict[str, Any]) -> None:
        if checks.hashable("key", checks.not_a_function("key", key)) is None:
            raise ValueError("None is no key: leave key= out to resize the pool or the lane")
        if not changes or changes.keys() - {"limit", "rate"}:
            raise TypeError("one key has only a limit and a rate: write resize(key=..., limit=2)")
        if changes.get("limit") is not None:
            checks.count("limit", changes["limit"])
            for lane in lanes:
                check_key_limit(lane.settings, changes["limit"])
        now = self._clock.now_if_bound()
        for lane in lanes:
            limit = changes.get("limit", lane.keys.own_limits.get(key))
            rates = changes.get("rate", lane.keys.own_rates.get(key))
            self._scheduler.configure_key(lane, key, limit, rates, now)

    def _lanes(self, lane: LaneState | None) -> list[LaneState]:
        return self._scheduler.lanes if lane is None else [lane]
