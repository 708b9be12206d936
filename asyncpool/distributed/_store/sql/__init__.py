"""The store on SQLite and on PostgreSQL. Each module imports only those that are named before it.

database                          transactions and news
sqlite_thread, sqlite, postgres   the two ways to make them
schema                            the tables, and what their columns mean
changes, adding, links, records   the statements, each set a function of a transaction
operating                         counts, pauses, purges and the workers that are alive
turns, claiming                   which jobs start next; taking them
batches, waiters                  many calls in one transaction; awaiting results
loans, claims, lanes              a worker's side
session, store                    put them together
"""
