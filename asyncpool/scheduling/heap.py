"""A min-heap whose items can be removed in amortised O(log n)."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from typing import Any, TypeAlias

# [order, tie-breaker, item]. Removal pops the item off, which frees it at once and leaves a
# two-element husk that still sorts where it did.
Handle: TypeAlias = list[Any]


class Heap(list[Handle]):
    """`heap[0]` is never a husk, so truth and indexing give emptiness and the first handle."""

    __slots__ = ("live",)

    def __init__(self) -> None:
        self.live = 0

    def add(self, order: float, tie: int, item: object) -> Handle:
        handle = [order, tie, item]
        heappush(self, handle)
        self.live += 1
        return handle

    def discard(self, handle: Handle) -> None:
        handle.pop()
        self.live = live = self.live - 1
        if not live:
            self.clear()
        elif len(self) > 2 * live + 16:
            self[:] = [kept for kept in self if len(kept) == 3]
            heapify(self)
        else:
            while len(self[0]) == 2:
                heappop(self)

    def items(self) -> Iterator[Any]:
        return (handle[2] for handle in self if len(handle) == 3)

    def in_order(self) -> Iterator[Handle]:
        """Walk the handles from the first, at a cost that depends only on how many are taken."""
        frontier = [(self[0], 0)] if self else []
        while frontier:
            handle, index = heappop(frontier)
            if len(handle) == 3:
                yield handle
            for child in range(2 * index + 1, min(2 * index + 3, len(self))):
                heappush(frontier, (self[child], child))
