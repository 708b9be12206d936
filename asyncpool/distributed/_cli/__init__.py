"""What the `asyncpool` command does. Each module imports only those that are named before it.

loading, logs                   the app and its store; log lines
tables, operating               every command but `worker`
heartbeat, health                   what a worker process says of itself; what all of them have said
metrics, endpoint               `/metrics` and `/healthz`
stopping, supervisor, serving   `worker`
"""

from argparse import Namespace


def run(options: Namespace) -> None:
    # Only one is imported, as a worker's modules take as long to load as a status takes in all.
    if options.command == "worker":
        from asyncpool.distributed._cli.worker import run
    else:
        from asyncpool.distributed._cli.admin import run
    run(options)
