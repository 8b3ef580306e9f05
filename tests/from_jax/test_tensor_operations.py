"""Direct sums, new blocks, conjugates, charged operators and the modules of Tensor0, on JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from torch_tensor0.jax import tensor as t0
from torch_tensor0.jax.tensor import factorizations, structure

V, W = t0.space(t0.SU2Irrep, {0: 2, 1: 1}), t0.space(t0.SU2Irrep, {1: 1, 2: 1})


@pytest.mark.parametrize("scalars", ["float32", "complex128"])
def test_injections_take_joined_maps_apart(place, x64, scalars):
    a, b = (t0.random_normal(0, t0.hom([V, W], leg), dtype=scalars) for leg in (V, W))

    @jax.jit
    def parts(a, b):
        first, second = t0.injections(V, W, dtype=scalars)
        return t0.catdomain(a, b) @ first, second.adjoint() @ t0.catcodomain([a.adjoint(), b.adjoint()])

    assert all(map(t0.equal, parts(a, b), (a, b.adjoint())))


def test_new_blocks_under_transforms(place, x64):
    a = t0.random_normal(0, t0.hom([V, V], V), dtype="complex128")
    pair = a.fusiontrees[-1]

    def changed(a, value):
        return t0.catdomain(a.with_block(0, value), a.with_subblock(pair, value**2))

    check_grads(jax.jit(lambda *arguments: changed(*arguments).storage.data), (a, 0.5), order=1)
    batch = jax.vmap(changed, (None, 0))(a, jnp.array([2.0, 3.0]))
    assert (a.batch_shape, batch.batch_shape) == ((), (2,))
    np.testing.assert_array_equal(batch.block(0)[1], np.hstack([np.full((5, 2), 3), a.block(0)]))
    np.testing.assert_array_equal(batch.block(1)[1, :, 1], [*a.block(1)[:2, 0], 9, 9])


@pytest.mark.parametrize("scalars", ["float64", "complex64"])
def test_the_conjugate_of_a_charged_operator(place, x64, scalars):
    site = t0.space(t0.U1Irrep, {1: 1, -1: 1})
    entry = 2 + 1j if "complex" in scalars else 2
    raising = jnp.array([[0, entry], [0, 0]], scalars)

    def conjugated(dense):
        return t0.conj(t0.from_dense(t0.hom(site, site), dense, charge=2))

    found = jax.jit(conjugated)(raising)
    np.testing.assert_array_equal(found.to_dense(), raising.conj()[..., None], strict=True)
    slope = jax.grad(lambda x: conjugated(x * raising).norm())(jnp.ones((), raising.real.dtype))
    assert slope == pytest.approx(abs(entry), rel=1e-6)
    square = t0.ncon([found, found.conj()], [[1, 2, 3]] * 2)
    assert complex(square) == float(square.real()) == pytest.approx(abs(entry) ** 2)
    with pytest.raises(ValueError, match="Pass charge=-2"):
        conjugated(raising.T)


def test_a_write_is_refused_with_the_way_to_do_it():
    a = t0.identity(t0.space(t0.U1Irrep, {1: 2}))
    with pytest.raises(TypeError, match=r"immutable. Use t = t.with_subblock\(\(1, -1\), values\)"):
        a[1, -1] = 0.0
    with pytest.raises(TypeError, match=r"immutable. Use t = t.with_block\(1, values\)"):
        a.set_block_(1, 0.0)
    with pytest.raises(TypeError, match=r"jax\.grad"):
        a.requires_grad_()
    assert not a.requires_grad


def test_the_modules_of_tensor0_hold_the_same_functions():
    assert (t0.factorizations, t0.structure) == (factorizations, structure)
    assert all(getattr(factorizations, name) is getattr(t0, name) for name in factorizations.__all__)
    assert structure.hom is t0.hom


def test_trees_and_sector_types_have_static_keys():
    pairs = t0.ones(t0.hom([V, V], [V, V])).fusiontrees
    assert len({(row.static_key, column.static_key) for row, column in pairs}) == len(pairs)
    assert (t0.U1Irrep @ t0.SU2Irrep).static_key == t0.U1SU2Irrep.static_key != t0.U1Irrep.static_key


def test_structures_are_those_of_tensor0():
    """The numbers are what Tensor0 0.2.0 gives for this space."""
    space = t0.hom([V, V.dual()], [V])
    sizes, sectors = structure.get_degeneracystructure(space), structure.get_sectorstructure(space)
    assert sizes.total_dim == 14
    assert [(b.row_dim, b.col_dim, b.start, b.stop) for b in sizes.blockstructure] == [
        (5, 2, 0, 10),
        (4, 1, 10, 14),
    ]
    assert [(s.sizes, s.strides, s.offset) for s in sizes.subblockstructure] == [
        ((2, 2, 2), (4, 2, 1), 0),
        ((1, 1, 2), (2, 2, 1), 8),
        ((1, 2, 1), (2, 1, 1), 10),
        ((2, 1, 1), (1, 1, 1), 12),
    ]
    assert structure.get_blockstructure(space)[1] == sizes.blockstructure[1]
    assert (sizes.subblock_at(1).offset, sizes.subblock_at(4), sectors.fusiontree_pair_at(4)) == (
        8,
        None,
        None,
    )
    assert (sectors.blocksectors, sectors.fusiontree_pair_count) == (((0,), (1,)), 4)
    assert (sectors.blocksector_index(1), sectors.blocksector_index((2,))) == (1, None)
    row, column = sectors.fusiontree_pair_at(2)
    assert (row.uncoupled, column.uncoupled) == (((1,), (0,)), ((1,),))
    assert (sectors.fusiontree_pair_index(row, column), sectors.fusiontree_pair_index(column, row)) == (
        2,
        None,
    )

    wider = t0.hom([V, V.dual()], [t0.direct_sum(V, V)])
    assert {sectors.static_key} == {structure.get_sectorstructure(wider).static_key}
    assert {sizes.static_key} != {structure.get_degeneracystructure(wider).static_key}


def test_eager_programs_count_against_the_cache_limit(place):
    a = t0.ones(t0.hom(t0.Vect(2), t0.Vect(3)))
    t0.clear_caches()
    a.adjoint(), a.adjoint()
    programs = t0.cache_info()["jax_programs"]
    assert (programs.hits, programs.misses) == (1, 1)
    t0.set_cache_limit(t0.set_cache_limit(programs.currsize))
    assert t0.cache_info()["jax_programs"].currsize == 0
