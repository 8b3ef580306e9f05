"""One range of paths of one key, and the operators that make its noise and its paths."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine._circulant import circulant_noise
from torch_tensor0.engine._convolution import convolve
from torch_tensor0.engine._expr import Expr
from torch_tensor0.engine._family import Family, Outputs, trace
from torch_tensor0.engine._operator import paths
from torch_tensor0.engine._program import Port
from torch_tensor0.ops._torch_internals import call


@lru_cache(maxsize=256)
def _traced_draws(law: Callable[..., Expr], names: tuple[str, ...], site: int) -> str:
    def declare(family: Family, **parameters: Expr) -> Outputs:
        family.skip_sites(site)
        return {"draw": family.holding(law(family, **parameters))}

    return trace(declare, [Port("param", name) for name in names])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _draws_program(law: Any, names: tuple[str, ...], site: int) -> str:
    return _traced_draws(law, names, site)


def _normal(family: Family) -> Expr:
    return family.normal()


class Draw(NamedTuple):
    """``m`` paths of ``key``, from ``first_path`` on. Results are ``(m, n)`` after any batch axis."""

    key: Tensor
    m: int
    first_path: int
    dtype: torch.dtype
    budget: int

    def run(self, text: str, inputs: list[Tensor], n: int, at: list[int] | None = None) -> list[Tensor]:
        return call(
            paths, inputs, text, self.key, inputs, self.m, self.first_path, n, at, self.dtype, self.budget
        )

    def independent(
        self, law: Callable[..., Expr], parameters: Mapping[str, Tensor], n: int, site: int
    ) -> Tensor:
        """What ``law(family, **parameters)`` gives at each of ``n`` steps, drawing from ``site`` on."""
        (draws,) = self.run(_draws_program(law, tuple(parameters), site), list(parameters.values()), n + 1)
        return draws[..., 1:]

    def normals(self, n: int, site: int = 0) -> Tensor:
        return self.independent(_normal, {}, n, site)

    def stationary(self, amplitudes: Tensor, n: int, site: int = 0) -> Tensor:
        """Gaussian noise with this spectrum. It is independent of every draw of a program."""
        return call(
            circulant_noise,
            (amplitudes,),
            self.key,
            amplitudes,
            self.m,
            self.first_path,
            n,
            site,
            self.budget,
        )

    def convolved(self, x: Tensor, weights: Tensor) -> Tensor:
        """Entry ``i`` is the sum of ``weights[i - j] * x[j]`` over ``j <= i``."""
        pair = (
            x if x.dim() == 3 else x[None],
            weights[:, None] if weights.dim() == 2 else weights[None, None],
        )
        result = call(convolve, pair, *pair, False, self.budget)
        return result if x.dim() == 3 or weights.dim() == 2 else result.squeeze(0)
