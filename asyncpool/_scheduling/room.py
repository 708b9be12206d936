"""The bound on a lane's waiting jobs, and the line of submitters behind it."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Final

from asyncpool._base.native import Number
from asyncpool._base.settings import Lane
from asyncpool._scheduling.entry import Entry
from asyncpool._scheduling.heap import Heap
from asyncpool._scheduling.keys import Key, Keys

UNBOUNDED: Final = 1 << 29  # more jobs than memory holds, and quicker to compare than infinity


class WaitingRoom:
    """Counts accepted jobs that wait, whether ready, delayed, backing off or suspended.

    A blocked submitter's job is queued like any other, so it competes for the next worker.
    It counts here only once it is accepted.
    """

    __slots__ = (
        "size",
        "key_size",
        "waiting",
        "blocked",
        "accepted",
        "line",
        "from_jobs",
        "droppable",
        "_keys",
        "_rank",
    )

    def __init__(self, settings: Lane, keys: Keys, rank: Callable[[Entry], Number]) -> None:
        self.size: int = UNBOUNDED
        self.key_size = settings.key_queue_size or UNBOUNDED
        self.waiting = 0
        self.blocked = 0
        self.accepted = 0  # ever
        self.line = Heap()  # one whose key is full steps aside, into the key's own line
        # The blocked ones that running jobs submitted. A dict is slow to empty from the front.
        self.from_jobs: OrderedDict[Entry, None] = OrderedDict()
        # Jobs that never started, lowest-ranked first.
        self.droppable = Heap() if settings.overflow == "drop_lowest" else None
        self._keys = keys
        self._rank = rank

    def full_key(self, entry: Entry) -> Key | None:
        """The job's key, if that has used up `key_queue_size`."""
        key = self._keys.known.get(entry.key)
        return key if key is not None and key.waiting >= self.key_size else None

    def enter(self, entry: Entry) -> None:
        self.waiting += 1
        if entry.key is not None:
            self._keys.known[entry.key].waiting += 1
        if self.droppable is not None and entry.started_at is None:
            self._list_droppable(entry, self.droppable)

    def leave(self, entry: Entry) -> None:
        self.waiting -= 1
        if self.droppable is not None:
            self._unlist_droppable(entry)
        if entry.key is not None:
            key = self._keys.known[entry.key]
            key.waiting -= 1
            if key.line is not None:
                self._call_forward(key)

    def block(self, entry: Entry, from_job: bool) -> None:
        self.blocked += 1
        self._stand_in(self.line, entry)
        if from_job:
            self.from_jobs[entry] = None

    def unblock(self, entry: Entry) -> None:
        self.blocked -= 1
        self._stand_in(None, entry)
        self.from_jobs.pop(entry, None)
        if entry.key is not None:
            self._call_forward(self._keys.known[entry.key])

    def next_in_line(self) -> Any:
        """The best blocked job that there is room for, or None."""
        while self.line.live and self.waiting < self.size:
            entry = self.line.first()
            key = self.full_key(entry)
            if key is None:
                return entry
            if key.line is None:
                key.line = Heap()
            self._stand_in(key.line, entry)
        return None

    def rerank(self, entry: Entry) -> None:
        if entry.is_blocked():
            self._stand_in(self.line, entry)
        elif self.droppable is not None and entry.started_at is None:
            self._unlist_droppable(entry)
            self._list_droppable(entry, self.droppable)

    def _call_forward(self, key: Key) -> None:
        if key.line is not None and key.line.live and key.waiting < self.key_size:
            self._stand_in(self.line, key.line.first())

    def _stand_in(self, line: Heap | None, entry: Entry) -> None:
        extras = entry.extend()
        if extras.line is not None and extras.line_place is not None:
            extras.line.discard(extras.line_place)
        extras.line = line
        extras.line_place = (
            None if line is None else line.add(self._rank(entry), entry.sequence, entry)
        )

    def _list_droppable(self, entry: Entry, droppable: Heap) -> None:
        heaps = [droppable]
        if entry.key is not None and self.key_size < UNBOUNDED:
            key = self._keys.known[entry.key]
            if key.droppable is None:
                key.droppable = Heap()
            heaps.append(key.droppable)
        order, tie = -self._rank(entry), -entry.sequence
        entry.extend().drop_places = tuple((heap, heap.add(order, tie, entry)) for heap in heaps)

    def _unlist_droppable(self, entry: Entry) -> None:
        extras = entry.extend()
        for heap, handle in extras.drop_places:
            heap.discard(handle)
        extras.drop_places = ()
