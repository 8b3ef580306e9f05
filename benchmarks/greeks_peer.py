"""A Heston call and its eight Greeks with their errors, in Dr.Jit.

The paths are one symbolic loop, and each call is frozen, so that nothing is traced again. Every path has its
own copy of the parameters. That gives the spread of its derivatives, and needs no atomic sums.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import drjit as dr


class Peer:
    """Euler's scheme with full truncation. Each method gives sums and sums of squares over ``m`` paths."""

    def __init__(self, strike: float, steps: int, m: int, device: str, dtype: str, threads: int) -> None:
        dr.set_thread_count(threads)
        self.types = importlib.import_module(f"drjit.{'cuda' if device == 'cuda' else 'llvm'}.ad")
        self.real = self.types.Float64 if dtype == "f64" else self.types.Float32
        self.strike, self.steps, self.m = strike, steps, m

    def frozen(self, method: Callable[..., list[Any]], values: Sequence[float]) -> Callable[[], list[Any]]:
        function = dr.freeze(lambda *arguments: method(*arguments))
        arguments = [dr.opaque(self.real, value) for value in values], dr.opaque(self.types.UInt64, 1)

        def call() -> list[Any]:
            sums = function(*arguments)
            dr.sync_thread()
            return sums

        return call

    def price(self, values: list[Any], seed: Any) -> list[Any]:
        return _sums(self._payoffs([values], seed))

    def greeks_backwards(self, values: list[Any], seed: Any) -> list[Any]:
        copies = self._copies(values)
        dr.enable_grad(copies)
        (payoff,) = self._payoffs([copies], seed)
        dr.backward(payoff)
        return _sums([payoff, *dr.grad(copies)])

    def greeks_forwards(self, values: list[Any], seed: Any) -> list[Any]:
        """One loop carries a path for each direction, and they share its normals."""
        sets = [self._copies(values) for _ in values]
        for index, copies in enumerate(sets):
            dr.enable_grad(copies[index])
            dr.set_grad(copies[index], 1)
        payoffs = self._payoffs(sets, seed)
        return _sums([payoffs[0], *dr.forward_to(payoffs)])

    def _copies(self, values: list[Any]) -> list[Any]:
        return [value + dr.zeros(self.real, self.m) for value in values]

    def _normals(self, generator: Any) -> tuple[Any, Any]:
        """By Box and Muller's transform, which is faster than the generator's own normals."""
        uniform = generator.next_float64 if self.real is self.types.Float64 else generator.next_float32
        radius = dr.sqrt(-2 * dr.log(1 - uniform()))
        sine, cosine = dr.sincos(dr.two_pi * uniform())
        return radius * sine, radius * cosine

    def _stepper(self, values: list[Any]) -> Callable[..., tuple[Any, Any]]:
        kappa, theta, sigma, rho, *_, t = values
        h = t / self.steps
        pull, spread, fall = kappa * h, sigma * dr.sqrt(h), -0.5 * h
        along, across = rho * dr.sqrt(h), dr.sqrt((1 - rho * rho) * h)

        def step(x: Any, hidden: Any, z1: Any, z2: Any) -> tuple[Any, Any]:
            v = dr.maximum(hidden, 0)
            root = dr.safe_sqrt(v)
            x = dr.fma(root, dr.fma(along, z1, across * z2), dr.fma(fall, v, x))
            return x, dr.fma(spread * root, z1, dr.fma(pull, theta - v, hidden))

        return step

    def _payoffs(self, sets: list[list[Any]], seed: Any) -> list[Any]:
        """The discounted payoffs under each set of parameters, on the same normals."""
        steppers = [self._stepper(values) for values in sets]

        def body(count: Any, generator: Any, states: list[Any]) -> tuple[Any, ...]:
            normals = self._normals(generator)
            moved = [step(*state, *normals) for step, state in zip(steppers, states, strict=True)]
            return count + 1, generator, moved

        # Neighbouring seeds give correlated streams, so each path's is scrambled first.
        paths = dr.arange(self.types.UInt64, self.m)
        scrambled = self.types.PCG32(self.m, paths + seed, paths).next_uint64()
        starts = [(dr.zeros(self.real, self.m), v0 + dr.zeros(self.real, self.m)) for *_, v0, _ in sets]
        _, _, ends = dr.while_loop(
            (dr.zeros(self.types.UInt32, self.m), self.types.PCG32(self.m, scrambled, paths), starts),
            lambda count, *_: count < self.steps,
            body,
            mode="symbolic",
            max_iterations=self.steps,
        )
        return [
            dr.exp(-mu * t) * dr.maximum(s0 * dr.exp(x + mu * t) - self.strike, 0)
            for (x, _), (*_, mu, s0, _, t) in zip(ends, sets, strict=True)
        ]


def _sums(columns: list[Any]) -> list[Any]:
    columns = dr.detach(columns)
    squares = [column * column for column in columns]
    dr.eval(columns, squares)
    return [(dr.sum(column), dr.sum(square)) for column, square in zip(columns, squares, strict=True)]
