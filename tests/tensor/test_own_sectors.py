"""How sector types find their rules by name, how they are saved, and what faulty rules are told."""

import io
import pickle

import pytest
import torch
from support.rules import Clock, Spins
from support.tensors import assert_same, normal

from torch_tensor0 import tensor as t0


def exchanged(leg):
    return t0.identity([leg, leg], dtype=torch.float64).permute(((1, 0), (2, 3)))


def test_maps_spaces_and_trees_are_saved_by_name():
    leg = t0.space(t0.U1Irrep @ t0.SU3Irrep @ t0.FibonacciAnyon, {(0, 1, 1, 1): 2})
    tensor = normal(t0.hom([leg, leg], [leg]))
    assert leg.sector_spec.static_key == '["U1Irrep", "SU3Irrep", "FibonacciAnyon"]'
    assert eval(repr(leg.dual()), vars(t0)) == leg.dual()
    file = io.BytesIO()
    torch.save({"map": tensor, "state": t0.TensorMapParameter(tensor).state_dict()}, file)
    pickled_trees = pickle.dumps(tensor.fusiontrees)
    t0.clear_caches()
    loaded, parameter = torch.load(io.BytesIO(file.getvalue())), t0.TensorMapParameter(tensor.zero_like())
    parameter.load_state_dict(loaded["state"])
    assert_same(loaded["map"], tensor)
    assert_same(parameter, tensor)
    assert [row.vertices for row, _ in pickle.loads(pickled_trees)] == [(0,), (1,)]


def test_a_tree_that_was_saved_without_copies_is_still_a_key():
    half = t0.space(t0.SU2Irrep, {1: 1})
    tensor = t0.TensorMap(t0.hom([half, half], [half, half]), [3.0, 4.0])
    old = t0.FusionTree(((1,), (1,)), (2,), (False, False), ())
    assert (tensor[old, old].item(), old.vertices) == (4, (0,))


def test_a_file_opens_once_its_rules_are_defined():
    saved = pickle.dumps(t0.space(t0.SU2Irrep, {1: 1})).replace(b"SU2Irrep", b"LateSpin")
    with pytest.raises(ValueError, match=r"no component 'LateSpin'.* import"):
        pickle.loads(saved)

    class Late(Spins):
        name = "LateSpin"

    assert t0.dim(pickle.loads(saved)) == 2
    assert pickle.loads(saved).sector_spec == t0.SectorType([Late()])


@pytest.mark.parametrize("is_by_name", [False, True])
def test_a_class_that_is_defined_again_leaves_no_stale_plan(is_by_name):
    def defined(sign):
        class Draft(Clock):
            name = f"Draft{is_by_name}"

            def __init__(self):
                super().__init__(self.name, 2, (1 - sign) / 4, "fermionic")

        return t0.SectorType([Draft.name if is_by_name else Draft])

    legs = []
    for sign in (1, -1):
        legs.append(t0.space(defined(sign), {1: 1}))
        assert [exchanged(leg).storage.data.item() for leg in legs] == [sign] * len(legs)


def test_a_name_has_one_meaning():
    class Impostor(Spins):
        name = "TestSpins"

    class Shadow(Spins):
        name = "SU2Irrep"

    with pytest.raises(ValueError, match=r"Spins and .*Impostor claim the name 'TestSpins'"):
        t0.SectorType([Impostor])
    with pytest.raises(ValueError, match="no built-in component has, got 'SU2Irrep'"):
        t0.SectorType([Shadow])
    assert t0.SectorType([Clock("Dial", 5)]) == t0.SectorType([Clock("Dial", 5)])
    with pytest.raises(ValueError, match="two instances of Clock have the name 'Dial'"):
        t0.SectorType([Clock("Dial", 6)])
    with pytest.raises(TypeError, match="Put it in a list"):
        t0.SectorType(Spins)


def test_a_unit_need_not_be_zero_nor_a_label_positive():
    class Signs(Clock):
        unit = (1,)

        def is_label(self, a):
            return abs(a[0]) == 1

        def dual(self, a):
            return a

        def fuse(self, a, b):
            return {(a[0] * b[0],): 1}

    family = t0.U1Irrep @ t0.SectorType([Signs("Signs", 2)])
    assert t0.unit_space(family).sectors == (((0, 1), 1),)
    leg = t0.space(family, {(0, -1): 1, (0, 1): 2, (1, -1): 1})
    tensor = normal(t0.hom([leg, leg], [leg, leg]))
    moved = tensor.permute(((3, 1, 0, 2), ())).insertleftunit(0)
    torch.testing.assert_close(moved.to_dense()[0], tensor.to_dense().permute(3, 1, 0, 2))


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("dual", lambda self, a: (a[0] + 1,), r"dual\(\(1,\)\) gave \(2,\)"),
        ("fuse", lambda self, a, b: {a[0] + b[0]: 1}, "gave 1 as a label"),
        ("fuse", lambda self, a, b: {a: 0.5}, "the multiplicity 0.5"),
        ("fuse", lambda self, a, b: {a: 10**15}, "over 1048576 fusion trees"),
        ("dim", lambda self, a: 0, "must give a positive number"),
        ("f_symbol", lambda self, *labels: [1, 2], r"in the shape \(1, 1, 1, 1\)"),
        ("r_symbol", lambda self, *labels: None, "must give finite numbers"),
        ("r_symbol", lambda self, *labels: 0, "contradict one another"),
        ("fusion_tensor", lambda self, *labels: None, r"^to_dense: .* needs Faulty.fusion_tensor"),
    ],
)
def test_faulty_rules_are_told_what_is_wrong(method, fault, message):
    rules = type("Faulty", (Spins,), {"name": f"Faulty {message}", method: fault})
    with pytest.raises((ValueError, TypeError), match=message):
        exchanged(t0.space(t0.SectorType([rules]), {1: 1})).to_dense()


@pytest.mark.parametrize("spin", [0.5, 1.0])
def test_a_spin_that_is_a_float_is_refused(spin):
    with pytest.raises(TypeError, match="twice the spin, as integers"):
        t0.space(t0.U1SU2Irrep, {(0, spin): 1})


def test_many_spaces_sum_and_fuse():
    sigma = t0.space(t0.IsingAnyon, {1: 1})
    assert t0.direct_sum(sigma, sigma, sigma) == t0.direct_sum([sigma] * 3) == t0.space(t0.IsingAnyon, {1: 3})
    assert t0.fuse([sigma] * 4) == t0.space(t0.IsingAnyon, {0: 2, 2: 2})
    with pytest.raises(ValueError, match=r"^fuse: there are no spaces"):
        t0.fuse([])
