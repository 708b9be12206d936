"""What a worker does with one claimed job: run it, then record the outcome or hand it back."""

import asyncio
import random
from contextlib import suppress
from math import inf
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from asyncpool import JobState, JobTimeout
from asyncpool._base.log import log
from asyncpool._base.nobody import nobody
from asyncpool.distributed import format
from asyncpool.distributed._client.place import CURRENT_PLACE, Place
from asyncpool.distributed._store.interface import Claim
from asyncpool.distributed._worker.context import CURRENT_JOB, RunningJob, name_in_logs
from asyncpool.distributed._worker.desk import Desk
from asyncpool.distributed._worker.recorder import Recorder
from asyncpool.distributed._worker.runner import Origin, Run, TaskCall
from asyncpool.distributed.codec import restore_unset
from asyncpool.distributed.errors import BrokerError, PermanentFailure, UndecodableJob

# A run that never reports back is a strike. Suspects run one at a time, so that a job that kills
# its worker does not take those that were running beside it to the limit too.
SUSPECT_FROM: Final = 2
MAX_STRIKES: Final = 4
NOTE_PATIENCE: Final = 5.0
# A job that this worker does not understand is put off by a tenth of the time since that began.
SHORTEST_DEFERRAL: Final = 0.1
LONGEST_DEFERRAL: Final = 30.0

_decode_message: Final = msgspec.json.Decoder(format.Message).decode


