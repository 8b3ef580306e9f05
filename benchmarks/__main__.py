"""Runs benchmarks and prints Markdown tables: ``python -m benchmarks [name ...] [--device cpu|cuda]``."""

import argparse
import os
import platform
from importlib import import_module

import torch

import torch_tensor0

NAMES = (
    "headline",
    "paths",
    "first_calls",
    "fractional",
    "models",
    "wide",
    "baskets",
    "narrow",
    "permutations",
    "primitives",
    "monte_carlo",
    "greeks",
    "exotics",
    "calibration",
    "bermudan",
    "local_volatility",
    "neural_sde",
    "roots",
    "tensors",
    "factorisations",
    "dmrg",
    "ctmrg",
    "from_jax",
    "scaling",
    "growth",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(NAMES)}; all by default")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="by default, each that is present")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark called {unknown.pop()}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for device in [options.device] if options.device else ["cpu", *["cuda"] * torch.cuda.is_available()]:
        name = torch_tensor0.probe_device(device).name
        print(
            f"\n## {name}, {torch.get_num_threads()} threads, {platform.machine()}, torch {torch.__version__}"
        )
        for benchmark in options.names or NAMES:
            import_module(f"benchmarks.{benchmark}").run(device)


main()
