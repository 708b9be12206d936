"""One lane's claims: what to ask the database for, what to take, and when to ask again.

A lane with no keys or rates is claimed in one step. Otherwise a read gives the candidates,
`FairPicker` chooses, and a second request takes them.
"""

import asyncio
from collections.abc import Container, Sequence
from math import ceil, inf
from typing import Final, NamedTuple

import msgspec

from asyncpool import Lane
from asyncpool.distributed._store.rates import LOOKAHEAD, Correction
from asyncpool.distributed._store.sql.database import Database, Request, Step, step
from asyncpool.distributed._store.sql.jobs import as_json, work_in
from asyncpool.distributed._store.sql.picker import (
    ON_LOAN,
    USUAL_DEPTH,
    FairPicker,
    LaneRules,
    Pick,
    decode_candidates,
)

LONGEST_LOOKAHEAD: Final = 0.5
LONGEST_CLOSURE: Final = 1.0  # the job that a rate is closed to may be cancelled or overtaken
# An old snapshot keeps dead rows at the top of a lane. So after a slow scan from the top, the next
# ones start where the last did, for ten times as long as it took.
LONGEST_SHORTCUT: Final = 0.25
SLOW_SCAN_OF_KEYS: Final = 0.003
REST_IF_HELD_UP: Final = 0.05  # by a job that a caller's transaction is debouncing
AT_ONCE: Final = 1000  # dirty or stale keys

CLAIMED: Final = """
SELECT -priority, queued_at, seq, id, lane, key, ready_at, cost, crashes, progress, attempts,
    unique_key IS NOT NULL, length(message), CASE WHEN length(message) <= :most THEN message END
FROM asyncpool_jobs WHERE worker = :worker AND claim = :claim
"""
ADD_LANE: Final = """
INSERT INTO asyncpool_keys (key, app, lane, version, turn, written_at)
VALUES ('', :app, :lane, 0, 0, 0) ON CONFLICT DO NOTHING
"""
_STALE_KEYS: Final = ";".join(
    f"""SELECT key FROM asyncpool_keys WHERE app = :app AND lane = :lane AND {which}
    ORDER BY rules, written_at LIMIT {AT_ONCE}"""
    for which in ("rules < :rules", "rules > :rules", "rules = :rules AND written_at > :now + 1")
)
_HAS_SETTINGS: Final = """
SELECT 1 FROM asyncpool_key_settings WHERE app = :app AND lane = :lane AND key > ''
ORDER BY key LIMIT 1
"""
_MARK_DIRTY: Final = """
INSERT INTO asyncpool_dirty_keys (app, lane, key)
SELECT app, lane, key FROM asyncpool_keys WHERE key IN (:keys) AND app = :app AND lane = :lane
"""


class ClaimedRow(msgspec.Struct, gc=False):
    """A row of `CLAIMED`. Those rows sort in the order in which their jobs start."""

    rank: float
    queued_at: float
    seq: int
    handle: str
    lane: str
    key: str
    ready_at: float
    cost: float
    crashes: int
    progress: bytes | None
    attempts: bytes | None
    is_unique: bool
    size: int
    message: bytes | None  # unless it is large


class Outlook(NamedTuple):
    """What the statement `claim` says of its lane."""

    now: float
    is_open: bool
    has_keys: bool
    due_at: float | None  # of its next delayed job
    wakes_at: float | None  # of its next sleeping key, or if it is not open of its own pause
    effort: float | None  # seconds that the scan took


