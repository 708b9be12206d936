"""Starts or fails the jobs that have `after`, a piece at a time.

A dependency is dirty when it is made, and again when the job that it needs has ended. A job's end
is noted only if it is watched, and it is marked so under its row's lock. So either the mark comes
first and its end is noted, or its end comes first and is seen here.
"""

import secrets
from typing import Final

from asyncpool.distributed import endings
from asyncpool.distributed._store.sql import jobs
from asyncpool.distributed._store.sql.database import Database, Request, Rows, step

AT_ONCE: Final = 1000

_ENDINGS: Final = f"""
SELECT seq, job FROM asyncpool_endings WHERE app = :app ORDER BY seq LIMIT {AT_ONCE}
"""
_DUE: Final = f"""
SELECT seq, job, needs, state,
    (SELECT lane FROM asyncpool_jobs WHERE id = d.job AND app = :app),
    (SELECT task FROM asyncpool_jobs WHERE id = d.job AND app = :app),
    (SELECT length(message) FROM asyncpool_jobs WHERE id = d.job AND app = :app),
    (SELECT outcome FROM asyncpool_history WHERE id = d.needs AND app = :app),
    (SELECT name FROM asyncpool_history WHERE id = d.needs AND app = :app)
FROM asyncpool_dependencies AS d WHERE app = :app AND state IN ('dirty', 'broken')
ORDER BY seq LIMIT {AT_ONCE}
"""
_WAITING: Final = f"""
SELECT seq FROM asyncpool_dependencies WHERE needs IN (:ended) AND state = 'awaited' AND app = :app
ORDER BY needs LIMIT {AT_ONCE}
"""
# A job on the list of failed jobs keeps its dependencies, to wait for them again if it is retried.
_OBSOLETE: Final = f"""
SELECT seq FROM asyncpool_dependencies AS d WHERE job IN (:ended) AND app = :app
    AND (SELECT 1 FROM asyncpool_jobs WHERE id = d.job AND app = :app) IS NULL
    AND coalesce((SELECT keep_until IS NOT NULL FROM asyncpool_history
        WHERE id = d.job AND app = :app), true)
ORDER BY job LIMIT {AT_ONCE}
"""
_FOLLOW_UP: Final = """
UPDATE asyncpool_dependencies SET state = 'dirty' WHERE seq IN (:waiting);
DELETE FROM asyncpool_dependencies WHERE seq IN (:obsolete);
DELETE FROM asyncpool_endings WHERE app = :app AND seq <= :last AND seq IN (:done)
"""
# Every other state sorts before "met", and a range is sure to be found by the index.
_CAN_START: Final = """
id IN (:jobs) AND app = :app AND state || '' = 'blocked' AND (
    SELECT 1 FROM asyncpool_dependencies
    WHERE job = j.id AND state < 'met' AND app = :app
    ORDER BY job LIMIT 1) IS NULL
"""
# One that came back to life after the first statement is not locked, and so stays dirty. So does
# one that a caller's transaction is debouncing.
_RESOLVE: Final = f"""
UPDATE asyncpool_jobs SET watched = :mark
WHERE id IN (:named) AND app = :app AND coalesce(unique_state, '') <> 'pending';

UPDATE asyncpool_jobs SET watched = :mark WHERE (id, app) IN (
    SELECT id, app FROM asyncpool_jobs
    WHERE id IN (:named) AND app = :app AND unique_state || '' = 'pending' {{}});

UPDATE asyncpool_dependencies AS d SET state = coalesce(
    (SELECT CASE watched WHEN :mark THEN 'awaited' ELSE 'dirty' END FROM asyncpool_jobs
        WHERE id = d.needs AND app = :app),
    (SELECT 'met' FROM asyncpool_history
        WHERE id = d.needs AND app = :app AND outcome = 'succeeded'),
    'broken')
WHERE seq IN (:dirty);

INSERT INTO asyncpool_dirty_keys (app, lane, key)
SELECT DISTINCT app, lane, key FROM asyncpool_jobs AS j WHERE {_CAN_START} AND key <> '';

UPDATE asyncpool_jobs AS j SET
    state = CASE WHEN due_at > :now THEN 'delayed' ELSE 'ready' END,
    queued_at = CASE WHEN due_at > :now THEN due_at ELSE :now END,
    ready_at = CASE WHEN due_at > :now THEN due_at ELSE :now END,
    due_at = CASE WHEN due_at > :now THEN due_at END
WHERE {_CAN_START}
"""
# Its job has failed, and looks at it again if it is retried.
_DEALT_WITH: Final = """
UPDATE asyncpool_dependencies SET state = 'awaited'
WHERE seq IN (:broken) AND state || '' = 'broken'
"""
_WORDS: Final = {"failed": "failed", "cancelled": "was cancelled", "expired": "expired"}


async def resolve(database: Database, ttl: float) -> None:
    """Until nothing is left to do. Any number of workers may be at it."""
    due: Rows = []
    while True:
        before = due
        ended, due = await database.run(Request(reads=[step(_ENDINGS), step(_DUE)]))
        if not ended and due in ([], before):
            return
        if ended:
            await _follow_up(database, ended)
        if dirty := [row for row in due if row[3] == "dirty"]:
            await _look_at(database, dirty)
        if broken := [row for row in due if row[3] == "broken"]:
            await _fail(database, ttl, broken)


async def _follow_up(database: Database, rows: Rows) -> None:
    handles = [handle for _, handle in rows]
    reads = [step(_WAITING, ended=handles), step(_OBSOLETE, ended=handles)]
    waiting, obsolete = ([seq for (seq,) in x] for x in await database.run(Request(reads=reads)))
    done = [seq for seq, _ in rows] if max(len(waiting), len(obsolete)) < AT_ONCE else []
    await database.write(
        _FOLLOW_UP, waiting=waiting, obsolete=obsolete, done=done, last=rows[-1][0]
    )


async def _look_at(database: Database, rows: Rows) -> None:
    seqs, blocked, needed, _, lanes, *_ = map(list, zip(*rows, strict=True))
    named, mark = [*{*blocked, *needed}], secrets.randbits(52)
    resolving = step(
        _RESOLVE.format(database.skip_locked),
        named=named,
        mark=mark,
        dirty=seqs,
        jobs=[*{*blocked}],
    )
    await database.run(Request([resolving], notify=jobs.work_in(filter(None, {*lanes}))))


async def _fail(database: Database, ttl: float, rows: Rows) -> None:
    results, rows = [], jobs.movable(rows, size_at=6)
    for _, job, needs, _, _, task, _, outcome, name in rows:
        if task is not None:
            why = (
                f"it needs job {name or needs!r}, which {_WORDS.get(outcome, 'is no longer kept')}"
            )
            results.append((job, jobs.NOT_CLAIMED, endings.dependency_failed(task, why)))
    await jobs.end(database, ttl, results)
    await database.write(_DEALT_WITH, broken=[row[0] for row in rows])
