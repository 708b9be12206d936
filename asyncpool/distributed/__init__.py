"""Durable jobs, on SQLite, PostgreSQL or NATS JetStream.

wire, codec, parameters, unset, endings      what is stored, and how values get there
schedules, task, catalog                     what an app declares
store, outages, room, pacing                 the interface of a store, and what all stores share
sql, jetstream, urls                         the stores, and picking one
children, place, job, options, cluster       the client, which tasks use too
running, runner, delivery, feeder, ticker    a worker's parts
worker, hosting, app, supervisor, commands   what puts them together
"""

from asyncpool._base.extras import needs_extra

with needs_extra("durable", "asyncpool.distributed"):
    from asyncpool.distributed.app import App
    from asyncpool.distributed.cluster import BoundCluster, Cluster
    from asyncpool.distributed.errors import BrokerError, DependencyFailed, JobNotFound, RemoteError
    from asyncpool.distributed.job import JobStatus, RemoteJob
    from asyncpool.distributed.options import RemoteOptions
    from asyncpool.distributed.running import RunningJob

__all__ = [
    "App",
    "BoundCluster",
    "BrokerError",
    "Cluster",
    "DependencyFailed",
    "JobNotFound",
    "JobStatus",
    "RemoteError",
    "RemoteJob",
    "RemoteOptions",
    "RunningJob",
]
