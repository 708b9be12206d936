"""The pool: its settings and its lifecycle."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from types import MappingProxyType, TracebackType
from typing import Any, Self, TypedDict, Unpack

import anyio

from asyncpool._api.lane import PoolLane
from asyncpool._api.scope import Scope
from asyncpool._api.submitter import Submitter
from asyncpool._base import checks
from asyncpool._base.errors import PoolClosed
from asyncpool._base.hooks import Observer, Wrapper
from asyncpool._base.settings import (
    Adaptive,
    Lane,
    Overflow,
    Rates,
    Retry,
    check_together,
    rate_list,
    with_defaults,
)
from asyncpool._base.stats import PoolStats
from asyncpool._core.admission import Admission
from asyncpool._core.attempts import Attempts
from asyncpool._core.cancelling import Canceller
from asyncpool._core.checkpoints import Checkpoints
from asyncpool._core.clock import Clock
from asyncpool._core.control import JobControl
from asyncpool._core.dispatcher import Dispatcher
from asyncpool._core.hooks import Hooks
from asyncpool._core.idle import IdleWorkers
from asyncpool._core.job import Job, handle_of
from asyncpool._core.limits import Limits
from asyncpool._core.maker import JobMaker, LaneSpecs
from asyncpool._core.meter import Meter
from asyncpool._core.nesting import Nesting
from asyncpool._core.record import JobRecord
from asyncpool._core.settling import Settler
from asyncpool._core.sharing import SharedJobs
from asyncpool._core.shutdown import Shutdown
from asyncpool._core.snapshot import take_snapshot
from asyncpool._core.status import PoolStatus
from asyncpool._core.submitters import BlockedSubmitters
from asyncpool._core.watchers import Watchers
from asyncpool._scheduling.scheduler import Scheduler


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
        self._name = name
        self._assemble(Scheduler(workers, lanes, rate_list("rate", rate)), on_done)

    def _assemble(self, scheduler: Scheduler, on_done: Callable[[Job[Any]], object] | None) -> None:
        """Make the parts, each from those before it."""
        name, lanes = self._name, scheduler.lanes
        clock, status, watchers, shared = Clock(), PoolStatus(), Watchers(), SharedJobs()
        meters = [Meter(name, lane.name, lane.settings.target) for lane in lanes]
        settler = Settler(name, clock, scheduler, status, meters, watchers, shared, on_done)
        self._hooks = Hooks(name, settler)
        self._attempts = attempts = Attempts(clock, scheduler, status, meters, self._hooks, settler)
        idle = IdleWorkers(attempts)
        checkpoints = Checkpoints(clock, scheduler)
        nesting = Nesting(clock, scheduler, attempts, watchers, checkpoints)
        blocked = BlockedSubmitters(clock, scheduler, status, shared, nesting)
        canceller = Canceller(clock, scheduler, status, shared, blocked, attempts, settler)
        control = JobControl(clock, scheduler, watchers, shared, nesting, checkpoints, canceller)
        admission = Admission(
            clock, scheduler, status, meters, shared, nesting, blocked, canceller, settler
        )
        dispatcher = Dispatcher(
            name,
            clock,
            scheduler,
            status,
            idle,
            attempts,
            admission,
            canceller,
            checkpoints,
            nesting,
        )
        self._shutdown = Shutdown(
            clock, scheduler, status, blocked, canceller, settler, idle, dispatcher
        )
        self._snapshot = snapshot = partial(take_snapshot, clock, scheduler.capacity, meters)
        self._clock, self._scheduler, self._status, self._nesting = (
            clock,
            scheduler,
            status,
            nesting,
        )

        limits = Limits(clock, scheduler, status, nesting)
        new_scope = partial(Scope, clock, scheduler.capacity, admission, control, nesting, watchers)
        new_maker = partial(
            JobMaker, clock, {lane.name: LaneSpecs(control, lane) for lane in lanes}
        )
        super().__init__(None, new_maker(None), admission, limits, new_scope)
        self._resize = limits.resize
        self._lanes = MappingProxyType(
            {
                lane.name: PoolLane(
                    lane, new_maker(lane.name), admission, limits, new_scope, snapshot
                )
                for lane in lanes
            }
        )

    def __repr__(self) -> str:
        scheduler = self._scheduler
        return (
            f"<Pool {self.name!r} running={scheduler.capacity.running}/{scheduler.capacity.workers}"
            f" unfinished={scheduler.unfinished}{' closed' if self.closed else ''}>"
        )

    @property
    def name(self) -> str:
        """Tells pools apart in logs, metrics and traces."""
        return self._name

    @property
    def workers(self) -> int:
        """Read-only: `resize` changes it."""
        return self._scheduler.capacity.workers

    @property
    def lanes(self) -> Mapping[str, PoolLane]:
        return self._lanes

    @property
    def closed(self) -> bool:
        """True from the moment that the pool refuses outside work."""
        return self._status.closing

    async def __aenter__(self) -> Self:
        self._clock.bind()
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
        self._clock.bind()
        await self._nesting.refuse_inside_job("its pool's join()")
        while self._scheduler.unfinished:
            await self._status.changed.wait()

    async def close(self, grace: float | None = None, drain: bool = True) -> None:
        """Refuse outside work, finish what was accepted, and cancel what is left after `grace`.

        With `drain=False`, waiting jobs are cancelled at once. Cancelling this cancels every
        job, waits for them, and re-raises.
        """
        grace = _check_grace(grace)
        self._clock.bind()
        await self._nesting.refuse_inside_job("its pool's close()")
        await self._shutdown.close(grace, bool(drain))

    def resize(self, workers: int) -> None:
        """Change the number of workers. No running job is interrupted."""
        self._resize(workers)

    def jobs(self) -> list[Job[Any]]:
        """The unfinished jobs, in order of submission."""
        if self._scheduler.unfinished:
            self._clock.bind()
        waiting = (job for job in self._scheduler.waiting() if not self._scheduler.is_blocked(job))
        jobs = sorted({*waiting, *self._attempts.tasks}, key=lambda job: job.sequence)
        return [handle_of(job) for job in jobs if isinstance(job, JobRecord)]

    def stats(self) -> PoolStats:
        """A frozen snapshot. This is the one method that any thread may call."""
        return self._snapshot()

    def add_observer(self, observer: Observer) -> Callable[[], None]:
        """Call `observer(report)` as each attempt ends. Returns a function that undoes this."""
        checks.plain_function("a hook", observer)
        return self._hooks.add_observer(observer)

    def add_wrapper(self, wrapper: Wrapper) -> Callable[[], None]:
        """Run each attempt inside `with wrapper(attempt):`. Returns a function that undoes this."""
        checks.plain_function("a hook", wrapper)
        return self._hooks.add_wrapper(wrapper)


def _check_grace(grace: float | None) -> float | None:
    return None if grace is None or grace == inf else checks.not_negative("grace", grace)
