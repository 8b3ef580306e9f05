"""The stride operators under autograd, torch.func, torch.compile and torch.export."""

import pytest
import torch
from support.checks import run_python
from support.layouts import permutation_layout
from torch.autograd import gradcheck, gradgradcheck

from torch_tensor0 import stride
from torch_tensor0.stride import Layout, Record, StridedView

pytestmark = pytest.mark.usefixtures("fresh_compiler")

# Overlapping reads, a broadcast, a reversal, an empty record, and elements that nothing writes.
RECORDS = [
    Record((2, 2), (1, 1), 0, (1, 2), 0),
    Record((0,), (1,), 0, (1,), 0),
    Record((2,), (0,), 4, (-1,), 6),
]
DISJOINT = Layout(RECORDS, 5, 8)
OVERLAPPING = Layout([*RECORDS[:2], Record((2, 3), (-1, 1), 1, (3, 0), 2)], 5, 8)
REDUCING = Layout([*RECORDS[:2], Record((2, 3), (-1, 1), 1, (3, 1), 2, (1,))], 5, 8)

# Each takes src, dst and two coefficients of the batch shape.
CALLS = {
    "copy": lambda x, y, a, b: stride.copy(x, DISJOINT),
    "update": lambda x, y, a, b: stride.update(x, y, DISJOINT, a, b),
    "update with numbers": lambda x, y, a, b: stride.update(x, y, DISJOINT, 2, -0.5),
    "update_": lambda x, y, a, b: stride.update_(x, y.clone(), DISJOINT, a, b),
    "accumulate": lambda x, y, a, b: stride.accumulate(x, OVERLAPPING, [a, 2, b]),
    "reduce": lambda x, y, a, b: (
        stride.reduce(x, REDUCING, a.sum()) + stride.reduce(x, REDUCING, b[..., None])
    ),
    "dotu": lambda x, y, a, b: stride.dotu(x, y, OVERLAPPING),
    "dotc": lambda x, y, a, b: stride.dotc(x, y, OVERLAPPING),
}
every_call = pytest.mark.parametrize("name", CALLS)


def arguments(device, storage=torch.float64, coefficient=None, batch=(2,)):
    shapes = [
        ((*batch, 5), storage),
        ((*batch, 8), storage),
        (batch, coefficient or storage),
        (batch, coefficient or storage),
    ]
    return tuple(
        torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape, dtype in shapes
    )


def everything(*tensors):
    return sum(call(*tensors).abs().square().sum() for call in CALLS.values())


@every_call
@pytest.mark.parametrize(
    "dtypes",
    [(torch.float64,), (torch.complex128,), (torch.complex128, torch.float64)],
    ids=["real", "complex", "mixed"],
)
def test_gradcheck_in_both_modes_and_gradgradcheck(device, name, dtypes):
    assert gradcheck(CALLS[name], arguments(device, *dtypes), check_forward_ad=True)
    assert gradgradcheck(CALLS[name], arguments(device, *dtypes, batch=()), check_fwd_over_rev=True)


@every_call
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_the_derivative_at_a_coefficient_of_zero_or_one_is_the_formulas(device, name, value):
    x, y, a, b = arguments(device)
    coefficients = [torch.full_like(c, value).requires_grad_() for c in (a, b)]
    assert gradcheck(CALLS[name], (x, y, *coefficients), check_forward_ad=True)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (1, 3), (2, 4, 1), (2, 4, 3)], ids=str)
def test_gradcheck_of_each_shape_of_coefficient(device, shape):
    x, y, _, _ = arguments(device, batch=(2, 4))
    c = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    assert gradcheck(lambda c: stride.reduce(x.detach(), REDUCING, c), c, check_forward_ad=True)
    if c.numel() == 1:
        assert gradcheck(
            lambda c: stride.update(x.detach(), y.detach(), DISJOINT, c, c), c, check_forward_ad=True
        )


