"""Prints the tables of some parts of the stores benchmark, for the working tree as it is."""

import argparse

from bench.harness import ROOT
from bench.stores import PARTS, report

parser = argparse.ArgumentParser(prog="python -m bench.stores", description=__doc__)
parser.add_argument("parts", nargs="+", choices=PARTS)
parser.add_argument("--scale", type=float, default=1, help="0.01 makes a quick trial")
options = parser.parse_args()
report(options.scale, {"pure Python": ROOT}, options.parts)
