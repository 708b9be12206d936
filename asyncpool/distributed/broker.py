"""Jobs and results in JetStream."""

from __future__ import annotations

import asyncio
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, Final, Literal

import nats.errors
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import APIError, KeyWrongLastSequenceError, NotFoundError
from nats.js.kv import KeyValue

from asyncpool import QueueFull
from asyncpool.distributed import wire
from asyncpool.distributed.errors import BrokerError, JobNotFound
from asyncpool.distributed.layout import Layout
from asyncpool.distributed.link import Link

if TYPE_CHECKING:
    from asyncpool.distributed.app import App

STORE_FAILED: Final = 10077
LONGEST_POLL: Final = 30.0


class Broker:
    def __init__(self, app: App) -> None:
        self.app = app
        self.link = Link()
        self.names = wire.Names(app.name)
        self.layout = Layout(app, self.link)
        self._waiting_for_room: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @classmethod
    @asynccontextmanager
    async def connect(cls, app: App, url: str, options: Mapping[str, Any]) -> AsyncIterator[Broker]:
        broker = cls(app)
        await broker.link.open(url, {**app.nats_options, **options})
        try:
            yield broker
        finally:
            await broker.link.close()

    @property
    def size_limit(self) -> int:
        """Checked before publishing, since the server hangs up on anything larger."""
        return self.link.client.max_payload - wire.HEADROOM

    async def publish(self, lane: str, job_id: str, data: bytes) -> None:
        line = self._waiting_for_room[lane]
        if not line.locked() and await self.try_publish(lane, job_id, data):
            return
        if self.app.lanes[lane].overflow == "reject":
            raise QueueFull(f"lane {lane!r} has reached its queue_size")
        async with line:  # so that one submitter polls, and the rest keep their order
            pause = 0.005
            while not await self.try_publish(lane, job_id, data):
                await asyncio.sleep(pause)
                pause = min(2 * pause, 0.25)

    async def try_publish(self, lane: str, job_id: str, data: bytes) -> bool:
        """Store a job, or return False if its lane is full."""
        # One id across timeouts, so that the job is stored once. A new one after "full",
        # since a cluster remembers the ids that it refused.
        headers = {"Nats-Msg-Id": uuid.uuid4().hex}
        subject = self.names.subject("jobs", lane, job_id)
        try:
            await self.link.ask(partial(self.link.js.publish, subject, data, headers=headers))
        except APIError as error:
            if error.err_code == STORE_FAILED and "maximum messages" in (error.description or ""):
                return False
            raise BrokerError(f"NATS did not store the job: {error.description}") from error
        return True

    async def store_result(self, job_id: str, data: bytes) -> bytes:
        """Store a result unless there is one already, and return the one that stands."""
        while True:
            try:
                await self.link.ask(partial(self.layout.results.create, job_id, data), inf)
                return data
            except (KeyWrongLastSequenceError, NotFoundError):  # the latter: it has just gone
                if (first := await self.read(self.layout.results, job_id)) is not None:
                    return first

    async def result(self, job_id: str, known_to_exist: bool) -> bytes:
        """Listen for the worker's announcement, and read the bucket in case it is missed."""
        news: asyncio.Queue[bytes | None] = asyncio.Queue()

        async def announced(message: Msg) -> None:
            news.put_nowait(message.data)

        look_again = partial(news.put_nowait, None)
        subscribe = partial(self.link.client.subscribe, self.names.done(job_id), cb=announced)
        subscription = await self.link.ask(subscribe, inf)
        self.link.on_change.add(look_again)
        try:
            pause = 1.0
            while True:
                # A job leaves its lane only after its result is stored, so ask in this order.
                exists = known_to_exist or await self._is_queued(job_id)
                if (data := await self.read(self.layout.results, job_id)) is not None:
                    return data
                if not exists:
                    raise JobNotFound(f"no job {job_id}: a wrong id, or its result has expired")
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        if (data := await news.get()) is not None:
                            return data
                pause = min(2 * pause, LONGEST_POLL)
                known_to_exist = known_to_exist and pause < LONGEST_POLL
        finally:
            self.link.on_change.discard(look_again)
            with suppress(nats.errors.Error):
                await subscription.unsubscribe()

    async def read(self, bucket: KeyValue, job_id: str) -> bytes | None:
        try:
            return (await self.link.ask(partial(bucket.get, job_id), inf)).value
        except NotFoundError:
            return None

    async def find(
        self, kind: Literal["jobs", "failed"], job_id: str
    ) -> tuple[str, api.RawStreamMsg] | None:
        """The lane that holds this job, and its message there."""
        for lane in self.app.lanes:
            where = self.names.stream(kind, lane), self.names.subject(kind, lane, job_id)
            with suppress(NotFoundError):
                return lane, await self.link.ask(partial(self.link.js.get_last_msg, *where), inf)
        return None

    async def _is_queued(self, job_id: str) -> bool:
        return await self.find("jobs", job_id) is not None
