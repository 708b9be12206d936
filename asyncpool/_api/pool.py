"""The pool: its settings and its lifecycle."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import inf
from types import MappingProxyType, TracebackType
from typing import Any, Self, TypedDict, Unpack

import anyio

from asyncpool._api.submitter import Submitter
from asyncpool._base import checks
from asyncpool._base.errors import PoolClosed
from asyncpool._base.hooks import Observer, Wrapper
from asyncpool._base.settings import (
    UNSET,
    Adaptive,
    Lane,
    Overflow,
    Rates,
    Retry,
    Unset,
    check_together,
    rate_list,
    with_defaults,
)
from asyncpool._base.stats import LaneStats, PoolStats
from asyncpool._core.engine import Engine
from asyncpool._core.job import Job
from asyncpool._core.snapshot import take_snapshot


class SingleLaneSettings(TypedDict, total=False):
    """The `Lane` settings that a pool without `lanes` takes itself."""

    reserved: int
    limit: int | Adaptive | None
    weight: float
    aging: float | None
    priority_range: tuple[float, float] | None
    key_limit: int | None
    key_rate: Rates
    key_queue_size: int | None
    target: float | None


class Pool(Submitter):
    """Runs at most `workers` jobs at once, the most urgent first, with `queue_size` waiting."""

    def __init__(
        self,
        workers: int = 100,
        queue_size: int | None = 1_000,
        *,
        overflow: Overflow = "wait",
        timeout: float | None = None,
        retry: Retry | None = None,
        expires: float | None = None,
        rate: Rates = None,
        lanes: Mapping[str, Lane] | None = None,
        grace: float | None = 0,
        on_done: Callable[[Job[Any]], object] | None = None,
        name: str = "default",
        **settings: Unpack[SingleLaneSettings],
    ) -> None:
        checks.count("workers", workers)
        checks.instance("name", name, str, "a str")
        if on_done is not None:
            checks.plain_function("on_done", on_done)
        for setting in settings:
            if setting not in SingleLaneSettings.__annotations__:
                known = [*inspect.signature(Pool).parameters, *SingleLaneSettings.__annotations__]
                checks.unknown_option(setting, known, "see help(Pool)")
            if lanes is not None:
                raise ValueError(f"with lanes, {setting} belongs to each: Lane({setting}=...)")
        defaults = Lane(
            queue_size=queue_size, overflow=overflow, timeout=timeout, retry=retry, expires=expires
        )
        lanes = with_defaults({"default": Lane(**settings)} if lanes is None else lanes, defaults)
        check_together(workers, lanes)
        self._grace = _check_grace(grace)
        super().__init__(Engine(name, workers, lanes, rate_list("rate", rate), on_done), None)
        self._lanes = MappingProxyType({lane: PoolLane(self._engine, lane) for lane in lanes})

    def __repr__(self) -> str:
        scheduler = self._engine.scheduler
        return (
            f"<Pool {self.name!r} running={scheduler.capacity.running}/{scheduler.capacity.workers}"
            f" unfinished={scheduler.unfinished}{' closed' if self.closed else ''}>"
        )

    @property
    def name(self) -> str:
        """Tells pools apart in logs, metrics and traces."""
        return self._engine.name

    @property
    def workers(self) -> int:
        """Read-only: `resize` changes it."""
        return self._engine.scheduler.capacity.workers

    @property
    def lanes(self) -> Mapping[str, PoolLane]:
        return self._lanes

    @property
    def closed(self) -> bool:
        """True from the moment that the pool refuses outside work."""
        return self._engine.closing

    async def __aenter__(self) -> Self:
        self._engine.bind()
        if self.closed:
            raise PoolClosed("this pool is closed: make a new one")
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            await self.close()
        elif kind is not GeneratorExit or asyncio._get_running_loop() is not None:
            # The scope that cancelled the block would otherwise cancel the grace too.
            with anyio.CancelScope(shield=True):
                await self.close(self._grace, drain=False)

    async def join(self) -> None:
        """Wait until nothing is waiting or running. Cancelling this leaves the jobs alone."""
        self._engine.bind()
        await self._engine.refuse_inside_job("its pool's join()")
        while self._engine.scheduler.unfinished:
            await self._engine.changed.wait()

    async def close(self, grace: float | None = None, drain: bool = True) -> None:
        """Refuse outside work, finish what was accepted, and cancel what is left after `grace`.

        With `drain=False`, waiting jobs are cancelled at once. Cancelling this cancels every
        job, waits for them, and re-raises.
        """
        grace = _check_grace(grace)
        self._engine.bind()
        await self._engine.refuse_inside_job("its pool's close()")
        await self._engine.shutdown.close(grace, bool(drain))

    def resize(self, workers: int) -> None:
        """Change the number of workers. No running job is interrupted."""
        capacity = self._engine.scheduler.capacity
        checks.count("workers", workers)
        check_together(workers, {lane.name: lane.settings for lane in capacity.lanes})
        with self._engine.adjusting():
            capacity.workers = workers

    def jobs(self) -> list[Job[Any]]:
        """The unfinished jobs, in order of submission."""
        if self._engine.scheduler.unfinished:
            self._engine.bind()
        accepted = (job for job in self._engine.scheduler.entries() if not job.is_blocked())
        return sorted(accepted, key=lambda job: job.sequence)

    def stats(self) -> PoolStats:
        """A frozen snapshot. This is the one method that any thread may call."""
        return take_snapshot(self._engine)

    def add_observer(self, observer: Observer) -> Callable[[], None]:
        """Call `observer(report)` as each attempt ends. Returns a function that undoes this."""
        return self._add_hook("observers", observer)

    def add_wrapper(self, wrapper: Wrapper) -> Callable[[], None]:
        """Run each attempt inside `with wrapper(attempt):`. Returns a function that undoes this."""
        return self._add_hook("wrappers", wrapper)

    def _add_hook(self, kind: str, hook: Observer | Wrapper) -> Callable[[], None]:
        checks.plain_function("a hook", hook)
        attempts = self._engine.attempts
        setattr(attempts, kind, (*getattr(attempts, kind), hook))

        def remove() -> None:
            setattr(attempts, kind, tuple(h for h in getattr(attempts, kind) if h is not hook))

        return remove


class PoolLane(Submitter):
    """One lane of a pool, from `pool.lanes[name]`."""

    def __init__(self, engine: Engine, name: str) -> None:
        planner = engine.planning.lanes[name]
        super().__init__(engine, planner)
        self._state = planner.lane

    @property
    def name(self) -> str:
        return self._state.name

    def stats(self) -> LaneStats:
        return take_snapshot(self._engine).lanes[self.name]

    def resize(
        self,
        *,
        limit: int | Adaptive | Unset | None = UNSET,
        reserved: int | Unset = UNSET,
        weight: float | Unset = UNSET,
        queue_size: int | Unset | None = UNSET,
    ) -> None:
        """Change the settings that are given. No job is interrupted or dropped."""
        given = {"limit": limit, "reserved": reserved, "weight": weight, "queue_size": queue_size}
        changes: dict[str, Any] = {name: new for name, new in given.items() if new is not UNSET}
        settings = replace(self._state.settings, **changes)
        capacity = self._engine.scheduler.capacity
        lanes = {lane.name: lane.settings for lane in capacity.lanes}
        check_together(capacity.workers, lanes | {self.name: settings})
        with self._engine.adjusting():
            self._state.configure(settings)
            capacity.review()


def _check_grace(grace: float | None) -> float | None:
    return None if grace is None or grace == inf else checks.not_negative("grace", grace)
