"""How the pool's workers are shared between its lanes."""

from collections.abc import Mapping
from math import inf
from typing import Any

from asyncpool._base.settings import Lane, Rate
from asyncpool._scheduling.deadlines import EPSILON, Deadlines
from asyncpool._scheduling.entry import SUSPENDED, Entry
from asyncpool._scheduling.lane import LaneState
from asyncpool._scheduling.throttle import Gate


class Capacity(Gate):
    """Answers "what could start now?". Its own gate is the pool's pause and shared rates."""

    __slots__ = (
        "workers",
        "running",
        "parked",
        "unused_reserve",
        "lanes",
        "plain_lane",
        "_deadlines",
        "_turn",
        "_rate_bound",
    )

    def __init__(
        self, workers: int, lanes: Mapping[str, Lane], rates: tuple[Rate, ...], deadlines: Deadlines
    ) -> None:
        super().__init__(rates)
        self.workers = workers
        self.running = 0  # above `workers` only after a resize, or for jobs that are awaited
        self.parked = 0  # of the running
        self.lanes = [LaneState(name, settings, deadlines) for name, settings in lanes.items()]
        self._deadlines = deadlines
        self._turn = 0.0
        self._rate_bound = False  # the shared rate, not a lack of workers, last held a job back
        self.review()

    def review(self) -> None:
        """Recompute what is derived from the lanes' settings and pauses."""
        first, *others = self.lanes
        settings = first.settings
        uses_a_feature = (
            (others or self.restricts or first.restricts)
            or (settings.limit or settings.reserved or settings.aging)
            or settings.overflow == "drop_lowest"
        )
        self.plain_lane = None if uses_a_feature else first
        self.unused_reserve = sum(max(0, lane.reserved - lane.running) for lane in self.lanes)

    def free_for(self, lane: LaneState) -> int:
        """Workers that the lane could take. Below zero if a limit is already exceeded."""
        free = self.workers - self.running - self.unused_reserve
        if lane.running < lane.reserved:
            own = lane.reserved - lane.running
            free = min(own + max(free, 0), self.workers - self.running + self.parked)
        below_limit = lane.limit - lane.running
        return free if free < below_limit else below_limit

    def gates_allow(self, lane: LaneState, cost: float, now: float) -> float:
        """How many starts the pauses and rates of the pool and the lane allow at `now`."""
        if not (self.restricts or lane.restricts):
            return inf
        return min(self.allowance(cost, now), lane.allowance(cost, now))

    def is_stuck(self, lane: LaneState) -> bool:
        """Whether the lane has no worker, and only parked jobs hold what it lacks."""
        if self.free_for(lane) > 0 or lane.parked < lane.running:
            return False
        if self.workers - self.running - self.unused_reserve > 0:
            return True  # it lacks only room under its own limit
        if lane.limit <= lane.running < lane.reserved:
            return True  # likewise, under an adaptive limit that fell below its reserve
        sharing = (other for other in self.lanes if other.running > other.reserved)
        return all(other.parked == other.running for other in sharing)

    def next_job(self, now: float) -> Any:
        """The job that should start now, or None. A closed gate gets an alarm for its opening."""
        if self.running >= self.workers and not self.parked:
            self._rate_bound = False
            return None
        lanes = self.lanes
        entry = self._head(lanes[0], now) if len(lanes) == 1 else self._fairest_head(now)
        if self.restricts:
            if entry is None:
                self._rate_bound = False
            elif not self._is_open(self, entry, now):
                self._rate_bound = not self.is_paused(now)
                return None
        return entry

    def count_turn(self, lane: LaneState) -> None:
        if lane.turn > self._turn:
            self._turn = lane.turn
        lane.turn = self._turn + 1 / lane.weight
        if lane.owed:
            lane.owed -= 1

    def _head(self, lane: LaneState, now: float) -> Entry | None:
        entry = lane.ready.first()
        if entry is None:
            return None
        if self.free_for(lane) <= 0 and not (entry.is_awaited() and self.is_stuck(lane)):
            return None
        if lane.restricts and not self._is_open(lane, entry, now):
            return None
        return entry

    def _fairest_head(self, now: float) -> Entry | None:
        """Awaited jobs first, then lanes owed a worker, then the fewest workers for the weight."""
        if self.parked and (awaited := self._newest_awaited(now)) is not None:
            return awaited
        best, least, earliest = None, inf, inf
        for lane in self.lanes:
            if lane.owed:
                if (entry := self._head(lane, now)) is not None:
                    return entry
                lane.owed = 0
            # When the shared rate is what is scarce, lanes take turns at that instead.
            share = 0 if self._rate_bound else (lane.running - lane.reserved) / lane.weight
            if share <= least:
                turn = lane.turn if lane.turn > self._turn else self._turn
                if (share < least or turn < earliest) and (entry := self._head(lane, now)):
                    best, least, earliest = entry, share, turn
        return best

    def _newest_awaited(self, now: float) -> Entry | None:
        heads = (self._head(lane, now) for lane in self.lanes)
        awaited = (entry for entry in heads if entry is not None and entry.is_awaited())
        return max(awaited, key=lambda entry: entry.extend().wait_number, default=None)

    def _is_open(self, gate: Gate, entry: Entry, now: float) -> bool:
        # Going on from a checkpoint is no new start, so rates do not apply.
        when = gate.paused_until if entry.phase == SUSPENDED else gate.opens_at(entry.terms.cost)
        if when <= now + EPSILON:
            return True
        if when < inf:
            self._deadlines.set(gate, when)
        return False
