"""Picks the jobs that start next in one lane: by priority, and among equals each key in turn.

This is the whole rule for keys and rates, on both databases. It works on what one read gave, and
says what to write. That write takes effect only for keys that nobody has changed meanwhile.
"""

import random
from collections.abc import Mapping
from heapq import heappop, heappush
from math import inf
from typing import Final, NamedTuple

import msgspec

from asyncpool import Lane, Rate
from asyncpool._base.settings import rate_list
from asyncpool.distributed._store.rates import Correction, RateState, decode_rates, name_of
from asyncpool.distributed._store.sql.jobs import FOR_EVER

# The priority of a job that runs in the place of one that awaits it. Users' are below 1e300.
ON_LOAN: Final = 1e301
USUAL_DEPTH: Final = 2  # jobs that are read of a key, unless it needed more last time


class LaneRules(NamedTuple):
    rates: tuple[Rate, ...]
    key_limit: int | None
    key_rates: tuple[Rate, ...]
    of_keys: str  # a key that other rules have held up must be looked at again

    @classmethod
    def of(cls, lane: Lane) -> "LaneRules":
        rates, key_rates = rate_list("rate", lane.rate), rate_list("key_rate", lane.key_rate)
        of_keys = " ".join([str(lane.key_limit or 0), *map(name_of, key_rates)])
        return cls(rates, lane.key_limit, key_rates, of_keys)


class Candidate(NamedTuple):
    """A ready job. They sort in the order in which they start."""

    rank: float  # its priority, negated
    queued_at: float
    seq: int
    handle: str
    cost: float
    gives_up_at: float | None


class KeyRead(msgspec.Struct, array_like=True):
    key: str
    marks: list[int] | None  # its rows in `asyncpool_dirty_keys`
    stored: tuple[int, int, float, str | None] | None  # its version, turn, time and rates
    slots: list[tuple[str, str, float] | None] | None  # with each borrower's id, state and cost
    jobs: list[Candidate] | None  # but for those under `key_order`
    own: tuple[float | None, int | None, str | None] | None = None  # its pause, limit and rates
    first: tuple[bool, Candidate] | None = None  # under `key_order`, after whether it is ready


class KeyWrite(msgspec.Struct, omit_defaults=True):
    version: int  # that was read
    turn: int
    marks: list[int] | None = None
    jobs: list[str] | None = None
    priority: float | None = None
    wakes_at: float | None = None
    rules: str | None = None
    rates: str | None = None
    queued_at: float | None = None
    running: int | None = None
    is_new: bool = False
    is_idle: bool = False


decode_candidates: Final = msgspec.json.Decoder(tuple[float, float, list[KeyRead]]).decode


class Pick(NamedTuple):
    key: str
    starts_at: float  # or 0, if no rate sets its time
    cost: float | None  # unless it spent no rate
    has_key_rate: bool


class KeyQueue:
    """One key's ready jobs, last first. Those with no key are a queue too, which has no limit."""

    __slots__ = (
        *("key", "read", "jobs", "has_more", "running", "free", "turn", "rate", "picked"),
        *("limit", "paused_until"),
    )

    def __init__(
        self, read: KeyRead, depth: int, limit: int | None, rate: RateState | None
    ) -> None:
        self.key, self.read, self.rate, self.paused_until = read.key, read, rate, -inf
        self.jobs = jobs = sorted(read.jobs or (), reverse=True)
        self.has_more = len(jobs) == depth  # so the last only shows the priority of what follows
        if read.own is not None:
            limit = read.own[1] or limit
        if read.first is not None:  # any other jobs were submitted with no `key_order`
            self.jobs = jobs = sorted(jobs + [read.first[1]] * read.first[0])[:1]
            limit, self.has_more = 1, False
        self.limit, self.running = limit, len(read.slots or ())
        self.free = inf if limit is None else limit - self.running
        self.turn = read.stored[1] if read.stored else int(1e6 * jobs[-1].queued_at) if jobs else 0
        self.picked: list[str] = []
        for handle, state, cost in set(filter(None, read.slots or ())):
            if state == "running":
                self.free += 1
            elif state == "ready":
                jobs.append(Candidate(-ON_LOAN, 0, 0, handle, cost, None))

    def opens_at(self, now: float) -> float:
        """When its next job may start. One whose time is up will not, and so waits for no rate."""
        if not self.jobs or self.free < ((job := self.jobs[-1]).rank > -ON_LOAN):
            return inf
        if (job.gives_up_at or inf) <= now:
            return -inf
        if self.rate is None:
            return self.paused_until
        return max(self.rate.opens_at(job.cost), self.paused_until)


