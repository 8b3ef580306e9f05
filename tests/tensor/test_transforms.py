"""Maps under torch's transforms, its compiler, and its ways to save."""

import copy
import io
import pickle

import pytest
import torch
from support.tensors import assert_same, every_dtype, normal

from torch_tensor0 import tensor as t0

V = t0.space(t0.FermionParitySU2Irrep, {(0, 0): 2, (1, 1): 1})
SPACE = t0.hom([V, V], [V, V])


def pipeline(a):
    b = a.permute(((1, 2), (0, 3))).adjoint()
    c = t0.ncon([b, b], [[1, 2, -1, 3], [1, 2, -2, 3]], conjugate=[True, False], output=([-1], [-2]))
    return a.norm() * -c / a.norm() ** 3 + t0.identity(c.codomain, dtype=a.dtype, device=a.device) * 0.5


def factorised(a):
    u, s, vh, _ = t0.svd_trunc(a)
    d, v = t0.eigh_full(a + a.adjoint())
    q, _ = t0.qr_compact(a)
    return (u @ s.sqrt() @ vh - v @ (d / 9).exp() @ v.adjoint()) @ q


@every_dtype
def test_the_riesz_gradient_of_the_squared_norm_is_twice_the_map(device, scalars):
    a = normal(SPACE, scalars, device)
    d = t0.svd_compact(a)[1]
    assert_same(t0.grad(lambda x: x.norm() ** 2)(a), 2 * a)
    assert_same(t0.grad(t0.norm)(0 * a), 0 * a)
    both = t0.value_and_grad(
        lambda n, tree, x: (x * tree["a"].norm() ** 2 + n * tree["d"].tr(), x + 1),
        (0, 1, 2),
        True,
        allow_int=True,
    )
    (_, extra), (for_n, for_tree, for_x) = both(2, {"a": a, "d": d}, 3.0)
    assert_same(for_tree["a"], 6 * a)
    assert (extra, for_n, for_tree["d"].storage.data.unique().tolist()) == (4, 0, [2])
    torch.testing.assert_close(for_x.cpu(), (a.norm() ** 2).float().cpu())


@pytest.mark.parametrize(
    "function",
    [
        pipeline,
        factorised,
        t0.inverse,
        t0.exp,
        t0.sqrt,
        t0.pseudoinverse,
        lambda a: t0.svd_full(a.repartition(1))[1],
    ],
)
def test_vmap_takes_and_returns_maps(device, function):
    data = torch.randn(3, t0.storage_dim(SPACE), dtype=torch.complex128, device=device)
    batch = torch.vmap(lambda x: t0.TensorMap(SPACE, x))(data)
    singles = [function(t0.TensorMap(SPACE, x)) for x in data]
    for mapped in (torch.vmap(function)(batch), function(batch)):
        assert mapped.space == singles[0].space
        torch.testing.assert_close(
            mapped.storage.data, torch.stack([single.storage.data for single in singles])
        )
    gradient = t0.grad(lambda a: function(a).norm())
    torch.testing.assert_close(
        torch.vmap(gradient)(batch).storage.data[1], gradient(t0.TensorMap(SPACE, data[1])).storage.data
    )


def test_truncation_under_vmap_is_refused():
    with pytest.raises(ValueError, match="cannot run under vmap"):
        torch.vmap(lambda x: t0.svd_trunc(t0.TensorMap(SPACE, x), trunc=t0.truncrank(2)))(
            torch.randn(2, t0.storage_dim(SPACE))
        )


def test_jvp_and_vjp_take_and_return_maps(device):
    a, direction = (normal(SPACE, device=device) for _ in range(2))
    _, tangent = torch.func.jvp(pipeline, (a,), (direction,))
    assert_same(tangent, (pipeline(a + 1e-6 * direction) - pipeline(a - 1e-6 * direction)) / 2e-6)
    (pulled,) = torch.func.vjp(pipeline, a)[1](tangent)
    torch.testing.assert_close(
        pulled.storage.data @ direction.storage.data, tangent.storage.data.square().sum()
    )


@pytest.mark.parametrize(
    ("function", "scalars", "backend"),
    [
        (pipeline, torch.float32, "inductor"),
        (pipeline, torch.complex128, "aot_eager"),
        (factorised, torch.float64, "aot_eager"),
    ],
)
def test_a_whole_graph_compiles_with_its_gradient(device, fresh_compiler, function, scalars, backend):
    a, compiled = normal(SPACE, scalars, device), torch.compile(function, fullgraph=True, backend=backend)
    a.storage.data.requires_grad_()
    found, expected = compiled(a), function(a)
    assert_same(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(result.norm(), a.storage.data) for result in (found, expected))
    )


