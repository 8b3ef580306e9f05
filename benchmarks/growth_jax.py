"""The jobs that are called from JAX, for benchmarks/growth.py. Only a job that runs imports JAX."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from benchmarks.growth_tensors import contract, pair_space, ring
from benchmarks.harness import Job, Work
from torch_tensor0 import tensor as t0


class Calls:
    """Makes compiled calls on a device, each of which waits for its result."""

    def __init__(self, device: str) -> None:
        self.jax = import_module("jax")
        # In 32 bits, XLA would make the products on a GPU itself.
        self.jax.config.update("jax_enable_x64", True)
        self.processes = import_module("torch_tensor0.jax.processes")
        self.tensor = import_module("torch_tensor0.jax.tensor")
        self.device = self.jax.devices(device)[0]

    def jitted(self, function: Callable[[Any], Any], argument: Any) -> Work:
        compiled, placed = self.jax.jit(function), self.jax.device_put(argument, self.device)
        return lambda: self.jax.block_until_ready(compiled(placed))

    def random_map(self, space: t0.HomSpace) -> Any:
        packed = self.jax.random.normal(self.jax.random.key(0), (t0.storage_dim(space),))
        return self.tensor.TensorMap(space, packed / 8)

    def price_and_delta(self, paths: int, n: int) -> Work:
        def price(spot: Any) -> Any:
            model = self.processes.Gbm(0.0, 0.2, n, x0=spot)
            return model.expectation(lambda s: self.jax.nn.relu(s.mean(1) - 100), paths, key=1).mean

        return self.jitted(self.jax.value_and_grad(price), 100.0)

    def contraction(self, sectors: int) -> Work:
        return self.jitted(
            partial(contract, module=self.tensor), self.random_map(pair_space(t0.U1Irrep, sectors))
        )

    def ring_gradient(self, length: int) -> Work:
        leg = t0.space(t0.U1Irrep, {0: 64, 1: 64})
        gradient = self.jax.grad(lambda a: ring(a, length, self.tensor).scalar())
        return self.jitted(gradient, self.random_map(t0.hom([leg], [leg])))

    def truncation(self, sectors: int) -> Work:
        rule = t0.truncspace(t0.space(t0.U1Irrep, dict.fromkeys(range(sectors), 24)))
        return self.jitted(
            partial(self.tensor.svd_trunc, trunc=rule), self.random_map(pair_space(t0.U1Irrep, sectors))
        )

    def lanczos(self, length: int) -> Work:
        def lowest(potential: Any) -> Any:
            options = {"hermitian": True, "tol": 0, "maxiter": 2, "must_converge": False}
            return self.tensor.eigsolve(lambda x: potential * x, potential, **options)[0]

        return self.jitted(lowest, self.jax.numpy.linspace(1, 2, length))


def jax_jobs(device: str) -> dict[str, Job]:
    m = 2**18 if device == "cuda" else 2**14
    return {
        "JAX, a price and its delta: paths": lambda k: Calls(device).price_and_delta(k * m, 256),
        "JAX, a price and its delta: steps": lambda k: Calls(device).price_and_delta(m, 256 * k),
        "JAX, a contraction: sectors": lambda k: Calls(device).contraction(200 * k),
        "JAX, the gradient of a ring: tensors": lambda k: Calls(device).ring_gradient(30 * k),
        "JAX, a truncation: blocks": lambda k: Calls(device).truncation(2 * k),
        "JAX, Lanczos: length": lambda k: Calls(device).lanczos(k * m),
    }