class FairPicker:
    """It steps through the next `lookahead` seconds, and books each start against the rates."""

    def __init__(
        self,
        rules: LaneRules,
        now: float,
        lookahead: float,
        corrections: Mapping[str, list[Correction]],
    ) -> None:
        self.picks: dict[str, Pick] = {}  # by handle, in order
        self.front: tuple[float, int] | None = None  # the priority and turn of the first key
        self.ran_out: list[str] = []  # keys that could have given more than was read
        self.lane_opens_at = -inf  # if its rate is what ended the picking
        self.next_at = inf  # when a key could next start a job
        self._rules = rules
        self._corrections = corrections  # by key. Those for the lane are under the empty one.
        self._now = self._at = now
        self._lookahead = lookahead
        self._turn = int(1e6 * now)
        self._rate: RateState | None = None
        self._queues: list[KeyQueue] = []
        self._open: list[tuple[float, int, int, KeyQueue]] = []
        self._asleep: list[tuple[float, str, KeyQueue]] = []

    def add(self, read: KeyRead, depth: int) -> None:
        rules, rate = self._rules, None
        rates = rules.key_rates if read.key else rules.rates
        if read.own is not None and read.own[2] is not None:
            rates = decode_rates(read.own[2])
        if rates:
            _, _, written_at, stored = read.stored or (0, 0, 0, None)
            rate = RateState(rates, stored, self._now, written_at)
            for correction in self._corrections.get(read.key, ()):
                rate.correct(correction, self._now)
        if read.key:
            self._queues.append(queue := KeyQueue(read, depth, rules.key_limit, rate))
            if read.own is not None and (until := read.own[0] or 0) > self._now:
                # Nothing is booked ahead, or it would pass the job that snoozed for as long.
                queue.paused_until = inf if until >= FOR_EVER else until + self._lookahead
        else:
            self._queues.append(KeyQueue(read, depth, None, None))
            self._rate = rate

    def pick(self, count: int) -> None:
        for each in self._queues:
            self._line_up(each)
        if self._open:
            self.front = -self._open[0][0], self._open[0][1]
        lowest = inf  # the rank below which a job that was not read might go first
        while len(self.picks) < count and (queue := self._next_queue()) is not None:
            if (job := queue.jobs[-1]).rank > lowest:
                return
            if queue.has_more and len(queue.jobs) == 1:
                self.ran_out.append(heappop(self._open)[-1].key)
                lowest = job.rank
                continue
            is_late = (job.gives_up_at or inf) <= self._now
            if self._rate is not None and not is_late:
                if (opens_at := self._rate.opens_at(job.cost)) > self._now + self._lookahead:
                    self.lane_opens_at = opens_at
                    return
                if opens_at > self._at:
                    self._at = opens_at
                    continue
            heappop(self._open)
            queue.jobs.pop()
            if job.handle not in self.picks:  # a borrower may be among the next jobs too
                self._book(queue, job, is_late)
            self._line_up(queue)

    def writes(self) -> dict[str, KeyWrite]:
        """For each key that has changed."""
        writes = {}
        for queue in self._queues:
            read, opens_at = queue.read, queue.opens_at(self._now)
            rate = queue.rate if queue.key else self._rate
            is_open = opens_at <= self._now + self._lookahead
            self.next_at = min(self.next_at, opens_at)
            if queue.key:
                has_changed = rate is not None or read.own is not None or not is_open
            else:  # the lane's rate has moved on, or the clock has stepped back
                was_later = read.stored is not None and read.stored[2] > self._now
                has_changed = rate is not None and (bool(self.picks) or was_later)
            if not (has_changed or queue.picked or read.marks or queue.key in self._corrections):
                continue
            version = read.stored[0] if read.stored else random.getrandbits(52)
            write = writes[queue.key] = KeyWrite(version, queue.turn, read.marks)
            write.is_new = read.stored is None
            write.rates = None if rate is None else rate.encode()
            if not queue.key:
                continue
            write.jobs = queue.picked or None
            if is_open:
                write.priority, write.queued_at = -queue.jobs[-1].rank, queue.jobs[-1].queued_at
                if queue.limit is not None and read.first is None and not any(read.slots or ()):
                    write.running = queue.running + len(queue.picked)
            elif queue.jobs:
                write.rules, write.wakes_at = (
                    self._rules.of_keys,
                    None if opens_at == inf else opens_at,
                )
            elif rate is not None and rate.rested_at() > self._now:
                write.wakes_at = rate.rested_at() + 2 * self._lookahead
            else:
                write.is_idle = not (queue.running or queue.picked or read.first)
        return writes

    def _next_queue(self) -> KeyQueue | None:
        asleep = self._asleep
        if asleep and not self._open and asleep[0][0] <= self._now + self._lookahead:
            self._at = max(self._at, asleep[0][0])
        while asleep and asleep[0][0] <= self._at:
            self._line_up(heappop(asleep)[-1])
        return self._open[0][-1] if self._open else None

    def _line_up(self, queue: KeyQueue) -> None:
        if (opens_at := queue.opens_at(self._now)) <= self._at:
            job = queue.jobs[-1]
            heappush(self._open, (job.rank, queue.turn, job.seq or id(queue), queue))
        elif opens_at < inf:
            heappush(self._asleep, (opens_at, queue.key, queue))

    def _book(self, queue: KeyQueue, job: Candidate, is_late: bool) -> None:
        has_rate = self._rate is not None or queue.rate is not None
        starts_at = self._at if has_rate else 0
        cost = job.cost if has_rate and not is_late else None
        self.picks[job.handle] = Pick(queue.key, starts_at, cost, queue.rate is not None)
        queue.picked.append(job.handle)
        queue.turn = self._turn = max(self._turn, queue.turn) + 1
        queue.free -= job.rank > -ON_LOAN
        for rate in self._rate, queue.rate:
            if rate is not None and not is_late:
                rate.take(job.cost, self._at)
