"""Primitives that copy, add and sum many strided blocks of a tensor in one call.

A :class:`Record` describes one block by its shape, strides and offsets, and a :class:`Layout` holds any
number of them. Tensors have the shape ``(*batch, size)``, and records address their last axis.
"""

from types import FunctionType

from torch_tensor0.stride import (  # noqa: F401  (they register rules)
    _derivatives,
    _matmul,
    _network_rules,
    _shapes,
    _sharding,
)
from torch_tensor0.stride._layout import Layout, Record
from torch_tensor0.stride._primitives import accumulate, copy, dot, dotc, dotu, reduce, update, update_
from torch_tensor0.stride._view import StridedView

__all__ = [
    "Layout",
    "Record",
    "StridedView",
    "accumulate",
    "copy",
    "dot",
    "dotc",
    "dotu",
    "reduce",
    "update",
    "update_",
]

# Pickles name this module, so that the private ones may move.
for _name in __all__:
    if isinstance(globals()[_name], (type, FunctionType)):
        globals()[_name].__module__ = __name__
