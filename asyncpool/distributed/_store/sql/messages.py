"""Sends messages to jobs, and wakes the jobs that wait for them.

A send only adds a row, so a caller's open transaction holds no lock that a worker needs. The row
is new until some worker has seen it while its job was not running. Any run that begins after that
will find it, and a job that was handed back to wait for it is woken then.
"""

from collections.abc import Awaitable, Callable
from typing import Final, NamedTuple, Self

from asyncpool.distributed import format
from asyncpool.distributed._store.sql.database import (
    Database,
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

_OF_JOB: Final = "FROM asyncpool_steps WHERE job = :handle AND app = :app AND kind = 'message'"
_HAS_ROOM: Final = f"(SELECT count(*) {_OF_JOB}) < {format.MAX_STEPS}"
_SEND: Final = f"""
INSERT INTO asyncpool_steps (job, app, kind, name, stored_at, token, is_new, value)
SELECT id, app, 'message', :name, :now, :token, true, :value FROM asyncpool_jobs
WHERE id = :handle AND app = :app AND {_HAS_ROOM}
ON CONFLICT DO NOTHING RETURNING job
"""
_IS_LIVE: Final = "(SELECT 1 FROM asyncpool_jobs WHERE id = {0} AND app = :app) IS NOT NULL"
_EXISTS: Final = f"""({_IS_LIVE} OR coalesce(
    (SELECT {IS_KEPT} FROM asyncpool_history AS h WHERE id = {{0}} AND app = :app), false))
"""
_MAILBOX: Final = f"""
SELECT (SELECT coalesce(token, '') {_OF_JOB} AND name = :name),
    {_IS_LIVE.format(":handle")}, {_EXISTS.format(":handle")}, {_HAS_ROOM}
"""
_NEW: Final = f"""
SELECT token, job, name, {_EXISTS.format("s.job")} FROM asyncpool_steps AS s
WHERE app = :app AND is_new
    AND (SELECT worker FROM asyncpool_jobs WHERE id = s.job AND app = :app) IS NULL
ORDER BY token LIMIT {AT_ONCE}
"""
# A caller's transaction can commit a message after its job is gone.
_SEEN: Final = """
DELETE FROM asyncpool_steps WHERE app = :app AND is_new AND token IN (:orphans);
UPDATE asyncpool_steps SET is_new = false WHERE app = :app AND is_new AND token IN (:tokens)
"""


class Mailbox(NamedTuple):
    """How a job stands to one name."""

    token: str | None  # of the message that has the name
    is_live: bool
    exists: bool
    has_room: bool

    @classmethod
    def of(cls, rows: Rows) -> Self:
        return cls._make(rows[0])

    def would_take(self) -> bool:
        if not self.exists:
            raise JobNotFound
        is_free = bool(self.is_live) and self.token is None
        if is_free and not self.has_room:
            raise ValueError(f"the job has {format.MAX_STEPS:,} messages, which is the limit")
        return is_free


class Send(NamedTuple):
    handle: str
    name: str
    value: bytes
    token: str  # so that it knows its own message, even if it had to be repeated

    def writing(self) -> Step:
        return Step(_SEND, self._asdict() | {"name": stored_name(self.name)})

    def reading(self) -> Step:
        return step(_MAILBOX, handle=self.handle, name=stored_name(self.name))

    async def through(self, run: Callable[[Step, Step], Awaitable[Rows]]) -> bool:
        """`run` makes a write, and gives the rows of a read. Returns whether it was taken."""
        while (
            mailbox := Mailbox.of(await run(self.writing(), self.reading()))
        ).token != self.token:
            if not mailbox.would_take():  # or else the job came between those two
                return False
        return True


async def deliver(database: Database) -> None:
    """Until no message is left. Any number of workers may be at it."""
    while rows := await database.read(_NEW):
        arrived = {(job, name) for _, job, name, _ in rows}
        woken = [
            job
            for job in await put_off(database, [*{job for job, _ in arrived}])
            if (waiting := job.progress.waiting)
            and any((job.handle, stored_name(name)) in arrived for name in waiting.messages)
        ]
        orphans = [token for token, _, _, exists in rows if not exists]
        seen = step(_SEEN, orphans=orphans, tokens=[row[0] for row in rows])
        writes = [*(job.waking() for job in woken), seen]
        await database.run(Request(writes, notify=work_in({job.lane for job in woken})))
        if len(rows) < AT_ONCE:
            return
