"""The bound on a lane's waiting jobs: who gets room next, and which job a full queue drops."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import TYPE_CHECKING, Final, TypeAlias

from asyncpool._base.settings import Lane
from asyncpool._scheduling.entry import DELAYED, NOT_YET, READY, Entry
from asyncpool._scheduling.heap import Handle, Heap
from asyncpool._scheduling.keys import Key, Keys
from asyncpool._scheduling.limits import Capacity

if TYPE_CHECKING:
    from asyncpool._scheduling.lane import LaneState


UNBOUNDED: Final = 1 << 29  # more jobs than memory holds, and quicker to compare than infinity


class QueueBound:
    """Counts accepted jobs that wait, whether ready, delayed, backing off or suspended.

    A blocked submitter's job is queued like any other, so it competes for the next worker.
    It counts here only once it is accepted.
    """

    __slots__ = (
        "size",
        "key_size",
        "overflow",
        "waiting",
        "accepted",
        "blocked",
        "from_jobs",
        "drops",
        "_alone",
        "_queue",
        "_key_queues",
        "_keys",
        "_aging",
    )

    def __init__(self, settings: Lane, keys: Keys) -> None:
        self.size: int = UNBOUNDED
        self.key_size = settings.key_queue_size or UNBOUNDED
        self.overflow = str(settings.overflow)
        self.waiting = 0
        self.accepted = 0  # ever
        # Each with its place in a queue. One that has been alone all along needs none.
        self.blocked: dict[Entry, tuple[Heap, Handle] | None] = {}
        # The blocked ones that running jobs submitted. A dict is slow to empty from the front.
        self.from_jobs: OrderedDict[Entry, None] = OrderedDict()
        self.drops = DropOrder(settings) if settings.overflow == "drop_lowest" else None
        self._alone: Entry | None = None  # the one with no place
        self._queue = Heap()
        self._key_queues: dict[Hashable, Heap] = {}  # one whose key is full steps aside, to here
        self._keys = keys
        self._aging = settings.aging

    def full_key(self, entry: Entry) -> Key | None:
        """The job's key, if that has used up `key_queue_size`."""
        if self.key_size == UNBOUNDED:
            return None
        key = self._keys.known.get(entry.key)
        return key if key is not None and key.waiting >= self.key_size else None

    def enter(self, entry: Entry, is_new: bool) -> None:
        self.accepted += is_new
        self.waiting += 1
        if entry.key is not None:
            key = self._keys.named(entry.key)
            key.waiting += 1
        if self.drops is not None:
            self.drops.add(entry)

    def leave(self, entry: Entry, count: int = 1) -> None:
        """Count a job out, with `count - 1` others that have no key and cannot be dropped."""
        self.waiting -= count
        if entry.key is not None:
            key = self._keys.named(entry.key)
            key.waiting -= 1
            if self._key_queues:
                self._requeue_key(entry)
        if self.drops is not None:
            self.drops.discard(entry)

    def block(self, entry: Entry) -> None:
        if not self.blocked:
            self.blocked[entry], self._alone = None, entry
            return
        if self._alone is not None:
            self._enqueue(self._alone)
        self._push(self._queue, entry)

    def note_from_job(self, entry: Entry) -> None:
        self.from_jobs[entry] = None

    def unblock(self, entry: Entry) -> None:
        self._unqueue(entry)
        del self.blocked[entry]
        if self.from_jobs:
            self.from_jobs.pop(entry, None)
        if self._key_queues:
            self._requeue_key(entry)

    def next_to_admit(self) -> Entry | None:
        """The best blocked job that there is room for."""
        if self.waiting >= self.size:
            return None
        if self._alone is not None:
            return self._alone if self.full_key(self._alone) is None else None
        while self._queue.live:
            entry: Entry = self._queue.first()
            if self.full_key(entry) is None:
                return entry
            self._unqueue(entry)
            self._push(self._key_queues.setdefault(entry.key, Heap()), entry)
        return None

    def rerank(self, entry: Entry) -> None:
        if entry in self.blocked:
            self._enqueue(entry)
        elif self.drops is not None:
            self.drops.move(entry)

    def _requeue_key(self, left: Entry) -> None:
        """Bring the first of a key's own queue back to the lane's, now that a job has left."""
        queue = self._key_queues.get(left.key)
        if queue is not None and self.full_key(left) is None:
            self._enqueue(queue.first())

    def _enqueue(self, entry: Entry) -> None:
        self._unqueue(entry)
        self._push(self._queue, entry)

    def _push(self, queue: Heap, entry: Entry) -> None:
        self.blocked[entry] = queue, queue.add(entry.order(self._aging), entry.sequence, entry)

    def _unqueue(self, entry: Entry) -> None:
        position = self.blocked[entry]
        if position is None:
            self._alone = None
            return
        queue, place = position
        queue.discard(place)
        if queue is not self._queue and not queue.live:
            del self._key_queues[entry.key]


def fits_once_started(capacity: Capacity, lane: LaneState, entry: Entry, now: float) -> bool:
    """Whether there is room if the jobs that can start right now are counted as started.

    The dispatcher starts them a loop step later, and nothing should be refused meanwhile.
    """
    if capacity.is_full():
        return False
    starts = _starts_now(capacity, lane, entry, now)
    if starts <= 0:
        return False
    bound, startable = lane.bound, lane.startable()
    if (
        starts > startable
        and not (entry.spec.delay or lane.would_hold(entry))
        and (entry.key is None or lane.keys.could_start_another(entry.key, entry.spec.cost, now))
    ):
        return True
    if bound.blocked:
        return False  # the places about to open are theirs
    key = bound.full_key(entry)
    if key is not None:
        leaving = 0 if key.offer is None else min(starts, key.surplus + 1)
        if key.waiting - leaving >= bound.key_size:
            return False
    return bound.waiting - min(starts, startable) < bound.size


