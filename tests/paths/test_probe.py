"""Both executors, every instruction set and both modes of differentiation, against plain PyTorch."""

import pytest
import torch
from support.array_programs import ArrayRecursion
from support.checks import assert_paths_agree, assert_same_bits, parts, run_python
from support.ends import with_an_end
from support.programs import LOOPS, MIXTURE, PROBE, loop_inputs, probe_in_torch, probe_inputs, run

from catalogue.table import DEFAULTS
from torch_tensor0.engine.autodiff._adjoint import adjoint
from torch_tensor0.engine.autodiff._tangent import tangent
from torch_tensor0.engine.ir._arrays import constants
from torch_tensor0.engine.ir._expr import node
from torch_tensor0.engine.ir._opcodes import MARKS
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.tracing._family import trace
from torch_tensor0.ops._library import native

DIFFERENTIABLE = (0, 1, 3, 4)


def leaves(inputs):
    return [tensor.detach().requires_grad_(index in DIFFERENTIABLE) for index, tensor in enumerate(inputs)]


def reference_inputs(inputs):
    return leaves([tensor.double().cpu() for tensor in inputs])


def gradients(outputs, inputs):
    weights = [
        torch.cos(torch.arange(output.numel(), dtype=torch.float64)).view(output.shape).to(output)
        for output in outputs
    ]
    return torch.autograd.grad(outputs, [inputs[index] for index in DIFFERENTIABLE], weights)


def test_the_probes_use_every_opcode():
    texts = [
        PROBE,
        tangent(PROBE, DIFFERENTIABLE),
        adjoint(PROBE, DIFFERENTIABLE, (0, 1)),
        tangent(MIXTURE, (0, 1)),
        MIXTURE,
        LOOPS,
        with_an_end(PROBE, 40, "param"),
        *(adjoint(ArrayRecursion(seed, 40).text(), (2, 3), (0,)) for seed in range(6)),
        trace(lambda family, x: {"x": x.array * constants(range(3000))}, [Port("param", "x", 3000)]),
        trace(lambda family, x: {"x": sum(node(mark, x) for mark in MARKS)}, [Port("param", "x")]),
    ]
    assert {op for text in texts for _, op, *_ in native.parse_program(text)[2]} == set(native.OPCODES)


@pytest.mark.parametrize(("m", "n"), [(301, 40), (256, 64)])
def test_probe_matches_plain_pytorch(device, dtype, m, n):
    inputs = probe_inputs(m, n, device, dtype)
    expected = probe_in_torch(*reference_inputs(inputs), first_path=7)
    for actual, reference in zip(
        run(PROBE, inputs, m, n, device, dtype, first_path=7), expected, strict=True
    ):
        assert actual.shape == reference.shape
        assert_paths_agree(actual, reference, dtype)


@pytest.mark.parametrize("at", [None, [69], [0], [3, 4, 9, 33, 50], list(range(1, 70, 2))], ids=str)
def test_probe_gradients_match_plain_pytorch(device, at):
    inputs = leaves(probe_inputs(150, 70, device, torch.float64))
    reference = reference_inputs(inputs)
    outputs = [output[..., slice(None) if at is None else at] for output in probe_in_torch(*reference)]
    found = gradients(run(PROBE, inputs, 150, 70, device, at=at), inputs)
    for actual, expected in zip(found, gradients(outputs, reference), strict=True):
        # The reference takes the gamma draw's slope from finite differences.
        torch.testing.assert_close(actual.cpu(), expected, rtol=1e-7, atol=1e-8)


def test_probe_gradients_in_float32_match_plain_pytorch(device):
    inputs = leaves(probe_inputs(64, 9, device, torch.float32))
    reference = reference_inputs(inputs)
    found = gradients(run(PROBE, inputs, 64, 9, device, torch.float32), inputs)
    for actual, expected in zip(found, gradients(probe_in_torch(*reference), reference), strict=True):
        torch.testing.assert_close(actual.double().cpu(), expected, rtol=1e-4, atol=1e-4)


