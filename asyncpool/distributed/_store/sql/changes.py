"""The ways that a job leaves a worker or ends, and what must follow any change of its state.

Every batch is sorted by handle, so that two transactions cannot each hold what the other needs.
"""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any, Final, NamedTuple

import msgspec

from asyncpool.distributed import format
from asyncpool.distributed._store.sql.database import CALLED_OFF, ENDED, LINKS, WORK, Transaction

# `|| ''` keeps a planner from an index that begins with the app, and would scan all its jobs.
IN_APP: Final = "app || '' = :app"
IS_HELD: Final = f"id = handle AND {IN_APP} AND state || '' = 'running' AND claim = token"
IS_KEPT: Final = f"""(
    coalesce(keep_until > :now, true) OR
    (SELECT 1 FROM asyncpool_links WHERE needs = asyncpool_jobs.id AND {IN_APP} LIMIT 1) IS NOT NULL
)"""
CHANGED: Final = "RETURNING id, lane, key, state, outcome, is_needed, has_links"

_LET_GO: Final = f"""
UPDATE asyncpool_jobs SET
    state = CASE
        WHEN coalesce(outcome, new_outcome) IS NOT NULL THEN 'ended'
        WHEN wait > 0 THEN 'delayed'
        ELSE 'ready' END,
    ready_at = CASE WHEN wait > 0 THEN :now + wait ELSE ready_at END,
    losses = losses + lost,
    progress = coalesce(new_progress, progress),
    outcome = coalesce(outcome, new_outcome),
    result = coalesce(result, new_result),
    ended_at = CASE WHEN coalesce(outcome, new_outcome) IS NOT NULL THEN :now END,
    keep_until = CASE WHEN coalesce(outcome, new_outcome) <> 'failed' THEN :now + :ttl END,
    message = CASE WHEN coalesce(outcome, new_outcome) <> 'failed' THEN NULL ELSE message END
FROM {{departures: handle text, token bigint, new_outcome text, new_result bytea,
    new_progress bytea, wait float8, lost integer}}
WHERE {IS_HELD} {CHANGED}
"""
# `handles` says nothing new, but without it a table that has no statistics yet is scanned.
_END: Final = f"""
UPDATE asyncpool_jobs SET
    state = CASE WHEN state = 'running' THEN state ELSE 'ended' END,
    outcome = new_outcome,
    result = new_result,
    ended_at = :now,
    keep_until = CASE WHEN state <> 'running' AND new_outcome <> 'failed' THEN :now + :ttl END,
    message = CASE WHEN new_outcome = 'failed' THEN message END
FROM {{endings: handle text, new_outcome text, new_result bytea}}
WHERE id = handle AND id IN {{handles}} AND {IN_APP} AND outcome IS NULL
    AND (:even_if_running OR state <> 'running' OR lease_until < :now)
{CHANGED}
"""
_STIR_KEYS: Final = """
INSERT INTO asyncpool_stirs (app, lane, key)
SELECT :app, lane, key FROM {keys: lane text, key text} WHERE true ON CONFLICT DO NOTHING
"""
_STIR_LINKS: Final = f"""
UPDATE asyncpool_links SET is_stirred = true WHERE needs IN {{handles}} AND {IN_APP}
"""
UNLINK: Final = f"DELETE FROM asyncpool_links WHERE job IN {{handles}} AND {IN_APP}"


class Departure(NamedTuple):
    """A claim's end. With no outcome, the job runs again after `wait`."""

    handle: str
    token: int
    outcome: format.Outcome | None = None
    result: bytes | None = None
    progress: bytes | None = None
    wait: float = 0
    lost: int = 0


async def let_go(tx: Transaction, departures: Sequence[Departure], ttl: float) -> None:
    """Only the holder of a job's present claim can, and only once."""
    in_order = sorted(departures, key=itemgetter(0))
    await follow_up(tx, await tx.rows(_LET_GO, departures=in_order, ttl=ttl))


async def end(
    tx: Transaction, results: Iterable[tuple[str, format.Result]], ttl: float, even_if_running: bool
) -> int:
    """Returns how many had no result yet. A running job keeps its key's place until let go."""
    endings = [(job, format.outcome_of(each), msgspec.json.encode(each)) for job, each in results]
    endings.sort()
    handles = [ending[0] for ending in endings]
    changed = await tx.rows(
        _END, endings=endings, handles=handles, ttl=ttl, even_if_running=even_if_running
    )
    await follow_up(tx, changed)
    return len(changed)


async def follow_up(tx: Transaction, changed: Sequence[Any]) -> None:
    """For rows of `CHANGED`. It takes no lock that a worker needs, so any transaction may."""
    keys, lanes, ended, needed, unlinked = set(), set(), [], [], []
    for handle, lane, key, state, outcome, is_needed, has_links in changed:
        if key:
            keys.add((lane, key))
        if key or outcome is None:
            lanes.add(lane)
        if outcome is not None:
            ended.append(handle)
            if is_needed:
                needed.append(handle)
            if has_links and outcome != "failed":
                unlinked.append(handle)
            if state == "running":
                tx.announce(CALLED_OFF)
    if keys:
        await tx.rows(_STIR_KEYS, keys=list(keys))
    if unlinked:
        await tx.rows(UNLINK, handles=unlinked)
    if needed:
        await tx.rows(_STIR_LINKS, handles=needed)
        tx.announce(LINKS)
    tx.announce(WORK, map(format.token, lanes))
    tx.announce(ENDED, ended)
