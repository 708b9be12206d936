"""What an operator sees and does: the counts, the workers, pauses and purges."""

from collections import defaultdict
from functools import partial
from typing import Final

import msgspec

from asyncpool.distributed import endings, format
from asyncpool.distributed._store.interface import LaneCounts, QueueCounts
from asyncpool.distributed._store.sql.changes import end
from asyncpool.distributed._store.sql.database import WORK, Database, Transaction
from asyncpool.distributed._store.sql.records import IS_LISTED, progress_of

PURGED_AT_ONCE: Final = 500
_IS_LAPSED: Final = "state = 'running' AND lease_until < :now AND outcome IS NULL"
# In the order in which jobs move, and so that none fails for needing one that went before it.
_WAITING: Final = ("state = 'blocked'", "state = 'delayed'", _IS_LAPSED, "state = 'ready'")

_COUNTS: Final = " UNION ALL ".join(
    f"SELECT lane, '{kind}', count(*), :now - {'min(ready_at)' if kind == 'ready' else ':now'}"
    f" FROM asyncpool_jobs WHERE app = :app AND {which} GROUP BY lane"
    for kind, which in [
        ("ready", "state = 'ready'"),
        ("ready", "state = 'delayed' AND ready_at <= :now"),
        ("ready", _IS_LAPSED),
        ("delayed", "state = 'delayed' AND ready_at > :now"),
        ("delayed", "state = 'blocked'"),
        ("running", "state = 'running' AND lease_until >= :now"),
        ("failed", IS_LISTED),
    ]
)
_PAUSED: Final = "SELECT lane FROM asyncpool_pauses WHERE app = :app"
_PAUSE: Final = "INSERT INTO asyncpool_pauses VALUES (:app, :lane) ON CONFLICT DO NOTHING"
_RESUME: Final = "DELETE FROM asyncpool_pauses WHERE app = :app AND lane = :lane"
_OUTLOOK: Final = f"""
SELECT EXISTS (SELECT 1 FROM asyncpool_links WHERE app = :app AND is_stirred)
    OR EXISTS (SELECT 1 FROM asyncpool_jobs
        WHERE app = :app AND state = 'ready' AND lane NOT IN ({_PAUSED}))
    OR EXISTS (SELECT 1 FROM asyncpool_jobs
        WHERE app = :app AND state = 'delayed' AND lane NOT IN ({_PAUSED})
            AND ready_at <= :now + :within),
    EXISTS (SELECT 1 FROM asyncpool_jobs WHERE app = :app AND state = 'running')
"""
_WORKERS: Final = "SELECT presence FROM asyncpool_workers WHERE app = :app AND alive_until > :now"
_ATTEND: Final = """
INSERT INTO asyncpool_workers VALUES (:app, :worker, :presence, :now + :lasts)
ON CONFLICT (app, id) DO UPDATE SET alive_until = excluded.alive_until
"""
_LEAVE: Final = "DELETE FROM asyncpool_workers WHERE app = :app AND id = :worker"
_FORGET_THE_DEAD: Final = """
DELETE FROM asyncpool_workers WHERE app = :app AND id IN
    (SELECT id FROM asyncpool_workers WHERE app = :app AND alive_until < :now {skip locked})
"""
_IN_LANE: Final = "FROM asyncpool_jobs WHERE app = :app AND lane = :lane"
_NEWEST: Final = " UNION ALL ".join(f"SELECT max(seq) {_IN_LANE} AND {x}" for x in _WAITING)


async def census(tx: Transaction) -> QueueCounts:
    lanes: dict[str, LaneCounts] = defaultdict(LaneCounts)
    for lane, kind, count, wait in await tx.rows(_COUNTS):
        setattr(lanes[lane], kind, getattr(lanes[lane], kind) + count)
        lanes[lane].oldest_wait = max(lanes[lane].oldest_wait, wait)
    for (lane,) in await tx.rows(_PAUSED):
        lanes[lane].paused = True
    workers = [msgspec.json.decode(row[0], type=format.Presence) for row in await tx.rows(_WORKERS)]
    return QueueCounts(dict(sorted(lanes.items())), workers)


async def outlook(tx: Transaction, within: float) -> tuple[bool, bool]:
    ((is_due, is_running),) = await tx.rows(_OUTLOOK, within=within)
    return bool(is_due), bool(is_running)


async def attend(tx: Transaction, worker_id: str, worker: format.Presence, lasts: float) -> None:
    await tx.rows(_ATTEND, worker=worker_id, presence=msgspec.json.encode(worker), lasts=lasts)
    await tx.rows(_FORGET_THE_DEAD)


async def leave(tx: Transaction, worker_id: str) -> None:
    await tx.rows(_LEAVE, worker=worker_id)


async def set_paused(tx: Transaction, lane: str, is_paused: bool) -> None:
    await tx.rows(_PAUSE if is_paused else _RESUME, lane=lane)
    tx.announce(WORK, [format.token(lane)])


async def purge(database: Database, lane: str, ttl: float) -> int:
    """A batch to a transaction, so that workers and submitters get their turns."""
    rows = await database.read(lambda tx: tx.rows(_NEWEST, lane=lane))
    newest, total = max(seq or 0 for (seq,) in rows), 0
    for which in _WAITING:
        batch = partial(_purge_some, lane=lane, which=which, newest=newest, ttl=ttl)
        while (count := await database.write(batch)) is not None:
            total += count
    return total


async def _purge_some(
    tx: Transaction, lane: str, which: str, newest: int, ttl: float
) -> int | None:
    """None if there are none left. `+ 0` keeps a planner to the index of that state."""
    rows = await tx.rows(
        f"SELECT id, task, progress {_IN_LANE} AND {which} AND seq + 0 <= :newest"
        f" LIMIT {PURGED_AT_ONCE}",
        lane=lane,
        newest=newest,
    )
    results = [(job, endings.purged(task, progress_of(note, 0))) for job, task, note in rows]
    return await end(tx, results, ttl, even_if_running=False) if rows else None
