"""The handle of a batch of durable jobs."""

import asyncio
from collections.abc import AsyncIterator, Generator
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Final, Generic, TypeVar

from asyncpool.distributed._client.caller import while_busy, while_waiting
from asyncpool.distributed._client.job import (
    Client,
    RemoteJob,
    ended_job,
    has_ended,
    refuse_a_deadlock,
)
from asyncpool.distributed._store.interface import Batches, EndedJob, StoredBatch
from asyncpool.distributed.errors import JobNotFound

T_co = TypeVar("T_co", covariant=True)

SHORTEST_LOOK: Final = 0.02
LONGEST_LOOK: Final = 0.5


@dataclass(frozen=True, slots=True)
class BatchStatus:
    """How many of a batch's jobs are in each state. Those that expired count as `failed`.

    It is `done` once its input has ended, or it was cancelled, and every job has ended.
    """

    total: int
    queued: int
    running: int
    succeeded: int
    failed: int
    cancelled: int
    done: bool


class Batch(Generic[T_co]):
    """The jobs of one `submit_many`, which its `id` finds again from any process.

    Await it for the results in order, or use `async for` to get each job as it ends. Cancelling
    either leaves the jobs alone.
    """

    def __init__(self, client: Client, batch_id: str) -> None:
        self.id = batch_id
        self._client = client

    def __repr__(self) -> str:
        return f"<Batch {self.id!r}>"

    def __await__(self) -> Generator[Any, None, list[T_co]]:
        return self._results().__await__()

    async def __aiter__(self) -> AsyncIterator[RemoteJob[T_co]]:
        seen: set[str] = set()
        last: EndedJob | None = None
        pause = SHORTEST_LOOK
        with while_busy():
            while True:
                batch = await self._find()
                is_done = not (batch.is_open or await self._store.last_unfinished(batch.token))
                # Jobs do not commit in the order of their times, so the last pass reads them all.
                async for last in self._store.ended(batch.token, None if is_done else last):  # noqa: B020
                    if last.handle not in seen:
                        seen.add(last.handle)
                        pause = SHORTEST_LOOK
                        yield ended_job(self._client, last.handle, last.result)
                if is_done:
                    return
                if (awaited := await self._store.last_unfinished(batch.token)) is not None:
                    await refuse_a_deadlock(self._client, awaited)
                async with while_waiting(awaited):
                    await asyncio.sleep(pause := min(2 * pause, LONGEST_LOOK))

    async def status(self) -> BatchStatus:
        """Raises `JobNotFound` if there is no such batch. Cancelling this changes nothing."""
        batch = await self._find()
        queued, running, *_ = counts = await self._store.count(batch.token)
        return BatchStatus(sum(counts), *counts, not (batch.is_open or queued or running))

    async def cancel(self) -> int:
        """Cancel its unfinished jobs, stop its submitter and skip its `then`. Returns how many.

        If this call is itself cancelled once it has begun, a worker finishes it.
        """
        return await self._store.cancel((await self._find()).token)

    @property
    def _store(self) -> Batches:
        self._client.check_loop()
        return self._client.store.batches()

    async def _find(self) -> StoredBatch:
        if (batch := await self._store.find(self.id)) is None:
            why = "the id is wrong, its results have expired, or its transaction has not committed"
            raise JobNotFound(f"no batch {self.id!r}: {why}")
        return batch

    async def _results(self) -> list[T_co]:
        pause = SHORTEST_LOOK
        with while_busy():
            while True:
                batch = await self._find()
                if (last := await self._store.last_unfinished(batch.token)) is not None:
                    with suppress(JobNotFound):
                        await has_ended(RemoteJob(self._client, last))
                elif batch.is_open:
                    async with while_waiting(None):
                        await asyncio.sleep(pause := min(2 * pause, LONGEST_LOOK))
                else:
                    break
            ended = [job async for job in self._store.ended(batch.token, None)]
        results = []
        for job in sorted(ended, key=attrgetter("position", "handle")):
            try:
                results.append(await ended_job(self._client, job.handle, job.result))
            except Exception as error:
                error.add_note(f"for item {job.position} of batch {self.id!r}, job {job.handle}")
                raise
        return results
