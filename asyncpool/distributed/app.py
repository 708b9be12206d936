"""An application's tasks and lanes, which submitters and workers both import."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from datetime import timedelta, tzinfo
from functools import partial
from typing import Any, Final, TypedDict, TypeVar, Unpack, overload

import msgspec

from asyncpool import Lane, Retry
from asyncpool._base import checks
from asyncpool._base.names import name_of
from asyncpool._base.settings import UNSET, Overflow, check_retry, with_defaults
from asyncpool.distributed import wire
from asyncpool.distributed.cluster import Cluster
from asyncpool.distributed.hosting import hosted
from asyncpool.distributed.options import refuse_unknown
from asyncpool.distributed.running import CURRENT_JOB, RunningJob
from asyncpool.distributed.schedules import schedule_for
from asyncpool.distributed.task import Task
from asyncpool.distributed.urls import MEMORY, open_store, scheme_of
from asyncpool.distributed.worker import LEASE, Worker

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])

_LOCAL_ONLY: Final = ("aging", "target", "key_queue_size")


class TaskOptions(TypedDict, total=False):
    lane: str | None
    timeout: float | None
    retry: Retry | None
    name: str | None
    aliases: Iterable[str]
    cron: str | None
    timezone: str | tzinfo | None
    every: float | timedelta | None


class App:
    """An application's tasks and lanes. Its `name` keeps its jobs apart from other apps'.

    `lifespan(cluster)` is entered around each worker. A job that no worker understands fails after
    `unknown_after` seconds. `nats_options` go to `nats.connect`, for the `asyncpool` command too.
    Among them, `domain` names a JetStream domain.
    """

    def __init__(
        self,
        name: str,
        *,
        lanes: Mapping[str, Lane] | None = None,
        queue_size: int | None = 100_000,
        overflow: Overflow = "wait",
        timeout: float | None = None,
        retry: Retry | None = None,
        result_ttl: float = 86_400,
        unknown_after: float = 3600,
        replicas: int = 1,
        lifespan: Callable[[Cluster], AbstractAsyncContextManager[object]] = nullcontext,
        nats_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = _check_name("the app's name", name)
        defaults = Lane(
            queue_size=queue_size,
            overflow=overflow,
            timeout=timeout,
            retry=retry,
            expires=None,
            deadline=None,
        )
        self.lanes = with_defaults({"default": Lane()} if lanes is None else lanes, defaults)
        for lane_name, lane in self.lanes.items():
            _check_name("a lane's name", lane_name)
            refused = [setting for setting in _LOCAL_ONLY if getattr(lane, setting) is not None]
            if lane.overflow == "drop_lowest":
                refused.append("overflow='drop_lowest'")
            if refused:
                raise ValueError(f"lane {lane_name!r}: {refused[0]} cannot hold across machines")
        if checks.positive("result_ttl", result_ttl) < 1:
            raise ValueError(f"result_ttl must be at least 1 second, not {result_ttl}")
        self.result_ttl = result_ttl
        self.unknown_after = checks.not_negative("unknown_after", unknown_after)
        self.replicas = checks.count("replicas", replicas)
        self.lifespan = lifespan
        self.nats_options = dict(nats_options or {})
        self.tasks: dict[str, Task] = {}  # by name, and by alias
        self._by_function: dict[object, Task] = {}

    @overload
    def task(self, fn: F, /) -> F: ...

    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> Callable[[F], F]: ...

    def task(self, fn: Any = None, /, **options: Any) -> Any:
        """Register an async function, under `name` or its own. It stays an ordinary function.

        `aliases` are its earlier names. With `cron` or `every`, workers submit it at each tick.
        """
        for option in options:
            refuse_unknown(option, TaskOptions.__annotations__)
        lane, timeout = options.get("lane"), options.get("timeout", UNSET)
        schedule = schedule_for(*map(options.get, ("cron", "timezone", "every")))
        if lane is not None or schedule is not None:
            self.lane_named(lane)
        if timeout is not UNSET:
            timeout = checks.time_limit("timeout", timeout)
        if (retry := options.get("retry", UNSET)) is not UNSET:
            check_retry(retry)
        if isinstance(aliases := options.get("aliases", ()), str):
            raise TypeError(f"aliases is a list of names: write aliases=[{aliases!r}]")

        def register(fn: Any) -> Any:
            if not inspect.iscoroutinefunction(fn):
                raise TypeError("a task is an async def: wrap a plain one in asyncpool.in_thread")
            names = [options.get("name") or fn.__name__, *aliases]
            for name in names:
                if checks.instance("a task's name", name, str, "a str") in self.tasks:
                    raise ValueError(f"two tasks are named {name!r}: give one a name=")
            self._by_function[fn] = task = Task(names[0], fn, lane, timeout, retry, schedule)
            self.tasks |= dict.fromkeys(names, task)
            return fn

        return register if fn is None else register(fn)

    def current_job(self) -> RunningJob | None:
        """The job that this code runs in, or None if the task was called as a plain function."""
        return CURRENT_JOB.get()

    @asynccontextmanager
    async def connect(
        self, url: str = MEMORY, *, workers: int | None = None, **nats_options: Any
    ) -> AsyncIterator[Cluster]:
        """Connect to a store. With `workers`, also run that many jobs at once in this process.

        With no `url` nothing is durable, `workers` is 100, and leaving the block waits for every
        job. Otherwise running jobs get 30 seconds to finish. An exception hands them back at once.
        """
        scheme = scheme_of(url)
        if scheme != "nats" and nats_options:
            checks.unknown_option(min(nats_options), ["workers"], "only NATS takes options here")
        if workers is None:
            workers = 100 if scheme == "memory" else 0
        self.check_tasks()
        worker = Worker(self, workers) if checks.count("workers", workers, least=0) else None
        async with open_store(self, url, self.nats_options | nats_options, LEASE) as store:
            await store.prepare()
            cluster = Cluster(self, store)
            if worker is None:
                yield cluster
                return
            async with self.lifespan(cluster):
                async with hosted(worker, store, cluster, is_volatile=scheme == "memory"):
                    yield cluster

    def check_tasks(self) -> None:
        """Raise now what would otherwise fail a job after it has run, or at its tick."""
        for task in self.tasks.values():
            _ = task.parameters.result
            if task.schedule is not None:
                task.parameters.encode((), {})

    def task_for(self, fn: Callable[..., object]) -> Task:
        checks.job_function(fn)
        if isinstance(fn, partial):
            raise TypeError("a partial cannot be sent: pass the task and its arguments")
        if (task := self._by_function.get(fn)) is None:
            raise ValueError(
                f"{name_of(fn)} is no task of {self.name!r}: decorate it with @app.task"
            )
        return task

    def lane_named(self, name: str | None) -> str:
        if (name or "default") not in self.lanes:
            problem = "this app has no default lane" if name is None else f"no lane {name!r}"
            raise ValueError(f"{problem}: pass lane= one of {list(self.lanes)}")
        return name or "default"

    def limits(self, message: wire.Message, lane: str) -> tuple[float | None, Retry | None]:
        """A job's timeout and retry: its own, or else its task's, or else its lane's."""
        task, settings = self.tasks[message.task], self.lanes[lane]
        timeout: Any = settings.timeout if task.timeout is UNSET else task.timeout
        retry: Any = settings.retry if task.retry is UNSET else task.retry
        if message.timeout is not msgspec.UNSET:
            timeout = checks.time_limit("timeout", message.timeout)
        if message.retry is not None:
            retry = Retry(**msgspec.structs.asdict(message.retry))
        return timeout, retry


def _check_name(what: str, name: str) -> str:
    if not 0 < len(wire.token(checks.instance(what, name, str, "a str"))) <= wire.MAX_NAME:
        raise ValueError(
            f"{what} must have 1 to {wire.MAX_NAME} characters, counting 3 for each byte that is "
            f"no ASCII letter or digit: {name!r}"
        )
    return name
