"""The store on NATS JetStream. Each module imports only those that are named before it.

names, client, connection              subjects, and requests that outlast an outage
api, rollcall                          questions to JetStream, and to other processes
layout, room, space                    streams; queue_size; the account's storage
consumers, jobs, records, failed       leases, and what is in the streams
waiters, outcomes, fetching, sweeper   awaiting results; saving them; pull requests; repairs
claims, delays, lanes, session         a worker's side
store                                  puts them together
"""

from asyncpool.distributed.jetstream.session import NatsSession
from asyncpool.distributed.jetstream.store import NatsStore

__all__ = ["NatsSession", "NatsStore"]
