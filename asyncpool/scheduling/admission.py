"""When a full queue takes a job all the same."""

from typing import Any

from asyncpool.scheduling.capacity import Capacity
from asyncpool.scheduling.entry import Entry


def fits_once_started(capacity: Capacity, entry: Entry, now: float) -> bool:
    """Whether there is room if the jobs that can start right now are counted as started.

    The dispatcher starts them a loop step later, and nothing should be refused meanwhile.
    """
    lane, cost = entry.terms.lane, entry.terms.cost
    room, startable = lane.room, lane.startable()
    starts = float(capacity.free_for(lane))
    if starts <= 0:
        return False
    if len(capacity.lanes) > 1:
        starts = min(starts, _left_by_other_lanes(capacity, entry, now))
    if capacity.restricts or lane.restricts:
        starts = min(starts, capacity.gates_allow(lane, cost, now))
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


def deadlocked_submission(capacity: Capacity, now: float) -> Any:
    """A running job's blocked submission that no start could ever make room for, or None."""
    if capacity.is_paused(now):
        return None
    for lane in capacity.lanes:
        room, stuck_keys = lane.room, lane.keys.stuck
        if not room.from_jobs or lane.is_paused(now):
            continue
        if capacity.is_stuck(lane) or sum(key.waiting for key in stuck_keys) >= room.size:
            return next(iter(room.from_jobs))
        if any(key.waiting >= room.key_size for key in stuck_keys):
            for entry in room.from_jobs:
                if room.full_key(entry) in stuck_keys:
                    return entry
    return None
