"""One transaction that claims a lane's next jobs.

Jobs with no key and no rate need only their rows' locks, so workers claim them side by side. The
table of keys is changed only here, under the lane's lock. Everyone else merely stirs a key, and a
stirred key is worked out afresh from its jobs, so no place can be freed twice.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import ceil, inf
from typing import Final, NamedTuple

from asyncpool import Rate
from asyncpool.distributed import endings, format
from asyncpool.distributed._store.rates import LOOKAHEAD, RateState
from asyncpool.distributed._store.sql.changes import CHANGED, IN_APP, end, follow_up
from asyncpool.distributed._store.sql.database import Transaction
from asyncpool.distributed._store.sql.records import progress_of
from asyncpool.distributed._store.sql.turns import ON_LOAN, Head, Line, Turns

AT_ONCE: Final = 1000  # delayed jobs that fall due, or keys that are looked at

_IN_LANE: Final = "app = :app AND lane = :lane"
_IS_IN_LANE: Final = f"{IN_APP} AND lane || '' = :lane"
_LOOK: Final = f"""
SELECT :now,
    EXISTS (SELECT 1 FROM asyncpool_pauses WHERE {_IN_LANE}),
    (SELECT ready_at FROM asyncpool_jobs WHERE {_IN_LANE} AND state = 'delayed'
        ORDER BY ready_at LIMIT 1),
    (SELECT wakes_at FROM asyncpool_keys WHERE {_IN_LANE} AND wakes_at IS NOT NULL
        ORDER BY wakes_at LIMIT 1),
    EXISTS (SELECT 1 FROM asyncpool_stirs WHERE {_IN_LANE})
        OR (SELECT 1 FROM asyncpool_keys WHERE {_IN_LANE} AND priority IS NOT NULL
            ORDER BY priority DESC, turn LIMIT 1) IS NOT NULL
"""
_DUE: Final = f"""
SELECT id FROM asyncpool_jobs WHERE {_IN_LANE} AND state = 'delayed' AND ready_at <= :now
ORDER BY ready_at LIMIT {AT_ONCE} {{skip locked}}
"""
_MAKE_READY: Final = f"""
UPDATE asyncpool_jobs SET state = 'ready' WHERE id IN {{handles}} AND {IN_APP} {CHANGED}
"""
_STIRRED: Final = f"""
SELECT key, count(*)
FROM (SELECT key FROM asyncpool_stirs WHERE {_IN_LANE} LIMIT {AT_ONCE}) AS sample GROUP BY key
"""
_UNSTIR: Final = f"DELETE FROM asyncpool_stirs WHERE {_IN_LANE} AND key IN {{keys}}"
_FRONT: Final = f"""
SELECT key FROM (SELECT key FROM asyncpool_keys WHERE {_IN_LANE} AND priority IS NOT NULL
    ORDER BY priority DESC, turn LIMIT :count) AS in_line
UNION ALL SELECT key FROM (SELECT key FROM asyncpool_keys
    WHERE {_IN_LANE} AND wakes_at <= :now + {LOOKAHEAD} ORDER BY wakes_at LIMIT {AT_ONCE}) AS awake
