"""Two-site DMRG finds the ground state of the open spin-1/2 Heisenberg chain, H = sum of S(i).S(i+1).

The same code runs with the U(1) symmetry of Sz and with the full SU(2): only the space of a site differs.
``Dmrg`` knows nothing of the model. No two lines of its diagrams cross, so it needs no sign and no braid, and
the same sweep serves the fermions of hubbard.py and the anyons of golden_chain.py.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

EXACT_ENERGIES = {12: -5.142090632841, 20: -8.682473334399}  # By exact diagonalisation.
KRYLOV_VECTORS = 8
# S.S on two spins, in the basis (up up, up down, down up, down down).
EXCHANGE = np.array([[1, 0, 0, 0], [0, -1, 2, 0], [0, 2, -1, 0], [0, 0, 0, 1]]) / 4
# The codomain and domain of an environment, and of an operator or the tensor of two sites.
ENVIRONMENT, SQUARE = ((-1, -2, -3), (-4, -5)), ((-1, -2), (-3, -4))

Map = Any
ToArray = Callable[[np.ndarray], Any]


class Hamiltonian(NamedTuple):
    """A matrix product operator with the same tensor on every site."""

    operator: Map  # Its legs are (left bond, bra; ket, right bond).
    start: Map  # The states of its bond at the two ends of the chain.
    finish: Map


def nearest_neighbours(t0: Any, term: Map, on_site: Map | None = None) -> Hamiltonian:
    """The sum of the two-site map ``term`` over all neighbours, and of ``on_site`` over all sites.

    The operator's bond says whether a term has not begun, is under way, or has finished.
    """
    # Turning the term by a quarter puts each site's ket and bra on one side, and crosses no legs.
    opening, closing = t0.left_orth(term.transpose(((2, 0), (3, 1))), trunc=t0.trunctol(rtol=1e-12))
    unit, like = t0.unit_space(term.space.sector_spec), {"dtype": term.dtype, "device": term.device}
    start, under_way, finish = t0.injections(unit, opening.domain[0], unit, **like)
    start, finish, one = start.removeunit(1), finish.removeunit(1), t0.identity(term.codomain[0], **like)

    def entry(tensors: list[Map], labels: list[list[int]]) -> Map:
        return t0.ncon(tensors, labels, conjugate=[False, False, True], output=SQUARE, planar=True)

    operator = (
        entry([start, one, start], [[-1], [-2, -3], [-4]])
        + entry([start, opening, under_way], [[-1], [-3, -2, 1], [-4, 1]])
        + entry([under_way, closing, finish], [[-1, 1], [1, -3, -2], [-4]])
        + entry([finish, one, finish], [[-1], [-2, -3], [-4]])
    )
    if on_site is not None:
        operator += entry([start, on_site, finish], [[-1], [-2, -3], [-4]])
    return Hamiltonian(operator, start, finish)


class Dmrg:
    """A matrix product state, at first random with the spaces ``bonds``, and the sweep that improves it.

    ``t0`` is the tensor module, of torch or of JAX, and ``array`` turns a NumPy array into one of its arrays.
    The last bond is the total charge.

    The legs of a map run round it as its codomain and then its domain reversed. Those of a state tensor run
    left bond, site, right bond: it is stored as (left, site; right) or as (left; right, site), and
    ``repartition`` turns one into the other. A pair of sites is (left, site; right, next site).

    ``lefts[i]`` is the Hamiltonian on the sites up to i, with those before i projected on the state. Its legs
    are (bra's bond, bra's site, operator's bond; ket's bond, ket's site). ``rights[i]`` is its mirror image,
    with the ket first. Applying both to a pair of sites takes two products and one move.
    """

    def __init__(self, t0: Any, array: ToArray, hamiltonian: Hamiltonian, bonds: Sequence[Any]) -> None:
        self.t0, self.ncon, self.operator = t0, partial(t0.ncon, planar=True), hamiltonian.operator
        self.applications, self.truncation_error = 0, 0.0
        generator, site, last = np.random.default_rng(0), self.operator.codomain[1], len(bonds) - 2

        def random(space: Any) -> Map:
            return t0.TensorMap(space, array(generator.normal(size=t0.storage_dim(space))))

        # Every tensor is an isometry from its left bond, so the state has norm one.
        spaces = [t0.hom([left], [right, site.dual()]) for left, right in pairwise(bonds)]
        self.state = [t0.right_orth(random(space))[1] for space in spaces]

        edges = (t0.TensorMap(t0.hom([end], [end]), array(np.ones(1))) for end in (bonds[0], bonds[-1]))
        first, final = self._ends(hamiltonian, *edges)
        self.lefts, self.rights = {0: first}, {last: final}
        for i in range(last, 1, -1):
            self._grow_right(i)

    def _ends(self, hamiltonian: Hamiltonian, left: Map, right: Map) -> tuple[Map, Map]:
        """The environments of the first and the last site, from the identities on the outer bonds."""
        ncon, (operator, start, finish) = self.ncon, hamiltonian
        return (
            ncon([left, start.adjoint(), operator], [[-1, -4], [1], [1, -2, -5, -3]], output=ENVIRONMENT),
            ncon([right, finish, operator], [[-1, -4], [1], [-3, -5, -2, 1]], output=ENVIRONMENT),
        )

    def _grow_left(self, i: int) -> None:
        self.lefts[i + 1] = self.ncon(
            [self.lefts[i], self.state[i], self.state[i], self.operator],
            [[3, 4, 5, 1, 2], [1, 2, -4], [3, 4, -1], [5, -2, -5, -3]],
            conjugate=[False, False, True, False],
            output=ENVIRONMENT,
        )

    def _grow_right(self, i: int) -> None:
        self.rights[i - 1] = self.ncon(
            [self.rights[i], self.state[i], self.state[i], self.operator],
            [[3, 4, 5, 1, 2], [-4, 1, 2], [-1, 3, 4], [-3, -5, -2, 5]],
            conjugate=[False, True, False, False],
            output=ENVIRONMENT,
        )

    def _pair(self, i: int) -> Map:
        return self.state[i].repartition(2) @ self.state[i + 1].repartition(1)

    def _apply(self, i: int, pair: Map) -> Map:
        return self.ncon(
            [self.lefts[i], pair, self.rights[i + 1]],
            [[-1, -2, 3, 1, 2], [1, 2, 4, 5], [4, 5, 3, -3, -4]],
            output=SQUARE,
        )

    def _lowest(self, i: int, pair: Map, tol: float) -> tuple[float, Map]:
        """A few Lanczos steps from the tensor of sites i and i + 1. Later sweeps make up for the rest."""
        values, vectors, info = self.t0.eigsolve(
            partial(self._apply, i),
            pair,
            1,
            "SR",
            hermitian=True,
            tol=tol,
            krylovdim=KRYLOV_VECTORS,
            maxiter=1,
            must_converge=False,
        )
        self.applications += int(info.applications)
        return float(values[0]), vectors[0]

    def sweep(self, bond: int, cutoff: float = 0.0, tol: float = 0.0) -> Iterator[float]:
        """To the right end and back. It gives the energy after each step.

        A bond keeps at most ``bond`` states, and none whose singular value is below ``cutoff``. The Lanczos
        steps end early at ``tol``. Afterwards ``truncation_error`` is the largest norm that was dropped.
        """
        t0, last, errors = self.t0, len(self.state) - 2, []
        rule = t0.truncrank(bond) & t0.trunctol(atol=cutoff) if cutoff else t0.truncrank(bond)
        for i, goes_right in [*((i, True) for i in range(last)), *((i, False) for i in range(last, 0, -1))]:
            energy, pair = self._lowest(i, self._pair(i), tol)
            u, s, vh, error = t0.svd_trunc(pair, trunc=rule)
            errors.append(error)
            if goes_right:
                self.state[i : i + 2] = u, s @ vh
                self._grow_left(i)
            else:
                self.state[i : i + 2] = u @ s, vh
                self._grow_right(i + 1)
            yield energy
        self.truncation_error = float(max(errors))

    def centres(self) -> Iterator[Map]:
        """Each site's tensor, as (left, site; right), in the gauge where all the others are isometries.

        Its singular values are the Schmidt values of the bond on its right.
        """
        centre, second = self.t0.right_orth(self._pair(0))
        for tensor in [second, *self.state[2:]]:
            yield centre
            centre = (self.t0.left_orth(centre)[1] @ tensor).repartition(2)
        yield centre

    def profile(self, observable: Map) -> list[float]:
        """The expectation of a Hermitian one-site map on each site."""
        labels, output = [[-1, 1, -3], [-2, 1]], ((-1, -2), (-3,))
        values = (c.inner(self.ncon([c, observable], labels, output=output)) for c in self.centres())
        return [float(value.real) for value in values]


def heisenberg(t0: Any, array: ToArray, site: Any) -> Hamiltonian:
    return nearest_neighbours(t0, t0.from_dense(t0.hom([site, site], [site, site]), array(EXCHANGE)))


class Chain(Dmrg):
    """The Heisenberg chain under the symmetry "U1" or "SU2", from a state of random pairs."""

    def __init__(self, t0: Any, array: ToArray, symmetry: str, sites: int) -> None:
        # A label is twice Sz, or twice the spin.
        site = t0.space(t0.U1Irrep, {1: 1, -1: 1}) if symmetry == "U1" else t0.space(t0.SU2Irrep, {1: 1})
        unit = t0.unit_space(site.sector_spec)
        super().__init__(t0, array, heisenberg(t0, array, site), [unit, *[site, unit] * (sites // 2)])


def plot(path: Path, errors: dict[str, np.ndarray], sweeps: int) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for symmetry, values in errors.items():
        axes.semilogy(np.linspace(0, sweeps, len(values) + 1)[1:], values, label=symmetry)
    axes.set(xlabel="sweep", ylabel="distance from the exact energy", title="DMRG of the Heisenberg chain")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    # Imported here, since the classes above run on JAX too.
    import torch

    from torch_tensor0 import tensor as t0

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--sites", type=int, default=20, choices=sorted(EXACT_ENERGIES))
    parser.add_argument("--bond", type=int, default=80, help="the dense dimension of a bond")
    parser.add_argument("--sweeps", type=int, default=4)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "dmrg.png")
    options = parser.parse_args()
    exact, errors = EXACT_ENERGIES[options.sites], {}
    for symmetry in ("U1", "SU2"):
        start = time.perf_counter()
        chain = Chain(t0, lambda values: torch.tensor(values, device=options.device), symmetry, options.sites)
        energies = [energy for _ in range(options.sweeps) for energy in chain.sweep(options.bond)]
        errors[symmetry] = abs(np.array(energies) - exact)
        print(
            f"{symmetry:3} energy {energies[-1]:.12f}  exact {exact}  in {time.perf_counter() - start:.1f} s"
        )
        print(f"    middle bond: {chain.state[options.sites // 2].codomain[0]}")
    plot(options.plot, errors, options.sweeps)
    print(f"The convergence is drawn in {options.plot}.")


if __name__ == "__main__":
    main()
