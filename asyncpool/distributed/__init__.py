"""Durable lanes on NATS JetStream, across processes and machines."""

from asyncpool._base.extras import needs_extra

with needs_extra("nats", "asyncpool.distributed"):
    from asyncpool.distributed.app import App
    from asyncpool.distributed.cluster import Cluster, RemoteJob
    from asyncpool.distributed.errors import BrokerError, JobNotFound, RemoteError

__all__ = ["App", "BrokerError", "Cluster", "JobNotFound", "RemoteError", "RemoteJob"]