class LaneClaims:
    """Each exchange calls `claiming`, then perhaps `reading`, `taking` and `taken`, and `ended`."""

    def __init__(self, database: Database, name: str, settings: Lane) -> None:
        self.name = name
        self.rules = LaneRules.of(settings)
        self.has_keys = False  # as of the last claim that found anything
        self.corrections: dict[str, list[Correction]] = {}  # by key. The empty one is the lane.
        self.may_limit_keys = asyncio.Event()
        if settings.key_limit is not None:
            self.may_limit_keys.set()
        self.picker: FairPicker | None = None  # of the present exchange
        self.closed_until = -inf  # by its rate. All the times here are on the loop's clock.
        self._database = database
        self._time = asyncio.get_running_loop().time
        self._lookahead = LOOKAHEAD
        self._count = self._writes = 0
        self._missed: set[str] = set()
        self._is_held_up = False
        self._deep_keys: list[str] = []
        self._last_job = 0.0, 0.0  # its priority and place
        self._first_mark, self._first_key = 0, (ON_LOAN, 0)
        self._began = self._jobs_shortcut_ends = self._keys_shortcut_ends = -inf

    @property
    def expects_to_pick(self) -> bool:
        return bool(self.has_keys or self.rules.rates or self.corrections)

    def correct(self, pick: Pick, extra: float | None, among: Container[str] | None = None) -> None:
        """Charge a booked start `extra` more, or with None refund it whole."""
        for key, has_rate in ("", self.rules.rates), (pick.key, pick.has_key_rate):
            if has_rate and pick.cost is not None and (among is None or key in among):
                self.corrections.setdefault(key, []).append(Correction(pick.cost, extra))

    def marking(self) -> list[Step]:
        """So that the next read has each key whose rate is to be corrected."""
        keys = [key for key in self.corrections if key]
        return [step(_MARK_DIRTY, lane=self.name, keys=keys)] if keys else []

    def start_from_the_top(self) -> None:
        self._jobs_shortcut_ends = -inf

    def claiming(self, count: int, worker: str, claim: int) -> Step:
        self._count, self._began, self.picker = count, self._time(), None
        is_shortcut = self._began < self._jobs_shortcut_ends
        priority, queued_at = self._last_job if is_shortcut else (None, None)
        return step(
            self._database.claim,
            lane=self.name,
            worker=worker,
            claim=claim,
            count=0 if self.rules.rates else count,
            lookahead=self._lookahead,
            priority=priority,
            queued_at=queued_at,
        )

    def reading(self) -> Step:
        return step(
            self._database.candidates,
            lane=self.name,
            count=self._count,
            lookahead=self._lookahead,
            most_slots=1 if self.rules.key_limit is None else None,
            deep_keys=as_json(dict.fromkeys(self._deep_keys)),
            depth=self._depth(),
            mark=self._first_mark if self._began < self._keys_shortcut_ends else None,
            priority=self._first_key[0],
            turn=self._first_key[1],
        )

    def taking(self, outlook: Outlook, candidates: str, worker: str, claim: int) -> Step | None:
        """Pick from what `reading` gave. None if there is nothing to write."""
        if not (outlook.is_open and (outlook.has_keys or self.rules.rates)):
            self._keep_only_charges(outlook)
            return None
        now, effort, reads = decode_candidates(candidates)
        self.picker = picker = FairPicker(self.rules, now, self._lookahead, self.corrections)
        depths = dict.fromkeys(self._deep_keys, self._depth()) | {"": self._count + 1}
        for read in reads:
            picker.add(read, depths.get(read.key, USUAL_DEPTH))
            if read.own is not None:
                self.may_limit_keys.set()
        picker.pick(self._count)
        writes = picker.writes()
        marks = [mark for read in reads for mark in read.marks or ()]
        if len(reads) > self._count + 1 or len(marks) >= AT_ONCE:
            picker.next_at = -inf  # more keys may stand behind those that were read
        self._first_mark = min(marks, default=self._first_mark)
        self._first_key = picker.front or self._first_key
        if effort > SLOW_SCAN_OF_KEYS:
            self._keys_shortcut_ends = self._shortcut_after(effort)
        took_many = [key for key, write in writes.items() if len(write.jobs or ()) > 1]
        self._deep_keys = list({*picker.ran_out, *took_many} - {""})
        self.corrections = {key: x for key, x in self.corrections.items() if key in writes}
        self._writes = len(writes)
        if not writes:
            return None
        return step(
            self._database.take,
            lane=self.name,
            worker=worker,
            claim=claim,
            keys=as_json(writes),
            keyless=as_json([job for job, pick in picker.picks.items() if not pick.key]),
            lane_version=writes[""].version if self.rules.rates and "" in writes else None,
            read_at=now,
        )

    def taken(self, written: set[str], rows: Sequence[ClaimedRow], seconds: float) -> None:
        """Refund what was booked for jobs that another worker, or a cancellation, got first."""
        picker = self.picker
        assert picker is not None
        self.corrections = {key: x for key, x in self.corrections.items() if key not in written}
        missed = picker.picks.keys() - {x.handle for x in rows}
        for handle in missed:
            self.correct(picker.picks[handle], None, among=written)
        if missed or len(written) < self._writes:
            picker.next_at = picker.lane_opens_at = -inf
        self._is_held_up, self._missed = not rows and bool(missed & self._missed), missed
        # Starts must be booked well past the next booking, which is two round trips away.
        wanted = min(max(4 * seconds, LOOKAHEAD), LONGEST_LOOKAHEAD)
        self._lookahead = min(wanted, 1.25 * self._lookahead)

    def ended(self, outlook: Outlook, rows: Sequence[ClaimedRow], clock_offset: float) -> float:
        """Note what the exchange has shown. Returns the seconds until it is worth asking again."""
        longest, now, early = self._database.poll_every, self._time(), self._lookahead / 2
        if not outlook.is_open:
            left = (outlook.wakes_at or 0) - outlook.now
            return min(left, longest) if left > 0 else longest
        if self.picker is not None and self._is_held_up:
            self._is_held_up = False
            return REST_IF_HELD_UP
        own = [row for row in rows if row.lane == self.name]
        if outlook.has_keys or own:
            self.has_keys = bool(outlook.has_keys)
        next_at = min(outlook.due_at or inf, (outlook.wakes_at or inf) - early) - clock_offset
        if (picker := self.picker) is not None:
            self.closed_until = picker.lane_opens_at - early - clock_offset
            if picker.lane_opens_at > -inf:
                return max(min(self.closed_until - now, longest, LONGEST_CLOSURE), 0)
            next_at = min(next_at, picker.next_at - early - clock_offset)
        elif outlook.has_keys or len(own) == self._count:
            next_at = now
        for ends in self._jobs_shortcut_ends, self._keys_shortcut_ends:
            if self._began < ends:  # it may have passed something over
                next_at = min(next_at, ends)
        if own and picker is None:
            self._last_job = -own[-1].rank, own[-1].queued_at
            if self._began >= self._jobs_shortcut_ends:
                self._jobs_shortcut_ends = self._shortcut_after(outlook.effort or 0)
        return max(min(next_at - now, longest), 0)

    def _keep_only_charges(self, outlook: Outlook) -> None:
        """Those wait for the end of a pause. By then a refund would overfill the rate."""
        charges = {
            key: [each for each in corrections if (each.extra or 0) > 0 and not outlook.is_open]
            for key, corrections in self.corrections.items()
        }
        self.corrections = {key: each for key, each in charges.items() if each}

    def _depth(self) -> int:
        share = ceil(self._count / max(len(self._deep_keys), 1))
        return max(min(share, self.rules.key_limit or share) + 1, USUAL_DEPTH)

    def _shortcut_after(self, effort: float) -> float:
        return self._began + min(10 * effort, LONGEST_SHORTCUT)


async def wake_stale_keys(database: Database, lanes: Sequence[LaneClaims]) -> None:
    """Mark the keys that other settings have held up, or a clock that has since stepped back."""
    reads = [step(_STALE_KEYS, lane=lane.name, rules=lane.rules.of_keys) for lane in lanes]
    for lane, rows in zip(lanes, await database.run(Request(reads=reads)), strict=True):
        if rows:
            marking = step(_MARK_DIRTY, lane=lane.name, keys=[key for (key,) in rows])
            await database.run(Request([marking], notify=work_in([lane.name])))


async def look_for_own_limits(database: Database, lanes: Sequence[LaneClaims]) -> None:
    """A key may get a limit while its task awaits a job, and another worker may be told of it."""
    if lanes := [lane for lane in lanes if not lane.may_limit_keys.is_set()]:
        reads = [step(_HAS_SETTINGS, lane=lane.name) for lane in lanes]
        for lane, rows in zip(lanes, await database.run(Request(reads=reads)), strict=True):
            if rows:
                lane.may_limit_keys.set()
