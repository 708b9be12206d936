"""The priority queue of a lane's startable jobs."""

from collections import deque
from collections.abc import Iterator
from heapq import merge
from typing import Final

from asyncpool._base.native import Number
from asyncpool._scheduling.entry import Entry
from asyncpool._scheduling.heap import Handle, Heap

IN_FIFO: Final[Handle] = []


class ReadyQueue:
    """A FIFO for newcomers of one rank, which costs a pointer a job, and a heap for the rest."""

    __slots__ = ("fifo", "fifo_live", "fifo_rank", "heap")

    def __init__(self) -> None:
        # An entry joins `fifo` once at most, and has left when its `place` is not IN_FIFO.
        # The first one is never such a leftover.
        self.fifo: deque[Entry] = deque()
        self.fifo_live = 0
        self.fifo_rank: Number = 0
        self.heap = Heap()

    def __len__(self) -> int:
        return self.fifo_live + self.heap.live

    def append(self, newcomer: Entry) -> bool:
        """Add to the FIFO, unless that holds another rank."""
        if not self.fifo_live:
            self.fifo_rank = newcomer.rank
        elif newcomer.rank != self.fifo_rank:
            return False
        newcomer.place = IN_FIFO
        self.fifo.append(newcomer)
        self.fifo_live += 1
        return True

    def leave_fifo(self, entry: Entry) -> None:
        entry.place = None
        self.count_out(1)
        if len(self.fifo) > 2 * self.fifo_live:
            self.fifo = deque(kept for kept in self.fifo if kept.place is IN_FIFO)

    def count_out(self, count: int) -> None:
        self.fifo_live -= count
        fifo = self.fifo
        while fifo and fifo[0].place is not IN_FIFO:
            fifo.popleft()

    def first(self) -> Entry | None:
        if not self.heap.live:
            return self.fifo[0] if self.fifo else None
        order, tie, entry = self.heap.handles[0]
        if self.fifo and (self.fifo_rank, self.fifo[0].sequence) < (order, tie):
            return self.fifo[0]
        return entry  # type: ignore[no-any-return]

    def in_order(self) -> Iterator[Entry]:
        for handle in merge(self.heap.in_order(), self._fifo_handles()):
            yield handle[2]

    def _fifo_handles(self) -> Iterator[Handle]:
        for entry in self.fifo:
            if entry.place is IN_FIFO:
                yield [entry.rank, entry.sequence, entry]
