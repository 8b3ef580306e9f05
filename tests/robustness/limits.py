"""Goes far past each limit of docs/limits.md under a cap on memory and time, and prints the errors."""

import itertools
import json
import math
import resource
from pathlib import Path

import torch

from torch_tensor0 import Expr, processes, stride
from torch_tensor0 import tensor as t0

SPARE_BYTES, SECONDS_FOR_EACH = 1 << 30, 10
CHARGES, SPINS = (
    t0.space(t0.U1Irrep, dict.fromkeys(range(-9, 10), 1)),
    t0.space(t0.SU2Irrep, {0: 1, 1: 1, 2: 1}),
)


def endless_expression():
    x = Expr.x()
    while True:
        x = x.sin()


def long_program():
    text = "tensor0-program 1;output path x 0;states 0;setup;" + "steps;" * 10**7
    torch.ops.tensor0.paths(text, torch.tensor([1, 2]), [], 1, 0, 1, None, torch.float32, 1)


def wide_model(family, t):
    x = family.state(1.0)
    terms = [x.sin()] * 16
    for _ in range(16_000):
        terms = [a.max(b) for a, b in itertools.pairwise([*terms, terms[0].cos()])]
    return terms[0]


CASES = {
    "rank": (
        lambda: stride.Layout([stride.Record(*[(1,) * 10**5] * 2, 0, (1,) * 10**5, 0)], 1, 1),
        "limit is 64",
    ),
    "records": (
        lambda: stride.Layout(itertools.repeat(stride.Record((), (), 0, (), 0)), 1, 1),
        "more than 4194304 records",
    ),
    "records in a text": (
        lambda: torch.ops.tensor0.copy(torch.ones(1), f"tensor0-layout 1 1 1 1 {10**12}"),
        "outside [0, 4194304]",
    ),
    "elements": (lambda: stride.Layout([], 2**49, 1), "between 0 and 2^48"),
    "an output": (lambda: stride.copy(torch.ones(1), stride.Layout([], 1, 2**40)), "could not allocate"),
    "program length": (long_program, "more than 262144 instructions"),
    "model length": (lambda: processes.Recursion(wide_model, 2).sample(), "more than 262144"),
    "expression depth": (endless_expression, "more than 65536 operations deep"),
    "grid": (lambda: processes.Gbm(0.0, 0.2, 2**31), "between 1 and 2147483584"),
    "grid of a transform": (lambda: processes.Fbm(0.3, 2**30), "between 1 and 268435456"),
    "paths": (lambda: processes.Gbm(0.0, 0.2, 1000).sample_par(10**11), "could not allocate"),
    "paths in chunks": (lambda: processes.Fbm(0.3, 1000).sample_par(10**11), "could not allocate"),
    "lags": (lambda: processes.ARp([0.0] * 10**6, 1.0, 5), "4096"),
    "events in a step": (lambda: processes.TemperedStableSubordinator(0.9, 1.0, 1.0, 1e-30, 5), "epsilon"),
    "events of a path": (lambda: processes.Poisson(1e12, t_max=1.0).sample_par(100), "at most 16777214"),
    "events that breed": (lambda: processes.Hawkes(1e9, 0.5, 1.0, t_max=1e3).sample(), "at most 16777214"),
    "legs": (lambda: t0.hom([t0.Vect(1)] * 10**5, []), "64"),
    "entries": (lambda: t0.zeros(t0.hom([t0.Vect(2**20)] * 3, [])), "limit is 2^48"),
    "spin": (lambda: t0.space(t0.SU2Irrep, {10**6: 1}), "between 0 and 1000"),
    "fusion trees": (
        lambda: t0.zeros(t0.hom([CHARGES] * 3, [CHARGES] * 4)).permute(((1, 0, 2, 3), (4, 5, 6))),
        "over 1048576 fusion trees",
    ),
    "fusion trees of many legs": (lambda: t0.zeros(t0.hom([SPINS] * 30, [SPINS] * 30)), "2^48"),
}


def capped_error(work):
    used = resource.getrusage(resource.RUSAGE_SELF)
    seconds = math.ceil(used.ru_utime + used.ru_stime) + SECONDS_FOR_EACH
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, resource.getrlimit(resource.RLIMIT_CPU)[1]))
    try:
        work()
    except (ValueError, torch.OutOfMemoryError) as error:
        return str(error)
    return "no error"


def main():
    torch.set_num_threads(1)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + SPARE_BYTES,) * 2)
    print(json.dumps({name: capped_error(work) for name, (work, _) in CASES.items()}))
