"""Fetches one lane's messages, each for a worker that is free to run it.

The local pool decides who may fetch. A feeder queues *slots* in its lane: jobs with no message
yet. When the pool starts one, by the lanes' weights and limits, the slot asks for a
message and runs it. So this process never holds a job that it cannot start.

The lane's rate is applied here, not in the pool, since a slot may find nothing to run.
"""

import asyncio
import json
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Final

import nats.errors
from nats.aio.msg import Msg

from asyncpool import Job, PoolLane, current_job
from asyncpool.distributed.broker import Broker
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.layout import CONSUMER
from asyncpool.scheduling.gate import Gate
from asyncpool.settings import rate_list

MAX_BATCH: Final = 256
MAX_BYTES: Final = 8 * 1024 * 1024  # a server hangs up on a client that is 64 MB behind
# After an outage, other workers need a moment to renew the leases of the jobs that they hold.
SETTLE_AFTER_RECONNECT: Final = 1.0
POLL_EVERY: Final = 0.25  # nothing announces a retry or a delayed job that has fallen due
# A job's announcement can outrun its storing, so a fetch that follows one lingers a moment.
LINGER_NANOSECONDS: Final = 20_000_000


class Feeder:
    def __init__(
        self,
        broker: Broker,
        lane: PoolLane,
        workers: int,
        handle: Callable[[str, Msg, Callable[[], None]], Awaitable[None]],
    ) -> None:
        self._broker = broker
        self._client = broker.link.client
        self._lane = lane
        self._workers = workers
        self._handle = handle
        self._queued: dict[Job[Any], None] = {}  # slots that have no worker yet
        self._hungry: deque[asyncio.Future[Msg]] = deque()  # slots that have one
        self._rate = Gate(rate_list("rate", broker.app.lanes[lane.name].rate))
        self._unspent: set[Job[Any]] = set()  # slots that may yet use one of its starts
        self._backlog = 0  # our guess at what the server could deliver now
        self._changed = asyncio.Event()
        self._fetched = asyncio.Event()
        self._fetch_number = self._expected = self._received = 0
        self._inbox = self._client.new_inbox()
        self._listening = self._announced = self._stopping = self._cut_short = False

    async def run(self) -> None:
        await self._client.subscribe(f"{self._inbox}.*", cb=self._on_reply, pending_bytes_limit=-1)
        while not self._stopping:
            if self._client.is_closed:
                raise BrokerError("the connection to NATS is closed")
            self._changed.clear()
            try:
                await self._step()
            except nats.errors.Error:  # the link has logged it
                await asyncio.sleep(POLL_EVERY)
        self._dismiss_slots()

    def stop(self) -> None:
        """Fetch no more. One under way is not cancelled: the server would still answer it."""
        self._stopping = True
        self._changed.set()

    async def _step(self) -> None:
        now = asyncio.get_running_loop().time()
        settled = now > self._broker.link.reconnected_at + SETTLE_AFTER_RECONNECT
        if not (self._backlog and settled and self._client.is_connected):
            self._dismiss_slots()
            await self._await_sign_of_work()
            self._backlog = 1
            return
        wanted = min(self._backlog, self._workers) - len(self._queued) - len(self._hungry)
        for _ in range(int(min(wanted, self._rate.allowance(1, now) - len(self._unspent)))):
            slot = self._lane.submit_nowait(self._slot)
            self._queued[slot] = None
            self._unspent.add(slot)
        if self._hungry:
            await self._fetch(min(len(self._hungry), MAX_BATCH))
        elif self._unspent:
            await _wait_at_most(self._changed, POLL_EVERY)
        else:
            opens_at = self._rate.opens_at(1)
            await _wait_at_most(self._changed, max(opens_at - now, 0.001))
            self._rate.ring(opens_at, asyncio.get_running_loop().time())

    async def _await_sign_of_work(self) -> None:
        """A job being published, or the next poll."""
        if self._listening or not self._client.is_connected:
            return await _wait_at_most(self._changed, POLL_EVERY)
        # For one message only: a busy lane would send us every job twice.
        subject = self._broker.names.subject("jobs", self._lane.name)
        self._listening = True
        await (await self._client.subscribe(subject, cb=self._on_publish)).unsubscribe(limit=1)

    async def _fetch(self, count: int) -> None:
        # nats-py's own fetch cannot return at once with what there is, nor take a late answer.
        wait = {"expires": LINGER_NANOSECONDS} if self._announced else {"no_wait": True}
        self._announced = self._cut_short = False
        most_bytes = max(MAX_BYTES, 2 * self._client.max_payload)
        self._fetch_number += 1
        self._expected, self._received, self._backlog = count, 0, 0
        self._fetched.clear()
        stream = self._broker.names.stream("jobs", self._lane.name)
        await self._client.publish(
            f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{CONSUMER}",
            json.dumps({"batch": count, "max_bytes": most_bytes, **wait}).encode(),
            reply=f"{self._inbox}.{self._fetch_number}",
        )
        await _wait_at_most(self._fetched, 1)
        if self._received < count and not self._cut_short:
            self._backlog = 0

    async def _on_publish(self, _: Msg) -> None:
        self._listening, self._announced = False, True
        self._changed.set()

    async def _on_reply(self, message: Msg) -> None:
        if not message.reply:  # a status: there is no more for that fetch
            if message.subject == f"{self._inbox}.{self._fetch_number}":
                self._cut_short = (message.headers or {}).get("Status") == "409"  # by max_bytes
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
        try:
            await self._handle(
                self._lane.name, await self._next_message(), partial(self._spend, job)
            )
        finally:
            if job in self._unspent:
                self._unspent.remove(job)
                if self._backlog:
                    self._changed.set()

    async def _next_message(self) -> Msg:
        if self._stopping:
            raise asyncio.CancelledError
        arrival: asyncio.Future[Msg] = asyncio.get_running_loop().create_future()
        self._hungry.append(arrival)
        self._changed.set()
        try:
            return await arrival
        except asyncio.CancelledError:
            if not arrival.cancelled():
                await arrival.result().nak()
            raise

    def _spend(self, slot: Job[Any]) -> None:
        self._unspent.remove(slot)
        if self._rate.restricts:
            self._rate.take(1, asyncio.get_running_loop().time())
            if self._backlog:
                self._changed.set()

    def _dismiss_slots(self) -> None:
        """An unused slot ends as cancelled, which an adaptive limit takes no lesson from."""
        while self._queued:
            slot, _ = self._queued.popitem()
            self._unspent.discard(slot)
            slot.cancel()
        while self._hungry:
            self._hungry.pop().cancel()


async def _wait_at_most(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
