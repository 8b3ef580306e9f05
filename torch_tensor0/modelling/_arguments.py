"""The arguments of a model's constructor, which its class lists as a dataclass lists its fields.

Each function here gives an ``Argument``, but is typed so that it can stand in a class body.
"""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias

from torch_tensor0.engine.tracing._domain import Condition, positive
from torch_tensor0.modelling._draft import Draft, refuse_process
from torch_tensor0.modelling._parameters import choose, flag
from torch_tensor0.modelling._rates import refuse_discount_curve
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._library import native

REQUIRED: Any = inspect.Parameter.empty
OR_DISCOUNT_CURVE = " It may be a ``DiscountCurve``."
# It gives the conditions on the parameter with a name, as ``positive`` does.
Domain: TypeAlias = Callable[[str], tuple[Condition, ...]]
# Keywords that mean the same in other models or libraries, in the order in which they are suggested.
_SYNONYMS = (
    ("x0", "s0", "r0", "f0", "l0", "y0", "spot", "start", "initial"),
    ("t", "t_max", "horizon", "maturity", "expiry"),
    ("n", "steps", "n_steps", "num_steps", "points"),
    ("sigma", "xi", "nu", "vol", "volatility"),
    ("mu", "r", "drift", "rate"),
    ("hurst", "h"),
    ("scheme", "method"),
    ("seed", "key", "random_state", "generator", "rng"),
)


def _keep_setting(draft: Draft, name: str, value: Any) -> None:
    draft.settings[name] = value


def _no_sources(name: str, options: Options) -> list[Source]:
    return []


@dataclass(frozen=True)
class Argument:
    """One argument of a model: what it means, and how it is taken into a draft."""

    meaning: str
    default: Any = REQUIRED
    take: Callable[[Draft, str, Any], None] = _keep_setting
    domain: tuple[Domain, ...] = ()
    sources: Callable[[str, Options], list[Source]] = _no_sources  # What it brings to the model.
    is_process: bool = False
    is_rate: bool = False  # A discount curve may stand for it.


def argument(meaning: str, *, default: Any = REQUIRED, take_process: Any = None) -> Any:
    """An argument that the model's ``_prepare`` reads, or a process that ``take_process`` takes apart."""
    return Argument(meaning, default, take_process or _keep_setting, is_process=take_process is not None)


def parameter(
    meaning: str,
    *domain: Domain,
    default: Any = REQUIRED,
    same_as: str | None = None,
    is_optional: bool = False,
    is_rate: bool = False,
) -> Any:
    """An argument that is held as a tensor, and so has a batch and derivatives.

    None stands for the argument ``same_as``. Otherwise it leaves the parameter out, if that is the default or
    the parameter ``is_optional``. One that ``is_rate`` may be a discount curve.
    """

    def take(draft: Draft, name: str, value: Any) -> None:
        if not is_rate:
            refuse_discount_curve(draft, name, value)
        if value is None and same_as is not None:
            value = draft.given[same_as]
        if value is not None or not (default is None or is_optional):
            draft.parameters[name] = value

    return Argument(meaning + OR_DISCOUNT_CURVE * is_rate, default, take, domain, is_rate=is_rate)


def horizon(meaning: str = "The time of the last grid point.") -> Any:
    """The argument ``t``."""
    return parameter(meaning, positive, default=1.0)


def grid_points(
    meaning: str = "The number of grid points, time 0 among them.",
    *,
    default: Any = REQUIRED,
    fewest: int = 1,
) -> Any:
    """The argument ``n``."""

    def take(draft: Draft, name: str, value: Any) -> None:
        if value is not None or default is REQUIRED:
            draft.n = as_int_within(f"{draft.owner}: n", value, fewest, native.MAX_GRID_POINTS)
            draft.settings[name] = draft.n

    return Argument(meaning, default, take)


def whole_number(meaning: str, low: int, high: int, *, default: Any = REQUIRED) -> Any:
    """An int from ``low`` to ``high``, which becomes the option of its name."""

    def take(draft: Draft, name: str, value: Any) -> None:
        draft.whole_number(name, low, high)

    return Argument(meaning, default, take)


def choice(meaning: str, *choices: str, default: Any = REQUIRED) -> Any:
    """One of several strings, which becomes the option of its name."""

    def take(draft: Draft, name: str, value: Any) -> None:
        draft.set_option(name, choose(draft.owner, name, value, choices))

    return Argument(meaning, default, take)


