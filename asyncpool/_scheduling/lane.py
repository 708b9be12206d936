"""One lane: its ready jobs in order, and the counts that its limits apply to."""

from math import inf

from asyncpool._base.native import Number
from asyncpool._base.settings import Adaptive, Lane, rate_list
from asyncpool._scheduling.adaptive import AdaptiveLimit
from asyncpool._scheduling.deadlines import Deadlines
from asyncpool._scheduling.entry import Entry
from asyncpool._scheduling.keys import PROMOTED, Keys
from asyncpool._scheduling.phases import READY, SUSPENDED
from asyncpool._scheduling.queue import IN_FIFO, ReadyQueue
from asyncpool._scheduling.room import UNBOUNDED, WaitingRoom
from asyncpool._scheduling.throttle import Throttle


class LaneState(Throttle):
    __slots__ = (
        "index",
        "name",
        "settings",
        "reserved",
        "limit",
        "weight",
        "aging",
        "adaptive",
        "ready",
        "keys",
        "room",
        "running",
        "parked",
        "lingering",
        "turn",
        "owed",
        "promoted",
        "ready_at",
        "_cohorts",
    )

    def __init__(self, index: int, name: str, settings: Lane, deadlines: Deadlines) -> None:
        Throttle.__init__(self, rate_list("rate", settings.rate))
        self.index = index
        self.name = name
        self.aging = settings.aging
        self.adaptive: AdaptiveLimit | None = None
        self.ready = ReadyQueue()
        self.keys = Keys(index, settings, self.ready.heap, deadlines)
        self.room = WaitingRoom(settings, self.keys)
        self.running = 0
        self.parked = 0  # of the running
        self.lingering = 0  # of the running: those whose job has ended before its thread
        self.turn = 0.0  # virtual time, which breaks ties between lanes by weight
        self.owed = 0  # workers freed for this lane's waiters, which no other lane may take
        self.promoted: dict[Entry, int] = {}  # ahead of every rank; the highest number first
        self.ready_at: dict[Entry, float] = {}  # for jobs that became ready after submission
        # Ready jobs outside the FIFO, counted by the millisecond in which they became ready.
        self._cohorts: dict[int, int] = {}
        self.configure(settings)

    def configure(self, settings: Lane) -> None:
        """Apply the settings that may change while the lane runs."""
        self.settings = settings
        self.reserved = settings.reserved
        self.weight = settings.weight
        size = settings.queue_size
        self.room.size = min(size, UNBOUNDED) if isinstance(size, int) else UNBOUNDED
        if isinstance(settings.limit, Adaptive):
            if self.adaptive is None or self.adaptive.settings != settings.limit:
                self.adaptive = AdaptiveLimit(settings.limit)
            self.limit = int(self.adaptive.value)
        else:
            self.adaptive = None
            self.limit = min(settings.limit or UNBOUNDED, UNBOUNDED)

    def rank_for(self, priority: Number) -> Number:
        bounds = self.settings.priority_range
        return -priority if bounds is None else -min(max(bounds[0], priority), bounds[1])

    def enqueue(self, entry: Entry, now: float) -> None:
        order, tie = entry.order(self.aging), entry.sequence
        if self.promoted and entry in self.promoted:
            order, tie = PROMOTED, -self.promoted[entry]
        if entry.key is None or entry.phase == SUSPENDED:
            entry.place = self.ready.heap.add(order, tie, entry)
        else:
            key = self.keys.named(entry.key)
            entry.place = key.ready.add(order, tie, entry)
            self.keys.refresh(key, now)
        cohort = int(self.ready_since(entry) * 1000)
        self._cohorts[cohort] = self._cohorts.get(cohort, 0) + 1

    def dequeue(self, entry: Entry) -> None:
        """Take a job out of its queue. If it has a key, the caller refreshes that."""
        place = entry.place
        if place is IN_FIFO:
            self.ready.leave_fifo(entry)
            return
        assert place is not None
        entry.place = None
        if entry.key is None or entry.phase == SUSPENDED:
            self.ready.heap.discard(place)
        else:
            self.keys.named(entry.key).ready.discard(place)
        cohort = int(self.ready_since(entry) * 1000)
        if (left := self._cohorts[cohort] - 1) > 0:
            self._cohorts[cohort] = left
        else:
            del self._cohorts[cohort]

    def dequeue_run(self, first: Entry, most: int) -> list[Entry]:
        """Take the lane's first job, and the newcomers of the same rank that directly follow it."""
        if first.place is IN_FIFO:
            return self.ready.pop_run(most)
        self.dequeue(first)
        return [first]

    def reorder(self, entry: Entry, now: float) -> None:
        """Call this when a job's rank or promotion has changed."""
        if entry.phase in (READY, SUSPENDED):
            self.dequeue(entry)
            self.enqueue(entry, now)

    def ready_since(self, entry: Entry) -> float:
        if self.ready_at:
            return self.ready_at.get(entry, entry.submitted_at)
        return entry.submitted_at

    def startable(self) -> float:
        """How many ready jobs their keys would let start."""
        return self.ready.count() + self.keys.surplus

    def queued(self) -> list[Entry]:
        found = [entry for entry in self.ready.fifo.copy() if entry.place is IN_FIFO]
        found += [e for e in self.ready.heap.items() if e.key is None or e.phase == SUSPENDED]
        for key in self.keys.known.copy().values():
            found += key.ready.items()
        return found

    def oldest_wait(self, now: float) -> float:
        """Safe from any thread: each read of a container is one atomic step."""
        since = min(self._cohorts.copy(), default=inf) / 1000
        try:
            since = min(since, self.ready.fifo[0].submitted_at)
        except IndexError:
            pass
        return max(0.0, now - since)
