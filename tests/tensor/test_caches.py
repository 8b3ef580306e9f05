"""The caches of plans keep to their bound in bytes, and slow down gently beyond it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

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
    state = chain(1100)
    overlap(state)
    assert misses_of(overlap, state) == 0


def test_a_cycle_that_just_does_not_fit_mostly_hits():
    state = chain(100)
    t0.clear_caches()
    cold = misses_of(overlap, state)
    limit = held() * 9 // 10
    t0.set_cache_limit(limit)
    for _ in range(4):
        assert misses_of(overlap, state) < cold / 4
        assert held() <= limit


@pytest.mark.parametrize("limit", [0, 100_000])
def test_threads_get_the_same_results_under_any_limit(limit):
    state = chain(12)
    expected = overlap(state)
    t0.set_cache_limit(limit)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(result, expected) for result in pool.map(overlap, [state] * 4))
    assert 0 <= held() <= limit


@pytest.mark.parametrize("limit", [-1, "1 GiB", None])
def test_a_limit_must_be_a_count_of_bytes(limit):
    with pytest.raises((TypeError, ValueError), match="set_cache_limit: nbytes"):
        t0.set_cache_limit(limit)
