"""Puts jobs into the table, and takes old results out."""

from collections.abc import Sequence
from math import inf
from typing import Any, Final

from asyncpool.distributed._store.interface import NewJob
from asyncpool.distributed._store.sql.changes import CHANGED, IN_APP, IS_KEPT, UNLINK, follow_up
from asyncpool.distributed._store.sql.database import LINKS, Transaction

DELETED_AT_ONCE: Final = 1000

_INSERT: Final = f"""
INSERT INTO asyncpool_jobs (id, app, lane, task, name, parent, key, state, has_links, priority,
    own_priority, cost, ready_at, gives_up_at, message)
SELECT id, :app, lane, task, name, parent, key, state, state = 'blocked', priority, priority, cost,
    coalesce(due_at, :now + nudge), gives_up_at, message
FROM {{jobs: id text, nudge float8, lane text, task text, name text, parent text, key text,
    state text, priority float8, cost float8, due_at float8, gives_up_at float8, message bytea}}
WHERE true ON CONFLICT DO NOTHING {CHANGED}
"""
_LINK: Final = """
INSERT INTO asyncpool_links (id, job, needs, app, is_stirred)
SELECT job || needs, job, needs, :app, true FROM {links: job text, needs text}
"""
_KEPT: Final = f"""
SELECT id FROM asyncpool_jobs
WHERE id IN {{handles}} AND {IN_APP} AND {IS_KEPT}
"""
_HELD: Final = """
SELECT (SELECT count(*) FROM asyncpool_jobs WHERE app = :app AND lane = :lane AND state = 'ready')
    + (SELECT count(*) FROM asyncpool_jobs WHERE app = :app AND lane = :lane AND state = 'running')
"""
_OLD: Final = f"""
SELECT id FROM asyncpool_jobs WHERE app = :app AND keep_until <= :now
LIMIT {DELETED_AT_ONCE} {{skip locked}}
"""
_DELETE: Final = f"""
DELETE FROM asyncpool_jobs WHERE id IN {{handles}} AND {IN_APP} AND NOT {IS_KEPT}
RETURNING id, has_links
"""
_KEEP_LONGER: Final = f"""
UPDATE asyncpool_jobs SET keep_until = :now + :ttl WHERE id IN {{handles}} AND {IN_APP}
"""


async def insert(tx: Transaction, jobs: Sequence[NewJob]) -> None:
    """A job whose handle is there already is left out, so this is safe to repeat."""
    if named := [job.handle for job in jobs if job.name is not None]:
        await _delete_if_old(tx, named)
    if named and tx.dialect == "postgres":
        # In one order, or two batches would deadlock. The nudge keeps them first in, first out.
        rows = sorted(_row(job, number * 1e-6) for number, job in enumerate(jobs))
    else:
        rows = [_row(job, 0) for job in jobs]
    added = await tx.rows(_INSERT, jobs=rows)
    await follow_up(tx, added)
    if blocked := {row[0] for row in added if row[3] == "blocked"}:
        first = {job.handle: job for job in reversed(jobs)}
        links = [(handle, needs) for handle in blocked for needs in first[handle].after]
        await tx.rows(_LINK, links=links)
        tx.announce(LINKS)


def _row(job: NewJob, nudge: float) -> tuple[Any, ...]:
    return (
        job.handle,
        nudge,
        job.lane,
        job.task,
        job.name and job.name.replace("\0", "\\x00"),
        job.parent,
        job.key,
        "blocked" if job.after else "ready" if job.not_before is None else "delayed",
        job.priority,
        job.cost,
        job.not_before and min(job.not_before, job.gives_up_at),  # so that a worker ends it then
        None if job.gives_up_at == inf else job.gives_up_at,
        job.data,
    )


async def kept_among(tx: Transaction, handles: Sequence[str]) -> set[str]:
    return {handle for (handle,) in await tx.rows(_KEPT, handles=handles)}


async def places_taken(tx: Transaction, lane: str) -> int:
    """Of the lane's `queue_size`."""
    return int((await tx.rows(_HELD, lane=lane))[0][0])


async def delete_old(tx: Transaction, ttl: float) -> bool:
    """True if there may be more."""
    old = [handle for (handle,) in await tx.rows(_OLD)]
    if old and await _delete_if_old(tx, old) < len(old):
        await tx.rows(_KEEP_LONGER, handles=old, ttl=ttl)  # those that other jobs still need
    return len(old) == DELETED_AT_ONCE


async def _delete_if_old(tx: Transaction, handles: Sequence[str]) -> int:
    deleted = await tx.rows(_DELETE, handles=handles)
    if linked := [handle for handle, has_links in deleted if has_links]:
        await tx.rows(UNLINK, handles=linked)
    return len(deleted)
