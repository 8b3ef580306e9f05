"""Programs with arrays agree with a plain PyTorch loop on the same noise, and so do all their derivatives."""

import pytest
import torch
from support.array_programs import ArrayRecursion
from support.checks import assert_same_bits
from support.programs import run

from torch_tensor0.engine.autodiff._adjoint import adjoint
from torch_tensor0.engine.ir import _arrays
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.tracing._family import normals, trace
from torch_tensor0.engine.tracing._functions import look_up, search
from torch_tensor0.ops._library import native

# The narrowest are unrolled into scalars.
WIDTHS = (2, 3, 9, 17, 40, 131)


def _engine(recursion, m, n, device, dtype=torch.float64, **options):
    text = recursion.text()
    return lambda *inputs: tuple(run(text, inputs, m, n, device, dtype, **options))


def _weighted(function):
    def loss(*inputs):
        results = function(*inputs)
        return sum((y * torch.arange(y.numel()).to(y).reshape(y.shape).cos()).sum() for y in results)

    return loss


def _gradients(function, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    return torch.autograd.grad(_weighted(function)(*leaves), leaves, materialize_grads=True)


def _assert_close(found, expected, tolerance=1e-10):
    for ours, theirs in zip(found, expected, strict=True):
        atol = tolerance * max(theirs.abs().max().item(), 1)
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0, atol=atol)


@pytest.mark.parametrize("seed", range(24))
def test_values_gradients_and_tangents(device, seed):
    recursion, m, n = ArrayRecursion(seed, WIDTHS[seed % len(WIDTHS)]), 70, 7
    engine, inputs, on_cpu = (
        _engine(recursion, m, n, device),
        recursion.inputs(m, n, device),
        recursion.inputs(m, n),
    )
    _assert_close(_gradients(engine, inputs), _gradients(recursion.in_torch, on_cpu))
    found = torch.func.jvp(engine, tuple(inputs), tuple(x.cos() for x in inputs))
    expected = torch.func.jvp(recursion.in_torch, tuple(on_cpu), tuple(x.cos() for x in on_cpu))
    _assert_close([*found[0], *found[1]], [*expected[0], *expected[1]])


