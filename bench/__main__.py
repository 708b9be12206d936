"""Prints the tables of docs/performance.md. It needs Linux, 6 GB and an otherwise idle machine."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import chart, distributed, durable, memory, peers, scheduling
from bench.harness import ROOT

PARTS = ("peers", "memory", "scheduling", "distributed", "durable")


def compile_into(folder):
    source, target = folder / "source", folder / "compiled"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--target",
        target,
        source,
    ]
    subprocess.run(command, env={**os.environ, "ASYNCPOOL_COMPILE": "1"}, check=True)
    return target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scale", type=float, default=1, help="0.01 makes a quick trial")
    parser.add_argument("--pure", action="store_true", help="leave out the compiled build")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        needs_build = not options.pure and {"peers", "scheduling"} & set(options.only)
        compiled = compile_into(Path(folder)) if needs_build else None
        if "peers" in options.only:
            ratios = peers.compare(options.scale, compiled)
            if options.scale == 1:
                chart.draw(ratios, ROOT / "docs" / "performance.svg")
        if "memory" in options.only:
            memory.report(options.scale)
        if "scheduling" in options.only:
            scheduling.report(options.scale, compiled)
        if "distributed" in options.only:
            distributed.report(options.scale)
        if "durable" in options.only:
            durable.report(options.scale)


if __name__ == "__main__":
    main()
