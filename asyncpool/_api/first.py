"""`first`: a stream that ends at its first success."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from asyncpool._api.scope import errors_of
from asyncpool._api.stream import Stream
from asyncpool._base.iterables import Input, each_of
from asyncpool._core.job import Job, JobState

T = TypeVar("T")


class Race:
    def __init__(self, stagger: float | None) -> None:
        self._stagger = stagger
        self._early_starts = asyncio.Semaphore(0)  # one for each failure

    def paced(self, items: Input) -> Input:
        return self._staggered(items) if self._stagger else items

    async def winner_of(self, jobs: Stream[Job[T]]) -> T:
        failed: list[Job[Any]] = []
        async with jobs:
            async for job in jobs:
                if job.state is JobState.SUCCEEDED:
                    errors_of(failed)  # read, so that they are not logged
                    return job.result()
                failed.append(job)
                self._early_starts.release()
        if not failed:
            raise ValueError("first() needs at least one item")
        raise BaseExceptionGroup(f"all {len(failed)} jobs failed", list(errors_of(failed).values()))

    async def _staggered(self, items: Input) -> AsyncGenerator[Any, None]:
        async with aclosing(each_of(items)) as each:
            async for item in each:
                yield item
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._stagger):
                        await self._early_starts.acquire()