def test_a_compiled_function_follows_its_spaces_and_its_numbers(fresh_compiler):
    @torch.compile(fullgraph=True, backend="eager")
    def function(a, nout, factor):
        bond = t0.space(t0.U1Irrep, {0: nout})
        b = t0.tensor_product(a, t0.ones(t0.hom([bond], [bond.dual()]), a.dtype)).repartition(nout)
        return (
            factor * b,
            t0.grad(lambda x: x.norm() ** 2)(b),
            b.blocks()[0][1].sum(),
            b.space[0],
            b.numin,
            b.dims,
        )

    # The packed lengths are equal, so only the spaces tell these apart.
    for sectors, nout, factor in (
        ({0: 1, 1: 2}, 1, 2.0),
        ({0: 2, 1: 1}, 1, 2.0),
        ({0: 2, 1: 1}, 2, 3.0),
        ({0: 2, 1: 1}, 3, 0.5),
    ):
        a = normal(t0.hom(leg := t0.space(t0.U1Irrep, sectors), leg))
        found, expected = function(a, nout, factor), function.__wrapped__(a, nout, factor)
        assert_same(found[0], expected[0])
        assert_same(found[1], expected[1])
        assert found[2:] == expected[2:]


@pytest.mark.filterwarnings("error:Dynamo")
def test_truncation_breaks_a_graph_and_still_works(fresh_compiler):
    def function(a):
        left, right = t0.left_orth(2 * a, trunc=t0.truncrank(3))
        return left @ right

    a = normal(SPACE)
    assert_same(torch.compile(function, backend="eager")(a), function(a))


class Layer(torch.nn.Module):
    def __init__(self, space=SPACE):
        super().__init__()
        self.weight = t0.TensorMapParameter(normal(space, torch.float32))

    def forward(self, a):
        return pipeline(self.weight @ a)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def test_a_map_is_a_parameter_of_a_module(device, fresh_compiler):
    layer, a = Layer().to(device, torch.float64), normal(SPACE, device=device)
    (name, parameter), before = *layer.named_parameters(), layer(a).norm()
    before.backward()
    torch.optim.SGD(layer.parameters(), 1e-6).step()
    assert layer(a).norm() < before
    assert_same(torch.func.functional_call(layer, {name: 2 * parameter}, (a,)), layer(2 * a))
    assert_same(torch.compile(layer, fullgraph=True, backend="aot_eager")(a), layer(a))
    restored = Layer().to(device, torch.float64)
    restored.load_state_dict(torch.load(saved(layer.state_dict())))
    for twin in (restored, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same(twin(a), layer(a))
        assert next(twin.parameters()) is not parameter
    other = Layer(SPACE.flip(0))
    kept = other.weight.copy()
    with pytest.raises(ValueError, match="load_state_dict: leg 0"):
        other.load_state_dict(layer.state_dict())
    assert_same(other.weight, kept)


def test_an_exported_program_takes_and_returns_maps(device):
    layer, a, file = Layer().to(device), normal(SPACE, torch.float32, device), io.BytesIO()
    torch.export.save(torch.export.export(layer, (a,)), file)
    assert_same(torch.export.load(file).module()(2 * a), layer(2 * a))


def test_saving_and_copying(device):
    a = normal(SPACE, torch.complex64, device)
    values = [a, t0.svd_compact(a)[1], t0.svd_vals(a), SPACE, V, SPACE.domain, t0.ZNIrrep(7)]
    for twins, place in (
        (copy.deepcopy(values), device),
        (pickle.loads(pickle.dumps(values)), device),
        (torch.load(saved(values)), device),
        (torch.load(saved(values), map_location="cpu"), "cpu"),
    ):
        assert twins[3:] == values[3:]
        for twin, value in zip(twins[:3], values, strict=False):
            assert (type(twin), twin.device.type, repr(twin.to(device))) == (type(value), place, repr(value))
            assert torch.equal(twin.storage.data.to(device), value.storage.data)
            assert twin.storage.data.data_ptr() != value.storage.data.data_ptr()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"space": "[1, 2]"}, "does not describe a HomSpace"),
        ({"data": torch.ones(1)}, "packs into"),
    ],
)
def test_a_file_that_cannot_be_right_is_refused(change, message, monkeypatch):
    a = normal(SPACE)
    state = a.__getstate__() | change
    monkeypatch.setattr(t0.TensorMap, "__getstate__", lambda self: state)
    with pytest.raises(ValueError, match=message):
        torch.load(saved(a))


def test_nothing_waits_for_the_device_and_a_graph_can_be_captured(cuda):
    a = normal(SPACE, torch.float32, cuda)
    t0.clear_caches()
    torch.cuda.set_sync_debug_mode("error")
    try:
        t0.grad(lambda x: (pipeline(x).inverse() @ t0.qr_compact(pipeline(x))[0]).tr())(a)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = pipeline(a)
    t0.clear_caches()
    a.storage.data.normal_()
    graph.replay()
    assert_same(result, pipeline(a))


def test_legs_of_a_map_on_a_dtensor_move_with_their_coefficients(tmp_path):
    from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh

    half = t0.space(t0.SU2Irrep, {1: 1})
    a, order = t0.random_normal(0, t0.hom([half, half], [half, half])), ((2, 0), (1, 3))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        data = distribute_tensor(a.storage.data, init_device_mesh("cpu", (1,)), [Replicate()])
        found = t0.TensorMap(a.space, data).permute(order).storage.data.full_tensor()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(found, a.permute(order).storage.data)
