"""Durable jobs, on SQLite, PostgreSQL or NATS JetStream.

wire, codec, parameters, task, endings    what is stored, and how values get there
store; sql, jetstream; urls               the interface; the stores; picking one
place, job, options, cluster              the client
runner, delivery, feeder, ticker, worker  the worker
hosting, app, commands                    what puts them together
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
