"""The path engine: expressions, families of models, their programs, and the operator that runs them."""

from torch_tensor0.engine import _operator  # noqa: F401  (registers the operator's rules)
from torch_tensor0.engine._expr import Expr

__all__ = ["Expr"]
