"""What a worker does with one message: run it, then record the outcome or hand it back."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from hashlib import blake2s
from math import inf
from typing import Final

import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.js.errors import APIError

from asyncpool import JobTimeout, Retry, current_job
from asyncpool.distributed import wire
from asyncpool.distributed.broker import Broker
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.ledger import Ledger
from asyncpool.distributed.task import encode_failure
from asyncpool.log import guarded, logger

# A job that comes back for no known reason is marked before it runs, and a crash leaves that mark
# as a strike. Suspects run one at a time, so that a job that kills its worker does not take
# those that were running beside it to the limit too.
SUSPECT_FROM: Final = 2
MAX_STRIKES: Final = 4
LONGEST_NAK: Final = 365 * 86_400.0  # the server counts it in 64-bit nanoseconds


class Desk:
    """What the deliveries of one process share."""

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.ledger = Ledger(broker)
        self.held: dict[str, Msg] = {}  # by job id; these get heartbeats
        self.solitary = asyncio.Lock()
        self.stopping = False

    async def handle(self, lane: str, message: Msg, on_start: Callable[[], None]) -> None:
        """Ends as the task did, or as cancelled if none ran, which an adaptive limit reads."""
        job_id = message.subject.rpartition(".")[2]
        if not wire.JOB_ID.fullmatch(job_id):  # not ours, but it still needs a record
            job_id = blake2s(message.subject.encode(), digest_size=16).hexdigest()
        running_here = job_id in self.held  # its lease ran out while the server was away
        self.held[job_id] = message
        if running_here:
            raise asyncio.CancelledError
        delivery = Delivery(self, lane, job_id, message, on_start)
        try:
            await delivery.process()
        except Exception as error:
            logger().error("cannot record a job's outcome", id=job_id, exc_info=error)
            await delivery.hand_back(5)
        finally:
            await delivery.hand_back(0)
        if not delivery.ran:
            raise asyncio.CancelledError
        if delivery.error is not None:
            raise delivery.error

    async def renew_leases(self) -> None:
        for job_id in list(self.held):
            if job_id in self.held and self.broker.link.client.is_connected:
                with suppress(nats.errors.Error):
                    await self.held[job_id].in_progress()


class Delivery:
    def __init__(
        self, desk: Desk, lane: str, job_id: str, message: Msg, on_start: Callable[[], None]
    ) -> None:
        self.ran = False
        self._on_start = on_start
        self.error: Exception | None = None
        self._desk = desk
        self._broker = desk.broker
        self._lane = lane
        self._id = job_id
        self._data = message.data
        self._deliveries = message.metadata.num_delivered
        self._redelivered = self._deliveries > 1
        self._progress = wire.Progress(1)
        self._released = False
        self._task_name = ""

    async def process(self) -> None:
        broker = self._broker
        if self._redelivered:
            if (result := await broker.read(broker.layout.results, self._id)) is not None:
                return await self._conclude(result)
            if (stored := await broker.read(broker.layout.progress, self._id)) is not None:
                self._progress = msgspec.json.decode(stored, type=wire.Progress)
        try:
            job = self._open()
        except wire.Verdict as verdict:
            return await self._fail(verdict)
        if (wait := job.not_before - time.time()) > 0:
            return await self.hand_back(wait)
        if self._progress.strikes < SUSPECT_FROM:
            return await self._attempt(job)
        if self._desk.solitary.locked():
            return await self.hand_back(random.uniform(1, 5))
        async with self._desk.solitary:
            await self._attempt(job)

    async def hand_back(self, delay: float) -> None:
        if (message := self._release()) is not None:
            with suppress(nats.errors.Error):  # then the lease runs out instead
                await message.nak(min(delay, LONGEST_NAK))

    def _release(self) -> Msg | None:
        """Stop the heartbeats. One sent after a delayed nak would make the delay a whole lease."""
        if self._released:
            return None
        self._released = True
        return self._desk.held.pop(self._id)

    def _open(self) -> wire.Message:
        app = self._broker.app
        try:
            job = msgspec.json.decode(self._data, type=wire.Message)
            self._task_name = job.task
            if job.task not in app.tasks:
                raise wire.Verdict("UnknownTask", f"this worker has no task {job.task!r}")
            self._args = app.tasks[job.task].decode_args(job.args)
            self._timeout, self._retry = app.limits(job, self._lane)
        except wire.Verdict:
            raise
        except Exception as error:
            raise wire.Verdict("MalformedMessage", str(error)) from None
        if self._progress.strikes >= MAX_STRIKES:
            raise wire.Verdict("WorkerLost", "its worker died each time that it ran")
        return job

    async def _attempt(self, job: wire.Message) -> None:
        task, progress = self._broker.app.tasks[job.task], self._progress
        if self._desk.stopping:
            return
        unexplained = self._deliveries > 1 + progress.attempts + bool(job.not_before)
        try:
            if unexplained:
                await self._save(wire.Progress(1, progress.attempts, progress.strikes + 1))
            self._begin(job.task)
            value = await self._call(task.fn)
        except asyncio.CancelledError:
            if unexplained:  # a hand-back is no crash
                with suppress(TimeoutError, BrokerError, APIError):
                    async with asyncio.timeout(1):
                        await self._save(progress)
            raise
        if self.error is None:
            try:
                result = task.encode_result(value, self._broker.size_limit)
            except wire.Verdict as verdict:
                return await self._fail(verdict)
            return await self._conclude(await self._broker.store_result(self._id, result))
        progress.attempts += 1
        retry = self._retry or Retry(attempts=1)
        wait = guarded("retry", retry.wait_after, self.error, progress.attempts)
        if wait is None:
            return await self._fail(self.error)
        await self._save(progress)
        await self.hand_back(wait)

    def _begin(self, name: str) -> None:
        self.ran = True
        self._on_start()
        slot = current_job()
        assert slot is not None
        slot.name, slot.attempts = name, self._progress.attempts + 1  # for the task's logs

    async def _call(self, fn: Callable[..., Awaitable[object]]) -> object:
        """Run the task. Whatever it raises is its failure, unless this worker cancelled it."""
        limit = asyncio.timeout(self._timeout)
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

    async def _save(self, progress: wire.Progress) -> None:
        put = partial(self._broker.layout.progress.put, self._id, msgspec.json.encode(progress))
        await self._broker.link.ask(put, inf)

    async def _fail(self, error: Exception) -> None:
        log = logger().bind(job=self._task_name[:256], id=self._id, lane=self._lane)
        if isinstance(error, wire.Verdict):
            log.error("job failed", error=str(error)[:500])
        else:
            log.error("job failed", exc_info=error)
        result = encode_failure(self._task_name, error, self._broker.size_limit)
        await self._conclude(await self._broker.store_result(self._id, result))

    async def _conclude(self, stored: bytes) -> None:
        """Everything after the result is stored. A redelivery may do all of it again."""
        broker = self._broker
        result = msgspec.json.decode(stored, type=wire.Result)
        if result.error is not None:
            await self._desk.ledger.record(
                self._lane, self._id, self._data, result.task, result.error
            )
        if self._redelivered:
            bucket = broker.names.progress  # a purge, as a delete would leave a marker for ever
            purge = partial(
                broker.link.js.purge_stream, f"KV_{bucket}", subject=f"$KV.{bucket}.{self._id}"
            )
            await broker.link.ask(purge, inf)
        message = self._release()
        assert message is not None
        with suppress(nats.errors.Error):  # then it is delivered again, and ends up here again
            await message.ack()
            await broker.link.client.publish(broker.names.done(self._id), stored)
