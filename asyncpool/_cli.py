"""The `asyncpool` command. Parsing needs no extra, so `--help` always works."""

import argparse
import math
import os
import sys
from collections.abc import Callable

from asyncpool import PoolError


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    options.url = options.url or os.environ.get("ASYNCPOOL_URL") or os.environ.get("NATS_URL")
    if not options.url:
        parser.error("no store: pass --url, such as sqlite:///jobs.db, or set ASYNCPOOL_URL")
    try:
        from asyncpool.distributed import commands
    except ModuleNotFoundError as error:
        sys.exit(f"asyncpool: {error}")
    try:
        commands.run(options)
    except PoolError as error:
        sys.exit(f"asyncpool: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # such as `asyncpool failed | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="asyncpool", description="Run and inspect durable jobs.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        sub.add_argument("app", help="the App, as module:name")
        sub.add_argument("--url", help="the store (default: $ASYNCPOOL_URL, then $NATS_URL)")
        return sub

    add = command("worker", "run jobs until SIGTERM or Ctrl-C").add_argument
    add("--workers", type=_at_least(1, int), default=100, help="jobs at once in each process (100)")
    add("--lanes", nargs="+", metavar="LANE", help="serve only these lanes")
    add("--processes", type=_at_least(1, int), default=1, help="restarted if they die, if above 1")
    add("--lease", type=_at_least(1, float), default=30, help="seconds until lost jobs rerun (30)")
    add(
        "--grace",
        type=_at_least(0, float),
        default=30,
        help="seconds to finish jobs on a stop (30)",
    )

    add = command("status", "count each lane's jobs").add_argument
    add("--watch", action="store_true", help="repeat every second")
    add("--json", action="store_true", help="one JSON object a line")

    add = (
        command("failed", "list failed jobs, or act on some")
        .add_mutually_exclusive_group()
        .add_argument
    )
    add("--retry", metavar="ID", nargs="+", action="extend", help="run these jobs again")
    add("--discard", metavar="ID", nargs="+", action="extend", help="take these jobs off the list")
    return parser


def _at_least(least: int, kind: type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return value

    return number
