"""Starts or fails the jobs that have `after`.

A link is stirred when it is made, and when the job that it needs ends. That job tells its links
only if it is marked as needed, and it is marked under its row's lock. So either the mark comes
first and its end stirs the link again, or its end comes first and is seen here.
"""

from typing import Final

from asyncpool.distributed import endings
from asyncpool.distributed._store.sql.changes import CHANGED, IN_APP, end, follow_up
from asyncpool.distributed._store.sql.database import Transaction

AT_ONCE: Final = 1000

_STIRRED: Final = """
SELECT id, job, needs FROM asyncpool_links WHERE app = :app AND is_stirred LIMIT :n
"""
_JOBS: Final = f"""
SELECT id, outcome, coalesce(name, id), task FROM asyncpool_jobs
WHERE id IN {{handles}} AND {IN_APP}
"""
_MARK: Final = f"UPDATE asyncpool_jobs SET is_needed = true WHERE id IN {{handles}} AND {IN_APP}"
_SEEN: Final = f"""
UPDATE asyncpool_links SET is_stirred = false, is_met = :is_met WHERE id IN {{links}} AND {IN_APP}
"""
_UNBLOCK: Final = f"""
UPDATE asyncpool_jobs SET
    state = CASE WHEN ready_at > :now THEN 'delayed' ELSE 'ready' END,
    ready_at = CASE WHEN ready_at > :now THEN ready_at ELSE :now END
WHERE id IN {{handles}} AND {IN_APP} AND state || '' = 'blocked'
    AND (SELECT 1 FROM asyncpool_links
        WHERE job = asyncpool_jobs.id AND is_met = false AND {IN_APP} LIMIT 1) IS NULL
{CHANGED}
"""
_WORDS: Final = {"failed": "failed", "cancelled": "was cancelled", "expired": "expired"}


async def any_stirred(tx: Transaction) -> bool:
    return bool(await tx.rows(_STIRRED, n=1))


async def resolve(tx: Transaction, app: str, ttl: float) -> bool:
    """False if it got nowhere. A failed job keeps its links, to wait again if it is retried."""
    await tx.lock(f"links {app}")
    links = await tx.rows(_STIRRED, n=AT_ONCE)
    jobs = {row[0]: row for row in await tx.rows(_JOBS, handles=[h for x in links for h in x[1:]])}
    needed = list({needs for _, _, needs in links})
    locked = {row[0]: row[1] for row in await tx.rows(_JOBS + "{skip locked}", handles=needed)}
    await tx.rows(_MARK, handles=[handle for handle in locked if locked[handle] is None])
    met, seen, failures = {}, [], {}
    for link, job, needs in links:
        if needs in jobs and needs not in locked:
            continue  # it is being changed, and the link stays stirred
        if (outcome := locked.get(needs, "gone")) == "succeeded":
            met[link] = job
            continue
        seen.append(link)
        if outcome is not None and job in jobs:
            name = jobs[needs][2] if needs in jobs else needs
            why = f"it needs job {name!r}, which {_WORDS.get(outcome, 'is no longer kept')}"
            failures[job] = endings.dependency_failed(jobs[job][3], why)
    await tx.rows(_SEEN, links=list(met), is_met=True)
    await tx.rows(_SEEN, links=seen, is_met=False)
    await follow_up(tx, await tx.rows(_UNBLOCK, handles=list(set(met.values()))))
    await end(tx, failures.items(), ttl, even_if_running=False)
    return bool(met or seen)
