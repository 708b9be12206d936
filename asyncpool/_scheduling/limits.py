"""What limits a start: pauses and rates, adaptive limits, and the lanes' shares of workers."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING, Final

from asyncpool._base.numbers import EPSILON
from asyncpool._base.rates import RateLimiter
from asyncpool._base.settings import Adaptive, Rate
from asyncpool._scheduling.entry import SUSPENDED, Entry
from asyncpool._scheduling.timers import Timed, TimerHeap

if TYPE_CHECKING:
    from asyncpool._scheduling.lane import LaneState


class Throttle(Timed):
    """The pause and the rates of a pool, a lane or a key."""

    __slots__ = ("restricts", "paused_until", "_lasting_until", "_rates", "_call_limiter")

    def __init__(self, rates: tuple[Rate, ...]) -> None:
        self.timer = None
        self.restricts = bool(rates)  # False lets callers skip the throttle
        self.paused_until = -inf
        self._lasting_until = -inf  # the part of the pause that closing does not lift
        self._rates = RateLimiter(rates) if rates else None
        self._call_limiter: RateLimiter | None = None

    def call_limiter(self) -> RateLimiter | None:
        """A second copy of the rates, for started jobs whose work begins only after a wait."""
        if self._call_limiter is None and self._rates is not None:
            self._call_limiter = self._rates.fresh()
        return self._call_limiter

    def set_rates(self, rates: tuple[Rate, ...], now: float) -> None:
        for limiter in self._rates, self._call_limiter:
            if limiter is not None:
                limiter.change(rates, now)
        if not rates:
            self._rates = self._call_limiter = None
        elif self._rates is None:
            self._rates = RateLimiter(rates)
        self.restricts = bool(rates) or self.paused_until > -inf

    def pause(self, until: float, survives_close: bool) -> None:
        if survives_close:
            self._lasting_until = max(self._lasting_until, until)
        self.paused_until = max(self.paused_until, until)
        self.restricts = True

    def resume(self) -> None:
        self._lasting_until = -inf
        self.lift()

    def lift(self) -> None:
        self.paused_until = self._lasting_until
        self.restricts = self._rates is not None or self._lasting_until > -inf

    def is_paused(self, now: float) -> bool:
        return self.paused_until > now + EPSILON

    def opens_at(self, cost: float) -> float:
        if self._rates is None:
            return self.paused_until
        return max(self.paused_until, self._rates.opens_at(cost))

    def allowance(self, cost: float, now: float) -> float:
        """How many jobs of this cost could start at `now`."""
        if self.is_paused(now):
            return 0
        return inf if self._rates is None else self._rates.allowance(cost, now)

    def take(self, cost: float, now: float) -> None:
        if self._rates is not None:
            self._rates.take(cost, now)

    def correct(self, extra: float, age: float, now: float) -> None:
        if self._rates is not None:
            self._rates.correct(extra, age, now)

    def fire(self, due: float, now: float) -> None:
        """Note that the timer set for `due` fired at `now`."""
        if self._rates is None:
            if not self.is_paused(now):
                self.resume()
        elif due > self.paused_until:
            self._rates.note_timer(due, now)

    def rested_at(self) -> float:
        """When it becomes no different from a new one."""
        if self._rates is None:
            return self.paused_until
        return max(self.paused_until, self._rates.rested_at())


# As shares of the limit at which overload was last seen.
CUT_TO: Final = 0.8
PLATEAU: Final = 0.94
OUTGROWN: Final = 1.05  # past this the service has grown, so climb by a tenth a round
# A round is as many successes as the limit.
ROUNDS_TO_PLATEAU: Final = 24


class AdaptiveLimit:
    """A limit that finds what a downstream service can bear.

    It doubles each round until the first overload, then follows a cubic, as TCP does: that climbs
    back quickly, stays just below the known ceiling, and then probes above it.
    """

    __slots__ = ("settings", "value", "in_use", "_ceiling", "_rounds", "_cut_at")

    def __init__(self, settings: Adaptive) -> None:
        self.settings = settings
        self.value = float(settings.min)
        self.in_use = 0  # running jobs at the latest start
        self._ceiling: float | None = None
        self._rounds = 0.0
        self._cut_at = -inf

    def learn(self, overloaded: bool, began: float, now: float) -> int:
        """Take in how an attempt went, and return the new limit."""
        if overloaded:
            self._cut(began, now)
        else:
            self._grow()
        return int(self.value)

    def _grow(self) -> None:
        if self.value >= 2 * self.in_use + 1:
            return  # success under a light load says nothing about a heavier one
        if self._ceiling is None:
            value = self.value + 1
        elif self.value > OUTGROWN * self._ceiling + 1:
            value = self.value + 0.1
        else:
            self._rounds += 1 / self.value
            curve = (self._rounds / ROUNDS_TO_PLATEAU - 1) ** 3
            value = self._ceiling * (PLATEAU + (PLATEAU - CUT_TO) * curve)
        self.value = min(max(value, self.settings.min), self.settings.max)

    def _cut(self, began: float, now: float) -> None:
        if began < self._cut_at:
            return  # the last cut has answered for this attempt already
        self._ceiling = min(self.value, max(self.in_use, self.settings.min))
        self._rounds = 0.0
        self._cut_at = now
        self.value = max(self._ceiling * CUT_TO, self.settings.min)


class Capacity(Throttle):
    """Shares the workers between the lanes. Its own throttle is the pool's pause and rates."""

    __slots__ = (
        "workers",
        "running",
        "parked",
        "unused_reserve",
        "lanes",
        "_timers",
        "_turn",
        "_rate_bound",
    )

    def __init__(
        self, workers: int, lanes: list[LaneState], rates: tuple[Rate, ...], timers: TimerHeap
    ) -> None:
        Throttle.__init__(self, rates)
        self.workers = workers
        self.running = 0  # above `workers` only after a resize, or for nested jobs
        self.parked = 0  # of the running
        self.lanes = lanes
        self._timers = timers
        self._turn = 0.0
        self._rate_bound = False  # the shared rate, not a lack of workers, last held a job back
        self.count_reserve()

    def set_rates(self, rates: tuple[Rate, ...], now: float) -> None:
        Throttle.set_rates(self, rates, now)
        self._rate_bound = False

    def count_reserve(self) -> None:
        self.unused_reserve = sum([max(0, lane.reserved - lane.running) for lane in self.lanes])

    def count_running(self, lane: LaneState, change: int) -> None:
        before = lane.running
        self.running += change
        lane.running = before + change
        if lane.reserved:
            used_before = min(before, lane.reserved)
            self.unused_reserve -= min(lane.running, lane.reserved) - used_before

    def share_of(self, lane: LaneState) -> float:
        """The workers that it has for its weight. The lane with the fewest gets the next."""
        # When the shared rate is what is scarce, lanes take turns at that instead.
        return 0.0 if self._rate_bound else (lane.running - lane.reserved) / lane.weight

    def turn_of(self, lane: LaneState) -> float:
        """Its virtual time. Among lanes with equal shares, the lowest goes first."""
        return lane.turn if lane.turn > self._turn else self._turn

    def free_for(self, lane: LaneState) -> int:
        """Workers that the lane could take. Below zero if a limit is already exceeded."""
        free = self.workers - self.running - self.unused_reserve
        if lane.running < lane.reserved:
            own = lane.reserved - lane.running
            free = min(own + max(free, 0), self.workers - self.running + self.parked)
        below_limit = lane.limit - lane.running
        return free if free < below_limit else below_limit

    def most_for(self, lane: LaneState) -> int:
        """Workers that the lane could have if no other had work."""
        reserved = sum([each.reserved for each in self.lanes])
        return min(lane.limit, self.workers - reserved + lane.reserved)

    def is_full(self) -> bool:
        return self.running >= self.workers and not self.parked

    def throttles_allow(self, lane: LaneState, cost: float, now: float) -> float:
        """How many starts the pauses and rates of the pool and the lane allow at `now`."""
        if not (self.restricts or lane.restricts):
            return inf
        return min(self.allowance(cost, now), lane.allowance(cost, now))

    def next_job(self, favourite: Entry | None, now: float) -> Entry | None:
        """The job that should start now: `favourite`, if there is one and the pool is open."""
        if self.is_full():
            self._rate_bound = False
            return None
        entry = favourite
        if entry is None:
            lanes = self.lanes
            entry = self._head(lanes[0], now) if len(lanes) == 1 else self._fairest_head(now)
        if self.restricts:
            if entry is None:
                self._rate_bound = False
            elif not self.lets_through(self, entry, now):
                self._rate_bound = not self.is_paused(now)
                return None
        return entry

    def lets_through(self, throttle: Throttle, entry: Entry, now: float) -> bool:
        """Whether the throttle lets this job start. If not, it gets a timer for when it opens."""
        # Going on from a checkpoint is no new start, so rates do not apply.
        resuming = entry.phase == SUSPENDED
        when = throttle.paused_until if resuming else throttle.opens_at(entry.spec.cost)
        if when <= now + EPSILON:
            return True
        if when < inf:
            self._timers.set(throttle, when)
        return False

    def count_turn(self, lane: LaneState) -> None:
        if lane.turn > self._turn:
            self._turn = lane.turn
        lane.turn = self._turn + 1 / lane.weight
        if lane.earmarked:
            lane.earmarked -= 1

    def _head(self, lane: LaneState, now: float) -> Entry | None:
        entry = lane.ready.first()
        if entry is None or self.free_for(lane) <= 0:
            return None
        if lane.restricts and not self.lets_through(lane, entry, now):
            return None
        return entry

    def _fairest_head(self, now: float) -> Entry | None:
        """The first job of a lane with an earmarked worker, or else of the one with the least."""
        best, least, earliest = None, inf, inf
        for lane in self.lanes:
            if lane.earmarked:
                entry = self._head(lane, now)
                if entry is not None:
                    return entry
                lane.earmarked = 0
            share = self.share_of(lane)
            if share <= least:
                turn = self.turn_of(lane)
                if share < least or turn < earliest:
                    entry = self._head(lane, now)
                    if entry is not None:
                        best, least, earliest = entry, share, turn
        return best
