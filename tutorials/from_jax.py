"""Both halves of the library from JAX: Heston prices with their Greeks, and a ground state by gradient
descent.
"""

import argparse

import jax
import jax.numpy as jnp

from torch_tensor0.jax import processes
from torch_tensor0.jax import tensor as t0

# Broadie and Kaya (2006) give this price for the call at 100.
PUBLISHED_CALL = 34.9997584
RATE, MATURITY, STEPS = 0.05, 5.0, 64


def price_calls(paths: int) -> None:
    def call(s0: float, v0: float, strike: jax.Array, key: jax.Array) -> processes.Estimate:
        heston = processes.Heston(
            2.0, 0.09, 1.0, -0.3, RATE, STEPS + 1, s0=s0, v0=v0, t=MATURITY, scheme="qe"
        )
        return heston.expectation(
            lambda p: jnp.exp(-RATE * MATURITY) * jax.nn.relu(p.s[:, 0] - strike), paths, key=key, at=[-1]
        )

    # The error rides along as auxiliary data. Only the strike is mapped, so all strikes share their paths.
    with_greeks = jax.value_and_grad(lambda *arguments: tuple(call(*arguments)), (0, 1), has_aux=True)
    strikes = jnp.array([80.0, 100.0, 120.0])
    (prices, errors), (deltas, vegas) = jax.jit(jax.vmap(with_greeks, (None, None, 0, None)))(
        100.0, 0.09, strikes, jax.random.key(0)
    )
    for row in zip(strikes, prices, errors, deltas, vegas, strict=True):
        print("strike {:.0f}: price {:.2f} +- {:.2f}, delta {:.3f}, slope in v0 {:.1f}".format(*row))
    print(f"published at 100: {PUBLISHED_CALL:.2f}")


def relax_ring(steps: int) -> None:
    """Four spins 1/2 on a ring. A map from no legs to four is a singlet, and the lowest has the energy -2."""
    site = t0.space(t0.SU2Irrep, {1: 1})
    exchange = t0.from_blocks(t0.hom([site, site], [site, site]), {0: [[-0.75]], 2: [[0.25]]})

    def energy(state: t0.TensorMap) -> jax.Array:
        total, turned = 0.0, state.normalize()
        for _ in range(4):
            total += t0.contract(
                (turned, "a,b,c,d"), (exchange, "x,y,a,b"), (turned, "x,y,c,d", True), output=";"
            ).scalar()
            turned = turned.permute(((1, 2, 3, 0), ()))
        return total

    def descend(state: t0.TensorMap, _: None) -> tuple[t0.TensorMap, jax.Array]:
        value, gradient = t0.value_and_grad(energy)(state)
        return (state - 0.1 * gradient).normalize(), value

    start = t0.random_normal(jax.random.key(3), t0.hom([site] * 4, [])).normalize()
    _, energies = jax.lax.scan(descend, start, length=steps)
    print(f"ring energy: from {energies[0]:.4f} to {energies[-1]:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="by default, that of JAX")
    parser.add_argument("--paths", type=int, default=2**17)
    options = parser.parse_args()
    with jax.default_device(jax.devices(options.device)[0]):
        price_calls(options.paths)
        relax_ring(60)


if __name__ == "__main__":
    main()
