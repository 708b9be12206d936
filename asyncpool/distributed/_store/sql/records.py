"""Reads what is stored: one job, the failed jobs, and the ticks of schedules."""

from collections.abc import Sequence
from typing import Final

import msgspec

from asyncpool.distributed import format
from asyncpool.distributed._store.interface import Failure, Located, Unfinished
from asyncpool.distributed._store.sql.changes import CHANGED, IN_APP, IS_KEPT, follow_up
from asyncpool.distributed._store.sql.database import LINKS, Transaction

FAILURES_AT_ONCE: Final = 100
IS_LISTED: Final = "state = 'ended' AND keep_until IS NULL"
_IS_THIS_FAILURE: Final = (
    f"id = :handle AND {IN_APP} AND state || '' = 'ended' AND keep_until IS NULL"
)

_RESULTS: Final = f"""
SELECT id, result FROM asyncpool_jobs WHERE id IN {{handles}} AND {IN_APP} AND {IS_KEPT}
"""
_LOOK_UP: Final = f"""
SELECT id, result, CASE WHEN result IS NULL THEN message END, progress, losses,
    state = 'running' AND lease_until >= :now
FROM asyncpool_jobs WHERE id IN {{handles}} AND {IN_APP} AND {IS_KEPT}
"""
_LOCATE: Final = f"SELECT lane, message FROM asyncpool_jobs WHERE id = :handle AND {IN_APP}"
# A name cannot hold a zero byte, so then only the message has the job's id.
_FAILURES: Final = f"""
SELECT lane, ended_at, id, coalesce(name, id), result, CASE WHEN name LIKE '%x00%' THEN message END
FROM asyncpool_jobs
WHERE app = :app AND {IS_LISTED} AND (lane, ended_at, id) > (:lane, :ended_at, :handle)
ORDER BY lane, ended_at, id LIMIT {FAILURES_AT_ONCE}
"""
_FAILURE: Final = f"SELECT lane, message FROM asyncpool_jobs WHERE {_IS_THIS_FAILURE}"
_STIR_OWN_LINKS: Final = f"""
UPDATE asyncpool_links SET is_stirred = true WHERE job = :handle AND {IN_APP} RETURNING job
"""
_RETRY: Final = f"""
UPDATE asyncpool_jobs SET state = :state, message = :message, ready_at = :now, gives_up_at = NULL,
    losses = 0, progress = NULL, outcome = NULL, result = NULL, ended_at = NULL
WHERE {_IS_THIS_FAILURE} {CHANGED}
"""
_DISCARD: Final = f"""
UPDATE asyncpool_jobs SET keep_until = ended_at + :ttl, message = NULL
WHERE {_IS_THIS_FAILURE} RETURNING id
"""
_TICK: Final = """
INSERT INTO asyncpool_ticks (app, schedule, tick) VALUES (:app, :schedule, :tick)
ON CONFLICT (app, schedule) DO UPDATE SET tick = CASE
    WHEN :advance AND excluded.tick > asyncpool_ticks.tick THEN excluded.tick
    ELSE asyncpool_ticks.tick END
RETURNING tick
"""


def progress_of(stored: bytes | None, losses: int) -> format.Progress:
    """The first lease that runs out is no strike, as on NATS, which cannot count it."""
    progress = msgspec.json.decode(stored, type=format.Progress) if stored else format.Progress(1)
    progress.strikes = max(losses - 1, 0)
    return progress


async def results(tx: Transaction, handles: Sequence[str]) -> dict[str, bytes | None]:
    """None for a job that has not ended. One that does not exist is left out."""
    return dict(await tx.rows(_RESULTS, handles=handles))


async def look_up(tx: Transaction, handles: Sequence[str]) -> list[bytes | Unfinished | None]:
    found = {
        handle: result or Unfinished(message, progress_of(progress, losses), bool(is_running))
        for handle, result, message, progress, losses, is_running in await tx.rows(
            _LOOK_UP, handles=handles
        )
    }
    return [found.get(handle) for handle in handles]


async def locate(tx: Transaction, handle: str) -> Located | None:
    return next(map(Located._make, await tx.rows(_LOCATE, handle=handle)), None)


async def failures(
    tx: Transaction, after: tuple[str, float, str]
) -> dict[tuple[str, float, str], Failure]:
    """One page, each job under the `after` for the page that would follow it."""
    page = {}
    rows = await tx.rows(_FAILURES, lane=after[0], ended_at=after[1], handle=after[2])
    for lane, ended_at, handle, name, stored, message in rows:
        job_id = (message and format.envelope_of(message).id) or name
        result = format.decode_result(stored)
        assert result.error is not None
        page[lane, ended_at, handle] = Failure(job_id, lane, result.task, result.error, ended_at)
    return page


async def failure(tx: Transaction, handle: str) -> tuple[str, bytes] | None:
    """Its lane and its message."""
    rows = await tx.rows(_FAILURE, handle=handle)
    return (rows[0][0], rows[0][1]) if rows else None


async def retry(tx: Transaction, handle: str, message: bytes) -> bool:
    if is_blocked := await tx.rows(_STIR_OWN_LINKS, handle=handle):
        tx.announce(LINKS)
    state = "blocked" if is_blocked else "ready"
    changed = await tx.rows(_RETRY, handle=handle, state=state, message=message)
    await follow_up(tx, changed)
    return bool(changed)


async def discard(tx: Transaction, handle: str, ttl: float) -> bool:
    return bool(await tx.rows(_DISCARD, handle=handle, ttl=ttl))


async def tick(tx: Transaction, schedule: str, at: float, advance: bool) -> float:
    return float((await tx.rows(_TICK, schedule=schedule, tick=at, advance=advance))[0][0])
