"""The path engine: expressions, families of models, their programs, and the operators that run them."""

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.noise import _draw  # noqa: F401  (registers the operators' rules)
from torch_tensor0.engine.tracing._family import Family, discrete

__all__ = ["Expr", "Family", "discrete"]
