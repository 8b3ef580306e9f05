"""Derivatives where paths reach the zero of a root: those of a mean, and those of single paths."""

import torch

from benchmarks.harness import table
from catalogue.roots import ROOT_CASES, RootCase, call, heston
from torch_tensor0 import finance
from torch_tensor0.processes import Heston

POINTS = (13, 253)
HESTON = {"kappa": 1.5, "theta": 0.04, "sigma": 1.0, "v0": 0.04}


def beside_the_integral(device: str) -> list[list[str]]:
    """The Greeks of a Heston call by the Fourier integral, by ``greeks``, and as a mean over paths."""
    m, payoff = 2**26 if device == "cuda" else 2**20, call(100)
    wrt = [torch.tensor(value, device=device, requires_grad=True) for value in HESTON.values()]
    model = Heston(**dict(zip(HESTON, wrt, strict=True)), rho=-0.7, mu=0.0, n=POINTS[-1], s0=100.0)
    exact = torch.autograd.grad(finance.vanilla(model, 100.0, 1.0), wrt)
    _, greeks = model.greeks(payoff, m, wrt, at=[-1], key=1)
    of_paths = torch.autograd.grad(model.sample_map(m, payoff, at=[-1], key=1).mean(), wrt)
    return [
        [f"`{name}`", f"{truth:.4g}", f"{greek.mean:.4g} ± {greek.stderr:.2g}", f"{slope:.4g}"]
        for name, truth, greek, slope in zip(HESTON, exact, greeks, of_paths, strict=True)
    ]


def beside_a_bump(case: RootCase, n: int, device: str) -> list[str]:
    m = 2**22 if device == "cuda" else 2**18
    derivatives, differences = case.slopes(n, m, device)
    gap = 100 * (derivatives - differences) / differences.mean()
    return [f"{gap.mean():+.0f}% ± {gap.std() / m**0.5:.0f}", f"{derivatives.std() / differences.std():.1f}x"]


def run(device: str) -> None:
    header = ["Derivative in", "Fourier integral", "`greeks`", "Mean over the paths of `sample_map`"]
    table("A Heston call far from the Feller condition", header, beside_the_integral(device))
    cases = ROOT_CASES | {
        f"Heston at sigma = {sigma}, {scheme}": RootCase(heston, sigma, call(100), scheme)
        for sigma in (0.6, 2.0)
        for scheme in ("qe", "exact", "euler")
    }
    table(
        "Derivatives of single paths near the zero of a root",
        ["Model", *(f"{kind}, {n - 1} steps" for n in POINTS for kind in ("Bias", "Spread"))],
        (
            [name, *(x for n in POINTS for x in beside_a_bump(case, n, device))]
            for name, case in cases.items()
        ),
    )
