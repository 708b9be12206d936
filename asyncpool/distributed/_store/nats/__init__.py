"""The store on NATS JetStream. Each module imports only those that are named before it.

names, client, connection          subjects, and the connection
api, rollcall                      questions to JetStream, and to other processes
layout, space                      streams and consumers; the space that results need
records, jobs, failed, pauses      what is in the streams
waiters, inquiries, ending         awaiting results; status and counts; cancelling and purging
outcomes, fetching, sweeper        saving results; pull requests; repairs
claims, lanes, session             a worker's side
store                              puts them together
"""

from asyncpool.distributed._store.nats.store import NatsStore

__all__ = ["NatsStore"]
