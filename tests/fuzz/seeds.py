"""Writes valid descriptors for the fuzzers to start from: ``python -m fuzz.seeds FOLDER``."""

import sys
from pathlib import Path
from random import Random

import torch
from support.array_programs import ArrayRecursion
from support.branches import branching
from support.ends import VARIANCE, with_an_end
from support.layouts import block_matrix, random_records
from support.programs import LOOPS, PROBE, loop_inputs, probe_inputs, run
from torch.utils._python_dispatch import TorchDispatchMode

from catalogue.table import example_of
from torch_tensor0 import processes, stride


class ProgramRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.texts = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.tensor0.paths.default:
            self.texts.add(arguments[0].partition("origin")[0])
        return operator(*arguments, **keywords or {})


def programs():
    with ProgramRecorder() as recorder:
        for name in ("Gbm", "Heston", "Cir", "Merton", "Hawkes", "Vg", "Fou", "Garch", "HullWhite"):
            example_of(getattr(processes, name)).build().sample_par(1)
        sigma = torch.tensor(0.2, requires_grad=True)
        processes.Gbm(0.1, sigma, 5).sample_par(1).sum().backward()
        for text, inputs, fixed in (
            (PROBE, probe_inputs(1, 3, "cpu", torch.float64), 2),
            (LOOPS, loop_inputs(3, "cpu", torch.float64), 1),
        ):
            inputs = [tensor.requires_grad_(index != fixed) for index, tensor in enumerate(inputs)]
            run(text, inputs, 1, 3, "cpu")[0].sum().backward()
        for seed in range(20):
            recursion = ArrayRecursion(seed, 9 + seed % 4, operations=3)
            inputs = [tensor.requires_grad_() for tensor in recursion.inputs(1, 3)]
            run(recursion.text(), inputs, 1, 3, "cpu")[0].sum().backward()
        run_payoffs()
    ends = [with_an_end(VARIANCE, strikes, kind) for strikes in (1, 11) for kind in ("param", "payoff")]
    return sorted({*recorder.texts, *ends, *(branching(seed).text for seed in range(20))})


def run_payoffs():
    """Run programs with an end: for each path, summed, with carried slopes, and with a sweep back."""
    sigma, strikes = torch.tensor(0.2, requires_grad=True), torch.linspace(0.8, 1.2, 9)
    payoffs = (
        lambda x: (x[:, -1] - 1).relu(),
        lambda x: (x[:, [1, 3], None] - strikes).relu(),
        lambda x: (x * strikes[:5]).mean(1) - x.amin(1) + x.diff().square().sum(1),
    )
    for process in (
        processes.Gbm(0.1, sigma, 5),
        processes.Gbm(0.1, sigma, 5, sampler="antithetic"),
        processes.Gbm(0.1, processes.PerStep(sigma.expand(4)), 5),
        processes.PoissonSubordinator(10 * sigma, 5),
    ):
        for f in payoffs:
            process.expectation(f, 2, key=0)
            process.greeks(f, 2, [sigma], key=0, jacobian=True)


def layouts():
    random = Random(0)
    for primitive in ("copy", "accumulate", "reduce") * 30:
        yield stride.Layout(*random_records(random, primitive, random.choice([10, 300, 9000]))).descriptor
    records, size = block_matrix(random, 3, 4)
    yield stride.Layout(records, size, size).descriptor
    yield "tensor0-products 1 900 900 900 0 1 2;2 3 4 0 0 0;17 9 20 8 12 6"
    yield "tensor0-products 2 900 900 900 1 0 2;17 9 20 8 12 6;2 3 4 0 0 0"
    layout = "tensor0-layout 1 6 60 1 1;0 0 0 0 2 3 1 2 2 3 1"
    yield (
        f"tensor0-network 1 2 6 6 2 4 6 5|copy 0|{layout}|accumulate 1 0.5|{layout}|add 2 3|add 3 4|"
        "product 2 5|tensor0-products 1 60 60 90 0 0 1;2 2 3 0 0 0"
    )


if __name__ == "__main__":
    for descriptors in (layouts, programs):
        folder = Path(sys.argv[1], descriptors.__name__)
        folder.mkdir(parents=True, exist_ok=True)
        for number, text in enumerate(descriptors()):
            (folder / f"seed-{number}").write_text(text)
