"""A function of torch tensors as one JAX primitive, whose derivatives and batching are those of torch.func.

Each function comes with a trial: a small call on the CPU, which runs while JAX traces. So a derivative that
torch refuses is refused then, as an ordinary error, and not later from inside XLA.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax.interpreters import ad, batching, mlir
from torch import Tensor

from torch_tensor0.jax._callback import TorchCode, run_in_torch
from torch_tensor0.jax._primitives import as_cotangent_of, bind, is_zero, new_primitive, retyped

Places = tuple[int, ...]
CPU = torch.device("cpu")


class Trial(NamedTuple):
    code: TorchCode
    inputs: list[Tensor]
    outputs: Sequence[Tensor]


def tried(code: TorchCode, inputs: list[Tensor]) -> Trial:
    return Trial(code, inputs, code(CPU, *inputs))


def _partial(
    code: TorchCode, device: torch.device, point: Sequence[Tensor], wrt: Places, used: Places
) -> Callable[..., Any]:
    def function(*moving: Tensor) -> tuple[Tensor, ...]:
        replaced = dict(zip(wrt, moving, strict=True))
        outputs = code(device, *[replaced.get(place, tensor) for place, tensor in enumerate(point)])
        return tuple(outputs[place] for place in used)

    return function


def _tangent(code: TorchCode, wrt: Places, used: Places) -> TorchCode:
    def run(device: torch.device, *tensors: Tensor) -> Sequence[Tensor]:
        point, directions = tensors[: -len(wrt)], tensors[-len(wrt) :]
        function = _partial(code, device, point, wrt, used)
        return torch.func.jvp(function, tuple(point[i] for i in wrt), directions)[1]

    return run


def _adjoint(code: TorchCode, wrt: Places, used: Places) -> TorchCode:
    def run(device: torch.device, *tensors: Tensor) -> Sequence[Tensor]:
        point, cotangents = tensors[: -len(used)], tensors[-len(used) :]
        # The buffers are XLA's only during this call, and the offered ones belong to this thread.
        with torch.autograd.set_multithreading_enabled(False):
            pull_back = torch.func.vjp(_partial(code, device, point, wrt, used), *[point[i] for i in wrt])[1]
            # Torch's pullback is the conjugate transpose, and JAX's the bare transpose.
            return [grad.conj().resolve_conj() for grad in pull_back(tuple(y.conj() for y in cotangents))]

    return run


def _mapped(code: TorchCode, dims: Sequence[int | None], in_turn: bool) -> TorchCode:
    def run(device: torch.device, *tensors: Tensor) -> Sequence[Tensor]:
        if not in_turn:
            return torch.vmap(lambda *member: tuple(code(device, *member)), tuple(dims))(*tensors)
        pairs = list(zip(tensors, dims, strict=True))
        count = next(tensor.shape[dim] for tensor, dim in pairs if dim is not None)
        members = [
            code(device, *[x if dim is None else x.select(dim, i) for x, dim in pairs]) for i in range(count)
        ]
        return [torch.stack(outputs) for outputs in zip(*members, strict=True)]

    return run


class TorchFunction:
    """``code`` as a function of JAX's arrays, whose results have the shapes and dtypes ``outputs``."""

    def __init__(self, name: str, code: TorchCode, outputs: Sequence[Any], trial: Trial) -> None:
        self.name = name
        self.code = code
        self.trial = trial
        self.outputs = [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs]
        self.floating = tuple(
            i for i, output in enumerate(outputs) if jnp.issubdtype(output.dtype, jnp.inexact)
        )
        self.tangent_of: tuple[TorchFunction, Places] | None = None
        # A way to the results and the change of the first from one call. It takes the places of the arrays
        # that change, all the arrays, and their changes.
        self.with_first_change: Callable[..., tuple[list[jax.Array], jax.Array]] | None = None
        # JAX finds compiled code by the identity of a function, so each derived one is made once.
        self.derived: dict[Any, TorchFunction] = {}

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        return bind(_call_p, *arrays, function=self)

    def __repr__(self) -> str:
        return self.name

    def tangent(self, wrt: Places) -> "TorchFunction":
        """The function from the arrays and the changes of those in ``wrt``, to those of floating results."""
        if (key := ("tangent", wrt)) not in self.derived:
            small, inputs, _ = self.trial
            trial = tried(
                _tangent(small, wrt, self.floating), inputs + [torch.zeros_like(inputs[i]) for i in wrt]
            )
            outputs = [self.outputs[place] for place in self.floating]
            function = TorchFunction(f"jvp({self})", _tangent(self.code, wrt, self.floating), outputs, trial)
            function.tangent_of = self, wrt
            self.derived[key] = function
        return self.derived[key]

    def adjoint(self, wrt: Places, used: Places, outputs: Sequence[Any]) -> Callable[..., list[jax.Array]]:
        """The function from the arrays and the cotangents of the results ``used``, to those of ``wrt``."""
        if (key := ("adjoint", wrt, used)) not in self.derived:
            small, inputs, results = self.trial
            trial = tried(_adjoint(small, wrt, used), inputs + [torch.zeros_like(results[i]) for i in used])
            self.derived[key] = TorchFunction(f"vjp({self})", _adjoint(self.code, wrt, used), outputs, trial)
        return self.derived[key]

    def mapped(self, dims: tuple[int | None, ...], members: int) -> "TorchFunction":
        if (key := ("mapped", dims, members)) not in self.derived:
            small, inputs, _ = self.trial
            pairs = [
                x if dim is None else torch.stack([x, x], dim) for x, dim in zip(inputs, dims, strict=True)
            ]
            in_turn = False
            try:
                trial = tried(_mapped(small, dims, in_turn), pairs)
            except (RuntimeError, ValueError):
                in_turn = True  # It reads values on the host. Members in turn give the same results.
                trial = tried(_mapped(small, dims, in_turn), pairs)
            outputs = [
                jax.ShapeDtypeStruct((members, *output.shape), output.dtype) for output in self.outputs
            ]
            function = TorchFunction(f"vmap({self})", _mapped(self.code, dims, in_turn), outputs, trial)
            if self.with_first_change:
                function.with_first_change = partial(_mapped_first_change, self.with_first_change, dims)
            self.derived[key] = function
        return self.derived[key]


