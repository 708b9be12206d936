"""The store on SQLite and on PostgreSQL. Each module imports only those that are named before it.

database                        statements, and notifications between processes
postgres_url                    what a URL of PostgreSQL says
sqlite, postgres                the two databases, with the few statements that differ
schema                          an overview of the tables, and the way to `migrations/`
coalescing, history             many calls in one statement; ended jobs
duplicates, jobs                what `id` and `unique` find; live jobs
steering, schedules             pauses and keys' own limits; schedules that are made at run time
batches                         `submit_many`, and what follows it
waiters, dependencies, loans    awaiting results; `after`; lending a key's place
picker, claims, leases          which jobs start next; claiming them; a worker's lease
connections, transactions       callers' own connections; storing jobs on them
session, store                  what a worker and a client use
"""
