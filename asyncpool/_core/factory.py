"""Checks a submission and makes its record, changing nothing in the pool."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any, Final

from asyncpool._base import checks
from asyncpool._base.cpython import running_loop
from asyncpool._base.functions import Spellings, check_not_declared, name_of
from asyncpool._base.settings import JobOptions, check_retry
from asyncpool._core.limited import limited_call
from asyncpool._core.record import JobRecord
from asyncpool._scheduling.entry import JobSpec
from asyncpool._scheduling.lane import LaneState

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore

MAX_NAMES: Final = 256  # of functions that a spec is remembered for
SPELLINGS: Final = Spellings(
    JobOptions.__annotations__,
    "write options({0}=...).submit({1}, ...) for the pool, "
    "or options().submit({1}, ..., {0}=...) for the function",
    "write options().submit({1}, ..., {0}=...), or options().run(...) likewise",
)

_running_loop: Final = running_loop
_copy_context: Final = copy_context


class SharedSpecs:
    """The specs for one set of options, which differ only in the name of the job's function."""

    def __init__(self, owner: object, lane: LaneState, options: dict[str, Any]) -> None:
        self.options = options
        self._latest = JobSpec(owner, lane.index, lane.name)
        self._by_name: dict[str, JobSpec] = {}
        self._is_named = options.get("name") is not None
        for option in ("timeout", "expires", "deadline", "retry"):
            _set_option(self._latest, option, getattr(lane.settings, option))
        for option, value in options.items():
            _set_option(self._latest, option, value)

    def spec_for(self, fn: object) -> JobSpec:
        if self._is_named or getattr(fn, "__qualname__", None) is self._latest.name:
            return self._latest
        name = name_of(fn)
        spec = self._by_name.get(name)
        if spec is None:
            if len(self._by_name) >= MAX_NAMES:
                self._by_name.clear()
            spec = self._by_name[name] = self._latest.named(name)
        self._latest = spec
        return spec


class LaneSpecs:
    """The latest specs of one lane. A run of jobs with equal options is checked only once."""

    def __init__(self, core: PoolCore, lane: LaneState) -> None:
        self.lane = lane
        self.default_rank = lane.rank_for(0)
        self.plain = self._latest = SharedSpecs(core, lane, {})
        self._core = core

    def with_options(self, options: dict[str, Any]) -> SharedSpecs:
        if options != self._latest.options:
            if "cost" in options:
                checks.cost(options["cost"], self._core.ignores_cost)
            self._latest = SharedSpecs(self._core, self.lane, options)
        return self._latest


class JobFactory:
    """Makes the jobs of a pool or, given `only_lane`, of one of its lanes."""

    def __init__(self, core: PoolCore, only_lane: str | None) -> None:
        self._core = core
        self._clock = core.clock
        self._lanes = core.specs
        self._only_lane = only_lane
        self._default = core.specs.get("default" if only_lane is None else only_lane)

    def make(self, fn: Callable[..., object], args: tuple[Any, ...], options: Any) -> JobRecord:
        """Make the job for the plain form of a call, whose keywords could be meant for `fn`."""
        if options:
            check_not_declared(fn, len(args), options, SPELLINGS)
        return self.make_with(fn, args, options)

    def check(self, options: Any, needs_lane: bool = False) -> None:
        """Raise what `make_with` would for these options, which it uses up. It needs no loop."""
        name = options.pop("lane", None)
        if name is None and self._default is None and not needs_lane:
            name = next(iter(self._lanes))  # a limited function may bring its own
        specs = self._lane_named(name)
        _apply(options, JobRecord(id, (), Context(), specs.plain.spec_for(id), 0, 0.0), specs)

    def make_with(
        self, fn: Callable[..., object], args: tuple[Any, ...], options: Any
    ) -> JobRecord:
        """Make a job with these options, which this uses up."""
        if not callable(fn):
            checks.job_function(fn)
        if self._core.has_limited and (call := limited_call(self._core, fn)) is not None:
            return self.make_with(call.function(), args, call.options(args, self._own(options)))
        clock, specs = self._clock, self._default
        if _running_loop() is not clock.loop:
            clock.bind()
        if specs is None or (options and "lane" in options):
            specs = self._lane_named(options.pop("lane", None))
        spec = specs.plain.spec_for(fn)
        job = JobRecord(fn, args, _copy_context(), spec, specs.default_rank, clock.now())
        if options:
            _apply(options, job, specs)
        return job

    def lane_for(self, fn: Callable[..., object], options: Any) -> int:
        """Check a job whose arguments are not known yet, and return the index of its lane."""
        if (call := limited_call(self._core, fn)) is not None:
            return self.lane_for(call.function(), {"lane": call.lane(), **self._own(options)})
        return self.make_with(fn, (), options).spec.lane

    def _own(self, options: Any) -> Any:
        """The options of a call, with the lane that it was made through."""
        return options if self._only_lane is None else {"lane": self._only_lane, **options}

    def _lane_named(self, name: object) -> LaneSpecs:
        if name is None:
            found = self._default
        else:
            found = self._lanes.get(name) if isinstance(name, str) else None
        if found is None:
            problem = "this pool has no default lane" if name is None else f"no lane {name!r}"
            raise ValueError(f"{problem}: pass lane= one of {list(self._lanes)}")
        if self._only_lane is not None and found is not self._default:
            raise ValueError(f"lane={name!r} names another lane: submit through the pool instead")
        return found


def _apply(options: dict[str, Any], job: JobRecord, specs: LaneSpecs) -> None:
    """Put the options that differ from job to job on the job, and the rest into its spec."""
    if "priority" in options:
        job.rank = specs.lane.rank_for(checks.number("priority", options.pop("priority")))
    if "key" in options:
        job.key = checks.hashable("key", checks.not_a_function("key", options.pop("key")))
    if "context" in options:
        context = options.pop("context")
        if context is not None:
            checks.instance("context", context, Context, "a contextvars.Context")
            job.context = context.copy()
    unique = options.pop("unique", None)
    if options:
        job.spec = specs.with_options(options).spec_for(job.fn)
    if unique is not None:
        if isinstance(unique, bool) or callable(unique):  # every job would share this one id
            raise TypeError("unique is the id that duplicates share: write unique=url")
        job.spec = job.spec.named(job.spec.name)
        job.spec.unique = checks.hashable("unique", unique)


def _set_option(spec: JobSpec, option: str, value: Any) -> None:
    if option == "timeout":
        spec.timeout = checks.time_limit(option, value)
    elif option == "expires":
        spec.expires = checks.time_limit(option, value)
    elif option == "deadline":
        spec.deadline = checks.time_limit(option, value)
    elif option == "delay":
        spec.delay = checks.not_negative(option, value)
    elif option == "cost":
        spec.cost = checks.not_negative(option, value)
    elif option == "retry":
        spec.retry = check_retry(value)
    elif option == "name":
        spec.name = str(checks.not_a_function(option, value))
    elif option == "preemptible":
        spec.preemptible = checks.instance(option, value, bool, "True or False")
    else:
        advice = f"if it is your function's, bind it with functools.partial(fn, {option}=...)"
        checks.unknown_option(option, JobOptions.__annotations__, advice)
