"""Sampling and differentiating paths of 256 points."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks import path_peers as peers
from benchmarks.harness import Work, beside, duration, optional, race, table
from torch_tensor0.processes import Gbm, Heston

N = 256
HESTON = [2.0, 0.04, 0.3, -0.7, 0.05, 100.0, 0.04, 1.0]
GBM = [0.05, 0.2, 100.0, 1.0]
stochastic_rs = optional("stochastic_rs")


def heston(p: Any, n: int = N, scheme: str = "euler") -> Heston:
    kappa, theta, sigma, rho, mu, s0, v0, t = p
    return Heston(kappa, theta, sigma, rho, mu, n, s0, v0, t, scheme=scheme)


def price(process: Heston, m: int) -> torch.Tensor:
    payoff = (process.sample_par(m, at=[-1]).s - peers.STRIKE).relu()
    return torch.exp(-process.mu * process.t) * payoff.mean()


def fastest_jax(forms: list[Callable[..., Any]], values: list[float], device: str, dtype: str) -> Work | None:
    if peers.jax is None:
        return None
    compiled = {str(index): peers.jitted(form, values, device, dtype) for index, form in enumerate(forms)}
    times = race(compiled, device, rounds=1)
    return compiled[min(times, key=times.__getitem__)]


def heston_forms(scheme: str, m: int, store: bool) -> list[Callable[..., Any]]:
    return [
        peers.jax_heston(scheme, m, N, unroll, predrawn, store)
        for unroll, predrawn in ((1, False), (5, False), (5, True))
    ]


def stored_row(model: str, m: int, device: str, dtype: str) -> list[str]:
    peer = None
    if model == "gbm":
        process = Gbm(*GBM[:2], N, *GBM[2:], device=device, dtype=dtype)
        jax = fastest_jax([peers.jax_gbm(m, N, scan) for scan in (True, False)], GBM, device, dtype)
        peer = stochastic_rs and stochastic_rs.PyGbm(*GBM[:2], N, *GBM[2:], dtype=dtype)
    else:
        process = Heston(*HESTON[:5], N, *HESTON[5:], scheme=model, device=device, dtype=dtype)
        jax = fastest_jax(heston_forms(model, m, store=True), HESTON, device, dtype)
        if model == "euler":  # Its Python class has no QE.
            peer = stochastic_rs and stochastic_rs.PyHeston(*HESTON[:5], N, *HESTON[5:], dtype=dtype)
    shape = (1 if model == "gbm" else 2, m, N)
    contenders = {
        "ours": lambda: process.sample_par(m),
        "terminal": lambda: process.sample_par(m, at=[-1]),
        "stochastic-rs": (lambda: peer.sample_par(m)) if peer and device == "cpu" else None,
        "jax": jax,
        "fill": lambda: torch.empty(shape, dtype=process.dtype, device=device).fill_(1.0),
    }
    times = race(contenders, device)
    name = "Gbm" if model == "gbm" else f"Heston {model}"
    return [
        f"{name}, {dtype}",
        *(duration(times[who]) for who in ("ours", "terminal")),
        *(beside(times, who) for who in ("stochastic-rs", "jax", "fill")),
    ]


def gradient_rows(m: int, device: str) -> Iterator[list[str]]:
    p = torch.tensor(HESTON, device=device, requires_grad=True)
    forms = (
        [peers.jax.value_and_grad(form) for form in heston_forms("euler", m, store=False)]
        if peers.jax
        else []
    )
    leaves = [torch.tensor(value, device=device, requires_grad=True) for value in HESTON]
    euler, qe = heston(leaves), heston(leaves, scheme="qe")
    contenders = {
        "Heston euler": lambda: torch.autograd.grad(price(euler, m), leaves),
        "Heston euler, built and checked in each call": lambda: torch.autograd.grad(price(heston(p), m), p),
        "Heston qe": lambda: torch.autograd.grad(price(qe, m), leaves),
        "jax": fastest_jax(forms, HESTON, device, "f32"),
        "torch": lambda: torch.autograd.grad(peers.torch_price(p, m, N), p),
    }
    times = race(contenders, device)
    for name in list(contenders)[:3]:
        rivals = {**(times if "euler" in name else {}), "ours": times[name]}
        yield [name, duration(times[name]), beside(rivals, "jax"), beside(rivals, "torch")]


def run(device: str) -> None:
    power = 20 if device == "cuda" else 16
    rows = (
        stored_row(model, 2**power, device, dtype)
        for model, dtype in (("euler", "f32"), ("euler", "f64"), ("qe", "f32"), ("gbm", "f32"))
    )
    table(
        f"2^{power} paths stored",
        ["Model", "Ours", "Ours, last point only", "stochastic-rs", "JAX", "`fill_` of the output"],
        rows,
    )
    odd = {n: Heston(*HESTON[:5], n, *HESTON[5:], scheme="euler", device=device) for n in (253, N)}
    times = race({str(n): partial(process.sample_par, 2**power) for n, process in odd.items()}, device)
    table(
        "Heston euler, f32, by length of row",
        ["Points", "Stored"],
        ([n, duration(t)] for n, t in times.items()),
    )
    header = ["Model", "Ours", "JAX `value_and_grad`", "PyTorch loop"]
    table(f"Price and all eight gradients, 2^{power} paths, f32", header, gradient_rows(2**power, device))
