"""The store on NATS JetStream. Each module imports only those that are named before it.

names, client, connection              subjects, and the connection
api, rollcall, cells                   questions to JetStream and to other processes; shared values
layout, space, rates                   streams; the account's storage; a lane's rate
consumers, jobs, records, failed       leases, and what is in the streams
pauses, holds                          lanes that are stopped: for good; for a purge
waiters, inquiries, census             awaiting results; one job's status; the counts
ending                                 cancelling and purging
outcomes, fetching, sweeper            saving results; pull requests; repairs
claims, delays, lanes, session         a worker's side
store                                  puts them together
"""

from asyncpool.distributed._store.nats.store import NatsStore

__all__ = ["NatsStore"]
