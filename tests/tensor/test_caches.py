"""The caches of plans keep to their bound in bytes, and slow down gently beyond it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.tensors import exchange_signs

from torch_tensor0 import stride
from torch_tensor0 import tensor as t0


@pytest.fixture(autouse=True)
def empty_caches():
    before = t0.set_cache_limit(2**30)
    t0.clear_caches()
    yield
    t0.set_cache_limit(before)


def misses():
    return sum(cache.misses for cache in t0.cache_info().values())


def held():
    return sum(cache.currsize for cache in t0.cache_info().values())


def chain(sites):
    """A matrix product state whose charges grow along it, so that no two sites share a space."""
    spin = t0.space(t0.U1Irrep, {0: 1, 2: 1})
    bonds = [t0.space(t0.U1Irrep, {2 * site: 1, 2 * site + 2: 1}) for site in range(sites + 1)]
    return [t0.ones(t0.hom([bonds[site], spin], [bonds[site + 1]])) for site in range(sites)]


def overlap(state):
    edge = t0.identity(state[0].codomain[0])
    for site in state:
        edge = t0.ncon([site, edge, site], [[1, 3, -1], [1, 2], [2, 3, -2]], conjugate=[True, False, False])
        edge = edge.repartition(1).normalize()
    return edge.storage.data


def misses_of(work, *arguments):
    before = misses()
    work(*arguments)
    return misses() - before


def test_a_long_chain_is_planned_once():
    state = chain(600)
    overlap(state)
    assert misses_of(overlap, state) == 0


def test_a_cycle_of_spaces_that_just_does_not_fit_mostly_hits():
    legs = [t0.space(t0.U1Irrep, {charge: 1}) for charge in range(1000, 2000)]

    def cycle():
        assert [t0.fuse(leg) for leg in legs] == legs

    assert misses_of(cycle) == len(legs)
    limit = 2 * held() * 9 // 10  # Half is for native plans.
    t0.set_cache_limit(limit)
    for _ in range(4):
        assert len(legs) / 11 < misses_of(cycle) < len(legs) / 4
        assert held() <= limit / 2


def test_a_cycle_of_layouts_that_just_does_not_fit_mostly_hits():
    layouts = [stride.Layout([stride.Record((2,), (1,), at, (1,), 0)], 5002, 2) for at in range(5000)]
    source = torch.arange(5002.0)

    def cycle():
        assert [stride.copy(source, layout)[0] for layout in layouts] == source[:5000].tolist()

    assert misses_of(cycle) == 0
    limit = 2 * held() * 9 // 10
    t0.set_cache_limit(limit)
    assert 0 < misses_of(cycle) < len(layouts) / 4
    assert held() <= limit / 2


@pytest.mark.parametrize("rest", [t0.Z3Irrep, t0.FermionParity, t0.SU2Irrep], ids=repr)
def test_shifted_charges_need_no_new_recoupling(rest):
    family, orders = t0.U1Irrep @ rest, set()
    site = t0.space(family, {(0, 0): 1, (1, 1): 2, (2, 0): 1})
    for shift in (0, -1, -2, -7, 5, 10**15):
        left = t0.space(family, {(shift + k, k % 2): 1 + (k + shift) % 3 for k in range(4)})
        right = t0.space(family, {(shift + k, k % 2): 2 for k in range(1, 6)})
        orders.add(tuple(charge - shift for (charge, _), _ in left.sectors))
        space = t0.hom([left, site], [site.dual(), right])
        tensor = t0.TensorMap(space, torch.arange(1.0, 1 + t0.storage_dim(space), dtype=torch.float64))
        signs = exchange_signs(
            space.visible_legs, [0, 1, 3, 2], [3, 1, 2, 0], 1 if rest == t0.FermionParity else None
        )
        moved = tensor.permute(((3, 1), (0, 2)))
        torch.testing.assert_close(moved.to_dense(), (tensor.to_dense() * signs).permute(3, 1, 0, 2))
    assert len(orders) == 4
    assert t0.cache_info()["recouplings"][:2] == (5, 1)


def test_a_shift_of_one_leg_alone_is_another_recoupling():
    for shift in (0, 1, 2**61):
        left, right = (t0.space(t0.U1Irrep, {at: 2, at + 1: 3}) for at in (0, shift))
        tensor = t0.ones(t0.hom([left], [right]))
        tensor = t0.TensorMap(tensor.space, tensor.storage.data.cumsum(0))
        assert torch.equal(tensor.permute(((1,), (0,))).to_dense(), tensor.to_dense().T)
    assert t0.cache_info()["recouplings"][:2] == (0, 3)


@pytest.mark.parametrize("limit", [0, 100_000])
def test_threads_get_the_same_results_under_any_limit(limit):
    state = chain(12)
    expected = overlap(state)
    t0.set_cache_limit(limit)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(result, expected) for result in pool.map(overlap, [state] * 4))
    assert held() <= max(limit, 5000)  # The newest native plan always stays.


@pytest.mark.parametrize("limit", [-1, "1 GiB", None])
def test_a_limit_must_be_a_count_of_bytes(limit):
    with pytest.raises((TypeError, ValueError), match="set_cache_limit: nbytes"):
        t0.set_cache_limit(limit)
