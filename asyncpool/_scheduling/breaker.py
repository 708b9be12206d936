"""Circuit breakers. An open one holds its key's ready jobs out of the queue, all but one probe.

A lane's jobs with no key share the circuit whose key is None.
"""

from __future__ import annotations

from collections.abc import Hashable
from math import inf
from typing import TYPE_CHECKING, Final

from asyncpool._base.numbers import EPSILON, Number
from asyncpool._base.settings import Breaker
from asyncpool._scheduling.entry import NOT_YET, RUNNING, Entry
from asyncpool._scheduling.heap import Heap
from asyncpool._scheduling.timers import Timed, TimerHeap

if TYPE_CHECKING:
    from asyncpool._scheduling.lane import LaneState

FORGET_AFTER: Final = 600.0  # seconds past its cooldown, so that dead keys do not pile up
SPARED: Final = -1  # in place of its attempts, for a held job that the probe may yet await


class Circuit(Timed):
    """One key's failures in a row. Its timer is for the next probe, giving up, or forgetting it."""

    __slots__ = (
        "lane",
        "key",
        "failures",
        "opened_at",
        "probe_at",
        "probe",
        "earlier",
        "review_at",
        "family",
        "_give_up",
        "_held",
        "_timers",
    )

    def __init__(self, lane: int, key: Hashable, settings: Breaker, timers: TimerHeap) -> None:
        self.timer = None
        self.lane = lane  # its place in the scheduler's list
        self.key = key
        self.failures = 0
        self.opened_at = NOT_YET
        self.probe_at = NOT_YET
        self.probe: Entry | None = None  # from when it is chosen until its attempt ends
        self.earlier: list[Entry] = []  # probes that were still running when it was chosen
        self.review_at = NOT_YET  # when it has had a cooldown to answer
        self.family: dict[Entry, None] = {}  # the probes, and all that they submit or await
        self._give_up = inf if settings.give_up is None else float(settings.give_up)
        self._held: dict[int, Heap] = {}  # by attempts
        self._timers = timers

    def hold(self, entry: Entry, order: Number) -> Heap:
        """Keep a ready job, and return the heap that its `place` is in."""
        attempts = SPARED if entry in self.family else int(entry.attempts)
        heap = self._held.get(attempts)
        if heap is None:
            heap = self._held[attempts] = Heap()
        entry.place = heap.add(order, entry.sequence, entry)
        self.set_timer()
        return heap

    def held(self) -> list[Entry]:
        return [entry for heap in self._held.values() for entry in heap.items()]

    def first_held(self) -> Entry | None:
        """The most urgent of those that have had the fewest attempts."""
        counts = [n for n, heap in self._held.items() if heap.live and n != SPARED]
        return self._held[min(counts)].first() if counts else None

    def next_probe_at(self) -> float:
        return self.probe_at if self.probe is None else self.review_at

    def set_timer(self) -> None:
        """Call this after any change."""
        if self.first_held() is None:
            when = self.probe_at + FORGET_AFTER if self.probe is None else inf
        else:
            when = min(self.next_probe_at(), self.opened_at + self._give_up)
        if when < inf:
            self._timers.set(self, when)
        else:
            self._timers.unset(self)


