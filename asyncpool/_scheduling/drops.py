"""The order in which `drop_lowest` gives up a lane's jobs."""

from collections.abc import Hashable
from typing import TypeAlias

from asyncpool._base.settings import Lane
from asyncpool._scheduling.entry import NOT_YET, Entry
from asyncpool._scheduling.heap import Handle, Heap
from asyncpool._scheduling.phases import DELAYED

# A key, and whether these are its `DELAYED` jobs. If the lowest job of a group is about to
# start, so are the rest, and they can all be passed over at once.
Group: TypeAlias = tuple[Hashable, bool]


class DropOrder:
    """The accepted jobs that never started, lowest-ranked first."""

    def __init__(self, settings: Lane) -> None:
        self._aging = settings.aging
        self._groups: dict[Group, Heap] = {}
        self._places: dict[Entry, tuple[Heap, Handle]] = {}
        # Each group's lowest job is in one of these. A spared one was about to start, and comes
        # back at any change to its key.
        self._unspared = Heap()
        self._spared = Heap()
        self._heads: dict[Group, tuple[Heap, Handle]] = {}

    def add(self, entry: Entry) -> None:
        if entry.started_at == NOT_YET:
            jobs = self._groups.setdefault(_group_of(entry), Heap())
            self._places[entry] = jobs, jobs.add(-entry.order(self._aging), -entry.sequence, entry)
        self.reconsider(entry.key)

    def discard(self, entry: Entry) -> None:
        place = self._places.pop(entry, None)
        if place is not None:
            place[0].discard(place[1])
            self.reconsider(entry.key)

    def move(self, entry: Entry) -> None:
        """Call this when a job's rank or phase has changed."""
        if entry in self._places:
            self.discard(entry)
            self.add(entry)

    def reconsider(self, key: Hashable) -> None:
        for group in (key, False), (key, True):
            if group in self._groups:
                self._put_head(group, self._unspared)

    def spare_group_of(self, entry: Entry) -> None:
        self._put_head(_group_of(entry), self._spared)

    def lowest_unspared(self) -> Entry | None:
        return self._unspared.first() if self._unspared.live else None

    def lowest_of_lane(self) -> list[Entry]:
        """The lowest job that is spared and the lowest that is not, the lower first."""
        return _firsts([self._unspared, self._spared])

    def lowest_of_key(self, key: Hashable) -> list[Entry]:
        """The same, for the two groups of a key."""
        return _firsts([self._groups.get((key, delayed)) for delayed in (False, True)])

    def _put_head(self, group: Group, into: Heap) -> None:
        jobs, head = self._groups[group], self._heads.pop(group, None)
        if head is not None:
            head[0].discard(head[1])
        if jobs.live:
            order, tie, entry = jobs.handles[0]
            self._heads[group] = into, into.add(order, tie, entry)
        else:
            del self._groups[group]


def _group_of(entry: Entry) -> Group:
    return entry.key, entry.phase == DELAYED


def _firsts(heaps: list[Heap | None]) -> list[Entry]:
    handles = [heap.handles[0] for heap in heaps if heap is not None and heap.live]
    return [handle[2] for handle in sorted(handles)]
