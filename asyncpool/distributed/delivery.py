"""What a worker does with one claimed job: run it, then record the outcome or hand it back."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final

import msgspec

from asyncpool import JobTimeout, Retry, current_job
from asyncpool._base.carried import EARLIER_ATTEMPTS, HANDED_BACK_IF_CANCELLED, OWN_TIMEOUT
from asyncpool._base.loans import Loans
from asyncpool._base.log import guarded, log, log_retry
from asyncpool.distributed import wire
from asyncpool.distributed.app import App
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.store import Claim, Store
from asyncpool.distributed.task import encode_failure
from asyncpool.distributed.waiting import StoppableTimeout

# A job that comes back for no known reason is marked before it runs, and a crash leaves that mark
# as a strike. Suspects run one at a time, so that a job that kills its worker does not take
# those that were running beside it to the limit too.
SUSPECT_FROM: Final = 2
MAX_STRIKES: Final = 4


class Desk:
    """What the deliveries of one process share."""

    def __init__(self, app: App, store: Store) -> None:
        self.app = app
        self.store = store
        self.solitary = asyncio.Lock()
        self.stopping = False

    async def handle(self, claim: Claim, on_start: Callable[[], None]) -> None:
        """Ends as the task did, or as cancelled if none ran, which an adaptive limit reads."""
        delivery = Delivery(self, claim, on_start)
        try:
            await delivery.process()
        except Exception as error:
            log.error("cannot handle a job", id=claim.id, exc_info=error)
            await claim.release(5)
        finally:
            await claim.release()
        if not delivery.ran:
            raise asyncio.CancelledError
        if delivery.error is not None:
            raise delivery.error


class Delivery:
    def __init__(self, desk: Desk, claim: Claim, on_start: Callable[[], None]) -> None:
        self.ran = False
        self._on_start = on_start
        self.error: Exception | None = None
        self._desk = desk
        self._claim = claim
        self._task_name = ""

    async def process(self) -> None:
        claim = self._claim
        if not await claim.open():
            return
        try:
            job = self._decode()
        except wire.Verdict as verdict:
            return await self._fail(verdict)
        if claim.progress.strikes < SUSPECT_FROM:
            return await self._attempt(job)
        if self._desk.solitary.locked():
            return await claim.release(random.uniform(1, 5))
        async with self._desk.solitary:
            await self._attempt(job)

    def _decode(self) -> wire.Message:
        app, claim = self._desk.app, self._claim
        try:
            job = msgspec.json.decode(claim.data, type=wire.Message)
            self._task_name = job.task
            if job.task not in app.tasks:
                raise wire.Verdict("UnknownTask", f"this worker has no task {job.task!r}")
            self._args = app.tasks[job.task].decode_args(job.args)
            self._timeout, self._retry = app.limits(job, claim.lane)
        except wire.Verdict:
            raise
        except Exception as error:
            raise wire.Verdict("MalformedMessage", str(error)) from None
        if claim.progress.strikes >= MAX_STRIKES:
            raise wire.Verdict("WorkerLost", "its worker died each time that it ran")
        return job

    async def _attempt(self, job: wire.Message) -> None:
        task, claim = self._desk.app.tasks[job.task], self._claim
        if self._desk.stopping:
            return
        progress, unexplained = claim.progress, claim.unexplained
        try:
            if unexplained:
                await claim.note(wire.Progress(1, progress.attempts, progress.strikes + 1))
            self._begin(job.task)
            value = await self._call(task.fn)
        except asyncio.CancelledError:
            if unexplained:  # a hand-back is no crash
                with suppress(TimeoutError, BrokerError):
                    async with asyncio.timeout(1):
                        await claim.note(progress)
            raise
        if self.error is None:
            try:
                result = task.encode_result(value, self._desk.store.size_limit)
            except wire.Verdict as verdict:
                return await self._fail(verdict)
            return await claim.finish(result)
        attempts = progress.attempts + 1
        retry = self._retry or Retry(attempts=1)
        wait = guarded("retry", retry.wait_after, self.error, attempts)
        if wait is None:
            return await self._fail(self.error)
        await claim.retry(wire.Progress(1, attempts, progress.strikes), wait)
        log_retry(self.error, attempts, wait, job=job.task, id=claim.id, lane=claim.lane)

    def _begin(self, name: str) -> None:
        self.ran = True
        self._on_start()
        slot = current_job()
        assert slot is not None
        slot.name = name  # this and the count are for the task's logs
        EARLIER_ATTEMPTS.set((slot, self._claim.progress.attempts))
        HANDED_BACK_IF_CANCELLED.set(slot)

    async def _call(self, fn: Callable[..., Awaitable[object]]) -> object:
        """Run the task. Whatever it raises is its failure, unless this worker cancelled it."""
        limit = asyncio.timeout(self._timeout)
        if self._timeout is not None:
            OWN_TIMEOUT.set((current_job(), Loans(StoppableTimeout(limit).follow)))
        try:
            async with limit:
                return await fn(*self._args)
        except Exception as error:
            self.error = error
            if limit.expired() and type(error) is TimeoutError:
                self.error = JobTimeout(f"ran longer than its timeout of {self._timeout} s")
                self.error.__cause__ = error.__cause__
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and self._desk.stopping:
                raise
            self.error = RuntimeError(f"the task raised {error!r}")
            self.error.__cause__ = error
        return None

    async def _fail(self, error: Exception) -> None:
        claim = self._claim
        fields = {"job": self._task_name[:256], "id": claim.id, "lane": claim.lane}
        if isinstance(error, wire.Verdict):
            log.error("job failed", **fields, error=str(error)[:500])
        else:
            log.error("job failed", **fields, exc_info=error)
        await claim.finish(encode_failure(self._task_name, error, self._desk.store.size_limit))
