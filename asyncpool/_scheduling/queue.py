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

    __slots__ = ("fifo", "heap", "_fifo_rank", "_leftovers")

    def __init__(self) -> None:
        # An entry joins `fifo` once at most, and has left when its `place` is not IN_FIFO.
        # The first one is never such a leftover.
        self.fifo: deque[Entry] = deque()
        self.heap = Heap()
        self._fifo_rank: Number = 0
        self._leftovers = 0

    def count(self) -> int:
        return len(self.fifo) - self._leftovers + self.heap.live

    def append(self, newcomer: Entry) -> bool:
        """Add to the FIFO, unless that holds another rank."""
        if newcomer.rank != self._fifo_rank:
            if self.fifo:
                return False
            self._fifo_rank = newcomer.rank
        newcomer.place = IN_FIFO
        self.fifo.append(newcomer)
        return True

    def leave_fifo(self, entry: Entry) -> None:
        entry.place = None
        self._leftovers += 1
        self._drop_leftovers()

    def pop_run(self, most: int) -> list[Entry]:
        """Take the first job and up to `most` in all, for as long as the FIFO alone decides."""
        pop = self.fifo.popleft
        run = [pop()]
        if most > 1 and not (self.heap.live or self._leftovers):
            run += [pop() for _ in range(min(most - 1, len(self.fifo)))]
        for entry in run:
            entry.place = None
        if self._leftovers:
            self._drop_leftovers()
        return run

    def first(self) -> Entry | None:
        if not self.heap.live:
            return self.fifo[0] if self.fifo else None
        handle = self.heap.handles[0]
        entry: Entry = handle[2]
        if self.fifo and (self._fifo_rank, self.fifo[0].sequence) < (handle[0], handle[1]):
            return self.fifo[0]
        return entry

    def in_order(self) -> Iterator[Entry]:
        for handle in merge(self.heap.in_order(), self._fifo_handles()):
            yield handle[2]

    def _fifo_handles(self) -> Iterator[Handle]:
        for entry in self.fifo:
            if entry.place is IN_FIFO:
                yield [entry.rank, entry.sequence, entry]

    def _drop_leftovers(self) -> None:
        while self._leftovers and self.fifo[0].place is not IN_FIFO:
            self.fifo.popleft()
            self._leftovers -= 1
        if 2 * self._leftovers > len(self.fifo):
            self.fifo = deque([kept for kept in self.fifo if kept.place is IN_FIFO])
            self._leftovers = 0
