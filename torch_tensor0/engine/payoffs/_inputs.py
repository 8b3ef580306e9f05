"""The inputs of an ending: what a payoff captured, and its numbers, laid out in ports."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, node
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.payoffs._recording import NUMBERS, Number
from torch_tensor0.engine.tracing._record import CAPTURED, GROUPS, Call, Record, leaves


class Piece(NamedTuple):
    """A captured tensor, or a run of numbers."""

    source: int  # Which tensor of its group it is, or where its numbers start.
    size: int  # For all members.
    pitches: tuple[int, ...]  # For each axis of the batch, as ``OnePath`` has them. 0 if it lacks that axis.


class Input(NamedTuple):
    group: int
    is_batched: bool
    pieces: list[Piece]

    def packed(self, sources: Sequence[Tensor] | Tensor, batch: torch.Size, device: torch.device) -> Tensor:
        """The tensor for its port, from the tensors of its group or from all numbers."""
        if isinstance(sources, Tensor):
            parts = [sources[piece.source : piece.source + piece.size] for piece in self.pieces]
        else:
            parts = [sources[piece.source] for piece in self.pieces]
        dtype = torch.float32 if all(part.dtype == torch.float32 for part in parts) else torch.float64
        parts = [x if (x.device, x.dtype) == (device, dtype) else x.to(device, dtype) for x in parts]
        if self.is_batched:
            parts = [_by_member(x, own.pitches, batch) for x, own in zip(parts, self.pieces, strict=True)]
        else:
            parts = [part if part.dim() == 1 else part.reshape(-1) for part in parts]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def _by_member(tensor: Tensor, pitches: Sequence[int], batch: torch.Size) -> Tensor:
    rows = tensor.reshape(1, -1)
    for pitch, length in zip(pitches, batch, strict=True):
        if pitch:
            rows = rows.reshape(len(rows), -1, length, pitch).transpose(1, 2).reshape(len(rows) * length, -1)
        else:
            rows = rows.repeat_interleave(length, 0)
    return rows


class Inputs:
    """The ports for what ``cut``, which is the record ``whole`` for one path and one member, reads.

    ``pitches`` has those of the storages for each axis of the batch.
    """

    def __init__(self, whole: Record, cut: Record, pitches: Sequence[dict[int, int]]) -> None:
        self.inputs: list[Input] = []
        self._widths: list[int] = []
        self._leaves: dict[Call | Number, Expr] = {}
        pieces, counts = {}, defaultdict[int, int](int)
        for call in whole.calls:
            if call.name == CAPTURED:
                group, first = call.args
                source = first if group == NUMBERS else counts[group]
                own = tuple(each.get(call.result.storage, 0) for each in pitches)
                pieces[call.args] = Piece(source, math.prod(call.result.shape), own)
                counts[group] += 1
        for call in cut.calls:
            if call.name == CAPTURED:
                self._add(call, call.args[0], pieces[call.args], math.prod(call.result.shape))
            for leaf in leaves(call.args):
                if isinstance(leaf, Number):
                    self._add(leaf, NUMBERS, Piece(leaf.place, 1, ()), 1)

    def _add(self, key: Call | Number, group: int, piece: Piece, width: int) -> None:
        kinds = [(each.group, each.is_batched) for each in self.inputs]
        kind = (group, any(piece.pitches))
        if kind not in kinds:
            kinds.append(kind)
            self.inputs.append(Input(*kind, []))
            self._widths.append(0)
        port = kinds.index(kind)
        self._leaves[key] = node("param", fields=(port, self._widths[port]), size=width)
        self._widths[port] += width
        self.inputs[port].pieces.append(piece)

    @property
    def ports(self) -> list[Port]:
        names = [(*GROUPS, "numbers")[each.group] + "_by_member" * each.is_batched for each in self.inputs]
        return [Port("param", f"f.{name}", width) for name, width in zip(names, self._widths, strict=True)]

    def read(self, key: Call | Number) -> Expr:
        """The entries of a number, or of the tensor that a call captures."""
        return self._leaves[key]
