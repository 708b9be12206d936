"""The worker pool that asyncio lacks: bounded, prioritised and typed."""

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
    "checkpoint",
    "current_job",
    "outcome_of",
    "paced_gc",
    "run",
]
