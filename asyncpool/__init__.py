"""The worker pool that asyncio lacks: bounded, prioritised and typed."""

from importlib import import_module
from typing import TYPE_CHECKING

from asyncpool.blocking import in_process, in_thread
from asyncpool.errors import (
    JobCancelled,
    JobDropped,
    JobExpired,
    JobPreempted,
    JobTimeout,
    PoolClosed,
    PoolError,
    QueueFull,
)
from asyncpool.group import Group
from asyncpool.hooks import Attempt, AttemptReport, outcome_of
from asyncpool.job import Job, JobState, current_job
from asyncpool.logfields import add_job_fields
from asyncpool.map import Stream
from asyncpool.options import JobOptions, MapOptions
from asyncpool.pacing import paced_gc
from asyncpool.pool import Pool, PoolLane
from asyncpool.runner import run
from asyncpool.settings import Adaptive, Lane, Rate, Retry
from asyncpool.stats import LaneStats, Percentiles, PoolStats
from asyncpool.yielding import checkpoint

__all__ = [
    "Adaptive",
    "Attempt",
    "AttemptReport",
    "Group",
    "Job",
    "JobCancelled",
    "JobDropped",
    "JobExpired",
    "JobOptions",
    "JobPreempted",
    "JobState",
    "JobTimeout",
    "Lane",
    "LaneStats",
    "MapOptions",
    "Percentiles",
    "Pool",
    "PoolClosed",
    "PoolError",
    "PoolLane",
    "PoolStats",
    "QueueFull",
    "Rate",
    "Retry",
    "Stream",
    "add_job_fields",
    "checkpoint",
    "current_job",
    "in_process",
    "in_thread",
    "outcome_of",
    "paced_gc",
    "run",
]

if TYPE_CHECKING:
    from asyncpool import monitor as monitor
    from asyncpool import otel as otel
    from asyncpool import prometheus as prometheus
else:

    def __getattr__(name):
        # Each of these needs an extra, so it is loaded only when it is asked for.
        if name in ("monitor", "otel", "prometheus"):
            return import_module(f"asyncpool.{name}")
        raise AttributeError(f"module 'asyncpool' has no attribute {name!r}")
