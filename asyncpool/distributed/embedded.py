"""The stand-in for a broker: an in-process pool, with the same encoding, limits and errors."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from typing import Any, Final

import msgspec

from asyncpool import Job, Pool
from asyncpool._base.log import log
from asyncpool.distributed import wire
from asyncpool.distributed.catalog import Catalog
from asyncpool.distributed.errors import JobNotFound
from asyncpool.distributed.task import encode_failure

MAX_RESULTS: Final = 100_000


class Embedded:
    size_limit = 1024 * 1024 - wire.HEADROOM  # a NATS server's default

    def __init__(self, app: Catalog, workers: int) -> None:
        self.pool = Pool(workers, lanes=app.lanes, name=app.name, on_done=self._store)
        self._app = app
        self._places = {name: lane.queue_size for name, lane in app.lanes.items()}
        self._unfinished: dict[str, Job[Any]] = {}
        self._results: OrderedDict[str, tuple[float, bytes]] = OrderedDict()

    async def submit(self, lane: str, job_id: str, data: bytes, delayed: bool) -> None:
        message = msgspec.json.decode(data, type=wire.Message)
        timeout, retry = self._app.limits(message, lane)
        delay = max(0, message.not_before - time.time())
        if delayed:  # it brings its own place, for as long as it is not due
            self._add_places(lane, 1)
            asyncio.get_running_loop().call_later(delay, self._add_places, lane, -1)
        job = await self.pool.submit(
            self._attempt,
            job_id,
            message,
            name=message.task,
            lane=lane,
            timeout=timeout,
            retry=retry,
            delay=delay,
        )
        if not job.done():
            self._unfinished[job_id] = job

    async def result(self, job_id: str, known_to_exist: bool) -> bytes:
        if (job := self._unfinished.get(job_id)) is not None:
            await asyncio.wait([job])  # type: ignore[type-var]
        self._expire()
        if job_id not in self._results:
            raise JobNotFound(f"no job {job_id} here: the id is wrong, or its result has expired")
        return self._results[job_id][1]

    def _add_places(self, lane: str, count: int) -> None:
        if isinstance(size := self._places[lane], int):
            self._places[lane] = size + count
            self.pool.lanes[lane].resize(queue_size=size + count)

    async def _attempt(self, job_id: str, message: wire.Message) -> object:
        task = self._app.tasks[message.task]
        return await task.fn(*task.decode_args(message.args))

    def _store(self, job: Job[Any]) -> None:
        job_id, message = job.args
        try:
            data = self._app.tasks[message.task].encode_result(job.result(), self.size_limit)
        except BaseException as error:
            if not job.cancelled():
                log.error("job failed", job=job.name, id=job_id, exc_info=error)
            data = encode_failure(message.task, error, self.size_limit)
        self._unfinished.pop(job_id, None)
        self._results[job_id] = (time.monotonic() + self._app.result_ttl, data)
        self._expire()

    def _expire(self) -> None:
        results, now = self._results, time.monotonic()
        while results and (len(results) > MAX_RESULTS or next(iter(results.values()))[0] < now):
            results.popitem(last=False)
