"""When a full queue takes a job all the same."""

from itertools import islice
from typing import Any

from asyncpool._scheduling.capacity import Capacity
from asyncpool._scheduling.entry import READY, Entry
from asyncpool._scheduling.keys import Key
from asyncpool._scheduling.lane import LaneState


def fits_once_started(capacity: Capacity, entry: Entry, now: float) -> bool:
    """Whether there is room if the jobs that can start right now are counted as started.

    The dispatcher starts them a loop step later, and nothing should be refused meanwhile.
    """
    lane, cost = entry.terms.lane, entry.terms.cost
    room, startable = lane.room, lane.startable()
    starts = _starts_now(capacity, entry, now)
    if starts <= 0:
        return False
    if (
        starts > startable
        and not entry.terms.delay
        and (entry.key is None or lane.keys.could_start_another(entry.key, cost, now))
    ):
        return True
    if room.blocked:
        return False  # the places about to open are theirs
    if (key := room.full_key(entry)) is not None:
        leaving = 0 if key.offer is None else min(starts, key.surplus + 1)
        if key.waiting - leaving >= room.key_size:
            return False
    return room.waiting - min(starts, startable) < room.size


def _starts_now(capacity: Capacity, entry: Entry, now: float) -> float:
    """How many jobs like this one its lane could start, keys aside."""
    lane = entry.terms.lane
    starts = float(capacity.free_for(lane))
    if starts > 0 and len(capacity.lanes) > 1:
        starts = min(starts, _left_by_other_lanes(capacity, entry, now))
    if starts > 0 and (capacity.restricts or lane.restricts):
        starts = min(starts, capacity.gates_allow(lane, entry.terms.cost, now))
    return starts


def _left_by_other_lanes(capacity: Capacity, entry: Entry, now: float) -> float:
    lane = entry.terms.lane
    shared = float(capacity.workers - capacity.running - capacity.unused_reserve)
    for other in capacity.lanes:
        if other is not lane and (head := other.ready.first()) is not None:
            allowed = capacity.gates_allow(other, head.terms.cost, now)
            wanted = min(other.startable(), other.limit - other.running, allowed)
            shared -= max(0, wanted - max(0, other.reserved - other.running))
    return max(0, shared) + max(0, lane.reserved - lane.running)


def uses_a_pass(parent: Entry, entry: Entry) -> bool:
    """Let a running job's submission past a full queue, `queue_size` times an attempt."""
    room, extras = entry.terms.lane.room, parent.extend()
    if extras.passes >= (room.size if room.full_key(entry) is None else room.key_size):
        return False
    extras.passes += 1
    return True


def lowest_to_drop(capacity: Capacity, lane: LaneState, full_key: Key | None, now: float) -> Any:
    """The lowest job that never started and is not about to, or None."""
    droppable = lane.room.droppable if full_key is None else full_key.droppable
    assert droppable is not None
    for _, _, entry in droppable.in_order():
        if not _about_to_start(capacity, entry, now):
            return entry
    return None


def _about_to_start(capacity: Capacity, lowest: Entry, now: float) -> bool:
    lane = lowest.terms.lane
    if lowest.phase != READY or _starts_now(capacity, lowest, now) < lane.startable():
        return False
    if lowest.key is None:
        return True
    key = lane.keys.known[lowest.key]
    startable = 0 if key.offer is None else int(key.surplus) + 1
    return any(handle is lowest.place for handle in islice(key.ready.in_order(), startable))
