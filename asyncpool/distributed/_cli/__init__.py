"""What the `asyncpool` command does. Each module imports only those that are named before it.

loading, logs                  the app and its store; log lines
migrate                        `migrate` and `schema`
tables, admin                  the commands that see and steer jobs
health, metrics, endpoint      what worker processes say of themselves; `/metrics` and `/healthz`
stopping, supervisor, worker   `worker`
"""

from argparse import Namespace


def run(options: Namespace) -> None:
    # Only one is imported, as a worker's modules take as long to load as a status takes in all.
    if options.command == "worker":
        from asyncpool.distributed._cli.worker import run
    elif options.command in ("migrate", "schema"):
        from asyncpool.distributed._cli.migrate import run
    else:
        from asyncpool.distributed._cli.admin import run
    run(options)
