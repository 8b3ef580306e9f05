"""The opening tables of docs/performance.md: one row of each kind of work, the losses included."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks import (
    baskets,
    bermudan,
    dmrg,
    exotics,
    factorisations,
    fractional,
    greeks_work,
    neural_sde,
    paths,
    permutations,
)
from benchmarks.harness import Work, beside, duration, optional, race, table
from benchmarks.path_peers import jax
from torch_tensor0 import tensor as t0
from torch_tensor0.processes import Heston

# The seconds of "ours", and under any other name those of a form of the peer.
Times = dict[str, float]


def paths_on(device: str, cpu: int, cuda: int) -> int:
    return 2 ** (cuda if device == "cuda" else cpu)


def heston_paths(device: str) -> Times:
    m = paths_on(device, 16, 20)
    process = Heston(*paths.HESTON[:5], paths.N, *paths.HESTON[5:], scheme="euler", device=device)
    peer = paths.fastest_jax(paths.heston_forms("euler", m, store=True), paths.HESTON, device, "f32")
    return race({"ours": partial(process.sample_par, m), "JAX": peer}, device)


def heston_calls(device: str) -> tuple[Work, Work]:
    """A call's price alone, and with its eight Greeks."""
    setting = greeks_work.Setting(device, "f32", paths_on(device, 16, 20))
    option, values = greeks_work.european(setting, "euler")
    return option.price(), option.greeks(values)


def heston_greeks(device: str) -> Times:
    forms = paths.heston_forms("euler", paths_on(device, 16, 20), store=False) if jax else []
    peer = paths.fastest_jax([jax.value_and_grad(form) for form in forms], paths.HESTON, device, "f32")
    return race({"ours": heston_calls(device)[1], "JAX": peer}, device)


def rough_gradients(device: str) -> Times:
    cases = fractional.bergomi_cases(paths_on(device, 15, 18), device)
    return race(cases["Price and four gradients"], device)


def basket(contract: str, device: str) -> Times:
    job = 100, *baskets.CONTRACTS[contract], paths_on(device, 13, 18), device
    return race({"ours": baskets.ours(*job), **baskets.jax_forms(*job)}, device, rounds=3)


def bermudan_put(device: str) -> Times:
    ql = optional("QuantLib") if device == "cpu" else None
    peer = ql and partial(bermudan.quantlib_put, ql)
    return race({"ours": bermudan.our_put(device), "QuantLib": peer}, device, rounds=3)


def training(kind: type[neural_sde.Model], device: str) -> Times:
    torch.manual_seed(0)
    model, y0 = kind(1).to(device), torch.randn(neural_sde.PATHS, neural_sde.STATE, device=device)
    contenders = neural_sde.in_torch(model, y0, "euler")
    diffrax = neural_sde.with_diffrax(model, y0, "euler") if kind is neural_sde.Model else None
    return race({**contenders, "diffrax": diffrax}, device, rounds=3)


def permuting(device: str) -> Times:
    shape = permutations.enlarged((63, 65, 61, 67), 3 if device == "cuda" else 0)
    times = permutations.measure(shape, (2, 0, 3, 1), torch.float64, device)
    return {name: seconds for name, seconds in times.items() if name != "clone"}


def truncating(device: str) -> Times:
    blocks, a = factorisations.map_of(320, device)
    bond = t0.dim(a.domain) // 2
    ours = partial(t0.svd_trunc, a, trunc=t0.truncrank(bond))
    return race({"ours": ours, "torch": partial(factorisations.truncated_in_turn, blocks, bond)}, device)


def sweeps(row: str, device: str) -> Times | None:
    if device != ("cuda" if row in dmrg.GPU_ROWS else "cpu"):
        return None
    results = dmrg.measured(row, device, dmrg.DEFAULTS)
    assert not list(dmrg.faults(dmrg.ROWS[row], results))
    return {"ours" if code == "Ours" else code: result.seconds for code, result in results.items()}


RACES: list[tuple[str, str, Callable[[str], Times | None]]] = [
    ("Heston paths, stored", "A jitted JAX `scan`", heston_paths),
    ("A Heston price and eight Greeks", "JAX `value_and_grad`", heston_greeks),
    ("A rough Bergomi price and four Greeks", "Vectorised PyTorch", rough_gradients),
    ("A European basket of 100, all Greeks", "JAX", partial(basket, "European")),
    ("An Asian basket of 100, all Greeks", "JAX", partial(basket, "Asian")),
    ("A Bermudan put", "QuantLib", bermudan_put),
    ("Training a neural SDE", "diffrax or torchsde", partial(training, neural_sde.Model)),
    ("The same, if it cannot be traced", "torchsde", partial(training, neural_sde.Untraceable)),
    ("Permuting a large array", "torch or JAX", permuting),
    ("A truncated SVD", "torch, block by block", truncating),
    ("DMRG under U(1), bond 64", "TeNPy", partial(sweeps, "u1-64")),
    ("DMRG under U(1), bond 256", "TeNPy", partial(sweeps, "u1-256")),
    ("DMRG under SU(2), 64 multiplets", "block2", partial(sweeps, "su2-64")),
    ("DMRG under SU(2), 256 multiplets", "block2", partial(sweeps, "su2-256")),
    ("A DMRG sweep at bond 1,024", "-", partial(sweeps, "u1-1024")),
]


def race_rows(device: str) -> Iterator[list[str]]:
    for work, peer, measure in RACES:
        if times := measure(device):
            best = min(set(times) - {"ours"}, key=times.__getitem__, default="-")
            yield [work, duration(times["ours"]), peer, beside(times, best)]


def cost_rows(device: str) -> Iterator[list[str]]:
    m = paths_on(device, 17, 22)
    calls = {
        "A Heston call, eight Greeks": heston_calls(device),
        "A knock-out call, delta and vega": exotics.knock_out_calls(device, "f32", m),
        "A worst-of autocallable, nine Greeks": exotics.autocallable_calls(device, "f32", m),
    }
    for name, (price, greeks) in calls.items():
        times = race({"price": price, "greeks": greeks}, device)
        yield [name, *map(duration, times.values()), f"{times['greeks'] / times['price']:.1f}"]


def run(device: str) -> None:
    table("What Greeks cost", ["Payoff", "Price", "With Greeks and errors", "In prices"], cost_rows(device))
    table("Beside the peers", ["Work", "Ours", "Peer", "Its best form"], race_rows(device))
