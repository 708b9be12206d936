"""Ways out when jobs wait on their own pool.

A job is *parked* while it waits on its pool, for a job or for room. A limit is *stuck* when it
is used up and all its holders are parked. A stuck limit lets one *awaited* job start, which
`Capacity` and `Keys` see to. This module finds the two other things that must then give.
"""

from collections.abc import Iterable
from typing import Any

from asyncpool._scheduling.capacity import Capacity
from asyncpool._scheduling.entry import SUSPENDED, Entry


def submission_to_admit(capacity: Capacity, now: float) -> Any:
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


def job_to_resume(capacity: Capacity, suspended: Iterable[Entry], now: float) -> Any:
    """A job at a checkpoint whose key others wait for, and that no worker will come to, or None."""
    if capacity.is_paused(now):
        return None
    stuck = [lane for lane in capacity.lanes if capacity.is_stuck(lane) and not lane.is_paused(now)]
    if stuck:
        for entry in suspended:
            lane = entry.terms.lane
            key = lane.keys.known.get(entry.key)
            if entry.phase == SUSPENDED and lane in stuck and key is not None and key.ready.live:
                return entry
    return None
