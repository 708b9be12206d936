"""The short way in and out of a queue, for plain jobs in a pool that uses no scheduling feature.

Each function does exactly what the scheduler's general one would, or declines and does nothing.
The brute-force test holds them to that.
"""

from typing import Any

from asyncpool._scheduling.entry import READY, RUNNING, Entry
from asyncpool._scheduling.queue import IN_FIFO
from asyncpool._scheduling.scheduler import Scheduler


def add(scheduler: Scheduler[Any], entry: Entry) -> bool:
    """`has_room` and `add`."""
    capacity, terms = scheduler.capacity, entry.terms
    lane = capacity.plain_lane
    if lane is None or entry.key is not None or terms.delay or terms.expires is not None:
        return False
    room = lane.room
    if room.blocked:
        return False
    if room.waiting >= room.size:
        all_could_start = room.waiting == lane.ready.fifo_live
        if not all_could_start or room.waiting >= room.size + capacity.workers - capacity.running:
            return False
    if not lane.ready.append(entry):
        return False
    entry.phase = READY
    scheduler.sequence = entry.sequence = scheduler.sequence + 1
    scheduler.unfinished += 1
    room.accepted += 1
    room.waiting += 1
    return True


def start(scheduler: Scheduler[Any], most: int, now: float) -> list[Any]:
    """`start_next`, for up to `most` jobs at once. No user code may run until all have begun."""
    capacity = scheduler.capacity
    lane = capacity.plain_lane
    started: list[Entry] = []
    if lane is None or lane.ready.heap.live or capacity.running >= capacity.workers:
        return started
    fifo, holders = lane.ready.fifo, scheduler.holders
    for _ in range(min(most, capacity.workers - capacity.running, len(fifo))):
        entry = fifo[0]
        terms = entry.terms
        if (
            entry.place is not IN_FIFO
            or entry.extras is not None
            or terms.expires
            or terms.preemptible
        ):
            break
        fifo.popleft()
        entry.place = None
        entry.phase = RUNNING
        holders[entry] = None
        if terms.timeout is not None:
            scheduler.deadlines.set(entry, now + terms.timeout)
        started.append(entry)
    if count := len(started):
        lane.ready.count_out(count)
        lane.room.waiting -= count
        lane.running += count
        capacity.running += count
    return started
