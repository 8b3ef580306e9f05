"""A row of the DMRG benchmark by the tutorial's sweep: ``python -m benchmarks.dmrg_ours ROW THREADS FORM``.

It prints its result as a last line of JSON.
"""

import json
import math
import sys
from functools import cached_property, partial

import torch

from benchmarks.dmrg_models import problem_of
from benchmarks.dmrg_rows import ROWS, SMALLEST_VALUE, Result, Row, clock_for
from torch_tensor0 import tensor as t0
from tutorials.dmrg import Dmrg, Hamiltonian, Map

ENERGY_CHANGE = 1e-8  # Relative, over a sweep. It is TeNPy's default too.
ENVIRONMENT = ((-1, -2), (-3,))


class JoinedDmrg(Dmrg):
    """The sweep for large bonds, whose environments leave out the sites of the pair.

    The two operator tensors of a pair are joined into one. Beside the tutorial's form, that divides the
    arithmetic by the dimension of a site, and costs one more product and two more moves. A left environment
    has the legs (bra, operator; ket), and a right one (ket, operator; bra).
    """

    @cached_property
    def joined(self) -> Map:
        labels = [[-4, -1, -5, 1], [1, -2, -6, -3]]
        return self.ncon([self.operator, self.operator], labels, output=((-1, -2, -3), (-4, -5, -6)))

    def _ends(self, hamiltonian: Hamiltonian, left: Map, right: Map) -> tuple[Map, Map]:
        return (
            self.ncon([left, hamiltonian.start.adjoint()], [[-1, -3], [-2]], output=ENVIRONMENT),
            self.ncon([right, hamiltonian.finish], [[-1, -3], [-2]], output=ENVIRONMENT),
        )

    def _grow_left(self, i: int) -> None:
        self.lefts[i + 1] = self.ncon(
            [self.lefts[i], self.state[i], self.operator, self.state[i]],
            [[4, 2, 1], [1, 3, -3], [2, 5, 3, -2], [4, 5, -1]],
            conjugate=[False, False, False, True],
            output=ENVIRONMENT,
        )

    def _grow_right(self, i: int) -> None:
        self.rights[i - 1] = self.ncon(
            [self.rights[i], self.state[i], self.operator, self.state[i]],
            [[4, 2, 1], [-3, 1, 3], [-2, 3, 5, 2], [-1, 4, 5]],
            conjugate=[False, True, False, False],
            output=ENVIRONMENT,
        )

    def _apply(self, i: int, pair: Map) -> Map:
        return self.ncon(
            [self.lefts[i], pair, self.joined, self.rights[i + 1]],
            [[-1, 2, 1], [1, 6, 4, 3], [-2, -3, 5, 2, 3, 4], [6, 5, -4]],
            output=((-1,), (-4, -3, -2)),
        )

    def _lowest(self, i: int, pair: Map, tol: float) -> tuple[float, Map]:
        energy, pair = super()._lowest(i, pair.repartition(1), tol)
        return energy, pair.repartition(2)


FORMS = {"folded": Dmrg, "joined": JoinedDmrg}


def converged(chain: Dmrg, bond: int) -> tuple[float, int]:
    """The energy once it has settled, and the sweeps that took. No step is solved better than it is cut."""
    previous = math.inf
    for sweeps in range(1, 100):
        *_, energy = chain.sweep(bond, SMALLEST_VALUE, max(chain.truncation_error, SMALLEST_VALUE))
        if math.isclose(energy, previous, rel_tol=ENERGY_CHANGE):
            return energy, sweeps
        previous = energy
    raise RuntimeError(f"The energy has not settled in {sweeps} sweeps.")


def middle_bond(chain: Dmrg) -> int:
    return t0.reduced_dim(chain.state[len(chain.state) // 2].codomain[0])


def with_ours(row: Row, device: str, threads: int) -> Result:
    def now() -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return clock_for(threads, device)()

    array = partial(torch.tensor, device=device)
    t0.clear_caches()
    hamiltonian, bonds = problem_of(row, array)
    start = now()
    chain = FORMS[row.form](t0, array, hamiltonian, bonds)
    for bond in row.warm_up:
        *_, energy = chain.sweep(bond)
        if row.peer is None:  # These runs are long, so they show their progress.
            print(f"Grown to {middle_bond(chain)} in {now() - start:.3g} s: {energy:.12f}", file=sys.stderr)
        start, chain.applications = now(), 0
    if row.sweeps is None:
        energy, sweeps = converged(chain, row.bond)
    else:
        tol = row.residual and row.residual / abs(row.energy)  # Ours is relative.
        for _ in range(sweeps := row.sweeps):
            *_, energy = chain.sweep(row.bond, tol=tol)
    return Result(now() - start, energy, sweeps, chain.applications, middle_bond(chain))


if __name__ == "__main__":
    name, thread_count, form = sys.argv[1:]
    print(json.dumps(with_ours(ROWS[name]._replace(form=form), "cpu", int(thread_count))))
