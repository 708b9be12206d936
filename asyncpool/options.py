"""The keyword options of `submit` and its kin, and their translation into a `Plan`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import Context
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final, TypedDict

from asyncpool import checks
from asyncpool.meter import Meter
from asyncpool.scheduling.entry import Terms
from asyncpool.scheduling.lane import LaneState
from asyncpool.settings import Retry, check_retry

if TYPE_CHECKING:
    from asyncpool.engine import Engine


class _CommonOptions(TypedDict, total=False):
    timeout: float | None
    expires: float | None
    delay: float
    retry: Retry | None
    name: str | None
    context: Context | None
    lane: str | None
    preemptible: bool


class JobOptions(_CommonOptions, total=False):
    """The options of `submit`, `submit_nowait` and `run`."""

    priority: float
    key: Hashable
    cost: float
    unique: Hashable


class MapOptions(_CommonOptions, total=False):
    """The options of `map` and `as_completed`. A function is called with each item."""

    priority: float | Callable[[Any], float]
    key: Hashable | Callable[[Any], Hashable]
    cost: float | Callable[[Any], float]
    unique: Callable[[Any], Hashable] | None


@dataclass(slots=True, kw_only=True)
class Plan(Terms):
    """A job's terms, with what the rest of the pool needs to know about it."""

    engine: Engine
    meter: Meter
    retry: Retry | None = None
    name: str | None = None


_CHECKS: Final[dict[str, Callable[[str, Any], Any]]] = {
    "timeout": checks.time_limit,
    "expires": checks.time_limit,
    "delay": checks.not_negative,
    "cost": checks.not_negative,
    "retry": lambda _, retry: check_retry(retry),
    "name": lambda _, name: None if name is None else str(name),
    "preemptible": lambda option, value: checks.instance(option, value, bool, "True or False"),
}


class Planner:
    """Makes the plans of one lane. A run of jobs with equal options shares one plan."""

    def __init__(self, engine: Engine, lane: LaneState) -> None:
        self._bounds = lane.settings.priority_range
        self._defaults: dict[str, Any] = {
            "lane": lane,
            "engine": engine,
            "meter": engine.meters[lane.name],
            "timeout": checks.time_limit("timeout", lane.settings.timeout),
            "expires": checks.time_limit("expires", lane.settings.expires),
            "retry": lane.settings.retry,
        }
        self.default = self._last_plan = Plan(**self._defaults)
        self.default_rank = -self.priority(0)
        self._last_options: dict[str, Any] = {}

    def priority(self, given: float) -> float:
        priority = checks.number("priority", given)
        if self._bounds is None:
            return priority
        return min(max(priority, self._bounds[0]), self._bounds[1])

    def plan(self, options: dict[str, Any]) -> Plan:
        if options != self._last_options:
            fields = self._defaults.copy()
            for name, value in options.items():
                if name not in _CHECKS:
                    advice = "pass keywords to your function with functools.partial"
                    checks.unknown_option(name, JobOptions.__annotations__, advice)
                fields[name] = _CHECKS[name](name, value)
            self._last_plan, self._last_options = Plan(**fields), options
        return self._last_plan
