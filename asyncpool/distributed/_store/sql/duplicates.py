"""Which job a submit has led to, when it has an `id` or `unique`.

The insert skips a job whose id or value is taken, and these statements follow it in its
transaction. Each value has at most one job that is `held` and one that is `pending`:

- A job with `unique` alone is held until it ends.
- One with `debounce` is pending until it is claimed, and meanwhile takes each submit's arguments.
  It does not become ready while its value has another job.
"""

from collections.abc import Sequence
from math import inf
from typing import Final

from asyncpool.distributed import format
from asyncpool.distributed._store.interface import NewJob
from asyncpool.distributed._store.sql.database import Rows, Step, step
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
_BY_VALUE: Final = (
    f"SELECT id, name FROM asyncpool_jobs WHERE {_OTHERS} ORDER BY unique_key LIMIT 1"
)
_PENDING: Final = f"{_OTHERS} AND unique_state = 'pending'"
_SECONDS: Final = "CAST(:debounce AS float8)"
_LATEST: Final = f"submitted_at + {LONGEST_DEBOUNCE} * {_SECONDS}"
_DUE: Final = f"CASE WHEN {_LATEST} < :now + {_SECONDS} THEN {_LATEST} ELSE :now + {_SECONDS} END"
_DEBOUNCE: Final = f"""
UPDATE asyncpool_jobs SET task = :task, message = :message, cost = :cost, progress = NULL,
    gives_up_at = :gives_up_at, queued_at = {_DUE}, ready_at = {_DUE},
    state = CASE WHEN {_DUE} > :now THEN 'delayed' ELSE state END,
    due_at = CASE WHEN {_DUE} > :now OR state = 'delayed' THEN {_DUE} END
WHERE {_PENDING} RETURNING id, name
"""


def finding(jobs: Sequence[NewJob], only_reads: bool = False) -> list[Step]:
    """Pass their rows to `note_found`. There are none for jobs that cannot be duplicates."""
    if not (handles := [job.handle for job in jobs if job.name or job.unique]):
        return []
    by_id = step(_BY_ID.format("IN (:handles)"), handles=handles)
    if len(handles) == 1:  # a caller's connection takes no list
        by_id = step(_BY_ID.format("= :handle"), handle=handles[0])
    return [by_id, *(_by_value(job, only_reads) for job in jobs if job.unique)]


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


def _by_value(job: NewJob, only_reads: bool) -> Step:
    which = {"value": job.unique, "handle": job.handle}
    if job.debounce is None:
        return Step(_BY_VALUE, which)
    if only_reads:
        return Step(f"SELECT id, name FROM asyncpool_jobs WHERE {_PENDING}", which)
    return step(
        _DEBOUNCE,
        **which,
        debounce=float(job.debounce),
        task=job.task,
        message=job.data,
        cost=float(job.cost),
        gives_up_at=None if job.gives_up_at == inf else job.gives_up_at,
    )
