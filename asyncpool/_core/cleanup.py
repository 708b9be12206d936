"""The time that cancelled work gets to end."""

from collections.abc import Callable
from math import inf
from typing import Final, Generic, TypeVar

from asyncpool._base.nobody import nobody
from asyncpool._base.timing import EPSILON
from asyncpool._core.clock import Clock
from asyncpool._core.timer import Timer

Subject = TypeVar("Subject")

LAST_CHANCE: Final = 1.0  # seconds from `on_overdue` to `on_given_up`


class CleanupClock(Generic[Subject]):
    """It is apart from the deadline heap, since it must run on when the dispatcher has stopped.

    Every subject gets the same time, so each table is in the order of its deadlines.
    """

    def __init__(self, clock: Clock, seconds: float | None) -> None:
        self.seconds = seconds
        self._on_overdue: Callable[[Subject], None] = nobody
        self._on_given_up: Callable[[Subject], None] = nobody
        self._clock = clock
        self._in_time: dict[Subject, float] = {}
        self._overdue: dict[Subject, float] = {}
        self._timer = Timer(self._ring)

    def report_to(
        self, on_overdue: Callable[[Subject], None], on_given_up: Callable[[Subject], None]
    ) -> None:
        self._on_overdue, self._on_given_up = on_overdue, on_given_up

    def start(self, subject: Subject, now: float) -> None:
        """A clock that is running goes on as it was."""
        if (
            self.seconds is not None
            and subject not in self._in_time
            and subject not in self._overdue
        ):
            if not self._in_time:
                self._timer.ring_by(self._clock.loop, now + self.seconds)
            self._in_time[subject] = now + self.seconds

    def stop(self, subject: Subject) -> None:
        self._in_time.pop(subject, None)
        if self._overdue:
            self._overdue.pop(subject, None)

    def close(self) -> None:
        self._timer.cancel()
        self._in_time.clear()
        self._overdue.clear()
        self.report_to(nobody, nobody)

    def _ring(self) -> None:
        now = self._clock.now()
        try:
            for subject in _due(self._overdue, now):
                if self._overdue.pop(subject, None) is not None:
                    self._on_given_up(subject)
            for subject in _due(self._in_time, now):
                if self._in_time.pop(subject, None) is not None:
                    self._overdue[subject] = now + LAST_CHANCE
                    self._on_overdue(subject)
        finally:
            for table in self._overdue, self._in_time:
                if (earliest := next(iter(table.values()), inf)) < inf:
                    self._timer.ring_by(self._clock.loop, earliest)


def _due(table: dict[Subject, float], now: float) -> list[Subject]:
    due = []
    for subject, deadline in table.items():
        if deadline > now + EPSILON:
            break
        due.append(subject)
    return due
