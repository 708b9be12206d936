"""What `app.connect()` gives: the ways to submit a job and to get its result."""

from __future__ import annotations

import time
import uuid
from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import Any, Generic, TypedDict, TypeVar, TypeVarTuple, Unpack

import msgspec

from asyncpool import JobOptions, Retry
from asyncpool._base import checks
from asyncpool._base.settings import check_retry
from asyncpool.distributed import wire
from asyncpool.distributed.catalog import Catalog
from asyncpool.distributed.store import Store
from asyncpool.distributed.task import decode_result

T = TypeVar("T")
Args = TypeVarTuple("Args")


class RemoteOptions(TypedDict, total=False):
    lane: str | None
    timeout: float | None
    retry: Retry | None
    delay: float


class RemoteJob(Generic[T]):
    """Await it for the result. Cancelling that wait leaves the job alone."""

    def __init__(self, app: Catalog, store: Store, job_id: str, known_to_exist: bool) -> None:
        self.id = job_id
        self._app = app
        self._store = store
        self._known_to_exist = known_to_exist

    def __repr__(self) -> str:
        return f"<RemoteJob {self.id}>"

    def __await__(self) -> Generator[Any, None, T]:
        data = yield from self._store.result(self.id, self._known_to_exist).__await__()
        return decode_result(data, self._app.tasks)  # type: ignore[no-any-return]


class Cluster:
    def __init__(self, app: Catalog, store: Store) -> None:
        self._app = app
        self._store = store

    async def submit(
        self, fn: Callable[[*Args], Awaitable[T]], /, *args: *Args, **options: Unpack[RemoteOptions]
    ) -> RemoteJob[T]:
        """Return once the job is stored. If this is cancelled, the job may still run."""
        task = self._app.task_for(fn)
        refuse_options(options, RemoteOptions.__annotations__)
        lane = self._app.lane_named(options.get("lane") or task.lane)
        message = wire.Message(1, task.name, task.encode_args(args))
        if "timeout" in options:
            message.timeout = checks.time_limit("timeout", options["timeout"])
        if "retry" in options:
            message.retry = _as_data(check_retry(options["retry"]) or Retry(attempts=1))
        if delay := checks.not_negative("delay", options.get("delay", 0)):
            message.not_before = time.time() + delay
        data = msgspec.json.encode(message)
        if len(data) > self._store.size_limit:
            raise ValueError(
                f"the arguments of {task.name!r} take {len(data):,} bytes and the limit is "
                f"{self._store.size_limit:,}: store the data elsewhere and pass a reference"
            )
        job_id = uuid.uuid4().hex
        await self._store.submit(lane, job_id, data, delayed=delay > 0)
        return RemoteJob(self._app, self._store, job_id, known_to_exist=True)

    async def run(
        self, fn: Callable[[*Args], Awaitable[T]], /, *args: *Args, **options: Unpack[RemoteOptions]
    ) -> T:
        """Submit a job and return its result. Cancelling this leaves the job alone."""
        return await (await self.submit(fn, *args, **options))

    def job(self, job_id: str) -> RemoteJob[Any]:
        """The handle of a job that any process submitted."""
        return RemoteJob(self._app, self._store, check_id(job_id), known_to_exist=False)


def check_id(job_id: str) -> str:
    if not wire.JOB_ID.fullmatch(checks.instance("a job's id", job_id, str, "a str")):
        raise ValueError(f"a job's id is the 32 hex digits of job.id, not {job_id!r}")
    return job_id


def refuse_options(given: Iterable[str], known: Iterable[str]) -> None:
    for name in given:
        if name in known:
            continue
        if name == "priority":
            raise TypeError("priority cannot hold across machines: use a lane for each class")
        if name in JobOptions.__annotations__:
            raise TypeError(f"{name} cannot be used here: the options are {', '.join(known)}")
        checks.unknown_option(name, known, "pass a task's arguments by position")


def _as_data(retry: Retry) -> wire.Backoff:
    if retry.on is not Exception or callable(retry.backoff):
        raise TypeError(
            "a retry with on= or a backoff function cannot be sent: set it in @app.task"
        )
    return wire.Backoff(retry.attempts, retry.backoff, retry.max_backoff, bool(retry.jitter))
