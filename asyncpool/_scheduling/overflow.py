"""When a full queue takes a job all the same, and which job it drops."""

from asyncpool._scheduling.capacity import Capacity
from asyncpool._scheduling.entry import Entry
from asyncpool._scheduling.keys import Key
from asyncpool._scheduling.lane import LaneState
from asyncpool._scheduling.phases import READY


def fits_once_started(capacity: Capacity, lane: LaneState, entry: Entry, now: float) -> bool:
    """Whether there is room if the jobs that can start right now are counted as started.

    The dispatcher starts them a loop step later, and nothing should be refused meanwhile.
    """
    if capacity.is_full():
        return False
    starts = _starts_now(capacity, lane, entry, now)
    if starts <= 0:
        return False
    room, startable = lane.room, lane.startable()
    if (
        starts > startable
        and not entry.spec.delay
        and (entry.key is None or lane.keys.could_start_another(entry.key, entry.spec.cost, now))
    ):
        return True
    if room.blocked:
        return False  # the places about to open are theirs
    key = room.full_key(entry)
    if key is not None:
        leaving = 0 if key.offer is None else min(starts, key.surplus + 1)
        if key.waiting - leaving >= room.key_size:
            return False
    return room.waiting - min(starts, startable) < room.size


def lowest_to_drop(
    capacity: Capacity, lane: LaneState, full_key: Key | None, now: float
) -> Entry | None:
    """The lowest job that never started and is not about to."""
    drops = lane.room.drops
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
    """The lowest job of a key starts only if all the rest do."""
    if lowest.phase != READY or _starts_now(capacity, lane, lowest, now) < lane.startable():
        return False
    if lowest.key is None:
        return True
    key = lane.keys.named(lowest.key)
    return key.offer is not None and key.surplus + 1 >= key.ready.live
