"""What clients and workers need from a place that keeps jobs."""

from collections.abc import Mapping
from typing import Protocol

from asyncpool import Lane
from asyncpool.distributed import wire


class StoreSettings(Protocol):
    """The part of an `App` that shapes its store."""

    name: str
    result_ttl: float
    replicas: int

    @property
    def lanes(self) -> Mapping[str, Lane]: ...


class Store(Protocol):
    @property
    def size_limit(self) -> int:
        """The bytes that a job's message, or its result, may take."""

    async def submit(self, lane: str, job_id: str, data: bytes, delayed: bool) -> None:
        """Return once the job is stored. Only one that is not delayed needs room in its lane."""

    async def result(self, job_id: str, known_to_exist: bool) -> bytes: ...


class Claim(Protocol):
    """A worker's hold on one job. The store renews it until `finish`, `retry` or `release`."""

    id: str
    lane: str
    data: bytes
    progress: wire.Progress

    async def open(self) -> bool:
        """Read `progress`. False if the job needs no run now, and has been dealt with."""

    @property
    def unexplained(self) -> bool:
        """It has come back more often than its failed attempts account for."""

    async def note(self, progress: wire.Progress) -> None:
        """Store this, if there is space, for whoever claims the job next."""

    async def finish(self, result: bytes) -> None:
        """End the job with this result, unless it has one already. It may be stored later."""

    async def retry(self, progress: wire.Progress, wait: float) -> None: ...

    async def release(self, wait: float = 0) -> None:
        """Hand the job back. Does nothing after `finish`, `retry` or another `release`."""


class LaneSource(Protocol):
    """Where one worker process gets one lane's jobs."""

    @property
    def backlog(self) -> int:
        """A guess at how many could be claimed now."""

    async def wait_for_work(self) -> None:
        """Return within a moment, sooner if `backlog` rises."""

    async def claim(self, count: int) -> list[Claim]:
        """At most `count` jobs, without waiting for more to be submitted."""
