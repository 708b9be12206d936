"""Picks the jobs that start next in one lane: by priority, and among equals each key in turn."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from math import inf
from typing import Final, NamedTuple

from asyncpool.distributed._store.rates import LOOKAHEAD, RateState

# The priority of a job that runs in the place of one that awaits it. Users' are below 1e300.
ON_LOAN: Final = 1e301
MOST_EXPIRED: Final = 1000


class Head(NamedTuple):
    """A ready job. Heads sort in the order in which they start."""

    rank: float  # its priority, negated
    ready_at: float
    seq: int
    handle: str
    cost: float
    gives_up_at: float | None


@dataclass(slots=True)
class Line:
    """One key's ready jobs. Those with no key are a line too, which has no limit."""

    key: str
    pace: RateState | None = None
    free: float = inf  # places under its `key_limit`
    turn: float | None = None  # the lowest goes first
    heads: deque[Head] = field(default_factory=deque)
    read: int = 0
    has_more: bool = False  # than were read

    def opens_at(self) -> float:
        """When its next job may start."""
        if not self.heads or self.free < (self.heads[0].rank > -ON_LOAN):
            return inf
        return -inf if self.pace is None else self.pace.opens_at(self.heads[0].cost)


class Turns:
    """It steps through the next `LOOKAHEAD` seconds, and books each start against the rates."""

    def __init__(
        self, now: float, pace: RateState | None, read_more: Callable[[Line, int], Awaitable[None]]
    ) -> None:
        self.starts: dict[str, tuple[float, str]] = {}  # each job's time, and its key
        self.expired: list[str] = []
        self.lane_opens_at = -inf  # if its rate is what ended the picking
        self._at = self._turn = now
        self._horizon = now + LOOKAHEAD
        self._pace = pace
        self._read_more = read_more
        self._open: list[tuple[float, float, str, Line]] = []
        self._asleep: list[tuple[float, str, Line]] = []

    async def pick(self, lines: Iterable[Line], count: int) -> None:
        for each in lines:
            self._queue(each)
        while len(self.starts) < count and len(self.expired) < MOST_EXPIRED:
            if (line := self._next_line()) is None:
                return
            head = line.heads[0]
            if head.gives_up_at is not None and head.gives_up_at <= self._at:
                self.expired.append(head.handle)
            elif self._pace is None or (opens_at := self._pace.opens_at(head.cost)) <= self._at:
                self._book(line, head)
            elif opens_at <= self._horizon:
                self._at = opens_at
                continue
            else:
                self.lane_opens_at = opens_at
                return
            heappop(self._open)
            line.heads.popleft()
            if not line.heads and line.has_more:
                await self._read_more(line, count - len(self.starts) + len(self.expired) + 1)
            self._queue(line)

    def _next_line(self) -> Line | None:
        asleep = self._asleep
        if asleep and not self._open and asleep[0][0] <= self._horizon:
            self._at = max(self._at, asleep[0][0])
        while asleep and asleep[0][0] <= self._at:
            self._queue(heappop(asleep)[-1])
        return self._open[0][-1] if self._open else None

    def _queue(self, line: Line) -> None:
        if line.turn is None and line.heads:
            line.turn = line.heads[0].ready_at
        if (opens_at := line.opens_at()) <= self._at:
            heappush(self._open, (line.heads[0].rank, line.turn or 0, line.key, line))
        elif opens_at < inf:
            heappush(self._asleep, (opens_at, line.key, line))

    def _book(self, line: Line, head: Head) -> None:
        self.starts[head.handle] = self._at, line.key
        line.turn = self._turn = max(self._turn, line.turn or 0) + 1e-6
        line.free -= head.rank > -ON_LOAN
        for pace in self._pace, line.pace:
            if pace is not None:
                pace.take(head.cost, self._at)
