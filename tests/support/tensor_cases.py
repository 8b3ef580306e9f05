"""Runs the cases of tensor0-cases.json, which were computed with Tensor0 0.2.0."""

import json
from pathlib import Path

import numpy as np

FILE = json.loads((Path(__file__).parent / "tensor0-cases.json").read_text())
CASES = FILE["cases"]


def tuples(value):
    return tuple(map(tuples, value)) if isinstance(value, list) else value


def array_of(given):
    values = np.array(given["re"], np.float64)
    return (values + 1j * np.array(given["im"]) if "im" in given else values).reshape(given["shape"])


def leg_of(t0, family, given):
    return t0.space(family, dict(tuples(given["sectors"])), dual=given["dual"])


def space_of(t0, family, given):
    sides = [[leg_of(t0, family, leg) for leg in given[side]] for side in ("codomain", "domain")]
    return t0.hom(*sides, sector_type=family)


def rule_of(t0, family, given):
    keywords = dict(given)
    name = keywords.pop("name")
    if name in ("and", "or"):
        first, second = (rule_of(t0, family, part) for part in given["of"])
        return first & second if name == "and" else first | second
    if "space" in keywords:
        keywords["space"] = leg_of(t0, family, keywords["space"])
    return getattr(t0, name)(**keywords)


def results_of(t0, op, tensors, arguments):
    if op == "compose":
        return [tensors[0] @ tensors[1]]
    if op == "ncon":
        return [t0.ncon(tensors, **arguments)]
    if op == "grad":
        return [t0.grad(lambda a, b: t0.norm(t0.permute(a, **arguments) @ b))(*tensors)]
    found = getattr(t0, op)(*tensors, **arguments)
    if op == "svd_trunc":
        u, s, vh, error = found
        return [s.diag(), u @ s @ vh, error]
    if op == "eigh_trunc":
        d, v = found
        return [d.diag(), v @ d @ v.adjoint()]
    return found if isinstance(found, tuple) else [found]


def check_case(t0, case, from_numpy, to_numpy):
    family = getattr(t0, case["family"])
    spaces = [space_of(t0, family, given) for given in case["inputs"]]
    if case["op"] == "fusiontrees":
        pairs = t0.zeros(spaces[0]).fusiontrees
        trees = [[(tree.uncoupled, tree.innerlines, tree.coupled) for tree in pair] for pair in pairs]
        assert tuples(trees) == tuples(case["expect"][0]["trees"])
        return
    if case["op"] == "from_dense":
        results = [t0.from_dense(spaces[0], from_numpy(array_of(case["inputs"][0]["dense"])))]
    else:
        arrays = [from_numpy(array_of(given["data"])) for given in case["inputs"]]
        arguments = {
            name: rule_of(t0, family, value)
            if name == "trunc"
            else float(value)
            if value == "inf"
            else tuples(value)
            for name, value in case["args"].items()
        }
        results = results_of(t0, case["op"], list(map(t0.TensorMap, spaces, arrays)), arguments)
    for found, expected in zip(results, case["expect"], strict=True):
        if "codomain" in expected:
            assert found.space == space_of(t0, family, expected)
        if "sectors" in expected:
            assert found.sectors == tuples(expected["sectors"])
        values, wanted = (
            to_numpy(found.storage.data if len(expected) > 1 else found),
            array_of(expected["data"]),
        )
        allowed = FILE["tolerance"] * abs(wanted).max(initial=1)
        np.testing.assert_allclose(values, wanted, rtol=0, atol=allowed, strict=True)
