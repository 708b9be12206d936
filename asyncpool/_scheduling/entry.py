"""A job as the scheduler sees it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Final

from asyncpool._base.native import Number
from asyncpool._scheduling.deadlines import Alarmed
from asyncpool._scheduling.heap import Handle, Heap

if TYPE_CHECKING:
    from asyncpool._scheduling.lane import LaneState

# Phases. They are ordered, so that a range test tells waiting from running from finished.
NEW: Final = 0
DELAYED: Final = 1  # or backing off
READY: Final = 2
SUSPENDED: Final = 3  # at a checkpoint: it has a task and its key's place, but no worker
RUNNING: Final = 4
PREEMPTED: Final = 5  # these three still hold a worker; their task has been cancelled once
TIMED_OUT: Final = 6
CANCELLING: Final = 7
SUCCEEDED: Final = 8
FAILED: Final = 9
CANCELLED: Final = 10
EXPIRED: Final = 11
DROPPED: Final = 12


class Terms:
    """What a job asked for. Jobs with equal options share one."""

    __slots__ = ("lane", "timeout", "expires", "delay", "cost", "preemptible")

    def __init__(self, lane: LaneState) -> None:
        self.lane = lane
        self.timeout: float | None = None
        self.expires: float | None = None
        self.delay = 0.0
        self.cost = 1.0
        self.preemptible = False


class Extras:
    """State that most jobs never need. Unset fields cost nothing: they read as these defaults."""

    ready_at: float | None = None  # when its delay or backoff ended
    line: Heap | None = None  # where its submitter waits for room; None once it is accepted
    line_place: Handle | None = None
    drop_places: tuple[tuple[Heap, Handle], ...] = ()
    waits = 0  # how many waits on its own pool it is in; it is parked while there are any
    awaited_by = 0  # how many parked jobs wait for it
    wait_number = 0  # orders the newest of those waits among all others
    passes = 0  # how many of this attempt's submissions have passed a full queue
    time_left: float | None = None  # of its timeout, while it is suspended
    pinned = False  # this attempt has used its own pool, so it is not preempted
    unique: Hashable = None
    callers = 1  # above 1 if it is shared through `unique`
    held = 0  # callers that will leave by themselves: a `run`, a group or a map
    name: str | None = None  # if it was renamed


class Entry(Alarmed):
    """Its alarm is the end of its delay, its expiry or its timeout, by phase."""

    __slots__ = (
        "terms",
        "rank",
        "key",
        "sequence",
        "phase",
        "place",
        "extras",
        "attempts",
        "submitted_at",
        "started_at",
    )

    def __init__(self, terms: Terms, rank: Number, now: float) -> None:
        self.terms = terms
        self.rank = rank  # the priority negated, because heaps put the least first
        self.key: Hashable = None
        self.sequence = 0
        self.phase: int = NEW
        self.place: Handle | None = None  # in a queue; or, while it runs, among the preemptible
        self.alarm = None
        self.extras: Extras | None = None
        self.attempts = 0
        self.submitted_at = now
        self.started_at: float | None = None

    def extend(self) -> Extras:
        if self.extras is None:
            self.extras = Extras()
        return self.extras

    def is_blocked(self) -> bool:
        return self.extras is not None and self.extras.line is not None

    def is_awaited(self) -> bool:
        return self.extras is not None and self.extras.awaited_by > 0

    def ready_since(self) -> float:
        extras = self.extras
        return self.submitted_at if extras is None or extras.ready_at is None else extras.ready_at