@pytest.mark.parametrize("layout", [DISJOINT, permutation_layout((5,), (0,))], ids=["repeated", "once"])
@pytest.mark.parametrize(
    ("source", "target"),
    [(torch.float32, torch.complex128), (torch.float64, torch.float16), (torch.complex64, torch.complex128)],
)
def test_a_converting_copy_has_the_gradient_of_a_conversion(device, layout, source, target):
    x = torch.randn(5, dtype=source, device=device, requires_grad=True)
    weights = torch.randn(layout.dst_size, dtype=target, device=device)
    found, expected = stride.copy(x, layout, dtype=target), stride.copy(x, layout).to(target)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, weights) for out in (found, expected)))
    assert not stride.copy(x.real, layout, dtype=torch.int32).requires_grad


def test_a_wide_coefficient_gets_a_wide_gradient(device):
    x = torch.full((5,), 2.0**100, device=device)
    c = torch.ones((), dtype=torch.float64, device=device, requires_grad=True)
    stride.accumulate(x, DISJOINT, c).backward(torch.full((8,), 2.0**100, device=device))
    assert c.grad.item() == 6 * 2.0**200


def test_complex_gradients_follow_torchs_convention(device):
    z = torch.tensor([3 + 4j], device=device, requires_grad=True)
    stride.dotc(z, z, permutation_layout((1,), (0,))).real.backward()
    assert z.grad.item() == 6 + 8j


def test_gradcheck_of_an_update_in_place_from_itself_through_a_view(device):
    def scale_part(x, a, b):
        whole = x.clone()
        stride.update_(whole[1], whole[1], Layout([Record((2,), (2,), 1, (2,), 1)], 5, 5), a[0], b[0])
        return whole

    x, _, a, b = arguments(device)
    assert gradcheck(scale_part, (x, a, b), check_forward_ad=True)


def test_backward_keeps_only_what_it_needs(device):
    x, y, _, _ = (tensor.clone() for tensor in arguments(device))
    out = stride.update(x, y, DISJOINT, 2, 3).sum() + stride.accumulate(x, OVERLAPPING).sum()
    x.zero_(), y.zero_()
    out.backward()
    assert out.grad_fn is not None


def raw_calls(x, y, a, b):
    ops, per_record = torch.ops.tensor0, torch.stack([a, b, a], -1).detach().requires_grad_()
    return [
        (ops.copy, (x, DISJOINT.descriptor)),
        (ops.copy, (x, DISJOINT.descriptor, torch.complex128)),
        (ops.update, (x, y, DISJOINT.descriptor, a, None, 1.0, 0.5)),
        (ops.update_, (x.detach(), y.detach().clone(), DISJOINT.descriptor, a.detach(), b.detach())),
        (ops.accumulate, (x, OVERLAPPING.descriptor, per_record)),
        (ops.reduce, (x, REDUCING.descriptor)),
        (ops.dot, (x, y, OVERLAPPING.descriptor, True)),
        (ops.dot, (x, y, OVERLAPPING.descriptor, False, True)),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_opcheck(device, dtype):
    for operator, args in raw_calls(*arguments(device, dtype)):
        torch.library.opcheck(operator.default, args)


@every_call
@pytest.mark.parametrize(
    "in_dims", [(0, 0, 0, 0), (2, 1, None, None), (None, 0, 1, None), (None, 0, None, 0)], ids=str
)
def test_vmap_matches_a_loop(device, name, in_dims):
    members = [arguments(device) for _ in range(3)]
    members = [
        [
            tensor if dim is not None else first
            for tensor, first, dim in zip(m, members[0], in_dims, strict=True)
        ]
        for m in members
    ]
    stacked = [
        parts[0] if dim is None else torch.stack(parts, dim)
        for parts, dim in zip(zip(*members, strict=True), in_dims, strict=True)
    ]
    torch.testing.assert_close(
        torch.vmap(CALLS[name], in_dims)(*stacked), torch.stack([CALLS[name](*member) for member in members])
    )


def test_vmap_over_shared_coefficients_and_in_place(device):
    x, y, a, _ = (tensor.detach() for tensor in arguments(device))
    torch.testing.assert_close(
        torch.vmap(lambda a: stride.update(x, y, DISJOINT, a, 1))(a),
        torch.stack([stride.update(x, y, DISJOINT, c, 1) for c in a]),
    )
    expected = stride.update(x[0], y, DISJOINT, a, 2)
    torch.vmap(lambda y, a: stride.update_(x[0], y, DISJOINT, a, 2))(y, a)
    assert torch.equal(y, expected)
    with pytest.raises(ValueError, match="base must be mapped too"):
        torch.vmap(lambda x: stride.update_(x, y[0], DISJOINT))(x)


def test_func_transforms_agree_with_autograd(device):
    def loss(flat):
        x, y, a, b = flat.split([5, 8, 1, 1])
        return everything(x, y, a[0], b[0])

    flat = torch.randn(15, dtype=torch.float64, device=device)
    gradient, hessian = (
        torch.autograd.functional.jacobian(loss, flat),
        torch.autograd.functional.hessian(loss, flat),
    )
    torch.testing.assert_close(
        (torch.func.grad(loss)(flat), torch.func.jacfwd(loss)(flat)), (gradient, gradient)
    )
    torch.testing.assert_close(torch.func.hessian(loss)(flat), hessian)
    torch.testing.assert_close(torch.func.jacfwd(torch.func.jacfwd(loss))(flat), hessian)
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(flat.expand(2, 15)), gradient.expand(2, 15))


