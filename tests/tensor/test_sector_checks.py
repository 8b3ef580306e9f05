"""``check_sectors`` passes every shipped symmetry, and names the identity that a planted error breaks."""

import cmath
import math
import re

import numpy as np
import pytest
from support.rules import Regauged

from torch_tensor0 import tensor as t0
from torch_tensor0.tensor._symmetry._anyons import Fibonacci, Ising
from torch_tensor0.tensor._symmetry._su3 import SU3

SHIPPED = [
    (t0.Trivial, [()]),
    (t0.ZNIrrep(5), [1, 7]),
    (t0.U1Irrep, [1, -2]),
    (t0.FermionParity, [1]),
    (t0.SU2Irrep, [1, 2]),
    (t0.FibonacciAnyon, [1]),
    (t0.IsingAnyon, [1, 2]),
    (t0.SU3Irrep, [(1, 1)]),
    (t0.IsingAnyon @ t0.SU3Irrep @ t0.FermionParity, [(1, 1, 0, 1), (2, 0, 1, 0)]),
]
ONE, TAU, SIGMA, PSI = (0,), (1,), (1,), (2,)
THREE, THREE_BAR, EIGHT = (1, 0), (0, 1), (1, 1)


@pytest.mark.parametrize(("family", "labels"), SHIPPED, ids=[str(case[0]) for case in SHIPPED])
def test_a_shipped_symmetry_passes(family, labels):
    t0.check_sectors(family, labels, atol=1e-13)


@pytest.mark.parametrize(("rules", "labels"), [(Fibonacci, [1]), (Ising, [1, 2]), (SU3, [EIGHT])])
def test_any_gauge_passes(rules, labels):
    t0.check_sectors(Regauged(rules()), np.array(labels), atol=1e-13)


def test_the_symbols_of_anyons_are_those_of_stored_arrays():
    golden, root = (1 + math.sqrt(5)) / 2, math.sqrt(0.5)
    for rules, lines, matrix, angles in [
        (Fibonacci(), [ONE, TAU], [[1 / golden, golden**-0.5], [golden**-0.5, -1 / golden]], [4 / 5, -3 / 5]),
        (Ising(), [ONE, PSI], [[root, root], [root, -root]], [-1 / 8, 3 / 8]),
    ]:
        np.testing.assert_allclose(
            [[rules.f_symbol(*[(1,)] * 4, e, f) for f in lines] for e in lines], matrix
        )
        np.testing.assert_allclose(
            [cmath.phase(rules.r_symbol((1,), (1,), c)) / math.pi for c in lines], angles
        )


def planted(base, method, labels, change):
    """The rules ``base``, with what ``method`` gives for ``labels`` changed."""

    def changed(self, *given):
        value = getattr(base, method)(self, *given)
        return change(value) if given == labels else value

    return type("Planted", (base,), {method: changed})


def negated(value):
    return -value


PLANTED = [
    ("the form of labels", Fibonacci, "dual", (TAU,), lambda _: 1),
    ("the form of labels", Fibonacci, "fuse", (TAU, TAU), lambda fused: fused | {(2,): 1}),
    ("the shape of fuse", Fibonacci, "fuse", (TAU, TAU), list),
    ("the rule of the unit", Fibonacci, "fuse", (ONE, TAU), lambda _: {ONE: 1}),
    ("the rule of the unit", Fibonacci, "f_symbol", (TAU, ONE, TAU, ONE, TAU, TAU), negated),
    ("the rule of the unit", Fibonacci, "r_symbol", (ONE, TAU, TAU), negated),
    ("the rule of duals", Ising, "dual", (SIGMA,), lambda _: PSI),
    ("the rule of duals", Ising, "fuse", (PSI, PSI), lambda _: {PSI: 1}),
    ("the commutativity of fusion", Ising, "fuse", (PSI, SIGMA), lambda _: {PSI: 1}),
    ("the associativity of fusion", SU3, "fuse", (THREE_BAR, (2, 0)), lambda _: {(0, 2): 3}),
    ("the rule of dimensions", Fibonacci, "dim", (TAU,), lambda _: 1.618),
    ("the rule of dimensions", Fibonacci, "dim", (TAU,), lambda dim: 1 - dim),
    ("the shape of f_symbol", Fibonacci, "f_symbol", (TAU,) * 6, lambda value: [value]),
    ("the shape of r_symbol", Fibonacci, "r_symbol", (TAU,) * 3, lambda _: None),
    ("the unitarity of F", Fibonacci, "f_symbol", (TAU,) * 6, negated),
    ("the unitarity of F", Fibonacci, "f_symbol", (TAU,) * 6, lambda _: math.nan),
    ("the unitarity of R", Fibonacci, "r_symbol", (TAU,) * 3, lambda value: 1.001 * value),
    ("the pentagon", Ising, "f_symbol", (SIGMA, PSI, SIGMA, PSI, SIGMA, SIGMA), negated),
    ("the hexagon", Fibonacci, "r_symbol", (TAU,) * 3, np.conj),
    ("the inverse hexagon", Ising, "r_symbol", (PSI, SIGMA, SIGMA), negated),
    ("the rule of twists", Ising, "twist", (SIGMA,), np.conj),
    ("the shape of fusion_tensor", SU3, "fusion_tensor", (THREE, THREE, THREE_BAR), np.squeeze),
    ("the unitarity of fusion_tensor", SU3, "fusion_tensor", (THREE, THREE, THREE_BAR), abs),
    ("the agreement of fusion_tensor with F", SU3, "fusion_tensor", (THREE, THREE, THREE_BAR), negated),
]


