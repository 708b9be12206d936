"""Runs one measurement in a fresh process: `python -m bench.harness MODULE:NAME COLLECTOR ARGS`."""

import asyncio
import gc
import importlib
import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import uvloop

import asyncpool

ROOT = Path(__file__).parent.parent
TABLES = {}  # all that have been printed, by title


def measure(target, *args, collector="paced", package=ROOT, time_limit=60):
    """The dict that `await target(*args)` returns, with the peak memory; None if out of time."""
    command = [sys.executable, "-P", "-m", "bench.harness", target, collector, json.dumps(args)]
    environment = {**os.environ, "PYTHONPATH": f"{package}{os.pathsep}{ROOT}"}
    try:
        result = subprocess.run(
            command, stdout=subprocess.PIPE, env=environment, timeout=time_limit, check=True
        )
    except subprocess.TimeoutExpired:
        return None
    return json.loads(result.stdout)


def median(runs, by="seconds"):
    return None if None in runs else sorted(runs, key=lambda run: run[by])[len(runs) // 2]


def peak_megabytes():
    # Not getrusage, whose figure a process inherits from its parent.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def print_table(title, header, rows):
    lines = (header, ["---"] * len(header), *rows)
    TABLES[title] = "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
    print(f"\n### {title}\n\n{TABLES[title]}", flush=True)


def main(target, collector, args):
    module, name = target.split(":")
    work = getattr(importlib.import_module(f"bench.{module}"), name)
    logging.getLogger("asyncpool").setLevel(logging.ERROR)  # some work cancels its jobs on purpose
    if collector == "tuned":
        gc.set_threshold(100_000, 50, 100)
    run = {"paced": asyncpool.run, "asyncio.run": asyncio.run}.get(collector, uvloop.run)
    result = run(work(*json.loads(args)))
    print(json.dumps({"megabytes": peak_megabytes(), **result}))


if __name__ == "__main__":
    main(*sys.argv[1:])
