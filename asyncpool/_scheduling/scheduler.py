"""Moves jobs between phases, and keeps every count true as it does."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from asyncpool._base.native import Number
from asyncpool._base.settings import Lane, Rate
from asyncpool._scheduling import overflow
from asyncpool._scheduling.capacity import Capacity
from asyncpool._scheduling.deadlines import Deadlines
from asyncpool._scheduling.entry import (
    DELAYED,
    PREEMPTED,
    READY,
    RUNNING,
    SUCCEEDED,
    SUSPENDED,
    Entry,
)
from asyncpool._scheduling.keys import Key
from asyncpool._scheduling.lane import LaneState
from asyncpool._scheduling.throttle import Gate

E = TypeVar("E", bound=Entry)


class Scheduler(Generic[E]):
    def __init__(self, workers: int, lanes: Mapping[str, Lane], rates: tuple[Rate, ...]) -> None:
        self.deadlines = Deadlines()
        self.capacity = Capacity(workers, lanes, rates, self.deadlines)
        self.holders: dict[E, None] = {}  # of workers, in order of starting
        self.unfinished = 0  # blocked submissions too
        self.admitted: list[E] = []  # blocked until just now; the caller wakes their submitters
        self._shared = len(lanes) > 1
        self.sequence = 0

    # Coming in

    def has_room(self, entry: E, parent: E | None, now: float) -> bool:
        room = entry.terms.lane.room
        if room.blocked:
            self.admit_blocked(entry.terms.lane)  # a newcomer must not take their places
        return (
            (room.waiting < room.size and (entry.key is None or room.full_key(entry) is None))
            or overflow.fits_once_started(self.capacity, entry, now)
            or (parent is not None and overflow.uses_a_pass(parent, entry))
        )

    def add(self, entry: E, now: float, blocked: bool = False, from_job: bool = False) -> None:
        terms = entry.terms
        lane = terms.lane
        self.unfinished += 1
        self.sequence = entry.sequence = self.sequence + 1
        if entry.key is not None:
            lane.keys.named(entry.key).members += 1
        if blocked:
            lane.room.block(entry, from_job)
        else:
            lane.room.accepted += 1
            lane.room.enter(entry)
        if terms.delay:
            self._delay(entry, entry.submitted_at + terms.delay)
            return
        entry.phase = READY
        if entry.key is not None or lane.aging is not None or not lane.ready.append(entry):
            lane.enqueue(entry, now)
        if terms.expires is not None:
            self.deadlines.set(entry, entry.submitted_at + terms.expires)

    def admit(self, entry: E) -> None:
        """Accept a blocked submission."""
        room = entry.terms.lane.room
        room.accepted += 1
        room.enter(entry)
        room.unblock(entry)
        self.admitted.append(entry)

    def admit_blocked(self, lane: LaneState) -> None:
        while (entry := lane.room.next_in_line()) is not None:
            self.admit(entry)

    # Running

    def start_next(self, now: float) -> E | None:
        """Give a worker to the job that should have it."""
        capacity = self.capacity
        entry: E | None = capacity.next_job(now)
        if entry is None:
            return None
        terms = entry.terms
        lane = terms.lane
        if entry.extras is not None and entry.extras.line is not None:
            self.admit(entry)
        if self._shared:
            capacity.count_turn(lane)
        if entry.phase != SUSPENDED:
            if capacity.restricts:
                capacity.take(terms.cost, now)
            if lane.restricts:
                lane.take(terms.cost, now)
        self.occupy(entry, now)
        return entry

    def occupy(self, entry: E, now: float) -> None:
        """Move a queued job onto a worker, whatever the limits say."""
        capacity, terms, extras = self.capacity, entry.terms, entry.extras
        lane = terms.lane
        resuming = entry.phase == SUSPENDED
        lane.dequeue(entry)
        lane.room.leave(entry)
        entry.phase = RUNNING
        self.holders[entry] = None
        capacity.running += 1
        if lane.running < lane.reserved:
            capacity.unused_reserve -= 1
        lane.running += 1
        if lane.adaptive is not None:
            lane.adaptive.in_use = lane.running
        if entry.key is not None:
            key = lane.keys.known[entry.key]
            if not resuming:
                key.running += 1
                if key.restricts:
                    key.take(terms.cost, now)
            lane.keys.refresh(key, now)
        if extras is not None and extras.waits:
            self._count_parked(entry, 1, now)

        timeout = entry.extend().time_left if resuming else terms.timeout
        if timeout is not None:
            self.deadlines.set(entry, now + timeout)
        elif entry.alarm is not None:
            self.deadlines.unset(entry)
        if terms.preemptible and not (resuming and entry.extend().pinned):
            self._list_preemptible(entry)

    def interrupt(self, entry: E, phase: int) -> None:
        """Record why a running job's task is being cancelled."""
        entry.phase = phase
        if entry.alarm is not None:
            self.deadlines.unset(entry)
        if entry.place is not None:
            self._unlist_preemptible(entry)
        if phase == PREEMPTED:
            entry.terms.lane.yielding.add(entry)

    def pin(self, entry: E) -> None:
        """Exempt this attempt from preemption: it would only submit its preemptors again."""
        if entry.terms.preemptible:
            entry.extend().pinned = True
            if entry.phase == RUNNING:
                self._unlist_preemptible(entry)

    def suspend(self, entry: E, now: float) -> None:
        lane, extras = entry.terms.lane, entry.extend()
        extras.time_left = None if entry.alarm is None else entry.alarm[0] - now
        self._vacate(entry, now)
        lane.owed += 1
        entry.phase = SUSPENDED
        extras.ready_at = now
        lane.room.enter(entry)
        lane.enqueue(entry, now)

    def requeue(self, entry: E, now: float, wait: float) -> None:
        """End an attempt, with another to follow in `wait` seconds."""
        lane, extras = entry.terms.lane, entry.extend()
        self._vacate(entry, now)
        extras.passes = 0
        extras.pinned = False
        if entry.key is not None:
            key = lane.keys.known[entry.key]
            key.running -= 1
            lane.keys.refresh(key, now)
        lane.room.enter(entry)
        if wait:
            self._delay(entry, now + wait)
        else:
            self._make_ready(entry, now, now)

    def remove(self, entry: E, now: float) -> None:
        """Release everything that an unfinished job holds. It must not be suspended."""
        lane = entry.terms.lane
        was_running = entry.phase >= RUNNING
        if was_running:
            self._vacate(entry, now)
        else:
            self.deadlines.unset(entry)
            if entry.phase == READY:
                lane.dequeue(entry)
            if entry.is_blocked():
                lane.room.unblock(entry)
            else:
                lane.room.leave(entry)
        if entry.key is not None:
            key = lane.keys.known[entry.key]
            key.members -= 1
            key.running -= was_running
            lane.keys.refresh(key, now)
        self.unfinished -= 1

    # Order, parking and time

    def reprioritise(self, entry: E, priority: Number, now: float) -> None:
        entry.rank = -priority
        if entry.phase < RUNNING:
            entry.terms.lane.room.rerank(entry)
            self._reorder(entry, now)
        elif entry.place is not None:
            self._unlist_preemptible(entry)
            self._list_preemptible(entry)

    def park(self, entry: E, change: int, now: float) -> None:
        """Count a wait of `entry` on its own pool as begun (+1) or ended (-1)."""
        extras = entry.extend()
        was_parked = extras.waits > 0
        extras.waits += change
        if was_parked != (extras.waits > 0) and RUNNING <= entry.phase < SUCCEEDED:
            self._count_parked(entry, change, now)

    def await_job(self, entry: E, change: int, now: float) -> None:
        """Count a parked job's wait for `entry` as begun (+1) or ended (-1)."""
        extras = entry.extend()
        extras.awaited_by += change
        if change > 0:
            self.sequence = extras.wait_number = self.sequence + 1
        if change > 0 or not extras.awaited_by:
            self._reorder(entry, now)

    def ring(self, due: float, target: E | Gate, now: float) -> E | None:
        """Act on a deadline. Returns the job, if it has now expired or timed out."""
        if isinstance(target, Gate):
            target.ring(due, now)
            if isinstance(target, Key):
                target.table.refresh(target, now)
            elif not target.buckets and not target.is_paused(now):
                target.resume()
                self.capacity.review()
        elif target.phase == DELAYED:
            self._make_ready(target, due, now)
        else:
            return target
        return None

    def entries(self) -> list[E]:
        """Every unfinished job, blocked ones too: the waiting ones, then the running ones."""
        found: list[Any] = [
            e for e in self.deadlines.targets() if isinstance(e, Entry) and e.phase == DELAYED
        ]
        for lane in self.capacity.lanes:
            found += lane.queued()
        found += self.holders
        return found

    def _delay(self, entry: E, until: float) -> None:
        entry.phase = DELAYED
        self.deadlines.set(entry, until)

    def _make_ready(self, entry: E, since: float, now: float) -> None:
        entry.phase = READY
        entry.extend().ready_at = since
        entry.terms.lane.enqueue(entry, now)
        if entry.terms.expires is not None and entry.started_at is None:
            self.deadlines.set(entry, since + entry.terms.expires)

    def _reorder(self, entry: E, now: float) -> None:
        if entry.phase in (READY, SUSPENDED):
            entry.terms.lane.dequeue(entry)
            entry.terms.lane.enqueue(entry, now)

    def _vacate(self, entry: E, now: float) -> None:
        capacity, lane = self.capacity, entry.terms.lane
        del self.holders[entry]
        capacity.running -= 1
        lane.running -= 1
        if lane.running < lane.reserved:
            capacity.unused_reserve += 1
        if entry.alarm is not None:
            self.deadlines.unset(entry)
        if entry.extras is not None and entry.extras.waits:
            self._count_parked(entry, -1, now)
        if entry.terms.preemptible:
            self._unlist_preemptible(entry)
            if entry in lane.yielding:
                lane.yielding.remove(entry)
                lane.owed += 1

    def _count_parked(self, entry: E, change: int, now: float) -> None:
        lane = entry.terms.lane
        self.capacity.parked += change
        lane.parked += change
        if entry.key is not None:
            key = lane.keys.known[entry.key]
            key.parked += change
            lane.keys.refresh(key, now)

    def _list_preemptible(self, entry: E) -> None:
        lane = entry.terms.lane
        entry.place = lane.preemptible.add(-lane.rank(entry), -entry.sequence, entry)

    def _unlist_preemptible(self, entry: E) -> None:
        if entry.place is not None:
            entry.terms.lane.preemptible.discard(entry.place)
            entry.place = None
