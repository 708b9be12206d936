"""A queue for what running jobs borrow, in the order in which their pools would start them."""

from functools import partial
from typing import Generic, TypeVar

from asyncpool._core.control import control_of
from asyncpool._core.record import JobRecord
from asyncpool._scheduling.heap import Handle, Heap

Waiter = TypeVar("Waiter")


class Line(Generic[Waiter]):
    """It follows aging and changes of priority. A waiter that has no job has priority 0."""

    def __init__(self) -> None:
        self._heaps: dict[float | None, Heap] = {}  # for each pace of aging
        self.waiters: dict[Waiter, tuple[JobRecord | None, float | None, Handle]] = {}

    def join(self, waiter: Waiter, job: JobRecord | None, sequence: int) -> None:
        aging, order = None, 0.0
        if job is not None:
            borrowers = control_of(job).borrowers
            borrowers.follow_priority(job, waiter, partial(self._rerank, waiter))
            aging = borrowers.aging_of(job)
            order = job.order(aging)
        if aging not in self._heaps:
            self._heaps[aging] = Heap()
        self.waiters[waiter] = job, aging, self._heaps[aging].add(order, sequence, waiter)

    def leave(self, waiter: Waiter) -> None:
        job, aging, place = self.waiters.pop(waiter)
        self._heaps[aging].discard(place)
        if job is not None:
            control_of(job).borrowers.stop_following(job, waiter)

    def first(self, now: float) -> tuple[float, int, Waiter]:
        """With its place in the order, which can be compared with that in another line."""
        heads = [(aging, heap.handles[0]) for aging, heap in self._heaps.items() if heap.live]
        return min(
            (order if aging is None else order - now / aging, sequence, waiter)
            for aging, (order, sequence, waiter) in heads
        )

    def _rerank(self, waiter: Waiter) -> None:
        job, _, (_, sequence, _) = self.waiters[waiter]
        self.leave(waiter)
        self.join(waiter, job, sequence)
