"""The rule that keeps jobs from deadlocking when they wait on their own pool.

A job is *parked* while it waits on its pool, for a job or for room. A limit is *deadlocked* when
it is used up and all its holders are parked. It then lets one *awaited* job start, or else one
blocked submission in.
"""

from collections.abc import Iterable

from asyncpool._scheduling.entry import RUNNING, SUCCEEDED, SUSPENDED, Entry
from asyncpool._scheduling.lane import LaneState
from asyncpool._scheduling.limits import Capacity


class NestingRule:
    """Counts parked jobs, and finds the limit that must give way."""

    def __init__(self, capacity: Capacity) -> None:
        self.in_use = False  # until a job waits on its pool, or overfills its queue
        self.waits: dict[Entry, int] = {}  # how many waits on its pool each job is in
        self.orphans: set[Entry] = set()  # finished, but their threads hold workers and may wait
        self._holders: dict[Entry, int] = {}  # of resources, which parked jobs may wait for
        self._overfilled: dict[Entry, int] = {}  # this attempt's submissions past a full queue
        self._capacity = capacity
        self._lanes = capacity.lanes
        self._parked: set[Entry] = set()  # the jobs in `waits` that hold a worker
        self._awaited_by: dict[Entry, int] = {}
        self._waits_begun = 0

    # What the scheduler tells it

    def count_wait(self, parent: Entry, awaited: Entry | None, change: int, now: float) -> None:
        """Count a wait as begun (+1) or ended (-1). With no `awaited`, it is for room."""
        self.in_use = True
        is_waiting = _count(self.waits, parent, change)
        has_worker = RUNNING <= parent.phase < SUCCEEDED or parent in self.orphans
        self.set_parked(parent, is_waiting and has_worker, now)
        if awaited is None:
            return
        lane = self._lanes[awaited.spec.lane]
        if not _count(self._awaited_by, awaited, change):
            lane.promote(awaited, 0, now)
        elif change > 0:
            self._waits_begun += 1
            lane.promote(awaited, 2 * self._waits_begun, now)

    def count_holding(self, entry: Entry, change: int) -> None:
        _count(self._holders, entry, change)

    def set_parked(self, entry: Entry, parked: bool, now: float) -> None:
        if parked == (entry in self._parked):
            return
        self._parked ^= {entry}
        lane, change = self._lanes[entry.spec.lane], 1 if parked else -1
        self._capacity.parked += change
        lane.parked += change
        if entry.key is not None:
            key = lane.keys.named(entry.key)
            key.parked += change
            lane.keys.refresh(key, now)

    def may_overfill(self, parent: Entry, entry: Entry) -> bool:
        """Let a running job's submission past a full queue, `queue_size` times an attempt."""
        bound, used = self._lanes[entry.spec.lane].bound, self._overfilled.get(parent, 0)
        if used >= (bound.size if bound.full_key(entry) is None else bound.key_size):
            return False
        self.in_use = True
        self._overfilled[parent] = used + 1
        return True

    def end_attempt(self, entry: Entry, now: float) -> None:
        self.set_parked(entry, False, now)
        self._overfilled.pop(entry, None)

    # What must give

    def awaited_to_start(self, now: float) -> Entry | None:
        """The most newly awaited job that has a worker, or that a deadlocked lane lends one."""
        capacity, best, newest = self._capacity, None, 0
        for lane in capacity.lanes:
            entry = lane.ready.first()
            if (
                entry is not None
                and lane.promotion_of(entry) > newest
                and (capacity.free_for(lane) > 0 or self.is_deadlocked(lane))
                and (not lane.restricts or capacity.lets_through(lane, entry, now))
            ):
                best, newest = entry, lane.promotion_of(entry)
        return best

    def submission_to_admit(self, now: float) -> Entry | None:
        """A running job's blocked submission that no start could ever make room for."""
        if self._capacity.is_paused(now):
            return None
        for lane in self._capacity.lanes:
            bound, deadlocked_keys = lane.bound, lane.keys.deadlocked
            if not bound.from_jobs or lane.is_paused(now):
                continue
            if (
                self.is_deadlocked(lane)
                or sum(key.waiting for key in deadlocked_keys) >= bound.size
            ):
                return next(iter(bound.from_jobs))
            if any(key.waiting >= bound.key_size for key in deadlocked_keys):
                for entry in bound.from_jobs:
                    if bound.full_key(entry) in deadlocked_keys:
                        return entry
        return None

    def job_to_resume(self, suspended: Iterable[Entry], now: float) -> Entry | None:
        """A job at a checkpoint whose key or resource others need, and that will get no worker."""
        if self._capacity.is_paused(now):
            return None
        lanes = self._capacity.lanes
        deadlocked = {
            lane.index for lane in lanes if self.is_deadlocked(lane) and not lane.is_paused(now)
        }
        for entry in suspended if deadlocked else ():
            if entry.phase != SUSPENDED or entry.spec.lane not in deadlocked:
                continue
            if entry in self._holders or _holds_up_its_key(self._lanes[entry.spec.lane], entry):
                return entry
        return None

    def is_deadlocked(self, lane: LaneState) -> bool:
        """Whether the lane has no worker, and only parked jobs hold what it lacks."""
        capacity = self._capacity
        if capacity.free_for(lane) > 0 or lane.parked < lane.running:
            return False
        if capacity.workers - capacity.running - capacity.unused_reserve > 0:
            return True  # it lacks only room under its own limit
        if lane.limit <= lane.running < lane.reserved:
            return True  # likewise, under an adaptive limit that fell below its reserve
        sharing = [other for other in capacity.lanes if other.running > other.reserved]
        return all(other.parked == other.running for other in sharing)


def _holds_up_its_key(lane: LaneState, entry: Entry) -> bool:
    if lane.key_order is not None:
        return lane.key_order.has_later(entry.key)
    key = lane.keys.known.get(entry.key)
    return key is not None and key.ready.live > 0


def _count(counts: dict[Entry, int], entry: Entry, change: int) -> bool:
    """Change a count, keeping no zeros. Returns whether the entry still has one."""
    if count := counts.pop(entry, 0) + change:
        counts[entry] = count
    return count > 0
