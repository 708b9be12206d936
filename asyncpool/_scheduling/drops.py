"""The order in which `drop_lowest` gives up a lane's jobs."""

from collections.abc import Hashable, Iterator

from asyncpool._base.settings import Lane
from asyncpool._scheduling.entry import NOT_YET, Entry
from asyncpool._scheduling.heap import Handle, Heap


class DropOrder:
    """The accepted jobs that never started, lowest-ranked first."""

    def __init__(self, settings: Lane) -> None:
        self._aging = settings.aging
        self._keys_have_bounds = settings.key_queue_size is not None
        self._heaps: dict[Hashable, Heap] = {}  # the lane's under None, and each key's
        self._places: dict[Entry, list[Handle]] = {}

    def add(self, entry: Entry) -> None:
        if entry.started_at == NOT_YET:
            order, tie = -entry.order(self._aging), -entry.sequence
            heaps = [self._heaps.setdefault(name, Heap()) for name in self._names(entry)]
            self._places[entry] = [heap.add(order, tie, entry) for heap in heaps]

    def discard(self, entry: Entry) -> None:
        for name, place in zip(self._names(entry), self._places.pop(entry, ()), strict=False):
            self._heaps[name].discard(place)
            if not self._heaps[name].live:
                del self._heaps[name]

    def lowest_first(self, key: Hashable) -> Iterator[Entry]:
        """Those of one key, or of the whole lane if that is None."""
        for _, _, entry in self._heaps[key].in_order():
            yield entry

    def _names(self, entry: Entry) -> tuple[Hashable, ...]:
        return (None, entry.key) if self._keys_have_bounds and entry.key is not None else (None,)