class Delivery:
    def __init__(self, desk: Desk, claim: Claim, place: Place) -> None:
        self._desk = desk
        self._claim = claim
        self.place = place
        self._recorder = Recorder(desk, claim)
        self._attempt: Run | None = None
        self._turn: asyncio.Future[None] | None = None
        self._noted = claim.progress
        self._is_called_off = self._is_over = False
        claim.on_called_off = self.call_off

    async def run(self) -> None:
        claim = self._claim
        try:
            await self._process()
        except Exception as error:
            log.error("cannot handle a job", **self._recorder.log_fields, exc_info=error)
            await claim.release(5)
        finally:
            self._is_over, self._attempt = True, None
            claim.on_called_off = nobody  # which ends a cycle that would keep its arguments
            self.place.leave(False, None)
            await claim.release()

    def call_off(self) -> None:
        self._is_called_off = True
        self.stop_waiting()
        if self._attempt is not None:
            self._attempt.job.cancel()

    def stop_waiting(self) -> None:
        if self._turn is not None:
            self._turn.cancel()

    async def _process(self) -> None:
        claim, desk = self._claim, self._desk
        if not await claim.open():
            return
        try:
            message, call = self._decode()
        except UndecodableJob as verdict:
            return await self._leave_to_others(verdict)
        except PermanentFailure as verdict:
            return await self._recorder.fail(verdict, claim.progress)
        if claim.progress.strikes < SUSPECT_FROM:
            return await self._deliver(message, call)
        if not all(suspect.is_waiting for suspect in desk.suspects):
            return await claim.release(random.uniform(1, 5))
        desk.suspects.add(self.place)
        try:
            await self._deliver(message, call)
        finally:
            desk.suspects.remove(self.place)

    def _decode(self) -> tuple[format.Message, TaskCall]:
        app, claim = self._desk.app, self._claim
        try:
            message = _decode_message(claim.data)
        except format.UNREADABLE as error:
            is_json = isinstance(error, msgspec.ValidationError)  # perhaps of a newer version
            raise (UndecodableJob if is_json else PermanentFailure)(
                "MalformedMessage", str(error)
            ) from None
        self._recorder.job_id, self._recorder.task_name = message.id or claim.handle, message.task
        if (task := app.tasks.get(message.task)) is None:
            raise UndecodableJob("UnknownTask", f"this worker has no task {message.task!r}")
        try:
            args, kwargs = task.parameters.decode(message.args, message.kwargs)
            if message.unset:
                restore_unset((args, kwargs), message.unset)
            self._timeout, self._retry = app.limits(message, claim.lane)
        except Exception as error:
            raise UndecodableJob("MalformedMessage", str(error)) from None
        if claim.progress.strikes >= MAX_STRIKES:
            raise PermanentFailure("WorkerLost", "its worker died each time that it ran")
        return message, TaskCall(task.fn, *args, **kwargs)

    async def _leave_to_others(self, verdict: UndecodableJob) -> None:
        """During a deploy, workers with newer or older code run beside this one."""
        progress, now = self._claim.progress, await self._desk.store.now()
        since = progress.unknown_since or now
        if (left := since + self._desk.app.settings.unknown_after - now) <= 0:
            return await self._recorder.fail(verdict, progress)
        if progress.unknown_since is None:
            fields = self._recorder.log_fields
            log.warning("leaving a job to other workers", **fields, why=str(verdict)[:500])
        wait = min(max((now - since) / 10, SHORTEST_DEFERRAL), LONGEST_DEFERRAL)
        progress = replace(progress, unknown_since=since)
        await self._recorder.put_off(verdict, progress, min(wait * random.uniform(0.5, 1), left))

    async def _deliver(self, message: format.Message, call: TaskCall) -> None:
        claim, desk, progress = self._claim, self._desk, self._claim.progress
        await self._wait_for_turn()
        now = await desk.store.now()
        if now >= (limit := format.gives_up_at(message, progress.has_started)):
            return await self._recorder.give_up(progress)
        self._noted = replace(
            progress,
            strikes=progress.strikes + claim.unexplained,
            began=progress.began or limit < inf,
            unknown_since=None,
        )
        if claim.unexplained or (self._noted.began and not progress.has_started):
            await self._note()
        if not (desk.is_stopping or self._is_called_off):
            self._attempt = self._start(message, call, now)
            await desk.runner.end_of(self._attempt)
            if await self._record(self._attempt):
                return
        if claim.unexplained:  # a hand-back is no crash
            self._noted = replace(self._noted, strikes=progress.strikes)
            await self._note()

    async def _wait_for_turn(self) -> None:
        loop = asyncio.get_running_loop()
        wait = self._claim.starts_at - loop.time()
        if wait > 0 and not (self._desk.is_stopping or self._is_called_off):
            self._turn = loop.create_future()
            async with self.place.given_up(None):  # a costly job's turn may be far off
                await asyncio.wait([self._turn], timeout=wait)

    def _start(self, message: format.Message, call: TaskCall, now: float) -> Run:
        desk, claim, job_id = self._desk, self._claim, self._recorder.job_id
        earlier = claim.progress.attempts
        CURRENT_PLACE.set(self.place)
        CURRENT_JOB.set(
            RunningJob(job_id, earlier + 1, desk.cluster, self._report, desk.store.size_limit)
        )
        name_in_logs(job_id)
        claim.is_running = True
        return desk.runner.start(
            call,
            earlier,
            Origin(claim.priority, max(now - claim.ready_at, 0), message.headers),
            name=desk.app.tasks[message.task].name,
            lane=claim.lane,
            timeout=self._timeout,
            retry=self._retry,
            deadline=message.end_by and message.end_by - now,
        )

    async def _report(self, value: Any) -> None:
        if not self._is_over:
            self._noted = replace(self._noted, report=value)
            await self._note()

    async def _note(self) -> None:
        with suppress(TimeoutError, BrokerError):
            async with asyncio.timeout(NOTE_PATIENCE):
                await self._claim.note(self._noted)

    async def _record(self, attempt: Run) -> bool:
        """False if the job is to be handed back. It keeps its place while its threads run."""
        self._is_over = True
        job, before, recorder = attempt.job, self._claim.progress, self._recorder
        progress = replace(self._noted, attempts=before.attempts + 1, strikes=before.strikes)
        error = job.exception() if attempt.retry is None else attempt.retry[0]
        has_outcome, verdict = error is None or not self._is_called_off, None
        if error is None:
            verdict = await recorder.succeed(job.result(), progress)
        elif has_outcome:
            await self._record_error(attempt, error, progress)
        elif not self._desk.is_stopping:
            recorder.count("cancelled")
        self._desk.runner.tell_observers(attempt, verdict)
        if isinstance(error, JobTimeout) and error.__cause__ is not None:
            error.__cause__.__traceback__ = None  # its frames' timers refer to the job: a cycle
        for thread, is_whole_job in attempt.threads:
            await asyncio.wait([thread])
            if is_whole_job and not (has_outcome or thread.cancelled() or thread.exception()):
                await recorder.succeed(thread.result(), progress)  # rather than run it all again
                has_outcome, error = True, None
        self.place.leave(has_outcome, error if isinstance(error, Exception) else None)
        return has_outcome

    async def _record_error(
        self, attempt: Run, error: BaseException, progress: format.Progress
    ) -> None:
        if attempt.retry is not None:
            await self._recorder.retry(error, progress, attempt.retry[1])
        elif attempt.job.state is JobState.EXPIRED:
            await self._recorder.give_up(self._claim.progress)
        elif attempt.job.cancelled():
            await self._recorder.fail(RuntimeError("the task cancelled itself"), progress)
        else:
            await self._recorder.fail(error, progress)
