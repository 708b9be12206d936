"""Gives the store the outcome of one claimed job, and logs and counts it."""

from typing import Any, Final

import msgspec
from msgspec.structs import replace

from asyncpool._base.log import log
from asyncpool.distributed import endings, format
from asyncpool.distributed._store.interface import Claim
from asyncpool.distributed._worker.desk import Desk
from asyncpool.distributed.errors import PermanentFailure

BRIEF_ERROR: Final = 16 * 1024  # what `describe` is allowed for a job that will run again


class Recorder:
    __slots__ = ("job_id", "task_name", "_desk", "_claim")

    def __init__(self, desk: Desk, claim: Claim) -> None:
        self.job_id, self.task_name = claim.handle, ""  # until its message has been read
        self._desk = desk
        self._claim = claim

    @property
    def log_fields(self) -> dict[str, Any]:
        return {"job": self.task_name[:256], "job_id": self.job_id, "lane": self._claim.lane}

    async def succeed(self, value: object, progress: format.Progress) -> PermanentFailure | None:
        """Returns why the job failed after all, if it did."""
        task = self._desk.app.tasks[self.task_name]
        try:
            result = task.encode_result(
                self.task_name, value, progress, self._desk.store.size_limit
            )
        except PermanentFailure as verdict:
            await self.fail(verdict, progress)
            return verdict
        await self._finish(result, "succeeded")
        return None

    async def retry(self, error: BaseException, progress: format.Progress, wait: float) -> None:
        self.count("retried")
        await self.put_off(error, progress, wait)

    async def put_off(self, error: BaseException, progress: format.Progress, wait: float) -> None:
        why = replace(endings.describe(error, BRIEF_ERROR), traceback="")
        due_at = await self._desk.store.now() + wait
        await self._claim.retry(replace(progress, error=why, due_at=due_at), wait)

    async def fail(self, error: BaseException, progress: format.Progress) -> None:
        if isinstance(error, PermanentFailure):
            log.error("job failed", **self.log_fields, error=str(error)[:500])
        else:
            log.error("job failed", **self.log_fields, exc_info=error)
        described = endings.describe(error, self._desk.store.size_limit)
        result = endings.failure(self.task_name, described, progress)
        await self._finish(msgspec.json.encode(result), "failed")

    async def give_up(self, progress: format.Progress) -> None:
        result = endings.too_late(self.task_name, progress)
        log.warning("job waited for too long", **self.log_fields)
        await self._finish(msgspec.json.encode(result), format.outcome_of(result))

    def count(self, what: str) -> None:
        self._desk.tally[self._claim.lane, what] += 1

    async def _finish(self, result: bytes, outcome: format.Outcome) -> None:
        self.count(outcome)
        await self._claim.finish(result, outcome)
