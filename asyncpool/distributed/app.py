"""An application's tasks and lanes, which submitters and workers both import."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any, Final, TypeVar, overload

import msgspec

from asyncpool import Lane, Retry
from asyncpool._base import checks
from asyncpool._base.names import name_of
from asyncpool._base.settings import UNSET, Overflow, Unset, check_retry, with_defaults
from asyncpool.distributed import wire
from asyncpool.distributed.cluster import Cluster, refuse_options
from asyncpool.distributed.embedded import Embedded
from asyncpool.distributed.jetstream import NatsStore
from asyncpool.distributed.task import Task

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])

_LOCAL_ONLY: Final = (
    *("expires", "deadline", "aging", "priority_range", "target"),
    *("key_limit", "key_rate", "key_queue_size"),
)


class App:
    """`lifespan(cluster)` is entered around each worker process, and around embedded mode.

    `nats_options` go to `nats.connect`, for the `asyncpool` command too. Among them, `domain`
    names a JetStream domain.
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
        self.replicas = checks.count("replicas", replicas)
        self.lifespan = lifespan
        self.nats_options = dict(nats_options or {})
        self.tasks: dict[str, Task] = {}
        self._by_function: dict[object, Task] = {}

    @overload
    def task(self, fn: F, /) -> F: ...

    @overload
    def task(
        self,
        /,
        *,
        lane: str | None = None,
        timeout: float | Unset | None = UNSET,
        retry: Retry | Unset | None = UNSET,
        name: str | None = None,
    ) -> Callable[[F], F]: ...

    def task(
        self,
        fn: Any = None,
        /,
        *,
        lane: str | None = None,
        timeout: float | Unset | None = UNSET,
        retry: Retry | Unset | None = UNSET,
        name: str | None = None,
        **refused: Any,
    ) -> Any:
        """Register an async function, under `name` or its own. It stays an ordinary function."""
        refuse_options(refused, ("lane", "timeout", "retry", "name"))
        if lane is not None:
            self.lane_named(lane)
        if timeout is not UNSET:
            timeout = checks.time_limit("timeout", timeout)
        if retry is not UNSET:
            check_retry(retry)

        def register(fn: Any) -> Any:
            if not inspect.iscoroutinefunction(fn):
                raise TypeError("a task is an async def: wrap a plain one in asyncpool.in_thread")
            task = Task(
                checks.instance("name", name or fn.__name__, str, "a str"), fn, lane, timeout, retry
            )
            if task.name in self.tasks:
                raise ValueError(f"two tasks are named {task.name!r}: give one a name=")
            self.tasks[task.name] = self._by_function[fn] = task
            return fn

        return register if fn is None else register(fn)

    @asynccontextmanager
    async def connect(
        self, url: str | None = None, *, workers: int | None = None, **nats_options: Any
    ) -> AsyncIterator[Cluster]:
        """Connect to NATS or, with no `url`, run the jobs here on `workers` workers (100)."""
        self.check_tasks()
        if url is None:
            embedded = Embedded(self, 100 if workers is None else workers)
            cluster = Cluster(self, embedded)
            async with self.lifespan(cluster), embedded.pool:
                yield cluster
        else:
            async with NatsStore.connect(self, url, self.nats_options | nats_options) as store:
                await store.layout.ensure()
                yield Cluster(self, store)

    def check_tasks(self) -> None:
        for task in self.tasks.values():
            _ = task.codecs

    def task_for(self, fn: Callable[..., object]) -> Task:
        checks.job_function(fn)
        if isinstance(fn, partial):
            raise TypeError("a partial cannot be sent: pass the task and its arguments by position")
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
            timeout = message.timeout
        if message.retry is not None:
            retry = Retry(**msgspec.structs.asdict(message.retry))
        return checks.time_limit("timeout", timeout), retry


def _check_name(what: str, name: str) -> str:
    if not 0 < len(wire.token(checks.instance(what, name, str, "a str"))) <= wire.MAX_NAME:
        raise ValueError(
            f"{what} must have 1 to {wire.MAX_NAME} characters, counting 3 for each byte that is "
            f"no ASCII letter or digit: {name!r}"
        )
    return name