def test_probe_forward_mode_is_the_transpose_of_reverse_mode(device):
    inputs = leaves(probe_inputs(50, 12, device, torch.float64))
    directions = tuple(torch.randn_like(inputs[index]) for index in DIFFERENTIABLE)

    def paths(a, w, curve, stream):
        return tuple(run(PROBE, [a, w, inputs[2], curve, stream], 50, 12, device))

    primals = tuple(inputs[index] for index in DIFFERENTIABLE)
    outputs, tangents = torch.func.jvp(paths, primals, directions)
    weights = [torch.randn_like(output) for output in outputs]
    pulled = torch.autograd.grad(paths(*primals), primals, weights)
    forward = sum((t * w).sum() for t, w in zip(tangents, weights, strict=True))
    torch.testing.assert_close(forward, sum((g * d).sum() for g, d in zip(pulled, directions, strict=True)))


def test_a_poisson_mean_refuses_its_gradient_by_name(device):
    inputs = probe_inputs(4, 5, device, torch.float64)
    inputs[2].requires_grad_()
    with pytest.raises(NotImplementedError, match="respect to rate: it sets the mean of a Poisson"):
        run(PROBE, inputs, 4, 5, device)[1].sum().backward()


def test_gradients_are_the_same_bits_for_any_budget_and_thread_count(device):
    m, n = 20_000, 7
    inputs = leaves(probe_inputs(m, n, device, torch.float32))
    inputs[0] = torch.tensor([0.5, 0.75, 1.0], device=device, requires_grad=True)
    expected = gradients(run(PROBE, inputs, m, n, device, torch.float32), inputs)
    for threads, budget in ((1, 2**30), (3, 1), (2, 2**19)):
        torch.set_num_threads(threads)
        assert_same_bits(
            gradients(run(PROBE, inputs, m, n, device, torch.float32, budget=budget), inputs), expected
        )


def test_inputs_may_have_any_strides(device):
    inputs = probe_inputs(70, 40, device, torch.float64)
    strided = [
        tensor.movedim(0, -1).contiguous().movedim(-1, 0) if tensor.dim() else tensor for tensor in inputs
    ]
    strided[1] = inputs[1].repeat_interleave(2)[::2]
    assert_same_bits(run(PROBE, strided, 70, 40, device), run(PROBE, inputs, 70, 40, device))


@pytest.mark.parametrize("width", [20, 200])
def test_a_program_has_any_number_of_states_and_outputs(device, width):
    def shift_register(family, start):
        states = [family.state(value) for value in start]
        for state, neighbour in zip(states, states[1:] + states[:1], strict=True):
            family.advance(state, neighbour)
        return {"all": states}

    start = torch.randn(width, dtype=torch.float64, device=device, requires_grad=True)
    (paths,) = run(trace(shift_register, [Port("param", "start", width)]), [start], 37, 11, device)
    expected = torch.stack([start.roll(-step) for step in range(11)], -1).expand(37, -1, -1)
    assert torch.equal(paths, expected)
    weights = torch.randn_like(paths)
    torch.testing.assert_close(*(torch.autograd.grad(output, start, weights) for output in (paths, expected)))


def sample_everything():
    precisions = (torch.float32, torch.float64)
    paths = [
        part
        for dtype in precisions
        for e in DEFAULTS
        for part in parts(e.build(45, dtype=dtype).sample_par(500, key=3))
    ]
    for dtype in precisions:
        paths += run(LOOPS, loop_inputs(9, "cpu", dtype), 500, 9, "cpu", dtype)
        inputs = leaves(probe_inputs(500, 40, "cpu", dtype))
        outputs = run(PROBE, inputs, 500, 40, "cpu", dtype)
        paths += [*outputs, gradients(outputs, inputs)[-1]]
    return paths


@pytest.mark.parametrize("isa", native.available_cpu_isas())
def test_each_instruction_set_gives_the_same_paths(isa, tmp_path):
    file = tmp_path / "paths.pt"
    code = "from paths.test_probe import *; print(native.cpu_isa()); "
    code += f"torch.save(sample_everything(), {str(file)!r})"
    assert run_python(code, TENSOR0_CPU_ISA=isa).strip() == isa
    for actual, expected in zip(torch.load(file), sample_everything(), strict=True):
        assert_paths_agree(actual, expected, expected.real.dtype)