@pytest.mark.parametrize(("seed", "width"), [(30, 12), (31, 100), (32, 400)])
@pytest.mark.parametrize("at", [None, [4, 36]], ids=str)
def test_float32_on_a_grid_of_several_windows(device, seed, width, at):
    recursion, m, n = ArrayRecursion(seed, width, operations=2), 33, 38
    engine = _engine(recursion, m, n, device, torch.float32, at=at)

    def in_torch(*inputs):
        return [output[..., at or slice(None)] for output in recursion.in_torch(*inputs)]

    inputs, on_cpu = recursion.inputs(m, n, device, torch.float32), recursion.inputs(m, n)
    _assert_close(engine(*inputs), in_torch(*on_cpu), 1e-3)
    _assert_close(_gradients(engine, inputs), _gradients(in_torch, on_cpu), 1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_second_derivatives(device, seed):
    recursion, m, n = ArrayRecursion(seed + 40, 11, operations=4), 9, 4

    def second(function, inputs):
        leaves = [x.clone().requires_grad_() for x in inputs]
        first = torch.autograd.grad(_weighted(function)(*leaves), leaves[:3], create_graph=True)
        return torch.autograd.grad(sum(x.sin().sum() for x in first), leaves, materialize_grads=True)

    found = second(_engine(recursion, m, n, device), recursion.inputs(m, n, device))
    _assert_close(found, second(recursion.in_torch, recursion.inputs(m, n)), 1e-9)


def test_each_member_of_a_batch_has_its_own_matrix(device):
    recursion, m, n = ArrayRecursion(4, 40), 40, 5
    gain, vector, matrix, *others = recursion.inputs(m, n, device)
    matrices = torch.stack([matrix, matrix.flip(0), -matrix])

    def gradient(matrix, **options):
        loss = _weighted(_engine(recursion, m, n, device, **options))
        return torch.func.grad(loss, argnums=2)(gain, vector, matrix, *others)

    expected = torch.stack([gradient(member) for member in matrices])
    assert_same_bits(torch.func.vmap(gradient)(matrices), expected)
    assert_same_bits(torch.func.vmap(gradient)(matrices, budget=1), expected)


@pytest.mark.parametrize(("seed", "width"), [(0, 2), (2, 9), (4, 40)])
def test_gradients_are_the_same_bits_for_any_budget_and_thread_count(device, seed, width):
    recursion, m, n = ArrayRecursion(seed, width), 9000, 3
    inputs = recursion.inputs(m, n, device, torch.float32)
    expected = _gradients(_engine(recursion, m, n, device, torch.float32), inputs)
    for threads, budget in ((1, 2**30), (3, 1), (2, 2**22)):
        torch.set_num_threads(threads)
        engine = _engine(recursion, m, n, device, torch.float32, budget=budget)
        assert_same_bits(_gradients(engine, inputs), expected)


def test_the_gradient_of_a_large_table_counts_its_visits(device):
    size, m, n = 20_000, 300_000, 3  # So many tiles of paths share each row of partial sums.

    def declare(family, table):
        total, visited = family.state(0.0), family.state(0.0)
        place = (family.uniform() ** 4 * size).floor()
        family.advance_all([total, visited], [total + _arrays.gather(table.array, place), place])
        return {"total": total, "visited": visited}

    table = torch.rand(size, dtype=torch.float64, device=device, requires_grad=True)
    total, visited = run(trace(declare, [Port("param", "table", size)]), [table], m, n, device)
    visits = visited[:, 1:].long()
    torch.testing.assert_close(total[:, -1], table[visits].sum(-1))
    (gradient,) = torch.autograd.grad(total[:, -1].sum(), table)
    assert torch.equal(gradient, visits.flatten().bincount(minlength=size).double())


@pytest.mark.parametrize("width", [1, 300])
def test_the_gradient_of_a_table_spans_the_range_of_its_precision(device, dtype, width):
    def declare(family, table, first, second, weight):
        x = family.state(0.0)
        reads = _arrays.gather(table.array, first.array) - 2 * _arrays.gather(table.array, second.array)
        family.advance(x, _arrays.total(reads * weight.array))
        return {"x": x}

    # Entries k and k + 8 get terms of scale k. The two reads of a path are unrelated within that.
    limits, m, generator = torch.finfo(dtype), 500, torch.Generator().manual_seed(0)
    scales = [limits.tiny * 64, 1e-20, -1e-3, 1.0, 3e7, limits.max / 2**24, torch.inf, torch.nan]
    kind = torch.randint(8, (m, width, 1), generator=generator)
    first, second = (
        kind + 8 * torch.randint(2, kind.shape, generator=generator) * (kind < 6) for _ in range(2)
    )
    weight = torch.tensor(scales, dtype=dtype)[kind] * torch.randint(1, 9, kind.shape, generator=generator)
    second[kind == 6] = 14
    ports = [
        Port("param", "table", 300),
        *(Port("stream", name, width) for name in ("first", "second", "weight")),
    ]
    table = torch.ones(300, dtype=torch.float64, device=device, requires_grad=True)
    streams = [values.to(device, dtype) for values in (first, second, weight)]
    (x,) = run(trace(declare, ports), [table, *streams], m, 2, device, dtype, at=[1])
    expected = torch.zeros(300, dtype=torch.float64).index_add(0, first.flatten(), weight.flatten().double())
    expected.index_add_(0, second.flatten(), weight.flatten().double(), alpha=-2)
    (found,) = torch.autograd.grad(x.sum(), table)
    # A tile may add up in the precision of the paths. The reference rounds at each of its terms.
    rounding = 32 * limits.eps + kind.numel() / 8 * torch.finfo(torch.float64).eps
    torch.testing.assert_close(found.cpu(), expected, rtol=rounding, atol=0, equal_nan=True)


def test_a_search_in_a_table_is_taped_and_not_repeated():
    def declare(family, knots, slopes):
        x = family.state(0.5)
        family.advance(x, x * look_up(slopes, search(knots, x, 1, 998)))
        return {"x": x}

    text = adjoint(trace(declare, [Port("param", name, 1000) for name in ("knots", "slopes")]), (1,), (0,))
    gathers = [section for section, op, *_ in native.parse_program(text)[2] if op == "gather"]
    assert gathers.count("step") > 8
    assert gathers.count("step_back") <= 1


def test_an_index_outside_a_table_reads_its_nearest_end(device):
    def declare(family, table, index):
        found = family.state(_arrays.filled(0.0, 300))
        family.advance(found, _arrays.gather(table.array, index.array))
        return {"found": found}

    text = trace(declare, [Port("param", "table", 5), Port("stream", "index", 300)])
    index = torch.tensor([-1e30, -torch.inf, torch.nan, 1.9, 5.0, torch.inf], device=device).repeat(50)
    table = torch.arange(5.0, device=device, requires_grad=True)
    (found,) = run(text, [table, index[None, :, None]], 1, 2, device, torch.float32, at=[1])
    assert found.flatten().tolist() == [0, 0, 0, 1, 4, 4] * 50
    assert torch.autograd.grad(found.sum(), table)[0].tolist() == [150, 50, 0, 0, 100]


def test_the_text_does_not_grow_with_the_width():
    def words(width):
        def declare(family, matrix):
            x = family.state(_arrays.filled(1.0, width))
            family.advance(x, _arrays.product(matrix.array, x, width).tanh() + normals(family, width))
            return {"x": x}

        return len(adjoint(trace(declare, [Port("param", "matrix", width * width)]), (0,), (0,)).split())

    assert words(50) == words(1000)
