"""Which job a submit has led to, when it has an `id` or `unique`.

The insert skips a job whose id or value is taken, and these statements follow it in its
transaction. Each value has at most one job that is `held` and one that is `pending`:

- A job with `unique` alone is held until it ends.
- One with `debounce` is pending until it is claimed, and meanwhile takes each submit's arguments.
  It does not become ready while its value has another job, or a slot. A debounced job that ends
  leaves such a slot, in no lane, which its worker frees once its task and threads are over.
"""

from collections.abc import Sequence
from math import inf
from typing import Final

from asyncpool.distributed import format
from asyncpool.distributed._store.interface import NewJob
from asyncpool.distributed._store.sql.database import Database, Rows, Step, step
from asyncpool.distributed._store.sql.history import IS_KEPT

LONGEST_DEBOUNCE: Final = 10  # times its own length, from the first submit
MOST_TRIES: Final = 10  # each fails only if a job that the insert met has moved on since

_END: Final = f"substr(message, length(message) - {format.NONCE_ROOM})"
_BY_ID: Final = f"""
SELECT id, NULL, {_END} FROM asyncpool_jobs WHERE id {{0}} AND app = :app
UNION ALL SELECT id, outcome, {_END} FROM asyncpool_history AS h
WHERE id {{0}} AND app = :app AND {IS_KEPT}
"""
_OTHERS: Final = "unique_key = :value AND app = :app AND id <> :handle"
_HAS_EXPIRED: Final = """
coalesce(gives_up_at <= :now, false) AND worker IS NULL AND progress IS NULL AND crashes = 0
"""
_BY_VALUE: Final = f"""
SELECT id, name FROM asyncpool_jobs WHERE {_OTHERS} AND NOT ({_HAS_EXPIRED})
ORDER BY unique_key LIMIT 1
"""
_FREE: Final = f"""
UPDATE asyncpool_jobs SET unique_key = NULL, unique_state = NULL
WHERE {_OTHERS} AND {_HAS_EXPIRED} RETURNING id
"""
_PENDING: Final = f"{_OTHERS} AND unique_state = 'pending'"


def finding(jobs: Sequence[NewJob], debouncing: type[Database] | None = None) -> list[Step]:
    """Pass their rows to `note_found`. They write only if given `debouncing`."""
    if not (handles := [job.handle for job in jobs if job.name or job.unique]):
        return []
    by_id = step(_BY_ID.format("IN (:handles)"), handles=handles)
    if len(handles) == 1:  # a caller's connection takes no list
        by_id = step(_BY_ID.format("= :handle"), handle=handles[0])
    return [by_id, *(_by_value(job, debouncing) for job in jobs if job.unique)]


def freeing(jobs: Sequence[NewJob]) -> list[Step]:
    """Take their values from jobs that will never start, but have yet to be ended."""
    return [step(_FREE, value=job.unique, handle=job.handle) for job in jobs if job.unique]


def note_found(jobs: Sequence[NewJob], answers: Sequence[Rows]) -> list[NewJob]:
    """Point each duplicate at the job that stands for it. Returns those that have none."""
    if not answers:
        return []
    by_id, by_value, lost = {row[0]: row[1:] for row in answers[0]}, iter(answers[1:]), []
    for job in jobs:
        others = next(by_value) if job.unique else []
        if job.handle in by_id:
            outcome, end = by_id[job.handle]
            job.is_new = job.name is None or (end is not None and job.data.endswith(end))
            job.found_as = None if job.is_new else outcome
        elif others:
            ((job.handle, name),), job.is_new = others, False
            job.name = name if name and format.handle_of(name) == job.handle else None
        elif job.unique:
            lost.append(job)
        elif job.name is not None:  # its job ended after the snapshot of a caller's transaction
            job.is_new = False
    return lost


def is_found(job: NewJob, answers: Sequence[Rows]) -> bool:
    """`note_found`, for a job that has not been inserted."""
    return any(answers) and not note_found([job], answers)


def _by_value(job: NewJob, debouncing: type[Database] | None) -> Step:
    which = {"value": job.unique, "handle": job.handle}
    if job.debounce is None:
        return Step(_BY_VALUE, which)
    if debouncing is None:
        return Step(f"SELECT id, name FROM asyncpool_jobs WHERE {_PENDING}", which)
    return step(
        debouncing.debounce,
        **which,
        debounce=float(job.debounce),
        longest=float(LONGEST_DEBOUNCE * job.debounce),
        task=job.task,
        message=job.data,
        cost=float(job.cost),
        gives_up_at=None if job.gives_up_at == inf else job.gives_up_at,
    )
