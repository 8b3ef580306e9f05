"""Gradient descent on a tensor network: an SU(2)-symmetric matrix product state for the Heisenberg chain.

Each tensor is a parameter of a module. A QR makes it an isometry, so the state has norm 1 whatever the
optimiser does, and autograd carries the energy's gradient back through the network and that QR.
"""

import argparse
import itertools
from pathlib import Path

import torch
from matplotlib.figure import Figure

from torch_tensor0 import tensor as t0

EXACT_ENERGIES = {6: -2.493577133888, 12: -5.142090632841}  # By exact diagonalisation.
SITE = t0.space(t0.SU2Irrep, {1: 1})


class State(torch.nn.Module):
    def __init__(self, sites: int, multiplets: int) -> None:
        super().__init__()
        # A bond has what either end of the chain can reach, with at most `multiplets` of each spin.
        reach = [t0.unit_space(t0.SU2Irrep)]
        limit = t0.space(t0.SU2Irrep, dict.fromkeys(range(4), multiplets))
        for _ in range(sites):
            reach.append(t0.infimum(t0.fuse(t0.hom([reach[-1], SITE], []).codomain), limit))
        bonds = [t0.infimum(left, right) for left, right in zip(reach, reach[::-1], strict=True)]
        self.tensors = torch.nn.ModuleList(
            t0.TensorMapParameter(t0.random_isometry(i, [bonds[i], SITE], bonds[i + 1], dtype="float64"))
            for i in range(sites)
        )

    def forward(self, exchange: t0.TensorMap) -> torch.Tensor:
        """The energy. ``block`` is the Hamiltonian of the sites so far, on the bond that follows them."""
        isometries = [t0.qr_compact(tensor)[0] for tensor in self.tensors]
        block = (isometries[0].adjoint() @ isometries[0]).zero_like()
        for a, b in itertools.pairwise(isometries):
            carried = t0.contract((block, "k,l"), (b, "l,s,r"), (b, "k,s,q", True), output="q;r")
            pair = t0.contract((a, "l,s,m"), (b, "m,t,r"), output="l,s,t;r")
            block = carried + pair.adjoint() @ t0.contract(
                (exchange, "s,t,u,v"), (pair, "l,u,v,r"), output="l,s,t;r"
            )
        return block.tr()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--sites", type=int, default=12, choices=sorted(EXACT_ENERGIES))
    parser.add_argument("--multiplets", type=int, default=4, help="of each spin on a bond")
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "variational_mps.png")
    options = parser.parse_args()
    # S.S is -3/4 on the singlet and 1/4 on the triplet.
    exchange = t0.from_blocks(
        t0.hom([SITE, SITE], [SITE, SITE]), {0: [[-0.75]], 2: [[0.25]]}, "float64", device=options.device
    )
    state, energies = State(options.sites, options.multiplets).to(options.device), []
    optimiser = torch.optim.LBFGS(
        state.parameters(), max_iter=options.iterations, line_search_fn="strong_wolfe", tolerance_change=1e-12
    )

    def energy() -> torch.Tensor:
        optimiser.zero_grad()
        value = state(exchange)
        value.backward()
        energies.append(value.item())
        return value.detach()

    optimiser.step(energy)
    exact = EXACT_ENERGIES[options.sites]
    print(f"energy {energies[-1]:.12f}  exact {exact}  after {len(energies)} gradients")
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogy([abs(value - exact) for value in energies])
    axes.set(
        xlabel="gradient", ylabel="distance from the exact energy", title="A matrix product state by L-BFGS"
    )
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=110)
    print(f"The convergence is drawn in {options.plot}.")


if __name__ == "__main__":
    main()
