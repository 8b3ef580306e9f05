"""Programs with an end, against the same work on stored paths."""

import pytest
import torch
from support.ends import VARIANCE, by_replicate, end_in_torch, variance_inputs, with_an_end
from support.programs import LOOPS, PROBE, loop_inputs, probe_inputs
from torch.testing import assert_close

from torch_tensor0.engine.autodiff._adjoint import adjoint
from torch_tensor0.engine.autodiff._one_pass import with_gradient, with_jacobian
from torch_tensor0.engine.ir._program import parse

M, N = 203, 23
POINTS = {"sparse": [2, 3, 9, 20], "dense": list(range(1, N))}
MODELS = {
    "carried": (VARIANCE, lambda device: variance_inputs(device)),
    "probe": (PROBE, lambda device: probe_inputs(M, N, device, torch.float64)),
    "loops": (LOOPS, lambda device: loop_inputs(N, device, torch.float64)),
}


class Case:
    def __init__(self, model, strikes, device, points="sparse"):
        self.plain, make = MODELS[model]
        self.strikes, self.points = strikes, POINTS[points]
        self.inputs = [*make(device), torch.linspace(0.5, 1.5, strikes, dtype=torch.float64, device=device)]
        self.ports = parse(self.text("param")).inputs
        self.wrt = tuple(index for index, port in enumerate(self.ports) if port.name != "rate")
        self.moving = [self.inputs[index].requires_grad_() for index in self.wrt]
        self.key = torch.tensor([5, 0], device=device)

    def text(self, kind):
        return with_an_end(self.plain, self.strikes, kind)

    def run(self, text, inputs, replicates=None, budget=2**30):
        if replicates:
            pairs = zip(inputs, self.ports, strict=True)
            inputs = [x if port.is_per_path else x.expand(replicates, *x.shape) for x, port in pairs]
        return torch.ops.tensor0.paths(
            text, self.key, inputs, M, 7, N, self.points, torch.float64, budget, replicates
        )

    def expected(self):
        return end_in_torch(self.run(self.plain, self.inputs[:-1])[0], self.inputs[-1], self.points)

    def gradient(self, values, **options):
        weights = torch.linspace(-1, 2, values.numel(), device=values.device).reshape(values.shape)
        return torch.autograd.grad((values * weights).sum(), self.moving, **options)


@pytest.mark.parametrize(
    ("model", "strikes", "points"),
    [
        ("carried", 4, "sparse"),
        ("carried", 40, "dense"),
        ("carried", 300, "sparse"),
        ("probe", 4, "dense"),
        ("probe", 300, "sparse"),
        ("loops", 4, "sparse"),
    ],
)
def test_an_end_has_the_values_and_gradients_of_stored_paths(device, model, strikes, points):
    case = Case(model, strikes, device, points)
    expected = case.expected()
    (values,) = case.run(case.text("payoff"), case.inputs)
    assert_close(values, expected)
    assert_close(case.gradient(values), case.gradient(expected, retain_graph=True))

    sums = torch.cat(case.run(case.text("param"), case.inputs, replicates=5), -1)
    expected = by_replicate(torch.cat([expected, expected.square()], -1), 5)
    assert_close(sums, expected)
    assert_close(case.gradient(sums), case.gradient(expected))


def test_a_narrow_program_needs_no_way_back():
    narrow = parse(adjoint(with_an_end(VARIANCE, 4, "param"), (0, 1, 2), (0,))).sections
    with_a_curve = parse(adjoint(with_an_end(PROBE, 4, "param"), (0, 3), (0,))).sections
    assert not narrow["step_back"]
    assert with_a_curve["step_back"]


@pytest.mark.parametrize("kind", ["param", "payoff"])
def test_an_end_has_second_derivatives_and_forward_mode(device, kind):
    case = Case("carried", 4, device)

    def in_kernel(*inputs):
        values = case.run(case.text(kind), list(inputs), 3 if kind == "param" else None)[0]
        return values.sum(0).square().sum()

    def on_paths(*inputs):
        return (
            end_in_torch(case.run(VARIANCE, list(inputs[:-1]))[0], inputs[-1], case.points)
            .sum(0)
            .square()
            .sum()
        )

    hessians = [torch.func.hessian(each, (0, 1, 2, 3))(*case.inputs) for each in (in_kernel, on_paths)]
    assert_close(*hessians)


@pytest.mark.parametrize(("model", "strikes"), [("carried", 4), ("carried", 300), ("probe", 4)])
def test_one_run_gives_the_sums_and_the_gradient_of_each_replicate(device, model, strikes):
    case = Case(model, strikes, device)
    expected = by_replicate(case.expected(), 3)
    text = with_gradient(case.text("param"), case.wrt, 1, strikes - 1)
    sums, _, *gradients = case.run(text, [x.detach() for x in case.inputs], replicates=3)
    assert_close(sums, expected)
    for replicate in range(3):
        wanted = torch.autograd.grad(expected[replicate, 1:-1].sum(), case.moving, retain_graph=True)
        for index, found, own in zip(case.wrt, gradients, wanted, strict=True):
            rows = slice(replicate, None, 3)
            is_per_path = case.ports[index].is_per_path
            assert_close(*((found[rows], own[rows]) if is_per_path else (found[replicate], own)))


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize(("strikes", "wrt"), [(4, (0, 1, 2, 3)), (300, (0, 2))])
def test_one_run_gives_a_jacobian(device, by_row, strikes, wrt):
    case = Case("carried", strikes, device)

    def on_paths(*inputs):
        sums = by_replicate(
            end_in_torch(case.run(VARIANCE, list(inputs[:-1]))[0], inputs[-1], case.points), 2
        )
        return sums if by_row else torch.stack([sums[:, :3].sum(1), sums[:, 3:].sum(1)], 1)

    text = with_jacobian(case.text("param"), wrt, (3, strikes - 2), by_row)
    _, _, *slopes = case.run(text, [x.detach() for x in case.inputs], replicates=2)
    for found, expected in zip(slopes, torch.func.jacfwd(on_paths, wrt)(*case.inputs), strict=True):
        assert_close(found, expected.reshape(*expected.shape[:2], -1).mT.flatten(1))


def test_sums_do_not_depend_on_the_budget_and_serve_a_batch(device):
    case = Case("carried", 40, device)
    kappas = torch.tensor([1.5, 0.5], dtype=torch.float64, device=device)
    inputs = [x.detach().expand(300, *x.shape) for x in case.inputs]  # More replicates than paths.
    arguments = (M, 7, N, case.points, torch.float64)
    batch = [kappas[:, None].expand(2, 300), *inputs[1:]]
    found = [
        torch.ops.tensor0.paths(case.text("param"), case.key, batch, *arguments, budget, 300)[0]
        for budget in (1, 2**30)
    ]
    assert torch.equal(*found)
    assert_close(found[0][0], by_replicate(case.expected(), 300))


@pytest.mark.parametrize("replicates", [0, -1, 2**16 + 1])
def test_a_bad_number_of_replicates_is_refused(replicates):
    case = Case("carried", 4, "cpu")
    with pytest.raises(
        (ValueError, RuntimeError), match=f"replicates must be between 1 and 65536, got {replicates}"
    ):
        torch.ops.tensor0.paths(
            case.text("param"), case.key, case.inputs, 1, 0, N, None, torch.float64, 9, replicates
        )
