"""An iPEPS for the square-lattice Heisenberg antiferromagnet, by gradient descent through a compiled CTMRG.

With every other spin turned over, one real tensor with the square's symmetry, C4v, fills the lattice. Its
environment is then one corner and one edge, which the corner transfer matrix renormalisation group grows.
``truncspace`` fixes their bond, so a whole step is one graph. The tensors conserve a Z2 parity: that of the
number of spins that point against the Neel order.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure

from torch_tensor0 import tensor as t0

PUBLISHED_ENERGY = -0.66023109  # For each site at D = 2, from J. Hasik's j1j2_ipeps_states data set.
SPIN = t0.space(t0.Z2Irrep, {0: 1, 1: 1})
Environment = tuple[t0.DiagonalTensorMap, t0.TensorMap]


def leg(dimension: int) -> t0.ElementarySpace:
    return t0.space(t0.Z2Irrep, {0: dimension - dimension // 2, 1: dimension // 2})


def double_layer(tensor: t0.TensorMap) -> t0.TensorMap:
    """The tensor made symmetric, times its conjugate. The legs are up, left, down, right and two spins."""
    for image in ((0, 3, 2, 1), (2, 1, 0, 3), (1, 0, 3, 2)):  # These three mirrors generate C4v.
        tensor = tensor + tensor.permute((image, (4,)))
    tensor, bond = tensor.normalize(), tensor.codomain[0]
    pair = t0.hom([bond, bond.dual()], []).codomain
    fuser = t0.unitary(t0.fuse(pair), pair, dtype=tensor.dtype, device=tensor.device)
    fusers = [(fuser, f"{side},{side}1,{side}2") for side in "uldr"]
    ket, bra = (tensor, "u1,l1,d1,r1,s"), (tensor, "u2,l2,d2,r2,t", True)
    return t0.contract(ket, bra, *fusers, output="u,l,d,r,t;s")


def ctmrg_step(
    site: t0.TensorMap, corner: t0.DiagonalTensorMap, edge: t0.TensorMap, bond: t0.ElementarySpace
) -> Environment:
    """Absorbs a ``site`` into the corner and the edge, and cuts them back to ``bond``."""
    # Each parity is its own dual, so flip turns a leg's arrow to suit its neighbour and changes no entry.
    grown = t0.contract(
        (edge @ corner @ edge.adjoint(), "a,l,b,u"), (site.flip((1, 3)), "u,l,d,r"), output="a,d;b,r"
    )
    corner, isometry = t0.eigh_trunc(grown, trunc=t0.truncspace(bond))
    edge = t0.contract(
        (edge, "a,l,b"),
        (isometry, "b,u,y"),
        (site.flip((0, 1)), "u,l,d,r"),
        (isometry, "a,d,x", True),
        output="x,r;y",
    )
    mirrored = edge.permute(((2, 1), (0,))).flip((0, 2))
    return corner.normalize(), (edge + mirrored).normalize()


def environment(
    site: t0.TensorMap, bond: t0.ElementarySpace, steps: int, step: Callable[..., Environment] = ctmrg_step
) -> Environment:
    """The corner and the edge after ``steps``. Once they have grown to ``bond``, ``step`` takes over."""
    start = t0.unit_space(t0.Z2Irrep)
    edge = t0.ones(t0.hom([start, site.codomain[0]], [start]), site.dtype, device=site.device)
    corner = t0.DiagonalTensorMap(start, torch.ones(1, dtype=site.dtype, device=site.device))
    for _ in range(steps):
        corner, edge = (step if corner.index_space == bond else ctmrg_step)(site, corner, edge, bond)
    return corner, edge


def closed(layers: t0.TensorMap) -> t0.TensorMap:
    """The double layer with its two spins joined."""
    return t0.contract((layers, "u,l,d,r,s,s"), output="u,l,d,r;")


def energy_per_site(layers: t0.TensorMap, corner: t0.DiagonalTensorMap, edge: t0.TensorMap) -> torch.Tensor:
    """Twice the energy of one link, from the density matrix of its two sites."""
    half = t0.contract(
        (corner, "a,b"),
        (edge, "b,l,c"),
        (corner, "c,e"),
        (edge, "x,u,a"),
        (layers.flip((0, 1, 2)), "u,l,d,r,t,s"),
        (edge, "e,d,y"),
        output="x,r,y;s,t",
    )
    density = (half.adjoint() @ half).to_dense()  # The ket and the bra of one site, then of the other.
    # These are the matrices Sz, Sx and i Sy. Turning a spin about y makes S.S minus the sum of their squares.
    spins = density.new_tensor([[[1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, 1], [-1, 0]]]) / 2
    return -2 * torch.einsum("stpq,ast,apq", density, spins, spins) / torch.einsum("sspp", density)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    parser.add_argument("--chi", type=int, default=16, help="the dimension of the environment's bond")
    parser.add_argument("--steps", type=int, default=16, help="of the CTMRG, for each energy")
    parser.add_argument("--iterations", type=int, default=50)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "ipeps.png")
    options = parser.parse_args()
    space = t0.hom([leg(2)] * 4, [SPIN])
    start = 0.1 * t0.random_normal(0, space, dtype="float64", device=options.device)
    start.storage.data[0] = 1  # That entry alone is the Neel state.
    tensor, energies = t0.TensorMapParameter(start), []
    step = torch.compile(ctmrg_step, fullgraph=True, backend=options.backend)
    optimiser = torch.optim.LBFGS(
        tensor.parameters(), max_iter=options.iterations, line_search_fn="strong_wolfe"
    )

    def energy() -> torch.Tensor:
        optimiser.zero_grad()
        layers = double_layer(tensor)
        value = energy_per_site(layers, *environment(closed(layers), leg(options.chi), options.steps, step))
        value.backward()
        energies.append(value.item())
        return value.detach()

    optimiser.step(energy)
    print(f"energy {energies[-1]:.8f}  published {PUBLISHED_ENERGY}  after {len(energies)} gradients")
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogy([abs(value - PUBLISHED_ENERGY) for value in energies], ".-")
    axes.set(xlabel="gradient", ylabel="distance from the published energy", title="An iPEPS with D = 2")
    axes.locator_params(axis="x", integer=True)
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=110)
    print(f"The convergence is drawn in {options.plot}.")


if __name__ == "__main__":
    main()