def lowest_to_drop(
    capacity: Capacity, lane: LaneState, full_key: Key | None, now: float
) -> Entry | None:
    """The lowest job that never started and is not about to."""
    drops = lane.bound.drops
    assert drops is not None
    if full_key is not None:
        candidates = drops.lowest_of_key(full_key.name)
    else:
        lowest = drops.lowest_unspared()
        while lowest is not None and _about_to_start(capacity, lane, lowest, now):
            drops.spare_group_of(lowest)
            lowest = drops.lowest_unspared()
        candidates = drops.lowest_of_lane()
    for entry in candidates:
        if not _about_to_start(capacity, lane, entry, now):
            return entry
    return None


def _starts_now(capacity: Capacity, lane: LaneState, entry: Entry, now: float) -> float:
    """How many jobs like this one its lane could start, keys aside."""
    starts = float(capacity.free_for(lane))
    if starts > 0 and len(capacity.lanes) > 1:
        starts = min(starts, _left_by_other_lanes(capacity, lane, now))
    if starts > 0 and (capacity.restricts or lane.restricts):
        starts = min(starts, capacity.throttles_allow(lane, entry.spec.cost, now))
    return starts


def _left_by_other_lanes(capacity: Capacity, lane: LaneState, now: float) -> float:
    shared = float(capacity.workers - capacity.running - capacity.unused_reserve)
    for other in capacity.lanes:
        head = other.ready.first()
        if other is not lane and head is not None:
            allowed = capacity.throttles_allow(other, head.spec.cost, now)
            wanted = min(other.startable(), other.limit - other.running, allowed)
            shared -= max(0, wanted - max(0, other.reserved - other.running))
    return max(0, shared) + max(0, lane.reserved - lane.running)


def _about_to_start(capacity: Capacity, lane: LaneState, lowest: Entry, now: float) -> bool:
    """Whether this job is about to start. The lowest of a key is only if all the rest are."""
    if lowest.phase != READY or lowest in lane.held:
        return False
    if _starts_now(capacity, lane, lowest, now) < lane.startable():
        return False
    if lowest.key is None:
        return True
    key = lane.keys.named(lowest.key)
    return key.offer is not None and key.surplus + 1 >= key.ready.live


# A key, and whether these are its `DELAYED` jobs. If the lowest job of a group is about to
# start, so are the rest, and they can all be passed over at once.
Group: TypeAlias = tuple[Hashable, bool]


class DropOrder:
    """The accepted jobs that never started, lowest-ranked first."""

    def __init__(self, settings: Lane) -> None:
        self._aging = settings.aging
        self._groups: dict[Group, Heap] = {}
        self._places: dict[Entry, tuple[Heap, Handle]] = {}
        # Each group's lowest job is in one of these. A spared one was about to start, and comes
        # back at any change to its key.
        self._unspared = Heap()
        self._spared = Heap()
        self._heads: dict[Group, tuple[Heap, Handle]] = {}

    def add(self, entry: Entry) -> None:
        if entry.started_at == NOT_YET:
            jobs = self._groups.setdefault(_group_of(entry), Heap())
            self._places[entry] = jobs, jobs.add(-entry.order(self._aging), -entry.sequence, entry)
        self.reconsider(entry.key)

    def discard(self, entry: Entry) -> None:
        place = self._places.pop(entry, None)
        if place is not None:
            place[0].discard(place[1])
            self.reconsider(entry.key)

    def move(self, entry: Entry) -> None:
        """Put a job in its new place, after its rank or phase has changed."""
        if entry in self._places:
            self.discard(entry)
            self.add(entry)

    def reconsider(self, key: Hashable) -> None:
        for group in (key, False), (key, True):
            if group in self._groups:
                self._put_head(group, self._unspared)

    def spare_group_of(self, entry: Entry) -> None:
        self._put_head(_group_of(entry), self._spared)

    def lowest_unspared(self) -> Entry | None:
        return self._unspared.first() if self._unspared.live else None

    def lowest_of_lane(self) -> list[Entry]:
        """The lowest job that is spared and the lowest that is not, the lower first."""
        return _firsts([self._unspared, self._spared])

    def lowest_of_key(self, key: Hashable) -> list[Entry]:
        """The same, for the two groups of a key."""
        return _firsts([self._groups.get((key, delayed)) for delayed in (False, True)])

    def _put_head(self, group: Group, into: Heap) -> None:
        jobs, head = self._groups[group], self._heads.pop(group, None)
        if head is not None:
            head[0].discard(head[1])
        if jobs.live:
            order, tie, entry = jobs.handles[0]
            self._heads[group] = into, into.add(order, tie, entry)
        else:
            del self._groups[group]


def _group_of(entry: Entry) -> Group:
    return entry.key, entry.phase == DELAYED


def _firsts(heaps: list[Heap | None]) -> list[Entry]:
    handles = [heap.handles[0] for heap in heaps if heap is not None and heap.live]
    return [handle[2] for handle in sorted(handles)]
