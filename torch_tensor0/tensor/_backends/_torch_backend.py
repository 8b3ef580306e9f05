"""The backend of ``torch.Tensor``."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.ops._arguments import as_dtype, as_int_within
from torch_tensor0.ops._device import resolve_device
from torch_tensor0.ops._modes import (
    REAL_TYPES,
    is_differentiated,
    is_readable,
    is_unrecorded,
    unwrapped,
)
from torch_tensor0.ops._pytrees import tree_map
from torch_tensor0.stride._network import Network
from torch_tensor0.tensor._backends import _torch_factorisations, _torch_network, _torch_vectors
from torch_tensor0.tensor._backends._backend import Backend, Factorisation, Refusal, Shapes
from torch_tensor0.tensor._backends._eigenvectors import EIG_METHODS
from torch_tensor0.tensor._backends._torch_autocast import WithoutAutocast, would_narrow
from torch_tensor0.tensor._backends._torch_exponential import Exponential, exponential
from torch_tensor0.tensor._backends._torch_refusal import RefusingDerivative
from torch_tensor0.tensor._backends._torch_rules import Implicit, Sylvester, correcting_gradient
from torch_tensor0.tensor._compiling import breaks_graph, is_in_graph
from torch_tensor0.tensor._planning._plans import Plan

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_DTYPE_NAME = re.compile(r"(torch\.)?(b?float|complex|u?int|f)\d")


class _Torch(Backend):
    name, xp, symbolic_numbers = "torch", torch, (torch.SymInt, torch.SymFloat)

    def is_array(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def is_complex(self, array: Tensor) -> bool:
        return array.is_complex()

    def as_array(self, values: Any, dtype: Any = None, device: Any = None) -> Tensor:
        wanted = None if dtype is None else as_dtype(dtype)
        place = None if device is None else resolve_device(device)
        if isinstance(values, np.ndarray):
            values = torch.from_numpy(values.copy())
        array = values if isinstance(values, Tensor) else torch.as_tensor(values, dtype=wanted)
        if wanted is None:
            wanted = (
                array.dtype if array.is_floating_point() or array.is_complex() else torch.get_default_dtype()
            )
        self.check_conversion(array, wanted, wanted in _DTYPES, wanted.is_complex)
        if isinstance(values, float):  # Copying it to a device would wait for that device.
            return torch.full((), values, dtype=wanted, device=place)
        return array.to(place, wanted)

    def converted(self, array: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def is_dtype(value: Any) -> bool:
            return isinstance(value, (np.dtype, type)) or (
                isinstance(value, str) and bool(_DTYPE_NAME.match(value))
            )

        kwargs = {name: as_dtype(value) if is_dtype(value) else value for name, value in kwargs.items()}
        args = tuple([as_dtype(value) if is_dtype(value) else value for value in args])
        for value in (*args, *kwargs.values()):
            if isinstance(value, (torch.dtype, Tensor)):
                self.as_array(array[..., :0], getattr(value, "dtype", value))
        return array.to(*args, **kwargs)

    def is_readable(self, array: Tensor) -> bool:
        return is_readable(unwrapped(array))

    def to_host(self, array: Tensor) -> np.ndarray:
        return np.array(array.tolist(), np.float64)  # Unlike numpy(), this works inside torch.func.grad.

    def cast(self, array: Tensor, dtype: torch.dtype) -> Tensor:
        return array.to(dtype)

    def conj(self, array: Tensor) -> Tensor:
        return array.conj().clone() if array.is_complex() else array

    def filled(self, size: int, value: float, like: Tensor) -> Tensor:
        return torch.full((size,), value, dtype=like.dtype, device=like.device)

    @breaks_graph("A random map is drawn from a generator of its own. Make it outside the compiled function.")
    def normal(self, key: Any, size: int, dtype: Any, device: Any) -> Tensor:
        if isinstance(key, torch.Generator):
            generator, device = key, key.device if device is None else device
        else:
            seed = as_int_within("random_normal: key, if not a torch.Generator,", key, -(2**63), 2**64 - 1)
            generator = torch.Generator().manual_seed(seed)
        like = self.as_array(0.0, dtype, device)
        return torch.randn(size, generator=generator, dtype=like.dtype, device=generator.device).to(
            like.device
        )

    def copy(self, array: Tensor) -> Tensor:
        return array.clone()

    def split(self, array: Tensor, lengths: list[int]) -> Sequence[Tensor]:
        return array.split_with_sizes(lengths, -1)

    def move(self, plan: Plan | None, array: Tensor) -> Tensor:
        return _torch_network.move(plan, array)

    def multiply(self, products: str, left: Tensor, right: Tensor) -> Tensor:
        return _torch_network.multiply(products, left, right)

    def contract(self, network: Network, operands: list[Tensor]) -> Tensor:
        return _torch_network.contract(network, operands)

    def inner(self, left: Tensor, right: Tensor, weighting: Plan | None = None) -> Tensor:
        if left.dtype is not right.dtype:
            left, right = self.promoted(left, right)
        if weighting is None:
            return _torch_vectors.inner(left, right)
        return _torch_vectors.weighted_inner(weighting, left, right)

    def combination(self, left: Tensor, alpha: Any, right: Tensor, beta: Any) -> Tensor:
        return _torch_vectors.combination(left, alpha, right, beta)

    def unscaled_norm(self, array: Tensor, p: float) -> Tensor:
        if p != math.inf and _torch_vectors.is_summed_badly(array):
            return self.root_of_powers(array, p)
        return torch.linalg.vector_norm(array, p if array.shape[-1] else 1, -1)

    def norm_if_in_range(self, array: Tensor, p: float, weighting: Plan | None = None) -> Tensor | None:
        if not (type(array) in REAL_TYPES and array.is_cpu and array.ndim == 1 and is_unrecorded(())):
            return None
        if p == 2:  # Torch's dot is quicker than its norm, and by far for complex entries.
            squares = self.inner(array, array, weighting)
            norm = (squares.real if squares.is_complex() else squares).sqrt()
        else:
            norm = self.unscaled_norm(array, p)
        least, most = self.safe_range(norm, p)
        return norm if least <= norm.item() <= most else None

    def in_full_precision(
        self, function: Callable[..., tuple[Tensor, ...]], *arrays: Tensor
    ) -> tuple[Tensor, ...]:
        return WithoutAutocast.apply(function, *arrays) if would_narrow(arrays[0]) else function(*arrays)

    def factors(self, method: str, array: Tensor, shapes: Shapes) -> tuple[Tensor, ...]:
        if method in EIG_METHODS:
            return _torch_factorisations.eig_factors(self, method, array, shapes)
        return _torch_factorisations.factors(method, array, shapes)

    def solve(self, matrix: Tensor, right_side: Tensor) -> Tensor:
        # linalg.solve may take a batched right side for vectors, and it reads its status on the host.
        factors, pivots, _ = torch.linalg.lu_factor_ex(matrix)
        return torch.linalg.lu_solve(factors, pivots, right_side)

    def divide_by_upper(self, matrix: Tensor, upper: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(upper, matrix, upper=True, left=False)

    def matrix_exp(self, matrix: Tensor) -> Tensor:
        if matrix.shape[-1] == 1:
            return matrix.exp()
        return Exponential.apply(matrix) if self.may_differentiate(matrix) else exponential(matrix)

    def detach(self, array: Tensor) -> Tensor:
        return array.detach()

    def may_differentiate(self, array: Tensor) -> bool:
        return is_in_graph() or is_differentiated((array,))

    def refusing_derivative(self, matrix: Tensor, is_refused: Tensor, refusal: Refusal) -> Tensor:
        return RefusingDerivative.apply(matrix, is_refused, refusal)

    def correcting_gradient(
        self,
        correction: Callable[..., Any],
        coupling: Tensor,
        turn: Tensor,
        mixing: Tensor,
        *pairs: Tensor,
    ) -> tuple[Tensor, Tensor]:
        return correcting_gradient(correction, coupling, turn, mixing, *pairs)

    def sylvester(self, matrix: Tensor, right_side: Tensor, over_sums: Tensor) -> Tensor:
        return Sylvester.apply(matrix, right_side, over_sums)

    def implicit(
        self,
        tangents: Callable[..., tuple[Tensor, ...]],
        matrix: Tensor,
        constant: Tensor,
        *solutions: Tensor,
    ) -> tuple[Tensor, ...]:
        return Implicit.apply(tangents, matrix, constant, *solutions)

    def wants_mixing(self, array: Tensor) -> bool:
        return self.may_differentiate(array)

    def may_omit_mixing(self, values: Tensor) -> bool:
        return not is_in_graph() and self.is_readable(values)

    def factorise(
        self, rule: Factorisation, array: Tensor, shapes: Shapes, *known: Tensor
    ) -> tuple[Tensor, ...]:
        job = _torch_factorisations.Job(self, rule, shapes)
        return _torch_factorisations.Factorised.apply(job, array, *known)

    def value_and_grad(
        self, function: Callable[..., Any], argnums: Any, has_aux: bool, holomorphic: bool, allow_int: bool
    ) -> Callable[..., Any]:
        chosen = (argnums,) if isinstance(argnums, int) else argnums

        def differentiable(leaf: Any) -> Tensor:
            array = leaf if isinstance(leaf, Tensor) else torch.as_tensor(leaf)
            if holomorphic and not array.is_complex():
                raise TypeError(f"grad: holomorphic=True needs complex arguments, got {array.dtype}.")
            if not (array.is_floating_point() or array.is_complex() or allow_int):
                raise TypeError(f"grad: an argument is {array.dtype}. Convert it, or pass allow_int=True.")
            return array

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            given = tuple([tree_map(differentiable, args[number]) for number in chosen])

            def objective(points: Any) -> tuple[Tensor, Any]:
                arguments = list(args)
                for number, point, original in zip(chosen, points, given, strict=True):
                    arguments[number] = tree_map(lambda x, y: x if x.dtype == y.dtype else y, point, original)
                result = function(*arguments, **kwargs)
                value = result[0] if has_aux else result
                return value.real if holomorphic else value, result

            points = tree_map(lambda x: x if x.is_floating_point() or x.is_complex() else x.float(), given)
            grads, result = torch.func.grad(objective, has_aux=True)(points)
            return result, grads[0] if isinstance(argnums, int) else grads

        return evaluate

    def steepest_ascent(self, gradient: Tensor) -> Tensor:
        return gradient

    def map_containers(self, function: Callable[[Any], Any], tree: Any, kind: type) -> Any:
        return tree_map(
            lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf,
            tree,
            is_leaf=lambda x: isinstance(x, kind),
        )


TORCH = _Torch()
