"""What clients and workers need from a place that keeps jobs.

A store knows a job by its handle (see `format.handle_of`), and its message and result as bytes.
"""

from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Mapping,
    Sequence,
)
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple, Protocol

from asyncpool import Lane
from asyncpool.distributed import format


class StoreSettings(Protocol):
    """The part of an `App` that shapes its store."""

    name: str
    result_ttl: float
    replicas: int

    @property
    def lanes(self) -> Mapping[str, Lane]: ...


@dataclass(slots=True)
class NewJob:
    handle: str
    lane: str
    task: str
    data: bytes
    name: str | None = None  # the id that its submitter chose, so it may be there already
    not_before: float | None = None
    needs_room: bool = True
    instead_of_room: Callable[[], Awaitable[None]] | None = None  # it may go in once this returns
    parent: str | None = None  # the job whose task submits it
    # These are for stores that do not refuse them.
    priority: float = 0
    key: str = ""
    after: Sequence[str] = ()
    connection: Any = None
    # Copies of what the message says.
    cost: float = 1
    gives_up_at: float = inf


class Unfinished(NamedTuple):
    data: bytes
    progress: format.Progress
    is_running: bool


class Located(NamedTuple):
    lane: str
    data: bytes | None  # its message, unless it can never run again


class Failure(NamedTuple):
    id: str
    lane: str
    task: str
    error: format.Error
    failed_at: float


@dataclass(slots=True)
class LaneCounts:
    ready: int = 0
    delayed: int = 0  # until a time, a retry or other jobs
    running: int = 0
    failed: int = 0
    oldest_wait: float = 0.0
    paused: bool = False


class QueueCounts(NamedTuple):
    lanes: dict[str, LaneCounts]  # the app's, and then any other that has jobs or is paused
    workers: list[format.Presence]


class Claim(Protocol):
    """A worker's hold on one job. The store renews it until `finish`, `retry` or `release`."""

    handle: str
    lane: str
    data: bytes
    progress: format.Progress
    starts_at: float  # on the loop's clock: its turn under the rates
    holds_a_key: bool  # a place under `key_limit`

    @property
    def priority(self) -> float: ...

    @property
    def ready_at(self) -> float:
        """Since when it could have started, on the store's clock."""

    # The worker sets these.
    is_running: bool
    on_called_off: Callable[[], None]  # the job was cancelled, or is another worker's now

    async def open(self) -> bool:
        """Read `progress`. False if the job needs no run now, and has been dealt with."""

    @property
    def unexplained(self) -> bool:
        """It may have killed a worker, and the store will not count it if it does so again."""

    async def note(self, progress: format.Progress) -> None:
        """Store this, if there is space, for `look_up` and for whoever claims the job next."""

    async def lend_key(self, handle: str) -> None:
        """Until cancelled, lend this job's place to one with its key that the awaited job needs."""

    async def finish(self, result: bytes, outcome: format.Outcome) -> None:
        """End the job with this result, unless it has one already. It may be stored later."""

    async def retry(self, progress: format.Progress, wait: float) -> None: ...

    async def release(self, wait: float = 0) -> None:
        """Hand the job back. Does nothing after `finish`, `retry` or another `release`."""


class LaneSource(Protocol):
    """Where one worker process gets one lane's jobs."""

    @property
    def backlog(self) -> int:
        """A guess at how many could be claimed now."""

    async def wait_for_work(self) -> None:
        """Return within a moment, sooner if `backlog` rises."""

    async def claim(self, count: int) -> Sequence[Claim]:
        """At most `count` jobs, without waiting for more to be submitted."""


class Session(Protocol):
    """One worker process's dealings with a store."""

    @property
    def sources(self) -> Mapping[str, LaneSource]: ...

    @property
    def is_saving(self) -> bool:
        """Whether some outcome is not stored yet."""

    def chores(self) -> list[Coroutine[Any, Any, None]]:
        """To run for as long as this process holds jobs. None ends, but by failing."""

    async def close(self) -> None: ...


class Store(Protocol):
    @property
    def size_limit(self) -> int:
        """The bytes that a job's message, or its result, may take."""

    async def prepare(self) -> None:
        """Make what storing a job needs, and apply the app's settings. Reading needs neither."""

    def check_options(self, given: Collection[str]) -> None:
        """Raise a `TypeError` that names one which this store cannot honour."""

    async def now(self) -> float:
        """Unix time, on the clock that all of this store's users go by."""

    async def submit(self, job: NewJob) -> None:
        """Return once the job is stored, or another with its handle is found."""

    async def result(self, handle: str, known_to_exist: bool) -> bytes:
        """Wait for it."""

    async def look_up(self, handle: str) -> bytes | Unfinished | None:
        """The job's result, if it has one."""

    async def end(self, handle: str, result: format.Result, even_if_running: bool) -> bool:
        """Give a job this result, and call off its run. False if it had one already."""

    async def last_tick(self, schedule: str, otherwise: float) -> float:
        """If none is stored, `otherwise` becomes it."""

    async def note_tick(self, schedule: str, tick: float) -> None:
        """The last tick never goes back."""

    async def locate(self, handle: str) -> Located | None:
        """None if the store no longer knows the job's lane."""

    async def ping(self) -> None:
        """Return once the store has shown that it is in reach."""

    async def counts(self) -> QueueCounts: ...

    async def set_paused(self, lane: str, is_paused: bool) -> None:
        """Workers claim no job of a paused lane."""

    async def purge(self, lane: str) -> int:
        """End as purged the jobs that wait in the lane now, and return how many."""

    def failures(self) -> AsyncIterator[Failure]:
        """Oldest first in each lane."""

    async def retry(self, handle: str) -> bool:
        """Queue a failed job again. False if it is not on the list."""

    async def discard(self, handle: str) -> bool:
        """Take a failed job off the list. False if it was not on it."""

    async def open_session(self, worker: format.Presence, lease: float) -> Session: ...
