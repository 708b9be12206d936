"""Fetches one lane's messages, each for a worker that is free to run it.

The local pool decides who may fetch. A feeder queues *slots* in its lane: jobs with no message
yet. When the pool starts one, by the lanes' weights, limits and rates, the slot asks for a
message and runs it. So this process never holds a job that it cannot start.
"""

import asyncio
import json
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Final

import nats.errors
from nats.aio.msg import Msg

from asyncpool import Job, PoolLane, current_job
from asyncpool.distributed.broker import Broker
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.layout import CONSUMER

MAX_BATCH: Final = 256
POLL_EVERY: Final = 0.25  # nothing announces a retry or a delayed job that has fallen due
# A job's announcement can outrun its storing, so a fetch that follows one lingers a moment.
LINGER_NANOSECONDS: Final = 20_000_000


class Feeder:
    def __init__(
        self,
        broker: Broker,
        lane: PoolLane,
        workers: int,
        handle: Callable[[str, Msg], Awaitable[None]],
    ) -> None:
        self._broker = broker
        self._client = broker.link.client
        self._lane = lane
        self._workers = workers
        self._handle = handle
        self._queued: dict[Job[Any], None] = {}  # slots that have no worker yet
        self._hungry: deque[asyncio.Future[Msg]] = deque()  # slots that have one
        self._backlog = 0  # our guess at what the server could deliver now
        self._changed = asyncio.Event()
        self._fetched = asyncio.Event()
        self._fetch_number = self._expected = self._received = 0
        self._inbox = self._client.new_inbox()
        self._listening = self._announced = self._stopping = False

    async def run(self) -> None:
        await self._client.subscribe(f"{self._inbox}.*", cb=self._on_reply, pending_bytes_limit=-1)
        while not self._stopping:
            self._changed.clear()
            try:
                await self._step()
            except nats.errors.ConnectionClosedError:
                raise BrokerError("the connection to NATS is closed") from None
            except (nats.errors.Error, BrokerError):  # the link has logged it
                await asyncio.sleep(POLL_EVERY)
        self._dismiss_slots()

    def stop(self) -> None:
        """Fetch no more. One under way is not cancelled: the server would still answer it."""
        self._stopping = True
        self._changed.set()

    async def _step(self) -> None:
        if not self._backlog or not self._client.is_connected:
            self._dismiss_slots()
            self._backlog = int(await self._worth_a_try())
            return
        for _ in range(min(self._backlog, self._workers) - len(self._queued) - len(self._hungry)):
            self._queued[self._lane.submit_nowait(self._slot, name=self._lane.name)] = None
        if self._hungry:
            await self._fetch(min(len(self._hungry), MAX_BATCH))
        else:
            await self._changed.wait()

    async def _worth_a_try(self) -> bool:
        """Wait for a sign of work: a job being published, or the next poll."""
        if not self._listening and self._client.is_connected:
            # For one message only: a busy lane would send us every job twice.
            subject = self._broker.names.subject("jobs", self._lane.name)
            await (await self._client.subscribe(subject, cb=self._on_publish)).unsubscribe(limit=1)
            self._listening = True
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_EVERY):
                    await self._changed.wait()
        if self._broker.app.lanes[self._lane.name].rate is None or self._announced:
            return True
        # An empty slot would spend one of the rate's starts.
        if not self._client.is_connected:
            return False
        info = await self._broker.layout.consumer(self._lane.name)
        return info is not None and bool(
            info.num_pending or (info.num_ack_pending or 0) > self._lane.stats().running
        )

    async def _fetch(self, count: int) -> None:
        # nats-py's own fetch cannot return at once with what there is, nor take a late answer.
        wait = {"expires": LINGER_NANOSECONDS} if self._announced else {"no_wait": True}
        self._announced = False
        self._fetch_number += 1
        self._expected, self._received, self._backlog = count, 0, 0
        self._fetched.clear()
        stream = self._broker.names.stream("jobs", self._lane.name)
        await self._client.publish(
            f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{CONSUMER}",
            json.dumps({"batch": count, **wait}).encode(),
            reply=f"{self._inbox}.{self._fetch_number}",
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._fetched.wait()
        if self._received < count:
            self._backlog = 0

    async def _on_publish(self, _: Msg) -> None:
        self._listening, self._announced = False, True
        self._changed.set()

    async def _on_reply(self, message: Msg) -> None:
        if not message.reply:  # a status: there is no more for that fetch
            if message.subject == f"{self._inbox}.{self._fetch_number}":
                self._fetched.set()
            return
        self._received += 1
        if self._received >= self._expected:
            self._fetched.set()
        # The server's count leaves out redeliveries, so guess that as many again will follow.
        facts = message.metadata
        self._backlog = facts.num_pending + (2 * self._received if facts.num_delivered > 1 else 0)
        while self._hungry:
            if not (slot := self._hungry.popleft()).done():
                slot.set_result(message)
                return
        await message.nak()

    async def _slot(self) -> None:
        job = current_job()
        assert job is not None
        self._queued.pop(job, None)
        arrival = asyncio.get_running_loop().create_future()
        if self._stopping:
            raise asyncio.CancelledError
        self._hungry.append(arrival)
        self._changed.set()
        try:
            message = await arrival
        except asyncio.CancelledError:
            if not arrival.cancelled():
                await arrival.result().nak()
            raise
        await self._handle(self._lane.name, message)

    def _dismiss_slots(self) -> None:
        """An unused slot ends as cancelled, which an adaptive limit takes no lesson from."""
        while self._queued:
            self._queued.popitem()[0].cancel()
        while self._hungry:
            self._hungry.pop().cancel()
