"""The record of a payoff on one path, as a graph that says where each entry comes from.

All entries of all nodes are numbered, and a tensor is an array of such numbers, its *cells*. So views and
other moves leave no node. The *date* of an entry is the last grid point that it depends on.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_tensor0.engine.ir._arrays import constants
from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.payoffs._recording import Number
from torch_tensor0.engine.payoffs._running import SCANS
from torch_tensor0.engine.tracing._arrays import Array, entrywise
from torch_tensor0.engine.tracing._axis_labels import arguments_of
from torch_tensor0.engine.tracing._elementwise import ELEMENTWISE
from torch_tensor0.engine.tracing._indexing import MOVING, SEARCHES, is_masked_fill, moved
from torch_tensor0.engine.tracing._record import (
    ARGUMENT,
    CAPTURED,
    LITERAL,
    Call,
    Place,
    Untraceable,
    leaves,
    mapped,
)
from torch_tensor0.engine.tracing._recording import MOST_ENTRIES
from torch_tensor0.engine.tracing._reductions import ALONG_AXES, PRODUCTS
from torch_tensor0.engine.tracing._rules import COPYING, ENTRYWISE, real_result
from torch_tensor0.engine.tracing._storages import Storages

TIMELESS = -1  # The date of an entry that is the same on all paths.
# A matrix product over more dates than this takes them in as they come. Fewer are kept.
_MOST_MULTIPLIED_DATES = 8
# Torch multiplies many paths by larger matrices faster than a kernel does.
_MOST_WEIGHTS = 1 << 13
_MOST_WEIGHTS_BY_DATE = 1 << 11  # A kernel reads these one by one.
_MOST_CELLS = 1 << 24
_LOOKUPS = (*SEARCHES, "index")
# The arguments that the rules for axes take, but for the tensor and the axes.
_OPTIONS = ("correction", "descending", "half_to_float", "k", "largest", "ord")


@dataclass(eq=False)
class Node:
    name: str
    shape: tuple[int, ...]
    first: int = field(init=False)  # The cell of its first entry.
    depth: int = field(init=False)  # The nodes in the longest chain that leads to it.
    is_series: bool = field(init=False)  # Its entries have several dates.


@dataclass(eq=False)
class Given(Node):
    """A node that depends on no path: numbers, or entries of an input."""

    value: Expr


@dataclass(eq=False)
class Output(Node):
    """An output of the model, as rows by columns."""

    number: int


@dataclass(eq=False)
class Entrywise(Node):
    """Each entry follows from the same entry of the ``operands``, which have the node's shape."""

    operands: list[np.ndarray]
    rule: Callable[..., Array]  # It takes the operands, and then the tables.
    tables: Sequence[np.ndarray] = ()  # Timeless vectors, of which each entry may read all.


@dataclass(eq=False)
class Along(Node):
    """Each row follows from the same row of ``terms``. Such a row is a *lane*."""

    terms: np.ndarray
    options: dict[str, Any]

    def rule(self, lanes: Array) -> Array:
        return ALONG_AXES[self.name](lanes, dim=1, **self.options).moved(np.reshape, (lanes.shape[0], -1))


@dataclass(eq=False)
class Product(Node):
    """Entry (b, i, j) is the dot product of ``left[b, i]`` and ``right[b, j]``."""

    left: np.ndarray
    right: np.ndarray


class Choice(NamedTuple):
    """For each row, the one of ``values`` at the place where ``keys`` has its ``argmax`` or ``argmin``."""

    name: str
    keys: np.ndarray
    values: np.ndarray


@dataclass(eq=False)
class Whole(Node):
    """Any entry may depend on all of the ``operands``."""

    operands: list[np.ndarray]
    rule: Callable[..., Array]
    choice: Choice | None = None  # Another way to the same entries.


