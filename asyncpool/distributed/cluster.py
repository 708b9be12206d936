"""What `app.connect()` gives: the ways to submit a job, and to find one."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Final, ParamSpec, TypeVar, TypeVarTuple, Unpack

from asyncpool._base.keywords import check_not_declared
from asyncpool.distributed.catalog import Catalog
from asyncpool.distributed.job import Client, RemoteJob, check_id
from asyncpool.distributed.options import RemoteOptions, check_options, make_job
from asyncpool.distributed.place import Place, while_waiting
from asyncpool.distributed.store import Store

T = TypeVar("T")
P = ParamSpec("P")
Args = TypeVarTuple("Args")

OPTIONS: Final = frozenset(RemoteOptions.__annotations__)
SPELLINGS: Final = (
    "write options({0}=...).submit({1}, ...) for the job, "
    "or options().submit({1}, ..., {0}=...) for the task"
)


class Cluster:
    """One connection to an app's jobs. It belongs to the event loop that made it."""

    def __init__(self, app: Catalog, store: Store) -> None:
        self._client = Client(app, store, asyncio.get_running_loop())

    async def submit(
        self, fn: Callable[[*Args], Awaitable[T]], /, *args: *Args, **options: Unpack[RemoteOptions]
    ) -> RemoteJob[T]:
        """Return once the job is stored. If this is cancelled, the job may still run."""
        for name in options:
            if name not in OPTIONS and self._client.app.task_for(fn).parameters.has(name):
                raise TypeError(f"{name} is the task's: write options().submit(fn, {name}=...)")
        bound = BoundCluster(self._client, options)
        check_not_declared(fn, len(args), options, SPELLINGS)
        return await bound.submit(fn, *args)

    async def run(
        self, fn: Callable[[*Args], Awaitable[T]], /, *args: *Args, **options: Unpack[RemoteOptions]
    ) -> T:
        """Submit a job and return its result. Cancelling this leaves the job alone."""
        return await (await self.submit(fn, *args, **options))

    def options(self, **options: Unpack[RemoteOptions]) -> BoundCluster:
        """`submit` and `run` with these options. Their keywords go to the task."""
        return BoundCluster(self._client, options)

    def job(self, job_id: str) -> RemoteJob[Any]:
        """The handle of a job that any process submitted."""
        return RemoteJob(self._client, check_id(job_id))


class BoundCluster:
    """Submits with these options, and passes every keyword to the task. It can be reused."""

    def __init__(self, client: Client, options: Mapping[str, Any]) -> None:
        self._client = client
        self._options = check_options(client.app, client.store, options)

    async def submit(
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> RemoteJob[T]:
        """Return once the job is stored. If this is cancelled, the job may still run."""
        app, store, _ = client = self._client
        client.check_loop()
        job = await make_job(app, store, app.task_for(fn), args, kwargs, self._options)
        children = None
        if (place := Place.of_caller(app.name)) is not None:
            job.parent = place.handle
            children = place.children_in(job.lane, app.lanes[job.lane]) if job.needs_room else None
        if children is not None:
            job.needs_room = not children.take_a_pass()
            job.instead_of_room = partial(children.one_has_ended, self._wait_for)
        async with while_waiting(None):
            await store.submit(job)
        if children is not None:
            children.add(job.handle)
        if job.name is not None:  # it may be an earlier job, with other limits
            return RemoteJob(client, self._options["id"])
        return RemoteJob(client, job.handle, job.gives_up_at)

    async def run(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Submit a job and return its result. Cancelling this leaves the job alone."""
        return await (await self.submit(fn, *args, **kwargs))

    async def _wait_for(self, handle: str) -> None:
        async with while_waiting(handle):
            await self._client.store.result(handle, False)
