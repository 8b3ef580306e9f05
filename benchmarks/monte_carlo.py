"""A user's model beside the SDE libraries, an Asian option with its Greeks, batches, and one short path."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks import path_peers as peers
from benchmarks.harness import Work, beside, duration, optional, race, table
from benchmarks.paths import HESTON, N, fastest_jax, heston
from torch_tensor0 import processes as p

MU, SIGMA, STEPS = 0.05, 0.2, N - 1
jax, jnp, diffrax, torchsde = peers.jax, peers.jnp, optional("diffrax"), optional("torchsde")


def with_torchsde(m: int, device: str) -> dict[str, Work]:
    """With its own Brownian motion, and with one that only draws a fresh increment for each step."""
    if torchsde is None:
        return {}

    class Model(torch.nn.Module):
        noise_type, sde_type = "diagonal", "ito"

        def f(self, t: Any, x: torch.Tensor) -> torch.Tensor:
            return MU * x

        def g(self, t: Any, x: torch.Tensor) -> torch.Tensor:
            return SIGMA * x

    class Increments:
        shape, levy_area_approximation = (m, 1), "none"

        def __call__(self, *times: Any, **options: Any) -> torch.Tensor:
            return torch.randn(m, 1, device=device).mul_(STEPS**-0.5)

    # Whole numbers over a power of two, so that rounding adds no step. They stay on the host, which it reads.
    start, step = torch.ones(m, 1, device=device), 1 / 256
    times = torch.arange(N) * step

    def solve(is_own: bool) -> torch.Tensor:
        motion = (
            torchsde.BrownianInterval(0.0, 1.0, (m, 1), device=device, dt=step) if is_own else Increments()
        )
        with torch.no_grad():
            return torchsde.sdeint(Model(), start, times, motion, method="euler", dt=step)

    return {"torchsde": partial(solve, True), "increments": partial(solve, False)}


def with_diffrax(m: int, device: str) -> Work | None:
    if diffrax is None:
        return None
    import lineax

    def solve(values: Any, key: Any) -> Any:
        noise = diffrax.ControlTerm(
            lambda t, x, _: lineax.DiagonalLinearOperator(values[1] * x),
            diffrax.UnsafeBrownianPath((m,), key),
        )
        terms = diffrax.MultiTerm(diffrax.ODETerm(lambda t, x, _: values[0] * x), noise)
        options = {
            "saveat": diffrax.SaveAt(t0=True, steps=True),
            "adjoint": diffrax.ForwardMode(),
            "max_steps": STEPS,
            "throw": False,
        }
        return diffrax.diffeqsolve(
            terms, diffrax.Euler(), 0.0, STEPS / 256, 1 / 256, jnp.ones(m), **options
        ).ys

    return peers.jitted(solve, [MU, SIGMA], device, "f32")


def own_model_rows(device: str) -> Iterator[list[str]]:
    own = p.Sde(
        lambda t, x, mu, sigma: mu * x,
        lambda t, x, mu, sigma: sigma * x,
        1.0,
        N,
        params={"mu": MU, "sigma": SIGMA},
        device=device,
    )
    built_in = p.Gbm(MU, SIGMA, N, scheme="euler", device=device)
    for m in (2**16, 2**20)[: 1 + (device == "cuda")]:
        contenders = {"ours": partial(own.sample_par, m), "built-in": partial(built_in.sample_par, m)}
        times = race(contenders, device, rounds=15)
        if m == 2**16:
            times = (
                race({"diffrax": with_diffrax(m, device), **with_torchsde(m, device)}, device, rounds=3)
                | times
            )
        yield [
            str(m),
            duration(times["ours"]),
            *(beside(times, peer) for peer in ("built-in", "torchsde", "increments", "diffrax")),
        ]


def jax_asian(m: int, unroll: int, remat: bool) -> Any:
    def price(values: Any, key: Any) -> Any:
        def body(state: Any, key: Any) -> Any:
            x, v = peers.euler_step(jnp, values, values[7] / N, state[:2], *jax.random.normal(key, (2, m)))
            return (x, v, state[2] + jnp.exp(x)), None

        start = jnp.zeros(m), jnp.full(m, values[6]), jnp.ones(m)
        total = jax.lax.scan(
            jax.checkpoint(body) if remat else body, start, jax.random.split(key, N), unroll=unroll
        )[0][2]
        return (
            jnp.exp(-values[4] * values[7])
            * jnp.maximum(values[5] * total / (N + 1) - peers.STRIKE, 0).mean()
        )

    return jax.value_and_grad(price)


def asian_row(m: int = 10**8, chunk: int = 10**6) -> list[str]:
    values = [torch.tensor(value, device="cuda", requires_grad=True) for value in HESTON]
    model = p.Heston(
        *values[:5], N + 1, *values[5:], scheme="euler", statistics={"average": p.RunningMean("s")}
    )

    def ours() -> Any:
        return model.greeks(
            lambda q: (-values[4] * values[7]).exp() * (q.average[:, 0] - peers.STRIKE).relu(),
            m,
            values,
            at=[-1],
        )

    torch.cuda.reset_peak_memory_stats()
    (price, _), peak = ours(), torch.cuda.max_memory_allocated() / 2**30
    one_chunk = fastest_jax(
        [jax_asian(chunk, *form) for form in ((1, False), (4, False), (4, True))], HESTON, "cuda", "f32"
    )
    assert one_chunk is None or abs(float(one_chunk()[0]) - price.mean) < 0.05
    times = race(
        {"ours": ours, "jax": one_chunk and (lambda: [one_chunk() for _ in range(m // chunk)][-1])},
        "cuda",
        rounds=2,
    )
    return [
        f"{price.mean:.4f} +- {price.stderr:.4f}",
        f"{peak:.2f} GiB",
        duration(times["ours"]),
        beside(times, "jax"),
    ]


def batch_rows() -> Iterator[list[str]]:
    sets = torch.tensor(HESTON, device="cuda")[:, None] * torch.linspace(0.9, 1.1, 256, device="cuda")
    many, one = heston(sets), heston(sets[:, 0])
    for name, at in (("Every point", None), ("The last point", [-1])):
        times = race(
            {"ours": partial(many.sample_par, 2**14, at=at), "one": partial(one.sample_par, 2**22, at=at)},
            "cuda",
        )
        yield [name, duration(times["ours"]), beside(times, "one")]


def short_rows() -> Iterator[list[str]]:
    x = torch.ones(4)
    for name, make, scan, values in (
        (
            "Gbm",
            lambda n: p.Gbm(MU, SIGMA, n),
            peers.jax and peers.jax_gbm(1, 101, True),
            [MU, SIGMA, 1.0, 1.0],
        ),
        (
            "Heston euler",
            lambda n: heston(HESTON, n),
            peers.jax and peers.jax_heston("euler", 1, 101, 1, True, True),
            HESTON,
        ),
    ):
        contenders = {
            "ours": make(101).sample,
            "fixed": make(2).sample,
            "add": lambda: torch.add(x, x),
            "scan": scan and peers.jitted(scan, values, "cpu", "f32"),
        }
        times = race(contenders, "cpu", rounds=15)
        yield [
            name,
            duration(times["ours"]),
            beside(times, "scan"),
            f"{duration(times['fixed'])} ({times['fixed'] / times['add']:.0f} adds)",
        ]


def run(device: str) -> None:
    header = ["Paths", "`Sde`", "`Gbm`", "torchsde", "torchsde on plain increments", "diffrax"]
    table("A user's geometric Brownian motion, Euler, float32", header, own_model_rows(device))
    if device == "cuda":
        table(
            "An Asian call under Heston and its eight Greeks, 1e8 paths",
            ["Price", "Peak", "Ours", "Chunked JAX"],
            [asian_row()],
        )
        table("256 sets of 2^14 Heston paths", ["Stored", "The batch", "One set of 2^22"], batch_rows())
    else:
        table("One path of 100 steps", ["Model", "Ours", "A jitted `scan`", "One step"], short_rows())
