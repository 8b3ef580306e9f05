"""Training a neural SDE: the loss and its gradient in float32, against torchsde and diffrax."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import path_peers as peers
from benchmarks.harness import Work, beside, duration, optional, race, table
from torch_tensor0 import sdeint, sdeint_fallback

PATHS, STATE, HIDDEN, STEPS = 1024, 4, 64, 100
DT = 1 / 128  # A power of two, so that rounding adds no step for a peer.
TIMES = torch.arange(0, STEPS + 1, 10) * DT
METHODS = ("euler", "milstein")
jax, jnp, diffrax, torchsde = peers.jax, peers.jnp, optional("diffrax"), optional("torchsde")


def network(layers: int) -> nn.Sequential:
    inner = [part for _ in range(layers - 1) for part in (nn.Linear(HIDDEN, HIDDEN), nn.Tanh())]
    return nn.Sequential(nn.Linear(STATE, HIDDEN), nn.Tanh(), *inner, nn.Linear(HIDDEN, STATE))


class Model(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.drift, self.diffusion = network(layers), network(layers)

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self.drift(y)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self.diffusion(y).sigmoid()


class Untraceable(Model):
    """Its drift reads the time in Python, so PyTorch takes the steps."""

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self.drift(y) if float(t) >= 0 else y


class Increments:
    """The cheapest Brownian motion that torchsde takes: a fresh increment for each step."""

    shape, levy_area_approximation = (PATHS, STATE), "none"

    def __init__(self, device: str) -> None:
        self.device = device

    def __call__(self, *times: Any, **options: Any) -> Tensor:
        return torch.randn(self.shape, device=self.device).mul_(DT**0.5)


def in_torch(model: Model, y0: Tensor, method: str) -> dict[str, Work]:
    """Every contender gets its times on the host, where it reads them."""

    def training(solve: Work) -> Work:
        return lambda: torch.autograd.grad(solve().square().mean(), list(model.parameters()))

    def with_own_motion() -> Tensor:
        motion = torchsde.BrownianInterval(0.0, STEPS * DT, (PATHS, STATE), device=y0.device, dt=DT)
        return torchsde.sdeint(model, y0, TIMES, motion, method, DT)

    contenders = {"ours": training(lambda: sdeint(model, y0, TIMES, method=method, dt=DT))}
    if torchsde is not None:
        contenders["torchsde"] = training(with_own_motion)
        contenders["increments"] = training(
            lambda: torchsde.sdeint(model, y0, TIMES, Increments(str(y0.device)), method, DT)
        )
    return contenders


def with_diffrax(model: Model, y0: Tensor, method: str) -> Work | None:
    """Under jit and vmap, on increments that are drawn beforehand, and with a checkpoint at every step."""
    if diffrax is None:
        return None
    import lineax

    place = jax.devices("gpu" if y0.is_cuda else "cpu")[0]
    nets = [
        [each.detach().cpu().numpy() for each in net.parameters()] for net in (model.drift, model.diffusion)
    ]
    weights, starts, key = jax.device_put((nets, y0.cpu().numpy(), jax.random.key(0)), place)

    def applied(net: Any, y: Any) -> Any:
        for weight, bias in zip(net[:-2:2], net[1:-2:2], strict=True):
            y = jnp.tanh(weight @ y + bias)
        return net[-2] @ y + net[-1]

    class Drawn(diffrax.AbstractBrownianPath):
        increments: Any
        t0, t1, levy_area = 0.0, STEPS * DT, diffrax.BrownianIncrement

        def evaluate(self, t0: Any, t1: Any = None, left: bool = True, **options: Any) -> Any:
            return self.increments[jnp.round(t0 / DT).astype(int)]

    def path(weights: Any, start: Any, increments: Any) -> Any:
        noise = diffrax.ControlTerm(
            lambda t, y, _: lineax.DiagonalLinearOperator(jax.nn.sigmoid(applied(weights[1], y))),
            Drawn(increments),
        )
        terms = diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, _: applied(weights[0], y)), noise)
        solver = diffrax.Euler() if method == "euler" else diffrax.ItoMilstein()
        options = {
            "saveat": diffrax.SaveAt(ts=TIMES.numpy()),
            "adjoint": diffrax.RecursiveCheckpointAdjoint(STEPS),
            "max_steps": STEPS,
            "throw": False,
        }
        return diffrax.diffeqsolve(terms, solver, 0.0, STEPS * DT, DT, start, **options).ys

    def loss(weights: Any, starts: Any, key: Any) -> Any:
        increments = DT**0.5 * jax.random.normal(key, (PATHS, STEPS, STATE), starts.dtype)
        return jnp.square(jax.vmap(path, (None, 0, 0))(weights, starts, increments)).mean()

    step = jax.jit(jax.value_and_grad(loss))
    return lambda: step(weights, starts, key)[0]


def row(layers: int, method: str, device: str) -> list[str]:
    torch.manual_seed(0)
    model, y0 = Model(layers).to(device), torch.randn(PATHS, STATE, device=device)
    assert sdeint_fallback(model, y0, TIMES, method=method, dt=DT) is None
    times = race(
        {**in_torch(model, y0, method), "diffrax": with_diffrax(model, y0, method)}, device, rounds=3
    )
    others = [beside(times, peer) for peer in ("torchsde", "increments", "diffrax")]
    return [str(layers), f"`{method}`", duration(times["ours"]), *others]


def stepped_row(method: str, device: str) -> list[str]:
    model, y0 = Untraceable(1).to(device), torch.randn(PATHS, STATE, device=device)
    times = race(in_torch(model, y0, method), device, rounds=3)
    others = [beside(times, peer) for peer in ("torchsde", "increments")]
    return ["1, stepped in PyTorch", f"`{method}`", duration(times["ours"]), *others, "-"]


def rows(device: str) -> Iterator[list[str]]:
    yield from (row(layers, method, device) for layers in (1, 2) for method in METHODS)
    yield from (stepped_row(method, device) for method in METHODS)


def run(device: str) -> None:
    table(
        f"Training a neural SDE: {HIDDEN} hidden units, {STATE} components, {PATHS} paths, {STEPS} steps",
        ["Hidden layers", "Method", "`sdeint`", "torchsde", "torchsde on plain increments", "Jitted diffrax"],
        rows(device),
    )