def test_compile_with_a_changing_batch_size(device):
    compiled = torch.compile(everything, fullgraph=True, dynamic=True)
    for size in (4, 7, 33):
        tensors = arguments(device, batch=(size,))
        with torch.compiler.set_stance("fail_on_recompile" if size > 4 else "default"):
            found = compiled(*tensors)
        expected = everything(*tensors)
        torch.testing.assert_close(*((out, *torch.autograd.grad(out, tensors)) for out in (found, expected)))


def test_compiled_update_writes_into_its_input(device):
    x, y, _, _ = (tensor.detach() for tensor in arguments(device))
    expected = stride.update(x, y, DISJOINT, 2, 3)
    torch.compile(lambda x, y: stride.update_(x, y, DISJOINT, 2, 3), fullgraph=True)(x, y)
    assert torch.equal(y, expected)


def test_layouts_and_views_can_be_made_inside_a_compiled_function(device):
    def function(x):
        view = StridedView.from_dense(x, x.shape[1:]).permute(1, 0)[::-1]
        summed = stride.accumulate(
            x.flatten(1), Layout([Record([2], [1], 0, [0], 0)] * 2, x[0].numel(), 1), [1.5, None]
        )
        return view.materialize(), view.scale(2).reduce_sum(0), view.dotc(view), summed

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for shape in ((2, 3, 4), (5, 3, 4), (5, 2, 6)):
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(compiled(x), function(x))


def test_an_exported_program_carries_its_layouts_to_a_fresh_process(device, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, y, a, b):
            return tuple(call(x, y, a, b) for call in CALLS.values())

    example, later = ([tensor.detach() for tensor in arguments(device, batch=(size,))] for size in (4, 9))
    batch = {0: torch.export.Dim.DYNAMIC}
    torch.export.save(
        torch.export.export(Model(), tuple(example), dynamic_shapes=[batch] * 4), tmp_path / "model.pt2"
    )
    torch.save(later, tmp_path / "in.pt")
    run_python(
        f"import os, torch, torch_tensor0; os.chdir({str(tmp_path)!r})\n"
        "torch.save(torch.export.load('model.pt2').module()(*torch.load('in.pt')), 'out.pt')"
    )
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), Model()(*later))