def switch(meaning: str, *, default: bool) -> Any:
    """True or False, which becomes the option of its name."""

    def take(draft: Draft, name: str, value: Any) -> None:
        draft.set_option(name, flag(draft.owner, name, value))

    return Argument(meaning, default, take)


def schemes(*choices: str, may_reflect: bool = False) -> Any:
    """The argument ``scheme``. Its default is the first choice, or None if ``use_sym`` may overrule that."""
    first, *others = (f'``"{name}"``' for name in choices)
    listed = f"{first}, the default, or {' or '.join(others)}" if others else f"only {first}"
    return Argument(
        f"How a step is taken: {listed}.",
        None if may_reflect else choices[0],
        lambda draft, name, value: draft.choose_scheme(*choices),
    )


def reflection() -> Any:
    """The argument ``use_sym``."""
    return switch("Take Euler steps that are reflected at 0, and not truncated there.", default=False)


class Arguments(NamedTuple):
    """All the arguments of a model, in the order of its signature."""

    by_name: Mapping[str, Argument]
    positional: tuple[str, ...]
    conditions: tuple[Condition, ...]

    def signature(self) -> inspect.Signature:
        """The signature of the constructor, without ``self``."""
        kinds = {True: inspect.Parameter.POSITIONAL_OR_KEYWORD, False: inspect.Parameter.KEYWORD_ONLY}
        return inspect.Signature(
            [
                inspect.Parameter(name, kinds[name in self.positional], default=argument.default)
                for name, argument in self.by_name.items()
            ]
        )

    def drafted(self, model: type, args: Sequence[Any], keywords: Mapping[str, Any]) -> Draft:
        """A draft that has taken a call's arguments. None stands for the default."""
        owner = model.__name__
        given = self._bound(owner, args, keywords)
        for name, argument in self.by_name.items():
            if given.get(name) is None and argument.default is not REQUIRED:
                given[name] = argument.default
            elif not argument.is_process:
                refuse_process(owner, name, given[name])
        draft = Draft(model, given)
        if "n" in given:  # The length of a curve depends on it.
            self.by_name["n"].take(draft, "n", given["n"])
        for name, argument in self.by_name.items():
            if name != "n":
                argument.take(draft, name, given[name])
        return draft

    def _bound(self, owner: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.positional):
            raise TypeError(
                f"{owner} takes {len(self.positional)} positional arguments ({', '.join(self.positional)}), "
                f"but got {len(args)}. Pass the others by name."
            )
        given = dict(zip(self.positional, args, strict=False))
        for name, value in keywords.items():
            if name not in self.by_name:
                raise TypeError(f"{owner} has no argument {name!r}. {self._suggestion(name)}")
            if name in given:
                raise TypeError(f"{owner} got {name} twice: {given[name]!r} by position, {value!r} by name.")
            given[name] = value
        missing = [
            name for name, each in self.by_name.items() if each.default is REQUIRED and name not in given
        ]
        if missing:
            raise TypeError(f"{owner} is missing {', '.join(missing)}. It takes {', '.join(self.by_name)}.")
        return given

    def _suggestion(self, keyword: str) -> str:
        word, names = keyword.lower(), {name.lower(): name for name in self.by_name}
        synonyms = [other for group in _SYNONYMS if word in group for other in group]
        guesses = [word, *synonyms, *difflib.get_close_matches(word, names)]
        found = [names[guess] for guess in guesses if guess in names]
        listed = f"It takes {', '.join(self.by_name)}."
        return f"Did you mean {found[0]!r}? {listed}" if found else listed


def collected_arguments(model: type, shared: Mapping[str, Argument]) -> Arguments | None:
    """The arguments that the body of ``model`` lists, followed by the ``shared`` ones; None if it lists none.

    They are removed from the class, where they would hide the parameters of its instances.
    """
    own, positional = {}, []
    is_positional = True
    for name, annotation in inspect.get_annotations(model).items():
        is_positional = is_positional and annotation is not KW_ONLY
        if isinstance(vars(model).get(name), Argument):
            own[name] = vars(model)[name]
            delattr(model, name)
            if is_positional:
                positional.append(name)
    conditions = [
        condition for name, each in own.items() for domain in each.domain for condition in domain(name)
    ]
    return Arguments(own | dict(shared), tuple(positional), tuple(conditions)) if own else None
