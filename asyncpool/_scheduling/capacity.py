"""How the pool's workers are shared between its lanes."""

from math import inf

from asyncpool._base.settings import Rate
from asyncpool._base.timing import EPSILON
from asyncpool._scheduling.deadlines import Deadlines
from asyncpool._scheduling.entry import Entry
from asyncpool._scheduling.lane import LaneState
from asyncpool._scheduling.phases import SUSPENDED
from asyncpool._scheduling.throttle import Throttle


class Capacity(Throttle):
    """Answers "what could start now?". Its own throttle is the pool's pause and shared rates."""

    __slots__ = (
        "workers",
        "running",
        "parked",
        "unused_reserve",
        "lanes",
        "_deadlines",
        "_turn",
        "_rate_bound",
    )

    def __init__(
        self, workers: int, lanes: list[LaneState], rates: tuple[Rate, ...], deadlines: Deadlines
    ) -> None:
        Throttle.__init__(self, rates)
        self.workers = workers
        self.running = 0  # above `workers` only after a resize, or for nested jobs
        self.parked = 0  # of the running
        self.lanes = lanes
        self._deadlines = deadlines
        self._turn = 0.0
        self._rate_bound = False  # the shared rate, not a lack of workers, last held a job back
        self.count_reserve()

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
        """Among lanes with equal shares, the lowest goes first."""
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
        """A throttle that holds the job back gets an alarm for when it opens."""
        # Going on from a checkpoint is no new start, so rates do not apply.
        resuming = entry.phase == SUSPENDED
        when = throttle.paused_until if resuming else throttle.opens_at(entry.spec.cost)
        if when <= now + EPSILON:
            return True
        if when < inf:
            self._deadlines.set(throttle, when)
        return False

    def count_turn(self, lane: LaneState) -> None:
        if lane.turn > self._turn:
            self._turn = lane.turn
        lane.turn = self._turn + 1 / lane.weight
        if lane.owed:
            lane.owed -= 1

    def _head(self, lane: LaneState, now: float) -> Entry | None:
        entry = lane.ready.first()
        if entry is None or self.free_for(lane) <= 0:
            return None
        if lane.restricts and not self.lets_through(lane, entry, now):
            return None
        return entry

    def _fairest_head(self, now: float) -> Entry | None:
        """Lanes that are owed a worker first, then the fewest workers for the weight."""
        best, least, earliest = None, inf, inf
        for lane in self.lanes:
            if lane.owed:
                entry = self._head(lane, now)
                if entry is not None:
                    return entry
                lane.owed = 0
            share = self.share_of(lane)
            if share <= least:
                turn = self.turn_of(lane)
                if share < least or turn < earliest:
                    entry = self._head(lane, now)
                    if entry is not None:
                        best, least, earliest = entry, share, turn
        return best
