"""Durable jobs, on SQLite, PostgreSQL or NATS JetStream.

wire, codec, parameters, unset, endings      what is stored, and how values get there
schedules, task, hooks, registry              what an app declares
store, outages, room, pacing                 the interface of a store, and what all stores share
sql, jetstream, urls                         the stores, and picking one
children, place, job, options, stats         the client, which tasks use too
cluster, background, sync                    its two faces
running, runner, desk, recorder, delivery    one job in a worker
feeder, ticker, worker, hosting, app         what puts them together
command                                      the `asyncpool` command
"""

from asyncpool._base.extras import needs_extra

with needs_extra("durable", "asyncpool.distributed"):
    from asyncpool.distributed._client.cluster import BoundCluster, Cluster
    from asyncpool.distributed._client.job import JobDetails, JobStatus, RemoteJob
    from asyncpool.distributed._client.options import RemoteOptions
    from asyncpool.distributed._client.stats import ClusterStats, FailedJob, LaneBacklog, WorkerInfo
    from asyncpool.distributed._client.sync import BoundSyncCluster, SyncCluster, SyncJob
    from asyncpool.distributed._worker.context import RunningJob
    from asyncpool.distributed.app import App
    from asyncpool.distributed.errors import BrokerError, DependencyFailed, JobNotFound, RemoteError
    from asyncpool.distributed.hooks import Submission

__all__ = [
    "App",
    "BoundCluster",
    "BoundSyncCluster",
    "BrokerError",
    "Cluster",
    "ClusterStats",
    "DependencyFailed",
    "FailedJob",
    "JobDetails",
    "JobNotFound",
    "JobStatus",
    "LaneBacklog",
    "RemoteError",
    "RemoteJob",
    "RemoteOptions",
    "RunningJob",
    "Submission",
    "SyncCluster",
    "SyncJob",
    "WorkerInfo",
]
