"""Which running jobs should give way to waiting ones."""

from collections.abc import Iterator

from asyncpool._scheduling.entry import Entry
from asyncpool._scheduling.heap import Handle, Heap
from asyncpool._scheduling.lane import LaneState
from asyncpool._scheduling.limits import Capacity


class Preemption:
    """Ranks the running jobs that could give way.

    Only `victims` and `should_give_way` are for use outside the scheduler.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.candidates: dict[Entry, Handle] = {}  # running jobs that could be preempted
        self._capacity = capacity
        self._lowest_first = {lane: Heap() for lane in capacity.lanes}  # of the candidates
        # Preempted jobs whose tasks have not ended yet.
        self._yielding: dict[LaneState, set[Entry]] = {lane: set() for lane in capacity.lanes}
        self._spared: set[Entry] = set()  # for the rest of this attempt

    def victims(self, now: float) -> list[Entry]:
        """The lowest preemptible jobs, one for each waiter that outranks them.

        The order of two ranks never flips by itself, so a victim cannot preempt its preemptor.
        A promoted job is passed over, because it would go back to the front of the queue.
        """
        found = []
        for lane, heap in self._lowest_first.items():
            if heap.live:
                waiters = self._lacking_only_a_worker(lane, heap.first(), now)
                for waiter, victim in zip(waiters, self._unpromoted(lane), strict=False):
                    if waiter.order(lane.aging) >= victim.order(lane.aging):
                        break
                    found.append(victim)
        return found

    def should_give_way(self, lane: LaneState, entry: Entry, now: float) -> bool:
        """Whether a job at a checkpoint should give up its worker."""
        if self._capacity.is_paused(now) or lane.is_paused(now):
            return True
        waiter = next(self._lacking_only_a_worker(lane, entry, now), None)
        if waiter is None or lane.promotion_of(entry):
            return False
        return waiter.order(lane.aging) < entry.order(lane.aging)

    def add(self, lane: LaneState, entry: Entry) -> None:
        if entry not in self._spared:
            order, tie = -entry.order(lane.aging), -entry.sequence
            self.candidates[entry] = self._lowest_first[lane].add(order, tie, entry)

    def discard(self, lane: LaneState, entry: Entry) -> bool:
        """Make it no candidate. Returns whether it was one."""
        place = self.candidates.pop(entry, None)
        if place is not None:
            self._lowest_first[lane].discard(place)
        return place is not None

    def spare(self, lane: LaneState, entry: Entry) -> None:
        self._spared.add(entry)
        self.discard(lane, entry)

    def expect_worker_from(self, lane: LaneState, victim: Entry) -> None:
        self._yielding[lane].add(victim)

    def end_attempt(self, lane: LaneState, entry: Entry) -> bool:
        """Forget the attempt. Returns whether it was preempted."""
        self.discard(lane, entry)
        self._spared.discard(entry)
        was_preempted = entry in self._yielding[lane]
        self._yielding[lane].discard(entry)
        return was_preempted

    def _unpromoted(self, lane: LaneState) -> Iterator[Entry]:
        for _, _, entry in self._lowest_first[lane].in_order():
            if not lane.promotion_of(entry):
                yield entry

    def _lacking_only_a_worker(self, lane: LaneState, rival: Entry, now: float) -> Iterator[Entry]:
        """The waiters that no free worker is for, until none is left that outranks `rival`."""
        free = self._capacity.free_for(lane)
        provided_for = free + len(self._yielding[lane])
        if free < 0 or lane.ready.count() <= provided_for:
            return  # over a limit, a worker given up would go to nobody
        to_beat = rival.order(lane.aging)
        for ahead, waiter in enumerate(lane.ready.in_order()):
            if waiter.order(lane.aging) >= to_beat and not lane.promotion_of(waiter):
                return
            if ahead >= provided_for:
                if self._capacity.throttles_allow(lane, waiter.spec.cost, now) <= ahead:
                    return
                yield waiter
