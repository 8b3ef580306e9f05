"""The derivatives of a network, as networks. Each has a few steps for each of the original's.

They are those of a polynomial, so nothing here conjugates.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

from torch_tensor0.ops._library import native
from torch_tensor0.stride._layout import layout_from_descriptor
from torch_tensor0.stride._matmul import gradient_products
from torch_tensor0.stride._network import Add, Move, Network, Product, Step, values_read

Flags = tuple[bool, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_MOST_DERIVED = 16


class Derivative(NamedTuple):
    """A network over some of the given arrays: the original's operands, its results, and then the changes."""

    network: Network | None
    arguments: list[int]  # The places of its operands among the given arrays.
    outputs: list[int | None]  # Places among the given arrays followed by its results. None stands for zero.

    def of(self, given: Sequence[Any], run: Callable[[Network, list[Any]], Sequence[Any]]) -> list[Any]:
        found = [] if self.network is None else run(self.network, [given[place] for place in self.arguments])
        arrays = [*given, *found]
        return [None if place is None else arrays[place] for place in self.outputs]


def _kept_with_network(derive: _Function) -> _Function:
    @wraps(derive)
    def lookup(network: Network, *flags: Any) -> Any:
        key = derive, *flags
        if (found := network.derived.get(key)) is None:
            if len(network.derived) >= _MOST_DERIVED:
                network.derived.clear()
            found = network.derived[key] = derive(network, *flags)
        return found

    return cast(_Function, lookup)


def _renumbered(step: Step, numbers: Sequence[int] | dict[int, int]) -> Step:
    if isinstance(step, Move):
        return step._replace(source=numbers[step.source])
    return step._replace(left=numbers[step.left], right=numbers[step.right])


def _dependence(network: Network, is_varied: Flags) -> list[bool]:
    """For each value, whether it depends on an operand that is varied."""
    depends = list(is_varied)
    for step in network.steps:
        depends.append(any(depends[value] for value in values_read(step)))
    return depends


class _Builder:
    """Collects the steps of a derivative, after those of the original. The unneeded are dropped later."""

    def __init__(self, network: Network, change_sizes: Sequence[int], knows_results: bool) -> None:
        self.sizes = [*network.sizes, *network.result_sizes, *change_sizes]
        self.first_change = len(self.sizes) - len(change_sizes)
        self.steps: list[Step] = []
        self.primals = list(range(len(network.sizes)))  # The new number of each value of the original.
        known = {value: len(network.sizes) + place for place, value in enumerate(network.results)}
        for value, step in enumerate(network.steps, len(network.sizes)):
            is_known = knows_results and value in known
            self.primals.append(known[value] if is_known else self.append(_renumbered(step, self.primals)))

    def append(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.sizes) + len(self.steps) - 1

    def total(self, first: int | None, second: int | None) -> int | None:
        if first is None or second is None:
            return second if first is None else first
        return self.append(Add(first, second))

    def finished(self, outputs: Sequence[int | None]) -> Derivative:
        given = len(self.sizes)
        results = sorted({value for value in outputs if value is not None and value >= given})
        needed = set(results)
        for value in reversed(range(given, given + len(self.steps))):
            if value in needed:
                needed.update(values_read(self.steps[value - given]))
        numbers = {value: number for number, value in enumerate(sorted(needed))}
        arguments = [value for value in numbers if value < given]
        steps = [_renumbered(self.steps[value - given], numbers) for value in numbers if value >= given]
        network = Network([self.sizes[value] for value in arguments], steps, [numbers[v] for v in results])
        places: dict[int | None, int] = {value: place for place, value in enumerate(results, given)}
        return Derivative(network if steps else None, arguments, [places.get(v, v) for v in outputs])


@_kept_with_network
def with_factors(network: Network, is_varied: Flags) -> Network:
    """``network`` with more results before its own: the factors that its derivatives would compute again."""
    depends, factors = _dependence(network, is_varied), set[int]()
    for step in network.steps:
        if isinstance(step, Product):
            factors.update(value for value, other in (step[:2], step[1::-1]) if depends[other])
    added = sorted(value for value in factors - set(network.results) if value >= len(network.sizes))
    return Network(network.sizes, network.steps, [*added, *network.results])


@_kept_with_network
def pushed_forward(network: Network, is_varied: Flags, knows_results: bool, count: int) -> Derivative:
    """The tangents of the last ``count`` results. The changes are the tangents of the operands."""
    builder = _Builder(network, network.sizes, knows_results)
    tangents = [builder.first_change + place if flag else None for place, flag in enumerate(is_varied)]
    for step in network.steps:
        if isinstance(step, Move):
            change = tangents[step.source]
            tangents.append(None if change is None else builder.append(step._replace(source=change)))
            continue
        left, right = tangents[step.left], tangents[step.right]
        if isinstance(step, Product):
            if left is not None:
                left = builder.append(Product(left, builder.primals[step.right], step.products))
            if right is not None:
                right = builder.append(Product(builder.primals[step.left], right, step.products))
        tangents.append(builder.total(left, right))
    return builder.finished([tangents[value] for value in network.results[-count:]])


def _transposed(step: Move, source: int) -> Move:
    text = native.transposed_layout(step.layout.descriptor)
    is_copy = step.coefficients is None and not native.layout_objection(text, "copy")
    return Move(source, layout_from_descriptor(text), step.coefficients, is_copy)


@_kept_with_network
def pulled_back(network: Network, is_varied: Flags, has_cotangent: Flags, knows_results: bool) -> Derivative:
    """The cotangent of each operand that is varied. The changes are the cotangents of the results."""
    builder, depends = _Builder(network, network.result_sizes, knows_results), _dependence(network, is_varied)
    cotangents: list[int | None] = [None] * len(depends)
    for place, value in enumerate(network.results):
        if has_cotangent[place] and depends[value]:
            cotangents[value] = builder.first_change + place
    for value in reversed(range(len(network.sizes), len(depends))):
        step, cotangent = network.steps[value - len(network.sizes)], cotangents[value]
        for side, source in enumerate(values_read(step)):
            if cotangent is None or not depends[source]:
                continue
            share = cotangent
            if isinstance(step, Move):
                share = builder.append(_transposed(step, cotangent))
            elif isinstance(step, Product):
                products, comes_first = gradient_products(step.products, side == 0)
                other = builder.primals[step.left if side else step.right]
                factors = (cotangent, other) if comes_first else (other, cotangent)
                share = builder.append(Product(*factors, products))
            cotangents[source] = builder.total(cotangents[source], share)
    return builder.finished(cotangents[: len(network.sizes)])
