"""The bias and the spread of derivatives where paths reach the zero of a root, beside a 5% bump."""

from benchmarks.harness import table
from catalogue.roots import ROOT_CASES, RootCase, call, heston

POINTS = (13, 253)


def beside_a_bump(case: RootCase, n: int, device: str) -> list[str]:
    m = 2**22 if device == "cuda" else 2**18
    derivatives, differences = case.slopes(n, m, device)
    gap = 100 * (derivatives - differences) / differences.mean()
    return [f"{gap.mean():+.0f}% ± {gap.std() / m**0.5:.0f}", f"{derivatives.std() / differences.std():.1f}x"]


def run(device: str) -> None:
    cases = ROOT_CASES | {
        f"Heston at sigma = {sigma}, {scheme}": RootCase(heston, sigma, call(100), scheme)
        for sigma in (0.6, 2.0)
        for scheme in ("qe", "exact", "euler")
    }
    table(
        "Derivatives near the zero of a root",
        ["Model", *(f"{kind}, {n - 1} steps" for n in POINTS for kind in ("Bias", "Spread"))],
        (
            [name, *(x for n in POINTS for x in beside_a_bump(case, n, device))]
            for name, case in cases.items()
        ),
    )