"""
_KEYS: Final = f"SELECT key, turn, pace FROM asyncpool_keys WHERE key IN {{keys}} AND {_IS_IN_LANE}"
_RUNNING: Final = f"""
SELECT key, count(*) FROM asyncpool_jobs
WHERE {_IN_LANE} AND key IN {{keys}} AND state = 'running' AND priority < {ON_LOAN} GROUP BY key
"""
# A job that has a note may have started, and then only its worker can tell whether it is late.
_HEAD: Final = """
-priority, ready_at, seq, id, cost, CASE WHEN progress IS NULL THEN gives_up_at END
"""
_IN_ORDER: Final = "state = 'ready' ORDER BY priority DESC, ready_at, seq LIMIT :count"
_KEYLESS_HEADS: Final = f"""
SELECT {_HEAD} FROM asyncpool_jobs WHERE {_IN_LANE} AND key = '' AND {_IN_ORDER} {{skip locked}}
"""
_OF_KEY: Final = (
    f"FROM asyncpool_jobs WHERE {_IN_LANE} AND key = wanted AND {_IN_ORDER} OFFSET :read"
)
_HEADS: Final = {
    "postgres": f"SELECT wanted, head.* FROM {{keys: wanted text}},"
    f" LATERAL (SELECT {_HEAD} {_OF_KEY}) AS head",
    "sqlite": f"SELECT wanted, {_HEAD} FROM {{keys: wanted text}}"
    f" CROSS JOIN asyncpool_jobs WHERE seq IN (SELECT seq {_OF_KEY})",
}
_TAKE: Final = f"""
UPDATE asyncpool_jobs SET state = 'running', claim = :token, lease_until = :now + :lease
WHERE id IN {{handles}} AND {IN_APP} AND state || '' = 'ready'
RETURNING id, message, progress, losses, own_priority, ready_at
"""
_TASKS: Final = f"SELECT id, task FROM asyncpool_jobs WHERE id IN {{handles}} AND {IN_APP}"
_SAVE_KEYS: Final = """
INSERT INTO asyncpool_keys (key, app, lane, priority, turn, wakes_at, pace)
SELECT key, :app, :lane, priority, turn, wakes_at, pace
FROM {keys: key text, priority float8, turn float8, wakes_at float8, pace text} WHERE true
ON CONFLICT (key, app, lane) DO UPDATE SET
    priority = excluded.priority, turn = excluded.turn, wakes_at = excluded.wakes_at,
    pace = excluded.pace
