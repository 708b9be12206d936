"""Durable jobs on SQLite and PostgreSQL.

throughput, backlogs, latency   the tables
queues, tasks                   what the measured processes run
rig                             empty stores, and worker processes
"""


def report(scale, builds):
    """Measures only the first build, to save time: no code of the stores is compiled."""
    # Not at the top, or every measured process would import the peers' drivers.
    from bench.stores import backlogs, latency, throughput
    from tests.rig.postgres import POSTGRES_BIN

    if POSTGRES_BIN is None:
        print("\nThe stores benchmark needs PostgreSQL.")
        return
    build, package = next(iter(builds.items()))
    print(f"\n## Stores ({build})", flush=True)
    for part in throughput, backlogs, latency:
        part.report(scale, package)