def _mapped_first_change(
    of_member: Callable[..., Any], dims: tuple[int | None, ...], wrt: Places, arrays: Any, changes: Any
) -> Any:
    axes = (list(dims), [dims[place] for place in wrt])
    return jax.vmap(partial(of_member, wrt), axes)(list(arrays), list(changes))


def _types(*avals: Any, function: TorchFunction) -> list[Any]:
    like = avals[0] if avals else jax.typeof(0.0)
    return [retyped(like, output.shape, dtype=output.dtype, weak_type=False) for output in function.outputs]


def _lowered(*arrays: jax.Array, function: TorchFunction) -> list[jax.Array]:
    if not any(output.size for output in function.outputs):
        return [jnp.zeros(output.shape, output.dtype) for output in function.outputs]
    return run_in_torch(function.code, function.outputs, *arrays)


def _jvp(primals: Any, tangents: Any, *, function: TorchFunction) -> tuple[list[jax.Array], list[Any]]:
    wrt = tuple(i for i, tangent in enumerate(tangents) if not is_zero(tangent))
    directions = [tangents[i] for i in wrt]
    # A change that nothing uses is never computed in reverse mode, or under jit.
    changes = dict(zip(function.floating, function.tangent(wrt)(*primals, *directions), strict=True))
    if function.with_first_change:
        results, changes[0] = function.with_first_change(wrt, primals, directions)
    else:
        results = function(*primals)
    return results, [
        changes.get(i, ad.Zero(jax.typeof(result).to_tangent_aval())) for i, result in enumerate(results)
    ]


def _transpose(cotangents: Any, *arrays: Any, function: TorchFunction) -> list[jax.Array | None]:
    linear = [place for place, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    used = [place for place, cotangent in enumerate(cotangents) if not is_zero(cotangent)]
    if not used:
        return [None] * len(arrays)
    if function.tangent_of:
        base, moving = function.tangent_of
        point = list(arrays[: -len(moving)])
        wrt = [moving[place - len(point)] for place in linear]
        results = [base.floating[place] for place in used]
    else:  # It is linear, so its derivative at zero is itself.
        base, wrt, results = function, linear, used
        point = [ad.zeros_like_aval(x.aval) if place in linear else x for place, x in enumerate(arrays)]
    avals = [arrays[place].aval for place in linear]
    found = base.adjoint(tuple(wrt), tuple(results), avals)(*point, *[cotangents[place] for place in used])
    by_place = dict(zip(linear, map(as_cotangent_of, found, avals), strict=True))
    return [by_place.get(place) for place in range(len(arrays))]


def _batched(arrays: Any, dims: Any, *, function: TorchFunction) -> tuple[list[jax.Array], list[int]]:
    members = next(array.shape[dim] for array, dim in zip(arrays, dims, strict=True) if dim is not None)
    return function.mapped(tuple(dims), members)(*arrays), [0] * len(function.outputs)


_call_p = new_primitive("call", _types)
_call_p.multiple_results = True
mlir.register_lowering(_call_p, mlir.lower_fun(_lowered, multiple_results=True))
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
batching.primitive_batchers[_call_p] = _batched
