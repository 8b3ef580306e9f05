"""The fake, vmap and derivative rules of ``torch.ops.tensor0.paths``.

Derivatives of every order are calls of the same operator. With J the Jacobian of a program P, the adjoint
of P gives J^T y. That is linear in y, and <c, J^T y> = <J c, y>, so its derivatives are a run of the
tangent of P and a run of that tangent's adjoint.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.autodiff._adjoint import Origin, adjoint, origin_of
from torch_tensor0.engine.autodiff._tangent import tangent
from torch_tensor0.engine.ir._program import parse
from torch_tensor0.engine.operators._batches import batch_size, merge_mapped
from torch_tensor0.engine.operators._jumps import Arguments, with_jumps
from torch_tensor0.ops._fakes import register_fake_on_one_device
from torch_tensor0.ops._graphs import is_awaited
from torch_tensor0.ops._library import LIBRARY
from torch_tensor0.ops._rules import Derivatives, register_derivatives, sum_of_tangents

paths = torch.ops.tensor0.paths.default
# The place of ``replicates`` among the arguments after the inputs. The dispatcher drops it if it is None.
_REPLICATES = 6


def _ranks(text: str, inputs: Sequence[Tensor], replicates: int | None) -> list[int]:
    """The numbers of axes of the key and of each input, without a batch axis."""
    ports = parse(text).inputs
    if len(ports) != len(inputs):
        raise ValueError(f"paths: the program takes {len(ports)} inputs, got {len(inputs)}.")
    return [1, *(port.rank + (replicates is not None and not port.is_per_path) for port in ports)]


def _fake(
    text: str,
    key: Tensor,
    inputs: list[Tensor],
    m: int,
    first_path: int,
    n: int,
    at: list[int] | None,
    dtype: torch.dtype,
    budget: int,
    replicates: int | None = None,
) -> list[Tensor]:
    members = batch_size((key, *inputs), _ranks(text, inputs, replicates))
    outputs = []
    for port in parse(text).outputs:
        shape = [] if members is None else [members]
        shape += [m] if port.is_per_path else [] if replicates is None else [replicates]
        shape += [port.width] * (port.width > 0)
        if port.kind not in ("param", "payoff"):
            shape.append(n - 1 if port.kind != "path" else n if at is None else len(at))
        outputs.append(key.new_empty(shape, dtype=torch.float64 if port.kind == "param" else dtype))
    return outputs


register_fake_on_one_device(paths, _fake)


@torch.library.register_vmap("tensor0::paths", lib=LIBRARY)  # type: ignore[untyped-decorator]
def _vmap(
    info: Any, in_dims: Any, text: str, key: Tensor, inputs: list[Tensor], *rest: Any
) -> tuple[list[Tensor], list[int]]:
    dims = (in_dims[1], *in_dims[2])
    ranks = _ranks(text, inputs, rest[_REPLICATES] if len(rest) > _REPLICATES else None)
    (key, *inputs), split = merge_mapped(info.batch_size, (key, *inputs), dims, ranks)
    outputs = [split(output) for output in paths(text, key, inputs, *rest)]
    return outputs, [0] * len(outputs)


def _present(tensors: Sequence[Tensor | None]) -> tuple[tuple[int, ...], list[Tensor]]:
    found = {index: tensor for index, tensor in enumerate(tensors) if tensor is not None}
    return tuple(found), list(found.values())


class _Call:
    """A saved call, ready to run programs derived from its own on the same noise."""

    def __init__(self, ctx: Any) -> None:
        self.text, self.rest = ctx.text, ctx.rest
        self.key, *self.inputs = ctx.saved_tensors

    def run(self, text: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        return list(paths(text, self.key, inputs, *self.rest))

    def pull_back(
        self, text: str, inputs: list[Tensor], wrt: tuple[int, ...], grads: Sequence[Tensor | None]
    ) -> dict[int, Tensor]:
        used, cotangents = _present(grads)
        if not wrt:
            return {}
        text, inputs = self.with_jumps(text, inputs, wrt, used)
        return dict(zip(wrt, self.run(adjoint(text, wrt, used), inputs + cotangents), strict=True))

    def with_jumps(
        self, text: str, inputs: list[Tensor], wrt: tuple[int, ...], outputs: tuple[int, ...]
    ) -> tuple[str, list[Tensor]]:
        return with_jumps(text, self.key, inputs, Arguments(*self.rest), wrt, outputs)

    def split(self, origin: Origin) -> tuple[list[Tensor], list[Tensor]]:
        count = len(parse(origin.program).inputs)
        return self.inputs[:count], self.inputs[count:]

    def pull_back_adjoint(
        self, origin: Origin, wrt: tuple[int, ...], grads: Sequence[Tensor | None]
    ) -> dict[int, Tensor]:
        primals, cotangents = self.split(origin)
        positions, directions = _present(grads)
        text = tangent(origin.program, tuple(origin.wrt[position] for position in positions))
        found = self.pull_back(
            text, primals + directions, tuple(i for i in wrt if i < len(primals)), cotangents
        )
        if wrt[-1] >= len(primals):
            found |= dict(enumerate(self.run(text, primals + directions), start=len(primals)))
        return found

    def push_forward_adjoint(self, origin: Origin, tangents: Sequence[Tensor | None]) -> list[Tensor]:
        primals, cotangents = self.split(origin)
        terms = []
        wrt, directions = _present(tangents[: len(primals)])
        if wrt:
            terms.append(
                list(
                    self.pull_back(
                        tangent(origin.program, wrt), primals + directions, origin.wrt, cotangents
                    ).values()
                )
            )
        moves = tangents[len(primals) :]
        if any(move is not None for move in moves):
            filled = [
                torch.zeros_like(y) if move is None else move
                for y, move in zip(cotangents, moves, strict=True)
            ]
            terms.append(self.run(self.text, primals + filled))
        return [sum_of_tangents(*parts) for parts in zip(*terms, strict=True)]


@register_derivatives
class _Paths(Derivatives):
    operator = paths
    LEADING = 3  # The key set, the arguments that are not tensors, and the key.

    @staticmethod
    def flatten(*args: Any) -> Sequence[Any]:
        text, key, inputs, *rest = args
        return ((text, rest), key, *inputs)

    @staticmethod
    def unflatten(*flat: Any) -> Sequence[Any]:
        (text, rest), key, *inputs = flat
        return (text, key, inputs, *rest)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, (ctx.text, ctx.rest), *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call = _Call(ctx)
        wrt = tuple(index for index, needed in enumerate(ctx.needs_input_grad[_Paths.LEADING :]) if needed)
        origin = origin_of(call.text)
        if origin is not None:
            # A derivative in the cotangents alone is a first one, which a model without second ones has too.
            _, *edges = ctx.next_functions  # The key comes first.
            wrt = tuple(index for index in wrt if is_awaited(edges[index][0]))
        if not wrt or all(grad is None for grad in grads):
            found = {}
        elif origin is None:
            found = call.pull_back(call.text, call.inputs, wrt, grads)
        else:
            found = call.pull_back_adjoint(origin, wrt, grads)
        gradients: list[Tensor | None] = [None] * len(call.inputs)
        for index in wrt if found else ():
            # Each batch member has a gradient of its own, even for an input that they share.
            shared = found[index].dim() > call.inputs[index].dim()
            gradients[index] = found[index].sum(0) if shared else found[index]
        return (*[None] * _Paths.LEADING, *gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        call, tangents = _Call(ctx), tangents[_Paths.LEADING :]
        origin = origin_of(call.text)
        if origin is not None:
            return tuple(call.push_forward_adjoint(origin, tangents))
        wrt, directions = _present(tangents)
        text, inputs = call.with_jumps(
            call.text, call.inputs, wrt, tuple(range(len(parse(call.text).outputs)))
        )
        return tuple(call.run(tangent(text, wrt), inputs + directions))
