"""One lane: its ready jobs in order, and the counts that its limits apply to."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator
from heapq import merge
from math import inf
from typing import Final

from asyncpool._base.numbers import Number
from asyncpool._base.settings import Adaptive, Lane, rate_list
from asyncpool._scheduling.breaker import Circuit
from asyncpool._scheduling.entry import READY, SUSPENDED, Entry
from asyncpool._scheduling.heap import Handle, Heap
from asyncpool._scheduling.keys import PROMOTED, KeyOrder, Keys
from asyncpool._scheduling.limits import AdaptiveLimit, Throttle
from asyncpool._scheduling.queue_bound import UNBOUNDED, QueueBound
from asyncpool._scheduling.timers import TimerHeap

IN_FIFO: Final[Handle] = []


class ReadyQueue:
    """The priority queue of a lane's startable jobs.

    A FIFO for newcomers of one rank, which costs a pointer a job, and a heap for the rest.
    """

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


class LaneState(Throttle):
    """A lane's queue, keys, bound and counts. Its own throttle is the lane's pause and rates."""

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
        "key_order",
        "has_breaker",
        "circuits",
        "open",
        "held",
        "bound",
        "running",
        "parked",
        "orphans",
        "turn",
        "earmarked",
        "promoted",
        "_promoted_by_key",
        "ready_at",
        "_ready_counts",
    )

    def __init__(self, index: int, name: str, settings: Lane, timers: TimerHeap) -> None:
        Throttle.__init__(self, rate_list("rate", settings.rate))
        self.index = index
        self.name = name
        self.aging = settings.aging
        self.adaptive: AdaptiveLimit | None = None
        self.ready = ReadyQueue()
        self.keys = Keys(index, settings, self.ready.heap, timers)
        self.key_order = KeyOrder() if settings.key_order else None
        self.has_breaker = settings.breaker is not None
        self.circuits: dict[Hashable, Circuit] = {}  # of the keys whose last attempt failed
        self.open: dict[Hashable, Circuit] = {}  # of those
        # Ready jobs that are out of the queue: for an earlier job of their key, or in this heap of
        # an open circuit.
        self.held: dict[Entry, Heap | None] = {}
        self.bound = QueueBound(settings, self.keys)
        self.running = 0
        self.parked = 0  # of the running
        self.orphans = 0  # of the running: those whose job has ended before its thread
        self.turn = 0.0  # virtual time, which breaks ties between lanes by weight
        self.earmarked = 0  # workers freed for this lane's waiters, which no other lane may take
        self.promoted: dict[Entry, int] = {}  # ahead of every rank; the highest number first
        self._promoted_by_key: dict[Hashable, dict[Entry, int]] = {}  # if keys have leaders
        self.ready_at: dict[Entry, float] = {}  # for jobs that became ready after submission
        # Ready jobs outside the FIFO, counted by the millisecond in which they became ready.
        self._ready_counts: dict[int, int] = {}
        self.configure(settings)

    def configure(self, settings: Lane) -> None:
        """Apply the settings that may change while the lane runs."""
        self.settings = settings
        self.reserved = settings.reserved
        self.weight = settings.weight
        size = settings.queue_size
        self.bound.size = min(size, UNBOUNDED) if isinstance(size, int) else UNBOUNDED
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
        if self.promoted and (promotion := self.promotion_of(entry)):
            order, tie = PROMOTED, -promotion
        if (self.key_order is not None or self.open) and self._must_hold(entry):
            self._hold(entry, now)
        elif entry.key is None or entry.phase == SUSPENDED:
            entry.place = self.ready.heap.add(order, tie, entry)
        else:
            key = self.keys.named(entry.key)
            entry.place = key.ready.add(order, tie, entry)
            self.keys.refresh(key, now)
        millisecond = int(self.ready_since(entry) * 1000)
        self._ready_counts[millisecond] = self._ready_counts.get(millisecond, 0) + 1

    def dequeue(self, entry: Entry) -> None:
        """Take a job out of its queue. If it has a key, the caller refreshes that."""
        place = entry.place
        if place is IN_FIFO:
            self.ready.leave_fifo(entry)
            return
        entry.place = None
        if self.held and entry in self.held:
            self._stop_holding(entry, place)
        elif place is None:
            raise AssertionError("it is not queued")
        elif entry.key is None or entry.phase == SUSPENDED:
            self.ready.heap.discard(place)
        else:
            self.keys.named(entry.key).ready.discard(place)
        millisecond = int(self.ready_since(entry) * 1000)
        if (left := self._ready_counts[millisecond] - 1) > 0:
            self._ready_counts[millisecond] = left
        else:
            del self._ready_counts[millisecond]

    def dequeue_run(self, first: Entry, most: int) -> list[Entry]:
        """Take the lane's first job, and the newcomers of the same rank that directly follow it."""
        if first.place is IN_FIFO:
            return self.ready.pop_run(most)
        self.dequeue(first)
        return [first]

    def reorder(self, entry: Entry, now: float) -> None:
        """Move a queued job to its new place, after its rank or promotion has changed."""
        if entry.phase in (READY, SUSPENDED):
            self.dequeue(entry)
            self.enqueue(entry, now)

    def leader_of(self, key: Hashable) -> Entry | None:
        """The job that the rest of a key wait for: its first under `key_order`, or its probe."""
        if self.key_order is not None and key is not None:
            return self.key_order.first.get(key)
        circuit = self.open.get(key)
        return None if circuit is None else circuit.probe

    def awaited_and_held(self, key: Hashable) -> Entry | None:
        """The most newly awaited of the jobs that a key's breaker holds."""
        for entry in reversed(self._promoted_by_key.get(key, {})):
            if self.held.get(entry) is not None:
                return entry
        return None

    def would_hold(self, newcomer: Entry) -> bool:
        return newcomer.key in self.open or self.leader_of(newcomer.key) is not None

    def promote(self, entry: Entry, number: int, now: float) -> None:
        """Put an awaited job ahead of every rank or, with 0, back. Numbers must be even."""
        _set_newest(self.promoted, entry, number)
        if self.key_order is not None or self.has_breaker:
            of_key = self._promoted_by_key.setdefault(entry.key, {})
            _set_newest(of_key, entry, number)
            if not of_key:
                del self._promoted_by_key[entry.key]
            if (leader := self.leader_of(entry.key)) is not None:
                self.reorder(leader, now)
        self.reorder(entry, now)

    def promotion_of(self, entry: Entry) -> int:
        """Its number in `promoted`, or 0. A leader has the odd one below the highest of its key."""
        own = self.promoted.get(entry, 0)
        if self._promoted_by_key and self.leader_of(entry.key) is entry:
            of_key = self._promoted_by_key.get(entry.key)
            if of_key is not None:
                return max(own, next(reversed(of_key.values())) - 1)
        return own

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
        return found + list(self.held.copy())

    def startable_of(self, key: Hashable) -> list[Entry]:
        """The ready jobs of a key, or of none, that are not held."""
        if key is None:
            found = [entry for entry in self.ready.fifo if entry.place is IN_FIFO]
            return found + [entry for entry in self.ready.heap.items() if entry.key is None]
        known = self.keys.known.get(key)
        return [] if known is None else known.ready.items()

    def oldest_wait(self, now: float) -> float:
        """How long the oldest ready job has waited. Each read is atomic, so any thread may ask."""
        since = min(self._ready_counts.copy(), default=inf) / 1000
        try:
            since = min(since, self.ready.fifo[0].submitted_at)
        except IndexError:
            pass
        return max(0.0, now - since)

    def is_behind(self, entry: Entry) -> bool:
        """Whether `key_order` has it wait for an earlier job."""
        order = self.key_order
        return order is not None and order.first.get(entry.key, entry) is not entry

    def _must_hold(self, entry: Entry) -> bool:
        if self.is_behind(entry):
            return True
        circuit = self.open.get(entry.key)
        if circuit is None or entry.phase == SUSPENDED or entry is circuit.probe:
            return False
        return not (entry in circuit.family and entry in self.promoted)

    def _hold(self, entry: Entry, now: float) -> None:
        if self.is_behind(entry):
            self.held[entry] = None
            return
        self.held[entry] = self.open[entry.key].hold(entry, entry.order(self.aging))
        if entry.key is not None:
            self.keys.refresh(self.keys.named(entry.key), now)  # it may have been on offer

    def _stop_holding(self, entry: Entry, place: Handle | None) -> None:
        heap = self.held.pop(entry)
        if not self.held:
            self.held.clear()  # a dict keeps its table otherwise
        if heap is not None and place is not None:
            heap.discard(place)
            if (circuit := self.open.get(entry.key)) is not None:
                circuit.set_timer()


def _set_newest(numbers: dict[Entry, int], entry: Entry, number: int) -> None:
    numbers.pop(entry, None)
    if number:
        numbers[entry] = number