class Breakers:
    """Opens, probes and closes the circuits of every lane."""

    def __init__(self, lanes: list[LaneState], timers: TimerHeap) -> None:
        self.families: dict[Entry, list[Circuit]] = {}  # the circuits in whose family a job is
        self._lanes = lanes
        self._timers = timers

    def count_failure(self, lane: LaneState, key: Hashable, was_probe: bool, now: float) -> bool:
        """Count a failed attempt. Returns whether that opened the circuit."""
        settings, circuit = lane.settings.breaker, lane.circuits.get(key)
        assert settings is not None
        if circuit is None:
            circuit = lane.circuits[key] = Circuit(lane.index, key, settings, self._timers)
        was_open = key in lane.open
        if was_open and not was_probe:
            return False
        circuit.failures += 1
        circuit.probe_at = now + settings.cooldown
        opens = not was_open and circuit.failures >= settings.failures
        if opens:
            circuit.opened_at, lane.open[key] = now, circuit
            self._requeue(lane, key, lane.startable_of(key), now)
        circuit.set_timer()
        return opens

    def count_success(self, lane: LaneState, key: Hashable, was_probe: bool, now: float) -> bool:
        """Count any other end of an attempt. Returns whether that closed the circuit."""
        return (was_probe or key not in lane.open) and self.reset(lane, key, now)

    def reset(self, lane: LaneState, key: Hashable, now: float) -> bool:
        """Forget a key's failures, and let its jobs go. Returns whether its circuit was open."""
        circuit = lane.circuits.pop(key, None)
        if circuit is None:
            return False
        was_open = lane.open.pop(key, None) is not None
        self._dismiss_probe(circuit, now)
        self._requeue(lane, key, circuit.held(), now)
        self._timers.unset(circuit)
        if not lane.circuits:  # a dict keeps its table otherwise
            lane.circuits.clear()
            lane.open.clear()
        return was_open

    def fire(self, circuit: Circuit, now: float) -> Entry | None:
        """Act on its timer. Returns the next job to fail, if it has given up."""
        lane, first = self._lanes[circuit.lane], circuit.first_held()
        if first is None:
            self.reset(lane, circuit.key, now)
        elif circuit.next_probe_at() <= now + EPSILON:
            self._probe(lane, circuit, first, now)
        else:
            return first
        return None

    def adopt(self, parent: Entry, child: Entry) -> None:
        """Note that `parent` is about to submit or await `child`."""
        for circuit in self.families.get(parent, []):
            self._join(circuit, child)

    def end_attempt(self, entry: Entry, now: float) -> bool:
        """Make way for another probe, if this was one. Returns whether it was."""
        circuit = self._lanes[entry.spec.lane].open.get(entry.key)
        if circuit is None or not (entry is circuit.probe or entry in circuit.earlier):
            return False
        self._dismiss_probe(circuit, now)
        circuit.set_timer()
        return True

    def forget(self, entry: Entry, now: float) -> None:
        """Note that a job has ended."""
        self.end_attempt(entry, now)
        for circuit in self.families.pop(entry, []):
            del circuit.family[entry]

    def _probe(self, lane: LaneState, circuit: Circuit, first: Entry, now: float) -> None:
        """Let a job through. Beside a running probe only an awaited one, which may hold it up."""
        assert lane.settings.breaker is not None
        circuit.review_at = now + lane.settings.breaker.cooldown
        chosen: Entry | None = first
        if (running := circuit.probe) is not None:
            chosen = lane.awaited_and_held(circuit.key) if running.phase >= RUNNING else None
            if chosen is not None:
                circuit.earlier.append(running)
        if chosen is not None:
            circuit.probe = chosen
            self._join(circuit, chosen)
            self._requeue(lane, circuit.key, [chosen], now)
        circuit.set_timer()

    def _join(self, circuit: Circuit, entry: Entry) -> None:
        if entry not in circuit.family:
            circuit.family[entry] = None
            self.families.setdefault(entry, []).append(circuit)

    def _dismiss_probe(self, circuit: Circuit, now: float) -> None:
        family, circuit.family, circuit.probe = circuit.family, {}, None
        circuit.earlier.clear()
        for entry in family:
            self.families[entry].remove(circuit)
            if not self.families[entry]:
                del self.families[entry]
        own = [e for e in family if e.spec.lane == circuit.lane and e.key == circuit.key]
        self._requeue(self._lanes[circuit.lane], circuit.key, own, now)

    def _requeue(self, lane: LaneState, key: Hashable, entries: list[Entry], now: float) -> None:
        for entry in entries:
            lane.reorder(entry, now)
        if lane.bound.drops is not None:
            lane.bound.drops.reconsider(key)
