"""What is changed while jobs run: pauses, one key's own limits, and one job's wait."""

from collections.abc import Mapping
from math import inf
from typing import Any, Final, NamedTuple

import msgspec

from asyncpool.distributed import format
from asyncpool.distributed._store.rates import encode_rates
from asyncpool.distributed._store.sql.database import Database, Request, Step, step
from asyncpool.distributed._store.sql.jobs import FOR_EVER, work_in

_THIS_KEY: Final = "key = :key AND app = :app AND lane = :lane"
_ADD: Final = "INSERT INTO asyncpool_key_settings AS stored (app, lane, key, {0})"
_IS_EMPTY: Final = "paused_until IS NULL AND key_limit IS NULL AND rates IS NULL"

_PAUSE_LANE: Final = "INSERT INTO asyncpool_pauses VALUES (:app, :lane) ON CONFLICT DO NOTHING"
_RESUME_LANE: Final = "DELETE FROM asyncpool_pauses WHERE app = :app AND lane = :lane AND :key = ''"
_PAUSE: Final = f"""
{_ADD.format("paused_until")} VALUES (:app, :lane, :key, :now + :seconds)
ON CONFLICT (app, lane, key) DO UPDATE SET paused_until = excluded.paused_until
WHERE coalesce(stored.paused_until, 0) < excluded.paused_until
"""
_SET: Final = f"""
{_ADD} VALUES (:app, :lane, :key, :value)
ON CONFLICT (app, lane, key) DO UPDATE SET {{0}} = excluded.{{0}}
"""
# The new version fails any pick that was made under the old settings.
_CHANGED: Final = f"""
DELETE FROM asyncpool_key_settings WHERE {_THIS_KEY} AND {_IS_EMPTY};

UPDATE asyncpool_keys SET version = version + 1 WHERE {_THIS_KEY} AND key <> '';

INSERT INTO asyncpool_dirty_keys (app, lane, key) SELECT :app, :lane, :key WHERE :key <> ''
"""
_IS_OVER: Final = "app = :app AND paused_until < :now"
_ANY_OVER: Final = f"""
SELECT 1 FROM asyncpool_key_settings WHERE {_IS_OVER} ORDER BY paused_until LIMIT 1
"""
_FORGET: Final = f"""
DELETE FROM asyncpool_key_settings WHERE {_IS_OVER} AND key_limit IS NULL AND rates IS NULL;

UPDATE asyncpool_key_settings SET paused_until = NULL WHERE {_IS_OVER}
"""
_IS_PUT_OFF: Final = "app = :app AND due_at + 0 > :now"
_PUT_OFF: Final = f"""
SELECT id, lane, progress, :now FROM asyncpool_jobs WHERE id IN (:handles) AND {_IS_PUT_OFF}
ORDER BY id
"""
_WAKE: Final = f"""
UPDATE asyncpool_jobs SET due_at = :now, ready_at = :now, progress = :progress,
    queued_at = CASE WHEN queued_at < :now THEN queued_at ELSE :now END
WHERE id = :handle AND {_IS_PUT_OFF} AND coalesce(progress, :none) = :was RETURNING id
"""
_END_SLEEPS: Final = """
UPDATE asyncpool_steps SET due_at = stored_at
WHERE job = :handle AND app = :app AND kind = 'sleep' AND due_at > :now
    AND (SELECT due_at FROM asyncpool_jobs WHERE id = :handle AND app = :app) = :now
"""
_IS_BEHIND: Final = """
SELECT 1 FROM asyncpool_jobs WHERE id IN (:handles) AND app = :app AND key_order + 0 IS NOT NULL
GROUP BY lane, key HAVING count(*) = 2;

SELECT 1 FROM asyncpool_jobs WHERE id IN (:handles) AND app = :app AND unique_key || '' IS NOT NULL
GROUP BY unique_key HAVING count(*) = 2
"""


def pausing(lane: str, key: str, seconds: float) -> list[Step]:
    """The empty key is the whole lane. Of two pauses, the later end wins."""
    if not key and seconds == inf:
        return [step(_PAUSE_LANE, lane=lane)]
    pause = step(_PAUSE, lane=lane, key=key, seconds=min(seconds, FOR_EVER))
    return [pause, step(_CHANGED, lane=lane, key=key)]


async def forget_old_pauses(database: Database) -> None:
    if await database.read(_ANY_OVER):
        await database.write(_FORGET)


class PutOff(NamedTuple):
    """A job that waits for a time, as it was at `now`."""

    handle: str
    lane: str
    stored: bytes | None
    now: float

    @property
    def progress(self) -> format.Progress:
        return format.decode_progress(self.stored)

    def waking(self) -> Step:
        """Make it due, unless it has moved on. Its progress says when, so that changes too."""
        progress = msgspec.json.encode(msgspec.structs.replace(self.progress, due_at=self.now))
        return step(_WAKE, handle=self.handle, progress=progress, was=self.stored or b"", none=b"")


async def put_off(database: Database, handles: list[str]) -> list[PutOff]:
    return list(map(PutOff._make, await database.read(_PUT_OFF, handles=handles)))


class SqlSteering:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def pause(self, lane: str, key: str, seconds: float) -> None:
        await self._write(lane, pausing(lane, key, seconds))

    async def resume(self, lane: str, key: str) -> None:
        resuming = step(_RESUME_LANE, lane=lane, key=key)
        await self._write(lane, [resuming, *_setting(lane, key, {"paused_until": None})])

    async def resize(self, lane: str, key: str, changes: Mapping[str, Any]) -> None:
        columns = {"key_limit": changes["limit"]} if "limit" in changes else {}
        if "rate" in changes:
            columns["rates"] = None if changes["rate"] is None else encode_rates(changes["rate"])
        await self._write(lane, _setting(lane, key, columns))

    async def run_now(self, handle: str) -> bool:
        for job in await put_off(self._database, [handle]):
            writes, waiting = [job.waking()], job.progress.waiting
            if waiting is not None and not waiting.is_asleep:
                return False
            if waiting is not None:
                writes.append(step(_END_SLEEPS, handle=handle))
            woken, *_ = await self._database.run(Request(writes, notify=work_in([job.lane])))
            return bool(woken) or await self.run_now(handle)
        return False

    async def share_an_order(self, handle: str, other: str) -> bool:
        return bool(await self._database.read(_IS_BEHIND, handles=[handle, other]))

    async def _write(self, lane: str, steps: list[Step]) -> None:
        await self._database.run(Request(steps, notify=work_in([lane])))


def _setting(lane: str, key: str, columns: Mapping[str, object]) -> list[Step]:
    steps = [step(_SET.format(name), lane=lane, key=key, value=columns[name]) for name in columns]
    return [*steps, step(_CHANGED, lane=lane, key=key)]
