"""The pool: its settings and its lifecycle."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType, TracebackType
from typing import Any, Self, TypedDict, Unpack

import anyio

from asyncpool._api.buffer import BufferMaker, StreamBuffer
from asyncpool._api.executor import ExecutorBridge, PoolExecutor
from asyncpool._api.scope import Scope, ScopeMaker
from asyncpool._api.submitter import Submitter
from asyncpool._base import checks
from asyncpool._base.errors import PoolClosed
from asyncpool._base.hooks import Wrapper
from asyncpool._base.settings import (
    UNSET,
    Adaptive,
    Lane,
    Overflow,
    Rates,
    Retry,
    Unset,
    check_together,
    ignores_cost,
    rate_list,
    with_defaults,
)
from asyncpool._base.stats import LaneStats, PoolStats
from asyncpool._core.admission import Admission, BlockedSubmitters, SharedJobs
from asyncpool._core.attempts import Attempts
from asyncpool._core.cancelling import Canceller
from asyncpool._core.checkpoints import Checkpoints
from asyncpool._core.cleanup import CleanupClock, OrphanThreads, StuckJobs
from asyncpool._core.clock import Clock
from asyncpool._core.control import JobControl
from asyncpool._core.dispatcher import Dispatcher, FreeWorkerWatch, IdleWorkers
from asyncpool._core.factory import JobFactory, LaneSpecs
from asyncpool._core.hooks import Hooks
from asyncpool._core.inspection import Inspector, take_snapshot
from asyncpool._core.job import AttemptReport, Job, handle_of
from asyncpool._core.limits import LimitControl
from asyncpool._core.lowlevel import Borrowers
from asyncpool._core.meter import Meter
from asyncpool._core.nesting import Nesting
from asyncpool._core.record import JobRecord
from asyncpool._core.settling import Settler, Watchers
from asyncpool._core.shutdown import GracePeriod, Shutdown, SignalRecovery
from asyncpool._core.status import PoolStatus
from asyncpool._core.unread import UnreadErrors
from asyncpool._scheduling.lane import LaneState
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
        deadline: float | None = None,
        rate: Rates = None,
        lanes: Mapping[str, Lane] | None = None,
        grace: float | None = 0,
        cleanup: float | None = 10,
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
            queue_size=queue_size,
            overflow=overflow,
            timeout=timeout,
            retry=retry,
            expires=expires,
            deadline=deadline,
        )
        lanes = with_defaults({"default": Lane(**settings)} if lanes is None else lanes, defaults)
        check_together(workers, lanes)
        self._name = name
        self._ignores_cost = ignores_cost(rate, lanes)
        scheduler = Scheduler(workers, lanes, rate_list("rate", rate))
        self._assemble(
            scheduler,
            checks.allowance("grace", grace),
            checks.allowance("cleanup", cleanup),
            on_done,
        )

    def _assemble(
        self,
        scheduler: Scheduler,
        grace_seconds: float | None,
        cleanup_seconds: float | None,
        on_done: Callable[[Job[Any]], object] | None,
    ) -> None:
        """Make the parts, each from those before it."""
        name, lanes = self._name, scheduler.lanes
        clock, status, watchers, shared = Clock(), PoolStatus(), Watchers(), SharedJobs()
        self._clock, self._scheduler, self._status = clock, scheduler, status
        meters = [Meter(name, lane.name, lane.settings.target) for lane in lanes]
        self._snapshot = partial(take_snapshot, clock, scheduler.capacity, meters)

        # How attempts run and end
        unread = UnreadErrors(name, clock, scheduler)
        settler = Settler(clock, scheduler, status, meters, watchers, shared, unread, on_done)
        self._hooks = hooks = Hooks(name, settler, AttemptReport)
        cleanup: CleanupClock[JobRecord] = CleanupClock(clock, cleanup_seconds)
        orphans = OrphanThreads(clock, scheduler, status, cleanup)
        attempts = Attempts(clock, scheduler, status, meters, hooks, settler, cleanup, orphans)
        self._attempts = attempts
        overdue = StuckJobs(name, clock, status, attempts, orphans, cleanup)
        cleanup.report_to(overdue.cancel_again, overdue.give_up)
        recovery = SignalRecovery(clock, scheduler, status, attempts, orphans, watchers, unread)

        # How jobs come in, wait and are called off
        checkpoints = Checkpoints(clock, scheduler)
        self._nesting = nesting = Nesting(clock, scheduler, attempts, watchers, checkpoints)
        blocked = BlockedSubmitters(clock, scheduler, status, shared, nesting)
        canceller = Canceller(
            clock, scheduler, status, shared, blocked, attempts, settler, recovery
        )
        borrowers = Borrowers(clock, scheduler, cleanup_seconds)
        self._dump = Inspector(name, clock, scheduler, attempts, orphans)
        control = JobControl(
            clock,
            scheduler,
            watchers,
            shared,
            nesting,
            checkpoints,
            canceller,
            orphans,
            borrowers,
            attempts.call_graph,
            self._dump.stack,
            self._ignores_cost,
        )
        admission = Admission(
            clock, scheduler, status, meters, shared, nesting, blocked, canceller, settler
        )

        # What drives them
        idle, free_workers = IdleWorkers(attempts), FreeWorkerWatch(scheduler.capacity)
        duties = admission, canceller, checkpoints, nesting, free_workers
        dispatcher = Dispatcher(name, clock, scheduler, status, idle, attempts, *duties)
        recovery.on_over = dispatcher.stop
        to_stop = blocked, canceller, orphans, cleanup, unread, idle, dispatcher
        self._shutdown = Shutdown(clock, scheduler, status, *to_stop)

        # What users call
        self._grace = grace = GracePeriod(clock, grace_seconds)
        limits = LimitControl(clock, scheduler, status, nesting)
        self._resize = limits.resize
        new_scope = partial(
            Scope, clock, status, grace, cleanup_seconds, admission, control, nesting, watchers
        )
        ways_in = admission, limits, new_scope, partial(StreamBuffer, free_workers)
        specs = {lane.name: LaneSpecs(control, lane, self._ignores_cost) for lane in lanes}
        super().__init__(None, JobFactory(clock, specs, None), *ways_in)
        self._lanes = MappingProxyType(
            {
                lane.name: PoolLane(
                    lane, JobFactory(clock, specs, lane.name), *ways_in, self._snapshot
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
        """Each lane by its name. A pool made without `lanes` has one, "default"."""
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
        """Finish every job. An error or a cancellation cancels them, running ones after `grace`."""
        if error is None:
            await self._close(None, drain=True, if_cancelled=self._grace)
        elif kind is not GeneratorExit or asyncio._get_running_loop() is not None:
            # The scope that cancelled the block would otherwise cancel the grace too.
            with anyio.CancelScope(shield=True):
                await self._close(self._grace.left_after(error), drain=False, if_cancelled=None)

    async def join(self) -> None:
        """Wait until no job is waiting or running. Cancelling this leaves the jobs alone."""
        self._clock.bind()
        async with self._nesting.waiting_for_all("its pool's join()"):
            while self._scheduler.unfinished:
                await self._status.changed.wait()

    async def close(self, grace: float | None = None, drain: bool = True) -> None:
        """Refuse outside work, finish what was accepted, and cancel what is left after `grace`.

        With `drain=False`, waiting jobs are cancelled at once. Whatever the jobs do, this returns
        within `grace + cleanup + 1` seconds. Cancelling it cancels every job, waits for them, and
        re-raises.
        """
        await self._close(checks.allowance("grace", grace), bool(drain), if_cancelled=None)

    async def _close(
        self, grace: float | None, drain: bool, if_cancelled: GracePeriod | None
    ) -> None:
        self._clock.bind()
        async with self._nesting.waiting_for_all("its pool's close()"):
            await self._shutdown.close(grace, drain, if_cancelled)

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
        """A frozen snapshot. Any thread may call this."""
        return self._snapshot()

    def dump(self) -> str:
        """Text for a person: the oldest running jobs with their stacks, and what the rest wait for.

        Any thread may call this, even while the loop is blocked.
        """
        return self._dump.text()

    def executor(self) -> PoolExecutor:
        """A `concurrent.futures.Executor` for async functions, which any thread may use.

        If the pool has no loop yet, this runs one in a thread, and shutting down closes the pool.
        """
        if self.closed:
            raise PoolClosed("this pool is closed: make a new one")
        submit = partial(self._admission.submit, gate=None)
        return PoolExecutor(ExecutorBridge(self, self._clock, self._factory, submit), {})

    def add_observer(self, observer: Callable[[AttemptReport], object]) -> Callable[[], None]:
        """Call `observer(report)` as each attempt ends. Returns a function that undoes this."""
        checks.plain_function("a hook", observer)
        return self._hooks.add_observer(observer)

    def add_wrapper(self, wrapper: Wrapper) -> Callable[[], None]:
        """Run each attempt inside `with wrapper(attempt):`. Returns a function that undoes this."""
        checks.plain_function("a hook", wrapper)
        return self._hooks.add_wrapper(wrapper)


class PoolLane(Submitter):
    """One lane of a pool, from `pool.lanes[name]`."""

    def __init__(
        self,
        lane: LaneState,
        factory: JobFactory,
        admission: Admission,
        limits: LimitControl,
        new_scope: ScopeMaker,
        new_buffer: BufferMaker,
        snapshot: Callable[[], PoolStats],
    ) -> None:
        super().__init__(lane, factory, admission, limits, new_scope, new_buffer)
        self._state = lane
        self._resize = limits.resize_lane
        self._snapshot = snapshot

    @property
    def name(self) -> str:
        """Its name in `pool.lanes`, which jobs give as `lane=`."""
        return self._state.name

    def stats(self) -> LaneStats:
        """A frozen snapshot of this lane. Any thread may call this."""
        return self._snapshot().lanes[self.name]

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
        self._resize(self._state, {name: new for name, new in given.items() if new is not UNSET})
