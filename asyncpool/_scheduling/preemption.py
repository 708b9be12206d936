"""Which running jobs should give way to waiting ones."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from asyncpool._scheduling.capacity import Capacity
from asyncpool._scheduling.entry import Entry
from asyncpool._scheduling.lane import LaneState


def victims(capacity: Capacity, now: float) -> list[Any]:
    """The lowest preemptible jobs, one for each waiter that outranks them.

    The order of two ranks never flips by itself, so a victim cannot preempt its preemptor.
    An awaited job is spared, because it would go back to the front of the queue.
    """
    found = []
    for lane in capacity.lanes:
        if lane.preemptible.live:
            waiters = _lacking_only_a_worker(capacity, lane, now)
            for waiter, victim in zip(waiters, _lowest_first(lane), strict=False):
                if lane.rank(waiter) >= lane.rank(victim):
                    break
                found.append(victim)
    return found


def should_give_way(capacity: Capacity, entry: Entry, now: float) -> bool:
    """Whether a job at a checkpoint should give up its worker."""
    lane = entry.terms.lane
    if capacity.is_paused(now) or lane.is_paused(now):
        return True
    waiter = next(_lacking_only_a_worker(capacity, lane, now), None)
    return waiter is not None and not entry.is_awaited() and lane.rank(waiter) < lane.rank(entry)


def _lowest_first(lane: LaneState) -> Iterator[Entry]:
    for _, _, entry in lane.preemptible.in_order():
        if not entry.is_awaited():
            yield entry


def _lacking_only_a_worker(capacity: Capacity, lane: LaneState, now: float) -> Iterator[Entry]:
    free = capacity.free_for(lane)
    provided_for = free + len(lane.yielding)
    if free < 0 or len(lane.ready) <= provided_for:
        return  # over a limit, a worker given up would go to nobody
    waiters = islice(lane.ready.in_order(), provided_for, None)
    for ahead, waiter in enumerate(waiters, provided_for):
        if capacity.gates_allow(lane, waiter.terms.cost, now) <= ahead:
            return
        yield waiter
