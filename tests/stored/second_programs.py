"""The texts of programs, products and networks in the fixtures of release 0.2.0, alone and exported."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from stored import second_processes
from stored.second_processes import float64
from stored.second_tensors import LEGS, a_map
from torch_tensor0 import processes as p
from torch_tensor0 import tensor as t0

TAU = LEGS["Fibonacci"]
BOND = t0.space(t0.FibonacciAnyon, {0: 1, 1: 1})
SPACE = t0.hom([TAU, TAU], [TAU])
# The second product lies first in each storage.
UNORDERED_PRODUCTS = "tensor0-products 2 5 3 3 0 0 2;1 1 1 4 2 2;2 1 2 0 0 0"


class Calls(TorchDispatchMode):
    """Lists each call of an operator that takes a text, as its name, its arguments and its results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        namespace, _, name = function.name().partition("::")
        if namespace == "tensor0" and name in ("paths", "block_matmul", "network"):
            call = (name, args, kwargs or {}, result)
            self.calls.append(
                torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), call)
            )
        return result


def knock_out(x):
    return (x.mean(1) - 1).relu() * (x.amin(1) > 0.8)


def a_basket(spots):
    return p.MultiGbm(0.03, 0.2, 0.7 * torch.eye(len(spots)) + 0.3, 3, spots, dtype=torch.float64)


def a_field():
    return p.Sde(second_processes.Field(), 0.1, [1.0, 0.0, -1.0], 3, dtype=torch.float64)


def overlap(a, b):
    return t0.ncon([a, b], [[1, -1, 2], [1, -2, 2]], conjugate=[True, False])


def operator_calls():
    """Arrays and ends, derivatives that are carried or swept back, and networks of both versions."""
    spot, spots = float64(1.0).requires_grad_(), float64([1.0] * 16).requires_grad_()
    gbm, a = p.Gbm(0.0, 0.2, 5, spot), a_map(LEGS["SU3"])
    packed = a.storage.data.clone().requires_grad_()
    square = "tensor0-products 1 2 2 1 0 0 1;1 1 2 0 0 0"
    reversal = "tensor0-layout 1 2 2 1 1;0 1 0 0 1 2 -1 1"
    with Calls() as recorded:
        a_field().sample_par(2, key=1).sum().backward()
        a_basket(spots).greeks(lambda x: x[..., -1].mean(1), 32, [spots], key=1)
        gbm.greeks(knock_out, 32, [spot], key=1)
        overlap(t0.TensorMap(a.space, packed), a).norm().backward()
        torch.ops.tensor0.block_matmul(float64([0, 1, 2, 3, 4]), float64([1, 10, 2]), UNORDERED_PRODUCTS)
        torch.ops.tensor0.network(
            [torch.tensor([1 + 2j, 3 - 1j], dtype=torch.complex128)],
            f"tensor0-network 2 1 2 1 2 2|accumulate-complex 0 0.5 2|{reversal}|product 0 1|{square}",
        )
    return recorded.calls


class NewOperators(nn.Module):
    """A draw with arrays, a program with an end, a network and a truncation."""

    def __init__(self):
        super().__init__()
        # An exported expectation stores its paths, so only a call of the operator itself holds an end.
        with Calls() as recorded:
            p.Gbm(0.0, 0.2, 5, dtype=torch.float64).expectation(knock_out, 64, key=1)
        ((_, (self.ended, _, *self.others), self.keywords, _),) = recorded.calls
        self.wide = p.Sde(lambda t, x: x.roll(1) - x.mean(), 0.1, [1.0] * 300, 3, dtype=torch.float64)

    def forward(self, key, packed):
        a = t0.TensorMap(SPACE, packed)
        product = t0.ncon(
            [a, a], [[1, 2, -1], [1, 2, -2]], conjugate=[True, False], output=((-1,), (-2,)), planar=True
        )
        return [
            *torch.ops.tensor0.paths(self.ended, key, *self.others, **self.keywords),
            self.wide.sample_par(1, key=key)[0, -1, :5],
            product.storage.data,
            t0.svd_trunc(a, trunc=t0.truncspace(BOND))[1].storage.data,
        ]


def exported_inputs():
    return torch.tensor([7, 0]), torch.arange(t0.storage_dim(SPACE), dtype=torch.float64).square().cos()
