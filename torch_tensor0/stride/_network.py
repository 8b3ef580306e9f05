"""A network of moves and block products, and its text. docs/operators.md describes both."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from torch_tensor0.ops._caches import cached
from torch_tensor0.ops._library import native
from torch_tensor0.stride._layout import Layout, layout_from_descriptor

_BY_ALIAS: "WeakValueDictionary[str, Network]" = WeakValueDictionary()


def are_complex(coefficients: np.ndarray | None) -> bool:
    return coefficients is not None and coefficients.dtype.kind == "c"


class Move(NamedTuple):
    """A step that copies a value through a layout, or accumulates it with real or complex coefficients."""

    source: int
    layout: Layout
    coefficients: np.ndarray | None
    is_copy: bool

    @property
    def is_complex(self) -> bool:
        return are_complex(self.coefficients)


class Product(NamedTuple):
    left: int
    right: int
    products: str


class Add(NamedTuple):
    left: int
    right: int


Step = Move | Product | Add


def values_read(step: Step) -> tuple[int, ...]:
    return step[:1] if isinstance(step, Move) else step[:2]


def _fields(step: Step) -> tuple[str, int, int, str, np.ndarray | None]:
    if isinstance(step, Move):
        action = "copy" if step.is_copy else "accumulate-complex" if step.is_complex else "accumulate"
        numbers = None if step.coefficients is None else step.coefficients.view(np.float64)
        return action, step.source, step.source, step.layout.descriptor, numbers
    if isinstance(step, Product):
        return "product", step.left, step.right, step.products, None
    return "add", step.left, step.right, "", None


def _step_text(step: Step) -> str:
    action, _, _, held, coefficients = _fields(step)
    numbers = [*values_read(step), *([] if coefficients is None else coefficients.tolist())]
    return " ".join([action, *map(repr, numbers)]) + (held and f"|{held}")


class Network:
    """Steps over numbered values: first the operands, of lengths ``sizes``, and then what each step gives.

    ``results`` names values of steps, each at most once.
    """

    def __init__(self, sizes: Sequence[int], steps: Sequence[Step], results: Sequence[int]) -> None:
        self.sizes, self.steps, self.results = sizes, steps, results
        self.derived: dict[Hashable, Any] = {}  # The networks of its derivatives.
        # A complex network takes only complex operands.
        self.is_complex = any(isinstance(step, Move) and step.is_complex for step in steps)

    def __repr__(self) -> str:
        return f"<a network of {len(self.sizes)} operands and {len(self.steps)} steps>"

    @property
    def nbytes(self) -> int:
        """About how much memory it keeps alive. A prepared layout takes a few times the bytes of its text."""
        return sum([512 + 8 * len(_fields(step)[3]) for step in self.steps])

    @cached_property
    def text(self) -> str:
        version = 2 if self.is_complex else 1
        header = (version, len(self.sizes), *self.sizes, len(self.results), *self.results, len(self.steps))
        return "|".join([" ".join(["tensor0-network", *map(str, header)]), *map(_step_text, self.steps)])

    @cached_property
    def alias(self) -> str:
        """A short text that stands for this network while it lives. It is far quicker to make and to pass."""
        prepared = native.NetworkAlias(self.sizes, [_fields(step) for step in self.steps], self.results)
        text: str = vars(self).setdefault("_prepared", prepared).text
        _BY_ALIAS[text] = self
        return text

    @cached_property
    def result_sizes(self) -> list[int]:
        sizes = native.network_sizes(self.alias)
        return [sizes[value] for value in self.results]

    def step_by_step(
        self, operands: Sequence[Any], move: Callable[..., Any], multiply: Callable[..., Any]
    ) -> list[Any]:
        """The results, from a call for each step. Each value is dropped after its last use."""
        last_readers = {value: place for place, step in enumerate(self.steps) for value in values_read(step)}
        values = list(operands)
        for place, step in enumerate(self.steps):
            if isinstance(step, Move):
                values.append(move(step, values[step.source]))
            elif isinstance(step, Product):
                values.append(multiply(step.products, values[step.left], values[step.right]))
            else:
                values.append(values[step.left] + values[step.right])
            for value in values_read(step):
                if last_readers[value] == place and value not in self.results:
                    values[value] = None
        return [values[value] for value in self.results]


def network_of(text: str) -> Network:
    """The network of a text or an alias."""
    return (len(text) < 64 and _BY_ALIAS.get(text)) or _parsed_network(text)


@cached
def _parsed_network(text: str) -> Network:
    sizes = native.network_sizes(text)  # This validates all of it.
    sections = iter(text.split("|"))

    def words(section: str) -> list[str]:
        return section.replace(";", " ").split()

    operands, *numbers = map(int, words(next(sections))[2:])
    steps: list[Step] = []
    for section in sections:
        action, first, *rest = words(section)
        if action == "add":
            steps.append(Add(int(first), int(rest[0])))
        elif action == "product":
            steps.append(Product(int(first), int(rest[0]), next(sections)))
        else:
            kind = np.complex128 if action == "accumulate-complex" else np.float64
            coefficients = np.array(rest, np.float64).view(kind) if rest else None
            steps.append(
                Move(int(first), layout_from_descriptor(next(sections)), coefficients, action == "copy")
            )
    return Network(sizes[:operands], steps, numbers[operands + 1 : -1])
