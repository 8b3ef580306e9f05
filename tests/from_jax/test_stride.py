"""The stride primitives under each transform of JAX, against the same sums in jax.numpy."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support.layouts import permutation, permutation_layout, sides

from torch_tensor0 import stride as torch_stride
from torch_tensor0 import tensor as torch_tensor
from torch_tensor0.jax import _callback, from_jax, processes, stride, tensor, to_jax
from torch_tensor0.jax.stride import Layout, Record

# Transposed, offset, reversed, repeated and empty records, between 7 and 9 elements.
DISJOINT = [
    Record((2, 3), (3, 1), 1, (1, 2), 0),
    Record((2,), (-2,), 4, (1,), 7),
    Record((0,), (1,), 0, (1,), 0),
]
OVERLAPPING = [*DISJOINT, Record((3, 2), (1, 1), 0, (0, 3), 2)]
# Only dot takes this: its last record meets elements of the second storage more than once.
WINDOWS = [*OVERLAPPING, Record((3, 2, 2), (1, 1, 0), 1, (-1, 2, 1), 2)]
REDUCING = [Record((2, 3), (3, 1), 0, (4, 0), 1, (1,)), Record((4,), (1,), 3, (1,), 2)]


def indices(record):
    return [side.numpy() for side in sides(record)]


def plain_sum(src, records, coefficients=None):
    out = jnp.zeros_like(src, shape=(*src.shape[:-1], 9))
    for number, (read, written) in enumerate(map(indices, records)):
        out = out.at[..., written].add(
            src[..., read] * (1 if coefficients is None else coefficients[..., number, None])
        )
    return out


def plain_update(src, base, records, alpha, beta):
    for read, written in map(indices, records):
        base = base.at[..., written].set(
            alpha * src[..., read] + beta * base[..., written], unique_indices=True
        )
    return base


def plain_dot(left, right, records):
    return sum((left[..., read] * right[..., written]).sum(-1) for read, written in map(indices, records))


def with_layout(function):
    return lambda *args: function(*[Layout(arg, 7, 9) if isinstance(arg, list) else arg for arg in args])


PLAIN = SimpleNamespace(
    copy=plain_sum,
    accumulate=plain_sum,
    reduce=plain_sum,
    update=plain_update,
    update_=plain_update,
    dotu=plain_dot,
    dotc=lambda left, *rest: plain_dot(left.conj(), *rest),
)
OURS = SimpleNamespace(**{name: with_layout(getattr(stride, name)) for name in vars(PLAIN)})


def everything(ops, x, y, c):
    z = ops.update(x, y, DISJOINT, c[0], c[1].real) + ops.accumulate(x, OVERLAPPING, c) * ops.copy(
        x, DISJOINT
    )
    z = ops.update_(x, z, DISJOINT, 0.5, c[2]) + ops.reduce(x, REDUCING, c[:2].real)
    return z * (ops.dotc(x, z, WINDOWS) + ops.dotu(x, y, DISJOINT))[..., None] / 10


def inputs(dtype, batch=()):
    generator = np.random.default_rng(0)
    parts = [generator.normal(size=(2, *shape)) / 2 for shape in ((*batch, 7), (*batch, 9), (4,))]
    return tuple(
        jnp.asarray(a + 1j * b if np.issubdtype(dtype, np.complexfloating) else a, dtype) for a, b in parts
    )


def loss(f):
    return lambda *args: (abs(f(*args)) ** 2).sum()


def linear_in(f, number):
    def transposed(*args):
        change = jax.linearize(lambda value: f(*args[:number], value, *args[number + 1 :]), args[number])[1]
        return jax.linear_transpose(change, args[number])(args[1])

    return transposed


TRANSFORMS = {
    "eager": lambda f: f,
    "eager grad": lambda f: jax.grad(loss(f)),
    "grad": lambda f: jax.jit(jax.grad(loss(f), (0, 1, 2))),
    "jvp": lambda f: jax.jit(lambda *args: jax.jvp(f, args, tuple(arg**2 for arg in args))),
    "vjp": lambda f: jax.jit(lambda *args: jax.vjp(f, *args)[1](args[1])),
    "hessian": lambda f: jax.jit(
        lambda x, y, c: jax.hessian(lambda t: loss(f)(x * t[0], y + t[1], c * t))(c.real)
    ),
    "linear_transpose": lambda f: jax.jit(lambda *args: [linear_in(f, number)(*args) for number in (1, 2)]),
    "vmap": lambda f: jax.jit(
        lambda x, y, c: jax.vmap(jax.vmap(f, (-1, None, None)), (None, 0, 1))(
            x[..., None] * c, jnp.stack([y, -y]), jnp.stack([c, c**2], 1)
        )
    ),
    "scan": lambda f: jax.jit(
        jax.grad(loss(lambda x, y, c: jax.lax.scan(lambda z, s: (f(x * s, z, c), z), y, c)[1]))
    ),
    "checkpoint": lambda f: jax.jit(jax.grad(loss(jax.checkpoint(f)), 2)),
}


def assert_close(found, expected, tolerance=1e-11):
    def compare(ours, theirs):
        np.testing.assert_allclose(
            ours, theirs, rtol=0, atol=tolerance * abs(np.asarray(theirs)).max(initial=1e-3), strict=True
        )

    jax.tree.map(compare, found, expected)


@pytest.mark.parametrize(
    ("dtype", "batch"), [(np.float64, ()), (np.complex128, (2,))], ids=["f64", "batched c128"]
)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform_agrees_with_jax_numpy(place, x64, name, dtype, batch):
    found, expected = (
        TRANSFORMS[name](lambda *args, ops=ops: everything(ops, *args))(*inputs(dtype, batch))
        for ops in (OURS, PLAIN)
    )
    assert_close(found, expected)
    assert all(leaf.devices() == {place} for leaf in jax.tree.leaves(found))


def test_a_linear_primitive_transposes_directly(place):
    x, y, c = inputs(np.complex64)
    for function, point in (
        (lambda ops: lambda v: ops.copy(v, DISJOINT), x),
        (lambda ops: lambda v: ops.accumulate(x, OVERLAPPING, v), c),
        (lambda ops: lambda v: ops.update(v[:7], v, DISJOINT, 2, 1j), y),
    ):
        assert_close(*(jax.linear_transpose(function(ops), point)(y) for ops in (OURS, PLAIN)), 1e-6)


def test_the_gradient_of_a_squared_modulus_is_conjugated_in_jax_alone(place):
    one = permutation_layout((1,), (0,))
    assert jax.grad(lambda z: stride.dotc(z, z, one).real)(jnp.array([3 + 4j])) == 6 - 8j
    assert torch.func.grad(lambda z: torch_stride.dotc(z, z, one).real)(torch.tensor([3 + 4j])) == 6 + 8j


@pytest.mark.parametrize("is_wide", [False, True])
def test_dtypes_follow_x64_and_python_numbers_stay_weak(place, is_wide):
    with jax.enable_x64(is_wide):
        layout, half = Layout(DISJOINT, 7, 9), jnp.ones(7, jnp.bfloat16)
        assert stride.copy(np.ones(7), layout).dtype == (jnp.float64 if is_wide else jnp.float32)
        assert (
            jax.jit(lambda a: stride.update(half, jnp.full(9, 1.0), layout, a, 2))(0.5).dtype == jnp.bfloat16
        )
        assert stride.accumulate(half.astype("float32"), layout, [2.0, None, 1]).dtype == jnp.float32
        assert jax.typeof(stride.accumulate(jnp.full(7, 1.0), layout, 2.0)).weak_type
        assert stride.copy(jnp.arange(7) > 2, layout, dtype="int8").tolist() == [0, 1, 0, 1, 1, 1, 0, 1, 0]
        # The numbers of a layout are never narrowed.
        far = Layout([Record((2,), (2**32,), 1, (1,), 0)], 2**33, 2)
        assert jax.eval_shape(
            lambda x: stride.copy(x, far), jax.ShapeDtypeStruct((2**33,), jnp.int8)
        ).shape == (2,)


def test_addresses_pass_2_to_the_31_with_x64_off(cuda):
    with jax.default_device(jax.devices(cuda)[0]):
        x = jnp.concatenate([jnp.zeros(2**30, jnp.int8)] * 2 + [jnp.arange(4, dtype=jnp.int8)])
        assert stride.copy(x, Layout([Record((2,), (2**31 + 2,), 1, (1,), 0)], 2**31 + 4, 2)).tolist() == [
            0,
            3,
        ]


def test_coefficients_in_every_form(place):
    x, layout = inputs(np.float32, (3, 1, 6, 2))[0], Layout(OVERLAPPING, 7, 9)
    members, records = x[..., 0], jnp.arange(4.0)
    for given, full in (
        (2, jnp.full(4, 2.0)),
        ([0, None, 2.0, np.float32(3)], records),
        (np.arange(4), records),
        (members, jnp.stack([members] * 4, -1)),
        (x[..., :4], x[..., :4]),
        ([members, 1, records[2], records[3:]], jnp.stack(jnp.broadcast_arrays(members, 1, 2, 3), -1)),
    ):
        assert_close(stride.accumulate(x, layout, given), plain_sum(x, OVERLAPPING, full), 1e-6)
    assert_close(
        OURS.update(x, jnp.ones(9), DISJOINT, members, 2),
        plain_update(x, jnp.ones((3, 1, 6, 2, 9)), DISJOINT, x[..., :1], 2),
        1e-6,
    )


@pytest.mark.parametrize("shape", [(3, 1, 6, 2), (3, 0, 2), ()], ids=str)
def test_views_are_those_of_jax_numpy(place, shape):
    x = jnp.arange(np.prod(shape), dtype=jnp.float32).reshape(shape)

    def viewed(x):
        return stride.StridedView.from_dense(x).permute(range(x.ndim)[::-1])[
            (slice(None, None, -1), ..., slice(1, None))[: 3 * bool(shape)]
        ]

    def plain(x):
        return x.T[::-1, ..., 1:] if shape else x

    view = jax.jit(viewed)(x)
    assert_close(
        [view.materialize(), view.scale(2).add(view).materialize(), view.reduce_sum()],
        [plain(x), 3 * plain(x), plain(x).sum()],
    )
    assert_close(
        jax.grad(lambda x: viewed(x).dotc(viewed(x)))(x), jax.grad(lambda x: (plain(x) ** 2).sum())(x)
    )
    assert_close(jax.vmap(lambda x: viewed(x).materialize())(x[None][:0]), plain(x)[None][:0])


def test_inputs_change_only_if_they_are_donated(place):
    x, y, _ = inputs(np.float32)
    before, expected = np.array(y), plain_update(x, y, DISJOINT, 2, 3)
    assert_close(OURS.update_(x, y, DISJOINT, 2, 3), expected, 1e-6)
    assert_close(y, before)
    donated = y + 0
    address = donated.unsafe_buffer_pointer()
    result = jax.jit(lambda base: OURS.update_(x, base, DISJOINT, 2, 3), donate_argnums=0)(donated)
    assert_close(result, expected, 1e-6)
    assert (donated.is_deleted(), result.unsafe_buffer_pointer()) == (True, address)
    square = jnp.arange(4.0)
    turned = jax.jit(lambda a: stride.update_(a, a, permutation_layout((2, 2), (1, 0))), donate_argnums=0)(
        square
    )
    assert turned.tolist() == [0, 2, 1, 3]


def test_operators_write_straight_into_the_buffers_of_xla(place, monkeypatch):
    deliver, in_place = _callback._deliver, []

    def watched(results, targets):
        in_place.extend(
            result.data_ptr() == target.data_ptr() for result, target in zip(results, targets, strict=True)
        )
        deliver(results, targets)

    monkeypatch.setattr(_callback, "_deliver", watched)
    jax.block_until_ready(
        [
            everything(OURS, *inputs(np.float32)),
            processes.Heston(2.0, 0.04, 0.3, -0.7, 0.0, 9).sample_par(5, key=0),
            processes.Fgn(0.3, 16).sample_par(4, key=0),
        ]
    )
    assert in_place == [True] * 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: stride.copy(x, Layout(OVERLAPPING, 7, 9)), "more than once"),
        (lambda x: stride.copy(x[1:], Layout(DISJOINT, 7, 9)), "src_size=7"),
        (lambda x: stride.copy(x, DISJOINT), "must be a Layout"),
        (lambda x: OURS.accumulate(x.astype(int), DISJOINT), "floating"),
        (lambda x: OURS.accumulate(x, DISJOINT, 1j), "is complex"),
        (lambda x: OURS.accumulate(x, DISJOINT, (1, 2)), "2 coefficients for 3"),
        (lambda x: OURS.accumulate(x, DISJOINT, x), "last axis of 3"),
        (lambda x: OURS.update(x, jnp.ones(9), DISJOINT, x), "batch shape"),
        (lambda x: OURS.dotu(jnp.ones((2, 7)), jnp.ones((3, 9)), DISJOINT), "do not broadcast"),
        (lambda x: OURS.dotu(x, torch.ones(9), DISJOINT), "to_jax"),
        (from_jax, "being traced"),
    ],
)
def test_errors_surface_while_tracing(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.make_jaxpr(call)(jnp.ones(7))


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_batch_axes_shard_with_no_gather(mode, monkeypatch):
    kind = AxisType.Auto if mode == "auto" else AxisType.Explicit
    mesh, spec = (
        jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu")),
        PartitionSpec("a", "b"),
    )
    with jax.default_device(jax.devices("cpu")[0]):
        x, y, c = inputs(np.float32, (4, 6))
        expected = jax.value_and_grad(loss(lambda *args: everything(PLAIN, *args)), (0, 2))(x, y, c)

    def function(*args):
        return everything(OURS, *args)

    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=(spec, spec, PartitionSpec()), out_specs=spec)
    deliver, batches = _callback._deliver, set()
    monkeypatch.setattr(
        _callback,
        "_deliver",
        lambda found, targets: (batches.add(targets[0].shape[:2]), deliver(found, targets)),
    )
    with jax.set_mesh(mesh):
        placed = jax.device_put(
            (x, y, c), tuple(NamedSharding(mesh, s) for s in (spec, spec, PartitionSpec()))
        )
        compiled = jax.jit(jax.value_and_grad(loss(function), (0, 2))).lower(*placed).compile()
        found = compiled(*placed)
    assert_close(found, expected, 1e-5)
    assert found[1][0].sharding.is_equivalent_to(placed[0].sharding, 3)
    assert "all-gather" not in compiled.as_text()
    assert batches == {(2, 3)}


def test_maps_and_processes_run_on_their_shards():
    mesh, leg = (
        jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu")),
        tensor.space(tensor.SU2Irrep, {0: 1, 1: 2}),
    )
    space, rows = tensor.hom([leg, leg], [leg, leg]), NamedSharding(mesh, PartitionSpec("a"))
    data = np.random.default_rng(0).normal(size=(8, tensor.storage_dim(space))).astype(np.float32)

    @jax.jit
    @jax.vmap
    def maps(x):
        a = tensor.TensorMap(space, x)
        return tensor.ncon([a @ a, a.transpose()], [[1, -1, 2, -2], [1, -3, 2, -4]]).storage.data

    assert "all-gather" not in maps.lower(jax.device_put(data, rows)).compile().as_text()
    assert_close(maps(jax.device_put(data, rows)), maps(jax.device_put(data, jax.devices("cpu")[0])), 1e-6)
    draw, keys = jax.vmap(processes.Bm(5).sample), np.arange(16, dtype=np.uint32).reshape(8, 2)
    assert_close(
        jax.shard_map(draw, mesh=mesh, in_specs=rows.spec, out_specs=rows.spec)(jax.device_put(keys, rows)),
        draw(keys),
        1e-6,
    )


def test_the_storage_axis_stays_whole():
    layout, x = permutation_layout((2, 4), (1, 0)), np.arange(16.0, dtype=np.float32).reshape(2, 8)

    def sharded(kind):
        mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu"))
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec("a", "b")))

    assert_close(stride.copy(sharded(AxisType.Auto), layout), x.reshape(2, 2, 4).mT.reshape(2, 8))
    with pytest.raises(ValueError, match="must stay whole"):
        stride.copy(sharded(AxisType.Explicit), layout)


def test_results_stay_on_the_device_of_their_inputs():
    last = jax.devices("cpu")[-1]
    x, key = jax.device_put((np.ones(7, np.float32), jax.random.key(0)), last)
    a = tensor.ones(tensor.hom(tensor.Vect(2), tensor.Vect(2)), device=last)
    results = (
        OURS.copy(x, DISJOINT),
        processes.Bm(5).sample(key),
        a,
        a @ a,
        a.similar(),
        a.inverse(),
        tensor.svd_full(a),
    )
    assert all(leaf.devices() == {last} for leaf in jax.tree.leaves(results))


def test_calls_from_several_threads(place):
    def work(size):
        x, layout = (
            jax.device_put(np.arange(size * 50.0, dtype=np.float32), place),
            permutation_layout((size, 50), (1, 0)),
        )
        results = [stride.copy(x + turn, layout) for turn in range(30)]
        return all(
            (np.asarray(result) == np.asarray(x).reshape(size, 50).T.ravel() + turn).all()
            for turn, result in enumerate(results)
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [400, 400, 401, 2000] * 2))


def test_a_long_chain_of_jax_and_torch_work_has_no_race(cuda):
    side, turns = 4096, 60
    layout = Layout([permutation((side, side), (1, 0))], side**2, side**2)
    step = jax.jit(lambda x: stride.accumulate(stride.copy(x + 1, layout) * 2, layout, 0.5))
    start = torch.randint(1000, (side**2,), device=cuda).float()
    x = to_jax(start + 0)
    for turn in range(turns):
        x = step(step(x))
        with torch.cuda.stream(torch.cuda.Stream() if turn % 2 else None):
            shared = from_jax(x)
            torch.cuda._sleep(10**6)  # Whoever did not wait for this stream would now be ahead of it.
            x = to_jax(shared + 1)
    x = jax.lax.fori_loop(0, turns, lambda _, x: step(x), x)
    assert torch.equal(from_jax(x), start + 4 * turns)


def test_conversions_share_memory_where_they_can(device, x64):
    x = torch.randn(3, 1, 6, 2, dtype=torch.complex128, device=device)
    assert from_jax(to_jax(x)).data_ptr() == to_jax(x).unsafe_buffer_pointer() == x.data_ptr()
    bytes_ = torch.arange(70, dtype=torch.uint8, device=device)
    for view in (
        x.permute(2, 0, 3, 1),
        x[1:],
        x[:, :, ::2],
        x.conj(),
        x.conj().imag,
        x.expand(3, 5, 6, 2),
        x[:0],
        x[0, 0, 0, 1],
        bytes_[1:],
        x.real.flatten()[1:],
    ):
        array = to_jax(view)
        flat = stride.copy(
            array.reshape(-1),
            Layout([Record((array.size,), (-1,), max(array.size - 1, 0), (1,), 0)], array.size, array.size),
        )
        assert torch.equal(from_jax(flat), view.flatten().flip(0))
    v = torch_tensor.space(torch_tensor.SU2Irrep, {0: 2, 1: 1})
    a = torch_tensor.random_normal(0, torch_tensor.hom([v, v], [v]), device=device)
    there = to_jax(
        {
            "map": a,
            "rest": [
                torch_tensor.svd_compact(a)[1],
                torch_stride.StridedView(bytes_, (2,), (-3,), 9),
                "text",
            ],
        }
    )
    assert (type(there["map"]), type(there["rest"][0])) == (tensor.TensorMap, tensor.DiagonalTensorMap)
    assert (there["rest"][1].materialize().tolist(), there["rest"][2]) == ([9, 6], "text")
    back = from_jax(there)["map"]
    assert (type(back), back.space, back.storage.data.data_ptr()) == (
        torch_tensor.TensorMap,
        a.space,
        a.storage.data.data_ptr(),
    )
    with jax.enable_x64(False):
        assert to_jax(x).dtype == jnp.complex64
    with pytest.raises(ValueError, match="Detach it"):
        to_jax(x.requires_grad_())


def test_importing_the_package_does_not_import_jax():
    script = "import sys, torch_tensor0; assert 'jax' not in sys.modules\n"
    script += "sys.modules['jax'] = None; import torch_tensor0.jax"
    assert (
        "needs JAX 0.10 to 0.12"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
