"""One range of paths of one key, and the operators that make its noise and its paths."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._compensation import needs_compensation, text_to_run
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._nudges import NUDGE, nudged_text, site_apart, step_from
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._circulant import circulant_noise
from torch_tensor0.engine.noise._convolved_noise import convolved_noise
from torch_tensor0.engine.noise._independent import independent_draws, normal, uniform
from torch_tensor0.engine.operators._operator import paths
from torch_tensor0.engine.tracing._family import trace
from torch_tensor0.ops._rules import call

_RUNNING_SUM = trace(lambda family, x: {"sum": family.running_sum(x)}, [Port("stream", "x")])


class Draw(NamedTuple):
    """``m`` paths of ``key``, from ``first_path`` on. Results are ``(m, n)`` after any batch axis."""

    key: Tensor
    m: int
    first_path: int
    dtype: torch.dtype
    budget: int
    noise: Tensor | None = None  # The caller's own, whose first row is for the path ``noise_start``.
    noise_start: int = 0
    is_scored: bool = False  # A likelihood ratio is wanted as one more output.
    may_compensate: bool = True  # False if a longer run has to continue the same paths, bit for bit.
    # A first path and a length. From that path on, each Sobol replicate in turn serves that many paths.
    replicate_span: tuple[int, int] | None = None
    nudge: int = 0  # Unless it is 0, the continuous draws are moved a little. See ``ir._nudges``.

    def run(self, text: str, inputs: list[Tensor], n: int, at: list[int] | None = None) -> list[Tensor]:
        text = text_to_run(text, self.may_compensate and needs_compensation(n, self.dtype))
        text = nudged_text(text, self.nudge)
        return call(
            paths, inputs, text, self.key, inputs, self.m, self.first_path, n, at, self.dtype, self.budget
        )

    def independent(
        self, law: Callable[..., Expr], parameters: Mapping[str, Tensor], n: int, site: int
    ) -> Tensor:
        return independent_draws(
            law, parameters, self.key, self.m, self.first_path, n, site, self.dtype, self.budget, self.nudge
        )

    def running_sums(self, x: Tensor) -> Tensor:
        """The running sums of ``x`` along each path's row, from 0.

        Unlike those of ``cumsum``, their bits do not depend on the number of rows.
        """
        return self._replace(dtype=x.dtype).run(_RUNNING_SUM, [x], x.shape[-1] + 1)[0]

    def normals(self, n: int) -> Tensor:
        return self.independent(normal, {}, n, 0)

    def stationary(self, amplitudes: Tensor, n: int, site: int = 0) -> Tensor:
        """Gaussian noise with this spectrum. It is independent of every draw of a program."""
        return self._linear_noise(circulant_noise, amplitudes, n, site)

    def convolved_normals(self, taps: Tensor) -> Tensor:
        """Entry ``i`` sums ``taps[i - j]`` times the normal of site 0 at step ``j``, over ``j <= i``."""
        return self._linear_noise(convolved_noise, taps, taps.shape[-1], 0)

    def nudged_normals(self, normals: Tensor) -> Tensor:
        """``normals`` of shape (m, rows, steps) that were made elsewhere, under this draw's nudge."""
        if not self.nudge:
            return normals
        _, rows, steps = normals.shape
        uniforms = self._replace(nudge=0).independent(uniform, {}, rows * steps, site_apart(0, self.nudge))
        return normals.detach() + step_from(uniforms).unflatten(-1, (rows, steps))

    def _linear_noise(self, operator: Any, table: Tensor, n: int, site: int) -> Tensor:
        def noise_at(site: int) -> Tensor:
            return call(operator, (table,), self.key, table, self.m, self.first_path, n, site, self.budget)

        noise = noise_at(site)
        return noise + NUDGE * noise_at(site_apart(site, self.nudge)) if self.nudge else noise
