"""A job as the scheduler sees it, and its phases.

The phases are ordered, so a range test tells waiting from running from finished.
"""

from __future__ import annotations

from collections.abc import Hashable
from math import inf
from typing import Any, Final

from asyncpool._base.numbers import Number, i32
from asyncpool._base.settings import Retry
from asyncpool._scheduling.heap import Handle
from asyncpool._scheduling.timers import Timed

NEW: Final = 0  # not in the scheduler: not yet submitted, or withdrawn while it was blocked
DELAYED: Final = 1  # or backing off
READY: Final = 2
SUSPENDED: Final = 3  # at a checkpoint: it has a task and its key's place, but is not running
RUNNING: Final = 4
PREEMPTED: Final = 5  # these three are still running, and their task has been cancelled once
TIMED_OUT: Final = 6
CANCELLING: Final = 7
SUCCEEDED: Final = 8
FAILED: Final = 9
CANCELLED: Final = 10
EXPIRED: Final = 11
DROPPED: Final = 12


NOT_YET: Final = inf


class JobSpec:
    """What a job asked for. Jobs that ask the same share one, so change only a copy."""

    __slots__ = (
        "owner",
        "lane",
        "lane_name",
        "name",
        "timeout",
        "expires",
        "deadline",
        "delay",
        "cost",
        "preemptible",
        "retry",
        "may_retry",
        "unique",
        "keepers",
    )

    def __init__(self, owner: object, lane: int, lane_name: str) -> None:
        self.owner = owner  # how a handle finds its pool; this layer never looks at it
        self.lane = lane  # its place in the scheduler's list
        self.lane_name = lane_name
        self.name = ""
        self.timeout: float | None = None
        self.expires: float | None = None
        self.deadline: float | None = None
        self.delay = 0.0
        self.cost = 1.0
        self.preemptible = False
        self.retry: Retry | None = None
        self.may_retry = True  # until its block is cancelled
        self.unique: Hashable = None
        self.keepers: list[Any] | None = None  # who must store its result before it succeeds

    def named(self, name: str) -> JobSpec:
        """A copy, with this name."""
        spec = JobSpec(self.owner, self.lane, self.lane_name)
        spec.name = name
        spec.timeout = self.timeout
        spec.expires = self.expires
        spec.deadline = self.deadline
        spec.delay = self.delay
        spec.cost = self.cost
        spec.preemptible = self.preemptible
        spec.retry = self.retry
        spec.may_retry = self.may_retry
        spec.unique = self.unique
        spec.keepers = self.keepers
        return spec


class Entry(Timed):
    """The scheduler's part of a job: only what every job needs.

    A feature keeps its own table of the jobs that use it. The job's timer is for the end of its
    delay, its expiry or its timeout, by phase.
    """

    __slots__ = (
        "spec",
        "rank",
        "key",
        "sequence",
        "place",
        "submitted_at",
        "started_at",
        "phase",
        "attempts",
    )

    def __init__(self, spec: JobSpec, rank: Number, now: float) -> None:
        self.timer = None
        self.spec = spec
        self.rank = rank  # the priority negated, because heaps put the least first
        self.key: Hashable = None
        self.sequence = 0  # in order of submission
        self.place: Handle | None = None  # in its queue, while it is READY or SUSPENDED
        self.submitted_at = now
        self.started_at = NOT_YET  # its first attempt
        self.phase: i32 = NEW
        self.attempts: i32 = 0

    def ends_by(self) -> float:
        return inf if self.spec.deadline is None else self.submitted_at + self.spec.deadline

    def order(self, aging: float | None) -> Number:
        """Its place in a queue, lowest first. Jobs age at one pace, so this never changes."""
        if aging is None:
            return self.rank
        return self.rank + (self.submitted_at + self.spec.delay) / aging


class Deadline(Timed):
    """The timer for a job's `deadline`, which stays set through all its phases."""

    __slots__ = ("entry",)

    def __init__(self, entry: Entry) -> None:
        self.timer = None
        self.entry = entry
