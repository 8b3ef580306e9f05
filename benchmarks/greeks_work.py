"""The calls that ``benchmarks.greeks`` times, in groups that share their kernels."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import path_peers as peers
from benchmarks.fractional import BERGOMI, HORIZON
from benchmarks.harness import Work
from benchmarks.paths import HESTON, heston
from torch_tensor0.processes import Gbm, Process, RoughBergomi

STEPS, STRIKE = 256, peers.STRIKE
# 2 kappa theta is 0.12 of sigma^2, so the variance is often at zero.
FELLER_BROKEN = [1.5, 0.04, 1.0, -0.7, 0.05, 100.0, 0.04, 1.0]
Payoff = Callable[[Any], Tensor]


class Row(NamedTuple):
    """Our ``work`` beside a ``baseline``, which ``against`` names. Rows that share a call time it once."""

    name: str
    work: Work
    against: str
    baseline: Work
    stored: Work | None = None
    shows_memory: bool = False
    note: Callable[[], str | None] = lambda: None


class Setting(NamedTuple):
    device: str
    dtype: str
    m: int

    def leaves(self, values: Sequence[float]) -> list[Tensor]:
        dtype = torch.float64 if self.dtype == "f64" else torch.float32
        return [torch.tensor(value, dtype=dtype, device=self.device, requires_grad=True) for value in values]


class Option(NamedTuple):
    """The public calls on one payoff."""

    model: Process
    f: Payoff
    m: int
    at: list[int] | None

    def price(self) -> Work:
        return torch.no_grad()(partial(self.model.expectation, self.f, self.m, at=self.at))

    def greeks(self, wrt: list[Tensor], **options: Any) -> Work:
        return partial(self.model.greeks, self.f, self.m, wrt, at=self.at, **options)

    def backward(self) -> Work:
        return lambda: self.model.expectation(self.f, self.m, at=self.at).mean.backward()

    def on_stored_paths(self) -> "Option":
        """This option with a payoff that stays in PyTorch, since no kernel has complex numbers."""

        def f(paths: Any) -> Tensor:
            payoff = self.f(paths)
            payoff.detach().flatten()[:1].to(torch.complex64)
            return payoff

        stored = self._replace(f=f)
        assert self.model.device_fallback(stored.f, at=self.at) is not None
        return stored

    def row(self, name: str, call: Callable[["Option"], Work], against: str, baseline: Work) -> Row:
        fallback = partial(self.model.device_fallback, self.f, at=self.at)
        return Row(name, call(self), against, baseline, call(self.on_stored_paths()), note=fallback)


def discounted(payoff: Payoff, values: list[Tensor]) -> Payoff:
    *_, mu, _, _, t = values
    return lambda paths: (-mu * t).exp() * payoff(paths.s)


def european(setting: Setting, scheme: str, parameters: list[float] = HESTON) -> tuple[Option, list[Tensor]]:
    values = setting.leaves(parameters)
    call = discounted(lambda s: (s[:, -1] - STRIKE).relu(), values)
    return Option(heston(values, STEPS + 1, scheme), call, setting.m, [-1]), values


def greeks_row(name: str, option: Option, wrt: list[Tensor], **options: Any) -> Row:
    return option.row(name, lambda each: each.greeks(wrt, **options), "its price", option.price())


def euler(setting: Setting) -> list[Row]:
    option, values = european(setting, "euler")
    plain = greeks_row("Euler, eight Greeks", option, values)
    return [
        plain,
        greeks_row("Euler, eight Greeks, Feller broken", *european(setting, "euler", FELLER_BROKEN)),
        greeks_row("Euler, eight Greeks, 2^14 paths", option._replace(m=2**14), values),
        option.row("Euler, `expectation` and `backward`", Option.backward, "its price", plain.baseline),
    ]


def qe(setting: Setting) -> list[Row]:
    rows = []
    for suffix, parameters in (("", HESTON), (", Feller broken", FELLER_BROKEN)):
        greeks = greeks_row(f"QE, eight Greeks{suffix}", *european(setting, "qe", parameters))
        by_euler, _ = european(setting, "euler", parameters)
        rows += [greeks, Row(f"QE, price{suffix}", greeks.baseline, "Euler's", by_euler.price())]
    return rows


def surface(setting: Setting) -> list[Row]:
    one, values = european(setting, "euler")
    kappa, theta, sigma, rho, _, _, v0, _ = values
    strikes = torch.linspace(70, 130, 25).to(v0)
    dates = list(range(STEPS // 8, STEPS + 1, STEPS // 8))
    options = one._replace(f=lambda paths: (paths.s[..., None] - strikes).relu(), at=dates)
    name = "Euler, 200 options on 8 dates"
    prices = options.row(name, Option.price, "one option", one.price())
    wrt = [kappa, theta, sigma, rho, v0]
    jacobian = options.row(
        f"{name}, 200 x 5 Jacobian", lambda each: each.greeks(wrt, jacobian=True), "their prices", prices.work
    )
    return [prices, jacobian]


def whole_path(name: str, payoff: Payoff, setting: Setting) -> list[Row]:
    plain, values = european(setting, "euler")
    option = plain._replace(f=discounted(payoff, values), at=None)
    rows = [
        option.row(f"{name}, price", Option.price, "a European", plain.price()),
        option.row(
            f"{name}, eight Greeks", lambda each: each.greeks(values), "a European", plain.greeks(values)
        ),
    ]
    return [row._replace(shows_memory=True) for row in rows]


def second_order(setting: Setting) -> list[Row]:
    """The payoff and the model are both smooth. Heston is not: it truncates its variance."""
    mu, sigma, s0, t = values = setting.leaves([0.05, 0.2, 100.0, 1.0])
    model = Gbm(mu, sigma, STEPS + 1, s0, t)
    option = Option(
        model, lambda s: (((s[:, -1] - STRIKE) ** 2 + 4).sqrt() + s[:, -1] - STRIKE) / 2, setting.m, [-1]
    )
    return [greeks_row("`Gbm`, a smoothed call, 4 x 4 second derivatives", option, values, order=2)]


def rough(setting: Setting) -> list[Row]:
    rows = []
    for name, has_hurst in (("three Greeks", False), ("those and the Hurst exponent's", True)):
        hurst, nu, rho, v0 = values = setting.leaves(BERGOMI)
        model = RoughBergomi(hurst.requires_grad_(has_hurst), nu, 0.0, rho, STEPS + 1, v0, 1.0, HORIZON)
        option = Option(model, lambda paths: (paths.s[:, -1] - 1).relu(), setting.m // 4, [-1])
        wrt = values if has_hurst else values[1:]
        rows.append(greeks_row(f"Rough Bergomi, a quarter of the paths, {name}", option, wrt))
    return rows


def from_jax(setting: Setting) -> list[Row]:
    import jax

    from torch_tensor0.jax import processes

    def price(p: Any, key: Any) -> Any:
        model = processes.Heston(*p[:5], STEPS + 1, *p[5:], scheme="euler")
        mean = model.expectation(lambda q: jax.nn.relu(q.s[:, -1] - STRIKE), setting.m, key=key, at=[-1]).mean
        return jax.numpy.exp(-p[4] * p[7]) * mean

    def waited_for(function: Callable[..., Any]) -> Work:
        compiled = cache(partial(peers.jitted, function, HESTON, setting.device, setting.dtype))
        return lambda: jax.block_until_ready(compiled()())

    # The callback runs on a thread of XLA's, which a context manager would not reach.
    jax.config.update("jax_enable_x64", setting.dtype == "f64")
    name = "Euler, JAX `value_and_grad`"
    return [Row(name, waited_for(jax.value_and_grad(price)), "JAX's price", waited_for(price))]


def against_drjit(direction: str, setting: Setting) -> list[Row]:
    from benchmarks.greeks_peer import Peer

    peer = Peer(STRIKE, STEPS, setting.m, setting.device, setting.dtype, torch.get_num_threads())
    option, values = european(setting, "euler")
    ours, theirs = option.greeks(values), peer.frozen(getattr(peer, f"greeks_{direction}"), HESTON)

    def agreement() -> str:
        price, greeks = ours(key=1)
        gaps = []
        for estimate, (total, squares) in zip([price, *greeks], theirs(), strict=True):
            mean = total[0] / setting.m
            variance = (squares[0] / setting.m - mean**2) / setting.m + estimate.stderr.item() ** 2
            gaps.append(abs(mean - estimate.mean.item()) / variance**0.5)
        verdict = "agree" if all(gap < 4 for gap in gaps) else "DISAGREE"
        return f"The price and Greeks {verdict} with Dr.Jit's {direction}, to {max(gaps):.1f} errors."

    price = Row("Euler, price", option.price(), "Dr.Jit", peer.frozen(peer.price, HESTON))
    greeks = Row("Euler, eight Greeks", ours, f"Dr.Jit {direction}", theirs, note=agreement)
    return [price, greeks] if direction == "forwards" else [greeks]


GROUPS: dict[str, Callable[[Setting], list[Row]]] = {
    "euler": euler,
    "qe": qe,
    "surface": surface,
    "asian": partial(whole_path, "Asian", lambda s: (s.mean(1) - STRIKE).relu()),
    "lookback": partial(whole_path, "Lookback", lambda s: s[:, -1] - s.amin(1)),
    "second": second_order,
    "rough": rough,
    "jax": from_jax,
    "drjit-forwards": partial(against_drjit, "forwards"),
    "drjit-backwards": partial(against_drjit, "backwards"),
}
