"""Checks a submission and makes its job, changing nothing else."""

from __future__ import annotations

from asyncio import _get_running_loop
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any

from asyncpool._base import checks
from asyncpool._base.native import Number
from asyncpool._base.options import JobOptions
from asyncpool._base.settings import check_retry
from asyncpool._core.job import Job, Plan
from asyncpool._scheduling.lane import LaneState

if TYPE_CHECKING:
    from asyncpool._core.engine import Engine


class Planner:
    """Makes the plans of one lane. A run of jobs with equal options shares one plan."""

    def __init__(self, engine: Engine, lane: LaneState) -> None:
        settings = lane.settings
        self.lane = lane
        self._engine = engine
        self._bounds: Any = settings.priority_range
        self._defaults = {
            name: getattr(settings, name)
            for name in ("timeout", "expires", "retry")
            if getattr(settings, name) is not None
        }
        self._last_options: dict[str, Any] = {}
        self._last_plan = _make_plan(engine, lane, self._defaults)
        self.default = self._last_plan
        self.default_rank = -self.priority(0)

    def priority(self, given: object) -> Number:
        priority = checks.number("priority", given)
        if self._bounds is None:
            return priority
        return min(max(self._bounds[0], priority), self._bounds[1])

    def plan(self, options: dict[str, Any]) -> Plan:
        if options != self._last_options:
            self._last_plan = _make_plan(self._engine, self.lane, self._defaults | options)
            self._last_options = options
        return self._last_plan


def _make_plan(engine: Engine, lane: LaneState, options: dict[str, Any]) -> Plan:
    plan = Plan(lane, engine)
    for option, value in options.items():
        if option == "timeout":
            plan.timeout = checks.time_limit(option, value)
        elif option == "expires":
            plan.expires = checks.time_limit(option, value)
        elif option == "delay":
            plan.delay = checks.not_negative(option, value)
        elif option == "cost":
            plan.cost = checks.not_negative(option, value)
        elif option == "retry":
            plan.retry = check_retry(value)
        elif option == "name":
            plan.name = None if value is None else str(value)
        elif option == "preemptible":
            plan.preemptible = checks.instance(option, value, bool, "True or False")
            engine.preempts |= plan.preemptible
        else:
            advice = "pass keywords to your function with functools.partial"
            checks.unknown_option(option, JobOptions.__annotations__, advice)
    return plan


class Planning:
    def __init__(self, engine: Engine) -> None:
        self.lanes = {lane.name: Planner(engine, lane) for lane in engine.scheduler.capacity.lanes}
        self._engine = engine
        self._default = self.lanes.get("default")

    def prepare(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        options: Any,
        planner: Planner | None,
    ) -> Job[Any]:
        """`planner` is set for a submission through a lane. This uses up `options`."""
        if not callable(fn):
            checks.job_function(fn)
        engine = self._engine
        if _get_running_loop() is not engine.loop or engine.loop is None:
            engine.bind()
        if options and "lane" in options:
            planner = self._choose(options.pop("lane"), planner)
        planner = planner or self._default or self._choose(None, None)
        job: Job[Any] = Job(
            fn, args, planner.default, planner.default_rank, copy_context(), engine.now()
        )
        if options:
            _apply(options, job, planner)
        return job

    def _choose(self, name: object, fixed: Planner | None) -> Planner:
        if name is None:
            found = fixed or self._default
        else:
            found = self.lanes.get(name) if isinstance(name, str) else None
        if found is None:
            problem = "this pool has no default lane" if name is None else f"no lane {name!r}"
            raise ValueError(f"{problem}: pass lane= one of {list(self.lanes)}")
        if fixed is not None and found is not fixed:
            raise ValueError(f"lane={name!r} names another lane: submit through the pool instead")
        return found


def _apply(options: dict[str, Any], job: Job[Any], planner: Planner) -> None:
    """The options that differ from job to job go on the job, and the rest into its plan."""
    if "priority" in options:
        job.rank = -planner.priority(options.pop("priority"))
    if "key" in options:
        job.key = checks.hashable("key", options.pop("key"))
    if "unique" in options and (unique := options.pop("unique")) is not None:
        if isinstance(unique, bool) or callable(unique):  # every job would share this one id
            raise TypeError("unique is the id that duplicates share: write unique=url")
        job.extend().unique = checks.hashable("unique", unique)
    if "context" in options and (context := options.pop("context")) is not None:
        job._context = checks.instance("context", context, Context, "a contextvars.Context").copy()
    if options:
        job.terms = job.plan = planner.plan(options)
