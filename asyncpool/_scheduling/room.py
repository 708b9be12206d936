"""The bound on a lane's waiting jobs, and the line of submitters behind it."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Final

from asyncpool._base.settings import Lane
from asyncpool._scheduling.drops import DropOrder
from asyncpool._scheduling.entry import Entry
from asyncpool._scheduling.heap import Handle, Heap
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
        "overflow",
        "waiting",
        "accepted",
        "blocked",
        "from_jobs",
        "drops",
        "_alone",
        "_line",
        "_key_lines",
        "_keys",
        "_aging",
    )

    def __init__(self, settings: Lane, keys: Keys) -> None:
        self.size: int = UNBOUNDED
        self.key_size = settings.key_queue_size or UNBOUNDED
        self.overflow = str(settings.overflow)
        self.waiting = 0
        self.accepted = 0  # ever
        # Each with its place in a line. One that has been alone all along needs none.
        self.blocked: dict[Entry, tuple[Heap, Handle] | None] = {}
        # The blocked ones that running jobs submitted. A dict is slow to empty from the front.
        self.from_jobs: OrderedDict[Entry, None] = OrderedDict()
        self.drops = DropOrder(settings) if settings.overflow == "drop_lowest" else None
        self._alone: Entry | None = None  # the one with no place
        self._line = Heap()
        self._key_lines: dict[Hashable, Heap] = {}  # one whose key is full steps aside, to here
        self._keys = keys
        self._aging = settings.aging

    def full_key(self, entry: Entry) -> Key | None:
        """The job's key, if that has used up `key_queue_size`."""
        if self.key_size == UNBOUNDED:
            return None
        key = self._keys.known.get(entry.key)
        return key if key is not None and key.waiting >= self.key_size else None

    def enter(self, entry: Entry, is_new: bool) -> None:
        self.accepted += is_new
        self.waiting += 1
        if entry.key is not None:
            key = self._keys.named(entry.key)
            key.waiting += 1
        if self.drops is not None:
            self.drops.add(entry)

    def leave(self, entry: Entry, count: int = 1) -> None:
        """`count` includes others that leave with it, which have no key and cannot be dropped."""
        self.waiting -= count
        if entry.key is not None:
            key = self._keys.named(entry.key)
            key.waiting -= 1
            if self._key_lines:
                self._call_forward(entry)
        if self.drops is not None:
            self.drops.discard(entry)

    def block(self, entry: Entry) -> None:
        if not self.blocked:
            self.blocked[entry], self._alone = None, entry
            return
        if self._alone is not None:
            self._line_up(self._alone)
        self._stand_in(self._line, entry)

    def note_from_job(self, entry: Entry) -> None:
        self.from_jobs[entry] = None

    def unblock(self, entry: Entry) -> None:
        self._step_out(entry)
        del self.blocked[entry]
        if self.from_jobs:
            self.from_jobs.pop(entry, None)
        if self._key_lines:
            self._call_forward(entry)

    def next_in_line(self) -> Entry | None:
        """The best blocked job that there is room for."""
        if self.waiting >= self.size:
            return None
        if self._alone is not None:
            return self._alone if self.full_key(self._alone) is None else None
        while self._line.live:
            entry: Entry = self._line.first()
            if self.full_key(entry) is None:
                return entry
            self._step_out(entry)
            self._stand_in(self._key_lines.setdefault(entry.key, Heap()), entry)
        return None

    def rerank(self, entry: Entry) -> None:
        if entry in self.blocked:
            self._line_up(entry)
        elif self.drops is not None:
            self.drops.move(entry)

    def _call_forward(self, left: Entry) -> None:
        """Bring the first of a key's own line back to the lane's, now that a job has left."""
        line = self._key_lines.get(left.key)
        if line is not None and self.full_key(left) is None:
            self._line_up(line.first())

    def _line_up(self, entry: Entry) -> None:
        self._step_out(entry)
        self._stand_in(self._line, entry)

    def _stand_in(self, line: Heap, entry: Entry) -> None:
        self.blocked[entry] = line, line.add(entry.order(self._aging), entry.sequence, entry)

    def _step_out(self, entry: Entry) -> None:
        standing = self.blocked[entry]
        if standing is None:
            self._alone = None
            return
        line, place = standing
        line.discard(place)
        if line is not self._line and not line.live:
            del self._key_lines[entry.key]
