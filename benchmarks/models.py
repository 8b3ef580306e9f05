"""Every model: beside stochastic-rs 2.6 or 3.0 on a CPU, and alone on a GPU."""

import random
import statistics
import time
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np

from benchmarks.harness import optional, race, table
from catalogue.example import Example, Part
from catalogue.reference import schemes_of
from catalogue.table import DEFAULTS
from torch_tensor0 import processes

POINTS, CPU_PATHS, GPU_PATHS = 256, 2**14, 2**18
# A peer that would take longer than this gets fewer paths, and so do we.
PEER_SECONDS = 0.2
PRECISIONS = ("f32", "f64")
# What the peer calls a model, if it lacks our name.
PEER_NAMES = {"Bates1996": "Bates", "GjrGarch": "Tgarch"}
# The peer calls a Python function at each step of each path of these, so a race would time the interpreter.
LEFT_OUT = (
    "Adg",
    "BlackKarasinski",
    "Cheyette",
    "CirPlusPlus",
    "HestonSlv",
    "Hjm",
    "HoLee",
    "HullWhite",
    "HullWhite2F",
)
# The peer has an Euler step for every other model that we have one for.
SAME_AS_DEFAULT = ("GbmLog", "Svcgmy")
# Both sides get these values, since we refuse Euler steps at those of the table.
FOR_EULER = {"Fcir": {"hurst": 0.7}}
# Sizes that real use has, where the table keeps them small for the tests.
FULL_SIZE = {"j": POINTS, "u_steps": 2048}
# With its fbm kernel the peer did not give one path in ten seconds.
OTHER_KERNEL = {"kernel": "power_law"}
# The peer takes a law as a function of nothing. These are the quickest that Python has.
PEER_LAWS = {
    "Normal": lambda loc, scale: partial(random.gauss, loc, scale),
    "Exponential": lambda rate: partial(random.expovariate, rate),
    "Gamma": lambda shape, rate: partial(random.gammavariate, shape, 1 / rate),
    "DoubleExponential": lambda p, up, down: lambda: random.expovariate(up if random.random() < p else -down),
    "shifted_lognormal": lambda loc, scale, shift, factor: (
        lambda: shift + factor * random.lognormvariate(loc, scale)
    ),
}
# What the peer needs spelt out, or takes in another form.
PEER_ARGUMENTS: dict[str, dict[str, Any]] = {
    "Merton": {"theta": -0.077},
    "Kou": {"theta": -0.056},
    "Bates1996": {"k": -0.069, "v0": 0.06},
    "GbmIh": {"sigmas": [0.25] * (POINTS - 1)},
    "Cfou": {"lambda": 0.8},
}


def full_size(example: Example) -> dict[str, Any]:
    sizes = {name: size for name, size in FULL_SIZE.items() if name in example.values | example.options}
    return OTHER_KERNEL if example.model is processes.Volterra else sizes


def with_matrix_as_array(value: Any) -> Any:
    return np.array(value, dtype=float) if np.ndim(value) == 2 else value


def peer_sampler(kind: Any, example: Example, precision: str) -> Any:
    given = example.values | example.options | full_size(example) | {"n": POINTS, "dtype": precision}
    for name, part in example.options.items():
        if isinstance(part, Part):
            given[name] = PEER_LAWS[part.label](*[given[value] for value in part.names])
    given |= PEER_ARGUMENTS.get(example.model.__name__, {})
    names = [word.partition("=")[0].strip() for word in kind.__text_signature__.strip("()").split(",")]
    if precision == "f32" and "dtype" not in names:
        return None
    peer = kind(**{name: with_matrix_as_array(given[name]) for name in names if name in given})
    if any(isinstance(part, Part) for part in example.options.values()):
        # With a Python function for a law its sample_par can wait for the interpreter's lock for ever.
        return lambda m: [peer.sample() for _ in range(m)]
    return peer.sample_par


def paths_within_the_limit(peer: Any) -> int:
    m = 64
    while m < CPU_PATHS:
        start = time.perf_counter()
        peer(m)
        if 2 * (time.perf_counter() - start) > PEER_SECONDS:
            break
        m *= 2
    return m


def shared_models(peers: Any) -> Iterator[tuple[Example, Any]]:
    for example in DEFAULTS:
        name = example.model.__name__
        kind = getattr(peers, f"Py{name}", None) or getattr(peers, f"Py{PEER_NAMES.get(name, name)}", None)
        if hasattr(kind, "sample_par") and name not in LEFT_OUT:
            yield example._replace(values=example.values | FOR_EULER.get(name, {})), kind


def beside_the_peer(peers: Any) -> None:
    ratios: dict[str, list[float]] = {precision: [] for precision in PRECISIONS}

    def row(example: Example, kind: Any) -> list[Any]:
        name, schemes = example.model.__name__, schemes_of(example)
        scheme = {"scheme": "euler"} if "euler" in schemes and name not in SAME_AS_DEFAULT else {}
        m, cells = paths_within_the_limit(peer_sampler(kind, example, "f64")), []
        for precision in PRECISIONS:
            peer = peer_sampler(kind, example, precision)
            ours = example.build(POINTS, **scheme, **full_size(example), dtype=precision)
            times = race(
                {"ours": partial(ours.sample_par, m), "peer": peer and partial(peer, m)},
                "cpu",
                rounds=3,
            )
            ratios[precision] += [times["peer"] / times["ours"]] if peer else []
            cells += [f"{times['ours'] * 1e3:.3g}", f"{ratios[precision][-1]:.1f}" if peer else "-"]
        return [name, scheme.get("scheme", schemes[0] if schemes else ""), m, *cells]

    header = ["Model", "Scheme", "Paths", "float32, ms", "Times faster", "float64, ms", "Times faster"]
    title = f"Beside stochastic-rs {version('stochastic-rs')}, {POINTS} points"
    table(title, header, (row(*pair) for pair in shared_models(peers)))
    means = [
        [precision, len(found), f"{statistics.geometric_mean(found):.2f}"]
        for precision, found in ratios.items()
    ]
    table("Geometric means", ["Precision", "Models", "Times faster"], means)


def rates(device: str) -> None:
    def row(example: Example) -> list[Any]:
        # A sheet's paths are surfaces, so it gets as many values by way of fewer.
        m = GPU_PATHS // 64 if example.model is processes.Fbs else GPU_PATHS
        built = {
            precision: example.build(POINTS, **full_size(example), device=device, dtype=precision)
            for precision in PRECISIONS
        }
        times = race(
            {name: partial(process.sample_par, m) for name, process in built.items()}, device, rounds=3
        )
        return [example.model.__name__, *(f"{m * POINTS / seconds / 1e9:.3g}" for seconds in times.values())]

    title = f"Billions of path-steps a second, default scheme, {GPU_PATHS} paths of {POINTS} points"
    table(title, ["Model", "float32", "float64"], map(row, DEFAULTS))


def run(device: str) -> None:
    if device == "cuda":
        rates(device)
    elif peers := optional("stochastic_rs"):
        beside_the_peer(peers)
