"""A row of the DMRG benchmark by the tutorial's sweep: ``python -m benchmarks.dmrg_ours ROW THREADS``.

It prints its result as a last line of JSON.
"""

import json
import sys
from functools import partial

import torch

from benchmarks.dmrg_models import hubbard_chain, product_bonds, spin_chain
from benchmarks.dmrg_rows import ROWS, Result, Row, clock_for, occupations
from torch_tensor0 import tensor as t0
from tutorials.dmrg import Chain, Dmrg


def with_ours(row: Row, device: str, threads: int) -> Result:
    array, clock = partial(torch.tensor, device=device), clock_for(threads, device)
    t0.clear_caches()
    hamiltonian = hubbard_chain(array) if row.model == "Hubbard" else spin_chain(array, 1)
    start = clock()
    if row.model == "SU2":
        chain = Chain(t0, array, "SU2", row.sites)
    else:
        chain = Dmrg(t0, array, hamiltonian, product_bonds(row.model, occupations(row)))
    for _ in range(row.sweeps or 6):
        if row.times_last_sweep:
            start, chain.applications = clock(), 0
        *_, energy = chain.sweep(row.bond)
    seconds = clock() - start
    bond = t0.reduced_dim(chain.state[row.sites // 2].codomain[0])
    return Result(seconds, energy, 1 if row.times_last_sweep else row.sweeps or 6, chain.applications, bond)


if __name__ == "__main__":
    print(json.dumps(with_ours(ROWS[sys.argv[1]], "cpu", int(sys.argv[2]))))
