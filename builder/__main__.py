"""Builds chosen libraries in a folder of their own, as a cross-compiler must."""

import argparse
from pathlib import Path

from builder.libraries import KERNELS, build

parser = argparse.ArgumentParser(prog="python -m builder", description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("targets", nargs="*", default=[KERNELS], help=f"ninja targets; {KERNELS} by default")
arguments = parser.parse_args()
build(arguments.folder, "_native.so", arguments.targets)
