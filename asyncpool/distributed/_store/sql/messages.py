"""Sends messages to jobs, and wakes the jobs that wait for them.

A send only adds a row, so a caller's open transaction holds no lock that a worker needs. The row
is new until some worker has seen it, and has woken its job if that was waiting for it. A run that
begins later finds the message by itself. One that was under way looks again as it is handed back,
under the job's lock, and makes the row new once more.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Final, NamedTuple

from asyncpool.distributed import format
from asyncpool.distributed._store.interface import Completion
from asyncpool.distributed._store.sql.database import (
    Database,
    Dialect,
    Request,
    Rows,
    Step,
    step,
    stored_name,
)
from asyncpool.distributed._store.sql.history import IS_KEPT
from asyncpool.distributed._store.sql.jobs import work_in
from asyncpool.distributed._store.sql.steering import put_off
from asyncpool.distributed.errors import JobNotFound

AT_ONCE: Final = 200

_OF_JOB: Final = "job = :handle AND app = :app AND kind = 'message'"
_JOB: Final = "FROM asyncpool_jobs WHERE id = {0} AND app = :app"
_EXISTS: Final = f"""coalesce((SELECT true {_JOB}),
    (SELECT {IS_KEPT} FROM asyncpool_history AS h WHERE id = {{0}} AND app = :app), false)
"""
_HAS_ROOM: Final = f"(SELECT count(*) FROM asyncpool_steps WHERE {_OF_JOB}) < :most"
_OUTCOME: Final = f"""
SELECT coalesce(
    (SELECT iif(token = :token, 'taken', 'refused') FROM asyncpool_steps
        WHERE {_OF_JOB} AND name = :name),
    (SELECT iif({_HAS_ROOM}, 'free', 'full') {_JOB.format(":handle")}),
    iif({_EXISTS.format(":handle")}, 'refused', 'missing'))
"""
_SEND: Final = {
    "postgres": "SELECT asyncpool_send_v1(:app, :handle, :name, :token, :value, :most)",
    "sqlite": f"""
INSERT OR IGNORE INTO asyncpool_steps (job, app, kind, name, stored_at, token, is_new, value)
SELECT id, app, 'message', :name, :now, :token, true, :value {_JOB.format(":handle")}
    AND {_HAS_ROOM};
{_OUTCOME}""",
}
_LOOK_AGAIN: Final = f"""
UPDATE asyncpool_steps SET is_new = true WHERE {_OF_JOB} AND name IN (:names) AND token IS NOT NULL
"""
_NEW: Final = f"""
SELECT token, job, name, (SELECT state {_JOB.format("s.job")}), {_EXISTS.format("s.job")}
FROM asyncpool_steps AS s WHERE app = :app AND is_new ORDER BY token LIMIT {AT_ONCE}
"""
# A caller's transaction can commit a message after its job is gone.
_SEEN: Final = f"""
DELETE FROM asyncpool_steps WHERE app = :app AND is_new AND token IN (:orphans);

UPDATE asyncpool_steps AS s SET is_new = false
WHERE app = :app AND is_new AND token IN (:tokens) AND (job || '' IN (:idle) OR (
    SELECT state = 'running' {_JOB.format("s.job")} {{}}))
"""


class Send(NamedTuple):
    handle: str
    name: str
    value: bytes
    token: str  # so that it knows its own message, even if it had to be repeated

    def sending(self, dialect: Dialect) -> Step:
        return self._step(_SEND[dialect])

    def looking(self) -> Step:
        """On SQLite, what the job would say."""
        return self._step(_OUTCOME)

    async def through(self, run: Callable[[Step], Awaitable[Rows]], dialect: Dialect) -> bool:
        """Returns whether it was taken."""
        while (outcome := outcome_in(await run(self.sending(dialect)))) == "free":
            pass  # the job came just after the insert
        return outcome == "taken"

    def _step(self, sql: str) -> Step:
        given = {"name": stored_name(self.name), "most": format.MAX_STEPS}
        return Step(sql, self._asdict() | given)


def outcome_in(rows: Rows) -> str:
    """It is "taken", "refused" or still "free"."""
    ((outcome,),) = rows
    if outcome == "missing":
        raise JobNotFound
    if outcome == "full":
        raise ValueError(f"the job has {format.MAX_STEPS:,} messages, which is the limit")
    return str(outcome)


def looking_again(completions: Sequence[Completion]) -> list[Step]:
    """To follow `jobs.completing`, for the jobs that it hands back to wait for messages."""
    return [
        step(_LOOK_AGAIN, handle=each.job.handle, names=list(map(stored_name, waiting.messages)))
        for each in completions
        if each.progress is not None and (waiting := each.progress.waiting) and waiting.messages
    ]


async def deliver(database: Database) -> None:
    """Until no message is left. Any number of workers may be at it."""
    while rows := await database.read(_NEW):
        arrived = {(job, name) for _, job, name, state, _ in rows if state == "delayed"}
        woken = [
            job
            for job in await put_off(database, [*{job for job, _ in arrived}])
            if (waiting := job.progress.waiting)
            and any((job.handle, stored_name(name)) in arrived for name in waiting.messages)
        ]
        seen = step(
            _SEEN.format(database.skip_locked),
            tokens=[row[0] for row in rows],
            idle=[job for _, job, _, state, _ in rows if state != "running"],
            orphans=[token for token, *_, exists in rows if not exists],
        )
        writes = [*(job.waking() for job in woken), seen]
        await database.run(Request(writes, notify=work_in({job.lane for job in woken})))
        if len(rows) < AT_ONCE:
            return