@pytest.mark.parametrize("case", PLANTED, ids=[f"{case[0]}, {case[2]}" for case in PLANTED])
def test_a_planted_error_is_found(case):
    identity, base, *error = case
    with pytest.raises(ValueError, match=rf"^check_sectors: {base.name} fails {identity} at a = \(\d"):
        t0.check_sectors(planted(base, *error), {Fibonacci: [1], Ising: [1, 2], SU3: [THREE]}[base])


def test_copies_in_the_wrong_order_are_found():
    rules = planted(SU3, "f_symbol", (EIGHT,) * 6, lambda symbol: symbol[::-1])
    with pytest.raises(ValueError, match="fails the unitarity of F"):
        t0.check_sectors(rules, [EIGHT])


def test_a_braiding_that_the_coefficients_do_not_have_is_found():
    class Graded(t0.SectorRules):
        """Two parities that anticommute with one another: bosonic, but not the plain exchange."""

        name, unit = "Graded", (0, 0)

        def is_label(self, a):
            return set(a) <= {0, 1}

        def dual(self, a):
            return a

        def fuse(self, a, b):
            return {(a[0] ^ b[0], a[1] ^ b[1]): 1}

        def dim(self, a):
            return 1

        def f_symbol(self, *labels):
            return 1

        def r_symbol(self, a, b, c):
            return (-1) ** (a[0] * b[1] + a[1] * b[0])

        def fusion_tensor(self, a, b, c):
            return np.ones((1, 1, 1, 1))

    with pytest.raises(ValueError, match="fails the agreement of fusion_tensor with R"):
        t0.check_sectors(Graded, [(0, 1), (1, 0)])


@pytest.mark.parametrize(
    ("braiding", "labels", "fault"),
    [("fermionic", [1], "over and under"), ("bosonic", [1], "twist(c) and 1")],
)
def test_a_wrong_kind_of_braiding_is_found(braiding, labels, fault):
    rules = type("Misstated", (Ising,), {"braiding": braiding})
    with pytest.raises(ValueError, match=f"fails {braiding} braiding at .*{re.escape(fault)}"):
        t0.check_sectors(rules, labels)


def test_a_fault_in_one_factor_of_a_product_is_found():
    rules = type(
        "Broken", (planted(Fibonacci, "r_symbol", (TAU,) * 3, np.conj),), {"name": "BrokenFibonacci"}
    )
    with pytest.raises(ValueError, match=r"BrokenFibonacci fails the hexagon at a = \(1,\), b = \(1,\)"):
        t0.check_sectors(t0.U1Irrep @ t0.SectorType([rules]), [(0, 1)])


@pytest.mark.parametrize(
    ("arguments", "keywords", "kind", "message"),
    [
        (("IsingAnyon", [1]), {}, TypeError, "must be a SectorRules or a SectorType"),
        ((Ising, []), {}, ValueError, "one sector or more"),
        ((Ising, 1), {}, ValueError, "one sector or more"),
        ((Ising, [3]), {}, ValueError, "3 is not a label of IsingAnyon"),
        ((SU3, [1]), {}, ValueError, "1 is not a label of SU3Irrep"),
        ((t0.IsingAnyon, [3]), {}, ValueError, "is not a label of IsingAnyon"),
        ((Ising, [1]), {"atol": math.nan}, ValueError, "atol must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, keywords, kind, message):
    with pytest.raises(kind, match=f"^check_sectors: .*{message}"):
        t0.check_sectors(*arguments, **keywords)