class Graph:
    """The nodes of some calls, for paths with these ``columns``. ``read`` gives the leaf for an input."""

    def __init__(
        self, calls: Sequence[Call], columns: Sequence[int], read: Callable[[Call | Number], Expr]
    ) -> None:
        self.nodes: list[Node] = []
        self.owners = np.zeros(0, dtype=np.int32)  # For each cell, the number of its node.
        self.dates = np.zeros(0, dtype=np.int32)  # For each cell.
        self._count = 0
        self._weights: dict[int, int] = {}  # The sizes of the matrices that multiply paths, by first cell.
        self._columns = np.asarray(columns)
        self._read = read
        self._storages = Storages()
        self._zero = self._given(lift(0.0), ())
        for call in calls:
            self._storages.write(call.result, self._result(call))

    def cells_of(self, value: Place | Number) -> np.ndarray:
        return (
            self._storages.read(value)[0] if isinstance(value, Place) else self._given(self._read(value), ())
        )

    def _added(self, new: Node, dates: Any, operands: Sequence[np.ndarray] = ()) -> np.ndarray:
        """The cells of the node ``new``."""
        new.first, end = self._count, self._count + math.prod(new.shape)
        if end > _MOST_CELLS:
            raise Untraceable(f"It computes over {_MOST_CELLS} values on a path, too many to trace.")
        if end > len(self.dates):
            self.dates, self.owners = (np.resize(each, 2 * end) for each in (self.dates, self.owners))
        own = self.dates[new.first : end]
        own[:] = np.broadcast_to(dates, new.shape).ravel()
        self.owners[new.first : end] = len(self.nodes)
        sources = {number for cells in operands for number in np.unique(self.owners[cells]).tolist()}
        new.depth = 1 + max([self.nodes[number].depth for number in sources], default=0)
        new.is_series = bool(((own != own.max()) & (own != TIMELESS)).any())
        self.nodes.append(new)
        self._count = end
        return np.arange(new.first, end).reshape(new.shape)

    def _given(self, value: Expr, shape: tuple[int, ...]) -> np.ndarray:
        cells = self._added(Given("", (value.size,), value), TIMELESS)
        return cells.reshape(shape) if value.size > 1 else np.broadcast_to(cells[0], shape)

    def _result(self, call: Call) -> np.ndarray:
        name, shape = call.name, call.result.shape
        if name == ARGUMENT:
            rows = math.prod(shape[:-1])
            return self._added(Output(name, (rows, shape[-1]), call.args[0]), self._columns)
        if name == CAPTURED:
            return self._given(self._read(call), shape)
        args = mapped((Place, Number), self.cells_of, call.args)
        if name == LITERAL:
            return args[0] if isinstance(call.args[0], Number) else self._given(constants(args), shape)
        operands = [leaf for leaf in leaves(args) if isinstance(leaf, np.ndarray)]
        if name in MOVING and (cells := self._moved(call, args)) is not None:
            return cells

        def rule(*arrays: Array) -> Array:
            remaining = iter(arrays)
            return real_result(call, mapped(np.ndarray, lambda _: next(remaining), args))

        if name in COPYING and _keeps_values(call):
            return np.broadcast_to(args[COPYING[name]], shape)
        if any((self.dates[cells] != TIMELESS).any() for cells in operands):
            if name in COPYING:  # What is overwritten plays no part.
                return self._entrywise(name, lambda x: rule(*[x] * len(operands)), operands[-1], shape=shape)
            if name in ENTRYWISE:
                return self._entrywise(name, rule, *operands)
            if name in PRODUCTS:
                return self._product(call, args)
            if name in ALONG_AXES and name != "native_layer_norm" and args[0].size:
                return self._reduced(call, args[0])
            if name == "index_put" and is_masked_fill(call):
                return self._filled_where(*args[:3])
            if name in _LOOKUPS and (cells := self._looked_up(name, rule, operands)) is not None:
                return cells
        last = max([self.dates[cells].max(initial=TIMELESS) for cells in operands], default=TIMELESS)
        choice = self._choice(*args[:3]) if name == "gather" else None
        return self._added(Whole(name, shape, operands, rule, choice), last, operands)

    def _choice(self, x: np.ndarray, dim: int, index: np.ndarray) -> Choice | None:
        """A gather as a choice, if its index is the place of an extreme."""
        owner, *others = [self.nodes[number] for number in np.unique(self.owners[index])]
        if others or not isinstance(owner, Along) or owner.name not in ("argmax", "argmin"):
            return None
        keys, values = owner.terms[index.ravel() - owner.first], np.moveaxis(x, dim, -1)
        if index.shape[dim] > 1 or values.shape != (*np.delete(index.shape, dim), keys.shape[1]):
            return None
        return Choice(owner.name, keys, values.reshape(keys.shape))

    def _moved(self, call: Call, args: Sequence[Any]) -> np.ndarray | None:
        """The cells that an operator moves, or None if it takes an index that is not known now."""
        everything = node("range", size=self._count)
        given = []
        for position, arg in enumerate(args):
            if position in MOVING[call.name]:
                given.append(mapped(np.ndarray, lambda cells: Array(everything, cells), arg))
                continue
            if not all(self._is_known(leaf) for leaf in leaves(arg) if isinstance(leaf, np.ndarray)):
                return None
            given.append(mapped(np.ndarray, self._known, arg))
        cells = moved(call, given).index - 1  # It has put a zero first.
        return np.where(cells < 0, self._zero, cells)

    def _is_known(self, cells: np.ndarray) -> bool:
        owners = [self.nodes[number] for number in np.unique(self.owners[cells])]
        return all(isinstance(own, Given) and own.value.op in ("constant", "constants") for own in owners)

    def _known(self, cells: np.ndarray) -> Array:
        owners: list[Any] = [self.nodes[number] for number in self.owners[cells].flat]
        numbers = [
            own.value.fields[cell - own.first if own.value.op == "constants" else 0]
            for own, cell in zip(owners, cells.flat, strict=True)
        ]
        return Array.of(constants(numbers) if numbers else 0.0, cells.shape)

    def _filled_where(self, x: np.ndarray, indices: Sequence[Any], value: np.ndarray) -> np.ndarray:
        mask = indices[-1]
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim - len(indices) + 1))
        return self._applied("index_put", ELEMENTWISE["where"], mask, value.reshape(()), x)

    def _looked_up(
        self, name: str, rule: Callable[..., Array], operands: list[np.ndarray]
    ) -> np.ndarray | None:
        """The result of a search or a read in a vector that all paths share, or None for any other."""
        order = -1 if name == "bucketize" else 1
        table, keys = operands[::order][0], operands[::order][-1]
        if len(operands) != 2 or table.ndim != 1 or (self.dates[table] != TIMELESS).any():
            return None
        new = Entrywise(name, keys.shape, [keys], lambda keys, table: rule(*(table, keys)[::order]), [table])
        return self._added(new, self.dates[keys], operands)

    def _entrywise(
        self, name: str, rule: Callable[..., Array], *operands: np.ndarray, shape: tuple[int, ...] = ()
    ) -> np.ndarray:
        shape = np.broadcast_shapes(shape, *[cells.shape for cells in operands])
        dates = np.maximum.reduce([np.broadcast_to(self.dates[cells], shape) for cells in operands])
        spread = [np.broadcast_to(cells, shape) for cells in operands]
        return self._added(Entrywise(name, shape, spread, rule), dates, operands)

    def _applied(self, name: str, function: Callable[..., Expr], *operands: np.ndarray) -> np.ndarray:
        return self._entrywise(name, lambda *arrays: entrywise(function, *arrays), *operands)

    def _reduced(self, call: Call, x: np.ndarray) -> np.ndarray:
        """The result of an operator along some axes of ``x``."""
        name, given = call.name, arguments_of(call)
        dim = given.get("dim")
        axes = sorted(axis % x.ndim for axis in ([dim] if isinstance(dim, int) else dim or range(x.ndim)))
        others = [length for axis, length in enumerate(x.shape) if axis not in axes]
        count = math.prod(others)
        terms = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(count, -1)
        options = {key: given[key] for key in _OPTIONS if key in given}
        if name in ("any", "all", "count_nonzero") and call.args[0].dtype != torch.bool:
            terms = self._applied(name, lambda term: term != 0, terms)
        if name == "count_nonzero":
            return self._along("sum", terms)
        if name == "mean":
            return self._applied(name, lambda total: total / terms.shape[1], self._along("sum", terms))
        if name == "std":
            return self._applied(name, Expr.sqrt, self._along("var", terms, 1, options))
        if name == "linalg_vector_norm" and options["ord"] == 2:
            squares = self._applied(name, lambda term: term * term, terms)
            return self._applied(name, Expr.sqrt, self._along("sum", squares))
        length = math.prod(call.result.shape) // count
        cells = self._scanned(name, terms) if name in SCANS else self._along(name, terms, length, options)
        return np.moveaxis(cells.reshape(*others, length), -1, axes[0]) if length > 1 else cells

    def _along(self, name: str, terms: np.ndarray, length: int = 1, options: Any = None) -> np.ndarray:
        dates = self.dates[terms]
        dates = np.maximum.accumulate(dates, 1) if name in SCANS else dates.max(1, keepdims=True)
        return self._added(Along(name, (len(terms), length), terms, options or {}), dates, [terms])

    def _scanned(self, name: str, terms: np.ndarray) -> np.ndarray:
        """A scan. One along time takes a term at each date, so terms before its first date go apart."""
        dates = self.dates[terms]
        head = int((dates == TIMELESS).all(0).argmin())
        if not head or dates[:, head].max() == dates.max():
            return self._along(name, terms, terms.shape[1])
        first = self._along(name, terms[:, :head], head)
        rest = self._along(name, terms[:, head:], terms.shape[1] - head)
        return np.concatenate([first, self._applied(name, SCANS[name].combine, first[:, -1:], rest)], 1)

    def _product(self, call: Call, args: Sequence[Any]) -> np.ndarray:
        *bias, left, right = [arg for arg in args if isinstance(arg, np.ndarray)]
        right = right[:, None] if right.ndim == 1 else right
        left, right = (np.expand_dims(x, tuple(range(3 - x.ndim))) for x in (left, right.swapaxes(-1, -2)))
        for factor in (left, right):
            if (self.dates[factor] == TIMELESS).all() and factor.shape[1] > 1:
                self._weights[int(factor.min())] = factor.size
        if (weights := sum(self._weights.values())) > _MOST_WEIGHTS:
            raise Untraceable(f"It calls {call.name} with {weights} weights in all, which torch does faster.")
        cells = self._multiplied(call.name, left, right).reshape(call.result.shape)
        if not bias:
            return cells
        given = arguments_of(call)
        alpha, beta = given["alpha"], given["beta"]
        return self._applied(call.name, lambda a, b: alpha * a + (beta * b if beta else 0.0), cells, bias[0])

    def _multiplied(self, name: str, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        shape = (*left.shape[:2], right.shape[1])
        if not left.size:
            return np.broadcast_to(self._zero, shape)
        spans = [np.count_nonzero(np.diff(np.sort(self.dates[x])), axis=-1).max() + 1 for x in (left, right)]
        if max(spans) <= _MOST_MULTIPLIED_DATES:
            dates = np.maximum(self.dates[left].max(2)[:, :, None], self.dates[right].max(2)[:, None])
            return self._added(Product(name, shape, left, right), dates, [left, right])
        matrices = [x for x in (left, right) if x.shape[1] > 1 and (self.dates[x] == TIMELESS).all()]
        if (weights := sum(x.size for x in matrices)) > _MOST_WEIGHTS_BY_DATE:
            raise Untraceable(f"It calls {name} along time with {weights} weights, which torch does faster.")
        if math.prod(shape) * left.shape[2] > MOST_ENTRIES:
            raise Untraceable(
                f"It calls {name} along time for {math.prod(shape)} results, too many to trace."
            )
        terms = self._applied(name, operator.mul, left[:, :, None], right[:, None])
        return self._along("sum", terms.reshape(math.prod(shape), -1))


def _keeps_values(call: Call) -> bool:
    """Whether a copy has the values of its source, as a program holds them."""
    source, dtype = call.args[COPYING[call.name]], call.result.dtype
    return isinstance(source, Place) and (dtype.is_floating_point or source.dtype in (dtype, torch.bool))