"""
_FORGET_KEYS: Final = f"DELETE FROM asyncpool_keys WHERE key IN {{keys}} AND {_IS_IN_LANE}"


class LaneRules(NamedTuple):
    app: str
    lane: str
    rates: tuple[Rate, ...]
    key_limit: int | None
    key_rates: tuple[Rate, ...]
    lease: float
    result_ttl: float


class Taken(NamedTuple):
    handle: str
    key: str
    message: bytes
    progress: format.Progress
    starts_at: float
    priority: float
    ready_at: float


@dataclass(slots=True)
class Haul:
    jobs: list[Taken] = field(default_factory=list)
    expired: int = 0
    look_again_at: float = inf
    closed_until: float = -inf  # by the lane's rate


async def claim(tx: Transaction, rules: LaneRules, count: int, token: int) -> Haul:
    return await _Claiming(tx, rules, count).take(token)


class _Claiming:
    def __init__(self, tx: Transaction, rules: LaneRules, count: int) -> None:
        self._tx = tx
        self._rules = rules
        self._count = count
        self._haul = Haul()
        self._lines = {"": Line("")}
        self._pace: RateState | None = None

    async def take(self, token: int) -> Haul:
        tx, rules, haul = self._tx, self._rules, self._haul
        ((now, is_paused, due_at, wakes_at, has_keys),) = await tx.rows(_LOOK, lane=rules.lane)
        if is_paused:
            return haul
        has_keys = await self._wake(now, due_at, wakes_at) or bool(has_keys)
        if is_locked := has_keys or bool(rules.rates):
            await tx.lock(f"lane {format.token(rules.app)} {rules.lane}")
            await self._read_keys()
        keyless = await tx.rows(_KEYLESS_HEADS, lane=rules.lane, count=self._count)
        self._lines[""].heads += map(Head._make, keyless)
        if is_locked:
            ((now,),) = await tx.rows("SELECT :now")
        turns = Turns(now, self._pace, lambda line, count: self._read_heads([line], count))
        await turns.pick(self._lines.values(), self._count)
        haul.closed_until = turns.lane_opens_at - LOOKAHEAD / 2
        if turns.starts:
            rows = await tx.rows(_TAKE, handles=list(turns.starts), token=token, lease=rules.lease)
            found = {row[0]: row for row in rows}  # any other was cancelled just now
            for handle, (at, key) in turns.starts.items():
                if (row := found.get(handle)) is not None:
                    progress = progress_of(row[2], row[3])
                    haul.jobs.append(Taken(handle, key, row[1], progress, at, row[4], row[5]))
        if turns.expired:
            await self._expire(turns.expired)
        if len(haul.jobs) < len(turns.starts) or turns.expired or haul.closed_until > -inf:
            haul.look_again_at = -inf
        if is_locked:
            await self._save_keys(now)
        return haul

    async def _wake(self, now: float, due_at: float | None, wakes_at: float | None) -> bool:
        """Make ready the delayed jobs that are due. True if that or a rate wakes any key."""
        tx, lane, has_keys = self._tx, self._rules.lane, False
        if due_at is not None:
            self._look_again_at(due_at)
            if due_at <= now:
                due = [handle for (handle,) in await tx.rows(_DUE, lane=lane)]
                await follow_up(tx, changed := await tx.rows(_MAKE_READY, handles=due))
                has_keys = any(row[2] for row in changed)
        if wakes_at is not None:
            self._look_again_at(wakes_at - LOOKAHEAD / 2)
            has_keys = has_keys or wakes_at <= now + LOOKAHEAD
        return has_keys

    async def _read_keys(self) -> None:
        tx, rules, lane = self._tx, self._rules, self._rules.lane
        names = await self._take_stirs()
        names |= {key for (key,) in await tx.rows(_FRONT, lane=lane, count=self._count + 1)}
        stored = {row[0]: row for row in await tx.rows(_KEYS, lane=lane, keys=["", *names])}
        _, self._lines[""].turn, pace = stored.get("", (None,) * 3)
        self._pace = RateState(rules.rates, pace) if rules.rates else None
        if not names:
            return
        running = {}
        if rules.key_limit is not None:
            running = {row[0]: row[1] for row in await tx.rows(_RUNNING, lane=lane, keys=[*names])}
        for key in names:
            _, turn, pace = stored.get(key, (None,) * 3)
            free = (rules.key_limit or inf) - running.get(key, 0)
            key_pace = RateState(rules.key_rates, pace) if rules.key_rates else None
            self._lines[key] = Line(key, key_pace, free, turn)
        share = min(ceil(self._count / len(names)), rules.key_limit or self._count)
        await self._read_heads([self._lines[key] for key in names], share + 1)

    async def _take_stirs(self) -> set[str]:
        """They go before their keys' jobs are read, so no change can slip between the two."""
        tx, lane = self._tx, self._rules.lane
        names: set[str] = set()
        while len(names) < AT_ONCE:
            if sample := await tx.rows(_STIRRED, lane=lane):
                await tx.rows(_UNSTIR, lane=lane, keys=[key for key, _ in sample])
                names |= {key for key, _ in sample}
            if sum(count for _, count in sample) < AT_ONCE:
                return names
        self._look_again_at(-inf)
        return names

    async def _read_heads(self, lines: Collection[Line], count: int) -> None:
        """Of lines that have been read equally far."""
        heads: dict[str, list[Head]] = {line.key: [] for line in lines}
        for key, *head in await self._tx.rows(
            _HEADS[self._tx.dialect],
            lane=self._rules.lane,
            keys=[(key,) for key in heads],
            count=count,
            read=next(iter(lines)).read,
        ):
            heads[key].append(Head._make(head))
        for line in lines:
            line.heads += sorted(heads[line.key])
            line.read += count
            line.has_more = len(heads[line.key]) == count

    async def _save_keys(self, now: float) -> None:
        rows, idle = [], []
        for key, line in self._lines.items():
            pace, priority, wakes_at = line.pace if key else self._pace, None, None
            if not key:
                if not self._haul.jobs:
                    continue
            elif not line.heads:
                if pace is None or pace.rested_at() <= now:
                    idle.append(key)
                    continue
                wakes_at = pace.rested_at() + LOOKAHEAD
            elif (opens_at := line.opens_at()) <= now + LOOKAHEAD:
                priority = -line.heads[0].rank
                self._look_again_at(-inf)
            elif opens_at < inf:
                wakes_at = opens_at
            if wakes_at is not None:
                self._look_again_at(wakes_at - LOOKAHEAD / 2)
            rows.append((key, priority, line.turn or now, wakes_at, pace.encode() if pace else ""))
        if len(self._lines) > self._count:  # more keys may stand behind those that were read
            self._look_again_at(-inf)
        if rows:
            await self._tx.rows(_SAVE_KEYS, lane=self._rules.lane, keys=rows)
        if idle:
            await self._tx.rows(_FORGET_KEYS, lane=self._rules.lane, keys=idle)

    async def _expire(self, handles: list[str]) -> None:
        tasks = await self._tx.rows(_TASKS, handles=handles)
        results = [(handle, endings.too_late(task, format.Progress(1))) for handle, task in tasks]
        self._haul.expired = await end(self._tx, results, self._rules.result_ttl, False)

    def _look_again_at(self, when: float) -> None:
        self._haul.look_again_at = min(self._haul.look_again_at, when)
