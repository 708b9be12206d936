"""One lane: its ready jobs in order, and the counts that its limits apply to."""

from collections.abc import Iterator
from math import inf
from typing import Any

from asyncpool._base.native import Number
from asyncpool._base.settings import Adaptive, Lane, rate_list
from asyncpool._scheduling.adaptive import AdaptiveLimit
from asyncpool._scheduling.deadlines import Deadlines
from asyncpool._scheduling.entry import SUSPENDED, Entry
from asyncpool._scheduling.heap import Heap
from asyncpool._scheduling.keys import AWAITED, Keys
from asyncpool._scheduling.queue import IN_FIFO, ReadyQueue
from asyncpool._scheduling.room import UNBOUNDED, WaitingRoom
from asyncpool._scheduling.throttle import Gate


class LaneState(Gate):
    __slots__ = (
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
        "turn",
        "preemptible",
        "yielding",
        "owed",
        "_cohorts",
    )

    def __init__(self, name: str, settings: Lane, deadlines: Deadlines) -> None:
        super().__init__(rate_list("rate", settings.rate))
        self.name = name
        self.aging = settings.aging
        self.adaptive: AdaptiveLimit | None = None
        self.ready = ReadyQueue()
        self.keys = Keys(settings, self.ready.heap, deadlines)
        self.room = WaitingRoom(settings, self.keys, self.rank)
        self.running = 0
        self.parked = 0  # of the running
        self.turn = 0.0  # virtual time, which breaks ties between lanes by weight
        self.preemptible = Heap()  # running jobs, lowest-ranked first
        self.yielding: set[Entry] = set()  # preempted jobs that have not ended yet
        self.owed = 0  # workers freed for this lane's waiters, which no other lane may take
        # Ready jobs outside the FIFO, counted by the millisecond in which they became ready.
        self._cohorts: dict[int, int] = {}
        self.configure(settings)

    def configure(self, settings: Lane) -> None:
        """Apply the settings that may change while the lane runs."""
        self.settings = settings
        self.reserved = settings.reserved
        self.weight = settings.weight
        self.room.size = settings.queue_size if isinstance(settings.queue_size, int) else UNBOUNDED
        if isinstance(settings.limit, Adaptive):
            if self.adaptive is None or self.adaptive.settings != settings.limit:
                self.adaptive = AdaptiveLimit(settings.limit)
            self.limit = int(self.adaptive.value)
        else:
            self.adaptive = None
            self.limit = settings.limit or UNBOUNDED

    def adapt(self, overloaded: bool, began: float, now: float) -> None:
        assert self.adaptive is not None
        if overloaded:
            self.adaptive.overloaded(began, now)
        else:
            self.adaptive.succeeded()
        self.limit = int(self.adaptive.value)

    def rank(self, entry: Entry) -> Number:
        """Lower starts first. Jobs age at one pace, so their order never needs recomputing."""
        if self.aging is None:
            return entry.rank
        return entry.rank + (entry.submitted_at + entry.terms.delay) / self.aging

    def enqueue(self, entry: Entry, now: float) -> None:
        extras = entry.extras
        order, tie = self.rank(entry), entry.sequence
        if extras is not None and extras.awaited_by:
            order, tie = AWAITED, -extras.wait_number
        if entry.key is None or entry.phase == SUSPENDED:
            entry.place = self.ready.heap.add(order, tie, entry)
        else:
            key = self.keys.known[entry.key]
            entry.place = key.ready.add(order, tie, entry)
            self.keys.refresh(key, now)
        cohort = int(entry.ready_since() * 1000)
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
            self.keys.known[entry.key].ready.discard(place)
        cohort = int(entry.ready_since() * 1000)
        if self._cohorts[cohort] > 1:
            self._cohorts[cohort] -= 1
        else:
            del self._cohorts[cohort]

    def startable(self) -> float:
        """How many ready jobs their keys would let start."""
        return self.ready.fifo_live + self.ready.heap.live + self.keys.surplus

    def queued(self) -> Iterator[Any]:
        yield from (entry for entry in self.ready.fifo if entry.place is IN_FIFO)
        for entry in self.ready.heap.items():
            if entry.key is None or entry.phase == SUSPENDED:
                yield entry
        for key in self.keys.known.values():
            yield from key.ready.items()

    def oldest_wait(self, now: float) -> float:
        """Safe from any thread: each read of a container is one atomic step."""
        since = min(self._cohorts.copy(), default=inf) / 1000
        try:
            since = min(since, self.ready.fifo[0].submitted_at)
        except IndexError:
            pass
        return max(0.0, now - since)
