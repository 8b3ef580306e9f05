"""A row of the DMRG benchmark by its peer: ``python -m benchmarks.dmrg_peers ROW THREADS``.

It runs without torch, and prints its result as a last line of JSON.
"""

import ctypes
import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks import dmrg_rows
from benchmarks.dmrg_rows import LANCZOS_STEPS, ROWS, Result, Row, clock_for, occupations


def tenpy_model(row: Row) -> Any:
    from tenpy import Chain, CouplingModel, MPOModel, SpinChain, SpinHalfFermionSite

    if row.model == "U1":
        return SpinChain({"L": row.sites, "S": 0.5, "conserve": "Sz", "bc_MPS": "finite"})
    lattice = Chain(row.sites, SpinHalfFermionSite(cons_N="N", cons_Sz="Sz"), bc="open", bc_MPS="finite")
    terms = CouplingModel(lattice)
    terms.add_onsite(dmrg_rows.REPULSION, 0, "NuNd")
    for distance, hopping in ((1, dmrg_rows.HOPPING), (2, dmrg_rows.NEXT_HOPPING)):
        for creation, annihilation in (("Cdu", "Cu"), ("Cdd", "Cd")):
            terms.add_coupling(-hopping, 0, creation, 0, annihilation, [distance], plus_hc=True)
    return MPOModel(lattice, terms.calc_H_MPO())


def with_tenpy(row: Row, threads: int) -> Result:
    from tenpy import MPS, TwoSiteDMRGEngine
    from tenpy.tools.optimization import have_cython_functions, set_level

    assert have_cython_functions, "TeNPy's compiled extension is missing."
    set_level("skip_arg_checks")
    model, clock = tenpy_model(row), clock_for(threads)
    options: dict[str, Any] = {"combine": True}
    if row.sweeps is None:
        options["mixer"] = False  # Only its own loop would start one.
        options["trunc_params"] = {"chi_max": row.bond, "svd_min": dmrg_rows.SMALLEST_VALUE}
    else:
        options["trunc_params"] = {"chi_max": row.bond, "svd_min": None, "trunc_cut": None}
        options["lanczos_params"] = {"N_min": LANCZOS_STEPS, "N_max": LANCZOS_STEPS}
        options["diag_method"] = "lanczos"
        # It warns when a step exhausts a small space. The check of the energy shows that no harm is done.
        logging.getLogger("tenpy").setLevel(logging.ERROR)

    start = clock()
    state = MPS.from_product_state(model.lat.mps_sites(), occupations(row), unit_cell_width=row.sites)
    engine = TwoSiteDMRGEngine(state, model, options)
    if row.sweeps is None:
        engine.run()
    else:
        for _ in range(row.sweeps):
            engine.sweep(meas_E_trunc=False)
    seconds = clock() - start

    # A step that was small enough to be diagonalised in full is listed as -1.
    applications = sum(max(steps, 0) for steps in engine.update_stats["N_lanczos"])
    energy = float(engine.update_stats["E_total"][-1])
    return Result(seconds, energy, engine.sweeps, int(applications), int(state.chi[row.sites // 2 - 1]))


@contextmanager
def printing_to(path: Path) -> Iterator[None]:
    """Sends what native code prints to a file."""
    terminal = os.dup(1)
    with path.open("w") as file:
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(terminal, 1)
            os.close(terminal)


def with_block2(row: Row, threads: int) -> Result:
    from pyblock2.driver.core import DMRGDriver, SymmetryTypes

    clock = clock_for(threads)
    # Its threshold is the square of the residual, and one of its sweeps goes only one way.
    threshold = row.residual**2 if row.residual else 1e-40
    passes = 2 * len(row.warm_up)
    # It keeps its environments in files, so those are put in memory.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        driver = DMRGDriver(
            scratch=scratch, clean_scratch=False, symm_type=SymmetryTypes.SU2, n_threads=threads
        )
        driver.initialize_system(n_sites=row.sites, heis_twos=1, spin=0)
        terms = driver.expr_builder()
        for i in range(row.sites - 1):
            terms.add_term("(T+T)0", [i, i + 1], -(3**0.5) / 2)
        operator = driver.get_mpo(terms.finalize(adjust_order=False))
        state = driver.get_random_mps(tag="state", bond_dim=row.multiplets)
        driver.dmrg(
            operator,
            state,
            n_sweeps=passes,
            tol=0,
            bond_dims=[row.multiplets] * passes,
            noises=[0] * passes,
            thrds=[threshold] * passes,
            dav_max_iter=LANCZOS_STEPS,
            cutoff=0,
            store_wfn_spectra=False,
        )
        solver, log = driver._dmrg, Path(scratch) / "log"
        solver.iprint = 2  # One line for each step, which is the only count of its applications.
        with printing_to(log):
            start = clock()
            for goes_right in (True, False):
                energies, *_ = solver.sweep(goes_right, row.multiplets, 0.0, threshold)
            seconds = clock() - start
        steps = re.findall(r"Mmps = *(\d+) Ndav = *(\d+)", log.read_text())
    applications = sum(int(count) for _, count in steps)
    return Result(seconds, float(energies[0]), 1, applications, int(steps[row.sites // 2 - 1][0]))


if __name__ == "__main__":
    chosen = ROWS[sys.argv[1]]
    print(json.dumps({"tenpy": with_tenpy, "block2": with_block2}[chosen.peer](chosen, int(sys.argv[2]))))
