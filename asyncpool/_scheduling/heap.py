"""A min-heap whose items can be removed in amortised O(log n)."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from typing import Any, Final, TypeAlias

from asyncpool._base.numbers import Number

# [order, tie-breaker, item]. Removal pops the item off, which frees it at once and leaves a
# two-element tombstone that still sorts where it did.
Handle: TypeAlias = list[Any]

_push: Final = heappush
_pop: Final = heappop


class Heap:
    __slots__ = ("handles", "live")

    def __init__(self) -> None:
        self.handles: list[Handle] = []  # the first is never a tombstone
        self.live = 0

    def add(self, order: Number, tie: int, item: object) -> Handle:
        handle = [order, tie, item]
        _push(self.handles, handle)
        self.live += 1
        return handle

    def discard(self, handle: Handle) -> None:
        handle.pop()
        self.live = live = self.live - 1
        handles = self.handles
        if not live:
            handles.clear()
        elif len(handles) > 2 * live + 16:
            self.handles = [kept for kept in handles if len(kept) == 3]
            heapify(self.handles)
        else:
            while len(handles[0]) == 2:
                _pop(handles)

    def first(self) -> Any:
        return self.handles[0][2]

    def items(self) -> list[Any]:
        """All the items, in no order. Safe from any thread, as each copy is one atomic step."""
        return [item for handle in self.handles.copy() for item in handle[2:]]

    def in_order(self) -> Iterator[Handle]:
        """Walk the handles from the first, at a cost that depends only on how many are taken."""
        handles = self.handles
        frontier = [(handles[0], 0)] if handles else []
        while frontier:
            handle, index = heappop(frontier)
            if len(handle) == 3:
                yield handle
            for child in range(2 * index + 1, min(2 * index + 3, len(handles))):
                heappush(frontier, (handles[child], child))
