"""Every class of ``torch_tensor0.processes`` on JAX arrays, with the same name and arguments."""

from typing import Any

from torch_tensor0 import processes as _torch_names
from torch_tensor0.jax._curves import DeferredCurve
from torch_tensor0.jax._deferred import Deferred, DeferredKernel, deferred_class
from torch_tensor0.jax._laws import TORCH_LAWS
from torch_tensor0.jax._process import Process
from torch_tensor0.modelling._discount_curve import DiscountCurve as _TorchCurve


def _counterpart(original: Any) -> Any:
    if issubclass(original, tuple):  # A result.
        return original
    if original is _torch_names.Process:
        return Process
    if original is _torch_names.Kernel:
        return DeferredKernel
    if issubclass(original, _torch_names.Process):
        return deferred_class(original, Process, __name__)
    base = DeferredKernel if issubclass(original, _torch_names.Kernel) else Deferred
    return deferred_class(original, base, __name__)


_CLASSES = {name: _counterpart(getattr(_torch_names, name)) for name in _torch_names.__all__}
_CLASSES |= {law.__name__: deferred_class(law, Deferred, __name__) for law in TORCH_LAWS}
_CLASSES["DiscountCurve"] = deferred_class(_TorchCurve, DeferredCurve, __name__)
_CLASSES["HullWhite"].from_curve = _CLASSES["FittedHullWhite"]
_CLASSES["HullWhite2F"].from_curve = _CLASSES["FittedHullWhite2F"]
globals().update(_CLASSES)
__all__ = sorted(_CLASSES)


def __getattr__(name: str) -> Any:
    """Tell type checkers that the classes in ``__all__`` exist."""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
