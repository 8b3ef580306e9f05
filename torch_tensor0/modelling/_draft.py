"""A process while its arguments are being read."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import Condition
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.modelling._assignment import fixed_error
from torch_tensor0.modelling._curve_reading import first_value
from torch_tensor0.modelling._discount_curve import DiscountCurve
from torch_tensor0.modelling._holder import Holder
from torch_tensor0.modelling._parameters import choose, device_of_process, tensors_in, vector_length
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import PerPath, PerStep
from torch_tensor0.ops._arguments import as_int_within

# The scheme that use_sym=True makes of Euler's.
REFLECTED = "reflected"
# It takes the name of an attribute and a value that is assigned to it, and gives what to hold, or raises.
Replacer: TypeAlias = Callable[[Values, str, Any], Any]


class Composite(NamedTuple):
    """An argument that brings parameters of its own, such as a law or a kernel, taken apart."""

    kind: str
    parts: Mapping[str, Any]  # The values of its parameters. In a draft's settings, their names instead.
    settings: Mapping[str, Any] = {}


def another_function(values: Values, name: str, value: Any) -> Any:
    """The replacer for a function that each call looks up."""
    refuse_process(values.owner, name, value)
    if not callable(value) or isinstance(value, Expr | DiscountCurve):
        raise fixed_error(values.owner, name, value)
    return value


def refuse_process(owner: str, name: str, value: Any) -> None:
    """Refuse a process as an argument. It can be called, so it would pass for a function of time."""
    if isinstance(value, Holder) and hasattr(value, "sample_par"):
        raise TypeError(
            f"{owner}: {name} is a {type(value).__name__} process, but one process cannot drive another. "
            f"For one path of it, pass PerStep({name}.sample()). For both together, use Joint or an Sde."
        )


class Draft:
    """What the arguments in ``given`` make of a process. Each is taken in turn, before ``_prepare`` runs."""

    def __init__(self, model: Any, given: dict[str, Any]) -> None:
        self.model = model  # The class of the process.
        self.owner: str = model.__name__
        self.given = given
        self.n = 1
        self.parameters: dict[str, Any] = {}  # As they were given. They become tensors.
        self.shapes: dict[str, tuple[int, ...]] = {}  # Of the parameters with axes of their own.
        self.unread: list[str] = []  # The parameters that only tables are made of.
        self.options: dict[str, Any] = {}  # Hashable values, which decide the program.
        self.settings: dict[str, Any] = {}  # The other arguments, as a stored process holds them.
        self.attributes: dict[str, Any] = {}  # Which the process holds, and each call looks up.
        self.replacers: dict[str, Replacer] = {}  # For the attributes that may be assigned.
        self.fixed_names: list[str] = []  # Assigning these is refused, as it is for the arguments.
        self.is_traced_now = False  # Trace the program when the process is built, not at its first call.
        self.limits: list[Condition] = []  # Checked only where values can be read, so they may depend on n.
        # They take the Definition and the Values, and may refuse a process or an assignment.
        self.inspections: list[Callable[[Any, Values], None]] = []

    def set_option(self, name: str, value: Any) -> None:
        """Record the argument ``name``, once it is checked, as the option of that name."""
        self.options[name] = self.settings[name] = value

    def whole_number(self, name: str, low: int, high: int) -> int:
        """Check that the argument ``name`` is an int in this range, and make it an option."""
        self.set_option(name, as_int_within(f"{self.owner}: {name}", self.given[name], low, high))
        return self.options[name]

    def choose_scheme(self, *choices: str) -> None:
        """Make the argument ``scheme`` an option: by default the first choice, unless ``use_sym`` is set."""
        scheme = self.given["scheme"]
        self.set_option("scheme", choose(self.owner, "scheme", scheme, choices))
        if self.given.get("use_sym"):
            if scheme not in (None, "euler"):
                raise ValueError(
                    f"{self.owner}: use_sym=True reflects the Euler scheme, so it conflicts with "
                    f"scheme={scheme!r}. Drop one."
                )
            self.options["scheme"] = REFLECTED
            self.settings["scheme"] = "euler"

    def length_of(self, *names: str, most: int, fewest: int = 1) -> int:
        """The last axis of the first of these parameters that has one, or 1 if all are single numbers."""
        return vector_length(self.owner, {name: self._in_one_step(name) for name in names}, most, fewest)

    def _in_one_step(self, name: str) -> Any:
        """The parameter ``name``. If it changes with time, something with the same last axis."""
        value = self.parameters[name]
        if isinstance(value, PerStep):
            return value.values
        if isinstance(value, (Formula, Expr, DiscountCurve)):
            return 0.0
        if callable(value):
            return first_value(name, value, self.device())
        return value

    def device(self) -> torch.device:
        """Where the process is going to sample."""
        held = [x.values if isinstance(x, (PerPath, PerStep)) else x for x in self.parameters.values()]
        return device_of_process(self.given["device"], tensors_in(held))

    def set_shape(self, shape: tuple[int, ...], *names: str) -> None:
        """Give these parameters last axes that run over components, and not over a batch."""
        self.shapes.update({name: shape for name in names})

    def keep(self, name: str, value: Any, replacer: Replacer | None = None) -> None:
        """Have the process hold ``value`` as an attribute. With a ``replacer``, it may be assigned."""
        self.attributes[name] = value
        if replacer is not None:
            self.replacers[name] = replacer

    def adopt(self, argument: str, composite: Composite, prefix: str = "") -> tuple[str, ...]:
        """Make each part of ``composite`` a parameter, named with ``prefix``, and give those names."""
        names = {part: prefix + part for part in composite.parts}
        for part, value in composite.parts.items():
            self.parameters[names[part]] = value
        self.settings[argument] = composite._replace(parts=names)
        return tuple(names.values())
