"""One app's jobs and results in JetStream, over one connection."""

import re
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from math import inf
from typing import Any, Self

from asyncpool import QueueFull
from asyncpool.distributed.jetstream.api import JetStream
from asyncpool.distributed.jetstream.claims import Claims
from asyncpool.distributed.jetstream.connection import Connection
from asyncpool.distributed.jetstream.consumers import CONSUMER, Consumers
from asyncpool.distributed.jetstream.failed import FailedJobs
from asyncpool.distributed.jetstream.jobs import Jobs
from asyncpool.distributed.jetstream.layout import Layout
from asyncpool.distributed.jetstream.names import Names, Stream
from asyncpool.distributed.jetstream.outcomes import Outcomes
from asyncpool.distributed.jetstream.records import ProgressNotes, Results
from asyncpool.distributed.jetstream.rollcall import RollCall
from asyncpool.distributed.jetstream.session import NatsSession
from asyncpool.distributed.jetstream.space import Space
from asyncpool.distributed.jetstream.sweeper import Sweeper
from asyncpool.distributed.jetstream.waiters import Waiters
from asyncpool.distributed.store import StoreSettings


class NatsStore:
    def __init__(self, app: StoreSettings, connection: Connection, js: JetStream) -> None:
        self._app = app
        self._connection = connection
        self._js = js
        self._names = names = Names(app.name)
        self.layout = Layout(app, names, connection, js)
        self.failed = FailedJobs(connection, js, self.layout)
        self._roll_call = RollCall(connection, names.replies)
        self._space = Space(js, app.replicas)
        self._jobs = Jobs(app.lanes, connection, js, self.layout, self._space)
        self._results = Results(connection, js, names)
        self._notes = ProgressNotes(js, names, self.layout)
        self._waiters = Waiters(connection, names.done, self._results, self._is_unfinished)

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, app: StoreSettings, url: str, options: Mapping[str, Any], lease: float = inf
    ) -> AsyncIterator[Self]:
        """A server that falls silent is left well within `lease`."""
        options = dict(options)
        domain = options.pop("domain", None)
        if domain is not None and not (
            isinstance(domain, str) and re.fullmatch(r"[^\s.*>]+", domain)
        ):
            raise ValueError(f"domain must be a name without spaces, '.', '*' or '>': {domain!r}")
        connection, store = Connection(), None
        try:
            await connection.open(url, options, lease)
            js = JetStream(connection, domain)
            await js.check_enabled()
            yield (store := cls(app, connection, js))
        finally:
            await connection.close()
            if store is not None:
                await store._waiters.close()

    @property
    def size_limit(self) -> int:
        return self._connection.size_limit

    async def submit(self, lane: str, job_id: str, data: bytes, delayed: bool) -> None:
        await self._jobs.submit(lane, job_id, data, delayed)

    async def result(self, job_id: str, known_to_exist: bool) -> bytes:
        return await self._waiters.result(job_id, known_to_exist)

    async def open_session(self, lanes: Sequence[str], workers: int, lease: float) -> NatsSession:
        js, names, roll_call = self._js, self._names, self._roll_call
        contents = self._jobs, self._results, self._notes, self.failed
        session = NatsSession(
            lanes,
            lease,
            self.layout,
            Consumers(js, names, roll_call, lease),
            Claims(
                self._connection,
                js,
                *contents,
                Outcomes(roll_call, names.unstored, self._space, workers),
            ),
            Sweeper(js, names, self.layout, roll_call, *contents),
        )
        await session.open()
        return session

    async def retry(self, job_id: str) -> None:
        """Queue a failed job again. Its record goes last, so an interruption loses nothing."""
        lane, record = await self.failed.find(job_id)
        stream, size = self.layout.lanes[lane].jobs, self._app.lanes[lane].queue_size
        if isinstance(size, int) and await self._count(stream) >= size:
            raise QueueFull(f"lane {lane!r} is full: try again later")
        await self._notes.delete(job_id, (await self._notes.read(job_id))[1])
        await self._results.delete(job_id)
        await self._jobs.copy(lane, job_id, record.data, stream, uuid.uuid4())
        await self.failed.delete(lane, record)

    async def status(self) -> dict[str, dict[str, int]]:
        lanes = {}
        for lane, (jobs, delayed, failed) in self.layout.lanes.items():
            backlog = in_flight = 0
            for stream in (jobs, delayed):
                stored = await self._count(stream)
                consumer = await self._js.consumer(stream, CONSUMER)
                seen = min(stored, consumer.num_ack_pending) if consumer else 0
                backlog, in_flight = backlog + stored - seen, in_flight + seen
            lanes[lane] = {
                "backlog": backlog,
                "in_flight": in_flight,
                "failed": await self._count(failed),
            }
        return lanes

    async def _count(self, stream: Stream) -> int:
        info = await self._js.stream(stream)
        return info.state.messages if info else 0  # nothing has used this lane yet

    async def _is_unfinished(self, job_id: str) -> bool:
        return await self._jobs.exists(job_id) or await self._roll_call.anyone(
            self._names.unstored, job_id
        )
