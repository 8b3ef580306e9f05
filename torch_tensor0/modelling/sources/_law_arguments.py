"""Takes a law as people pass it, and gives the options and parameters that stand for it in a process."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor, distributions

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.operators._keys import key_from
from torch_tensor0.modelling._arguments import Argument
from torch_tensor0.modelling._assignment import fixed_error
from torch_tensor0.modelling._draft import Composite, Draft
from torch_tensor0.modelling._parameters import Multiple, Value
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling.sources._distributions import OwnDistribution, parts_of
from torch_tensor0.modelling.sources._kernel_laws import KERNEL_LAWS, LawSpec, law_conditions
from torch_tensor0.modelling.sources._torch_laws import refuse_derivatives, torch_draws, torch_waits
from torch_tensor0.ops._distributions import degrees_of_freedom
from torch_tensor0.ops._modes import has_derivative

# The kind of a law that torch draws. The rest of its spec is the attribute that holds it.
BY_TORCH = "torch"
# The waits of Poisson arrivals, whose rate each model checks for itself.
POISSON: LawSpec = ("exponential", "lambda_")
# Streams draw from this site on, far past those of the program that reads them.
STREAM_SITE = 1 << 12

Law: TypeAlias = distributions.Distribution | Callable[[tuple[int, ...]], Any] | Value

_KNOWN = {
    distributions.Normal: "normal",
    distributions.LogNormal: "lognormal",
    distributions.Exponential: "exponential",
    distributions.Gamma: "gamma",
}
_LOGNORMAL_FORMS = ((distributions.LogNormal,), (distributions.Normal, distributions.ExpTransform))
_CONSTANTS = (int, float, Tensor, np.ndarray, np.number, list, Composite)
_FIELDS = tuple({field for law in KERNEL_LAWS.values() for field in law.__match_args__})


def law_argument(meaning: str, role: str = "sizes") -> Any:
    """An argument that is the law of the model's ``"sizes"`` or ``"waits"``. Its spec becomes that option.

    The parameters of a law that the kernel knows become the process's, named after the argument.
    """

    def take(draft: Draft, name: str, law: Any) -> None:
        draft.options.setdefault("waits", POISSON)
        draft.fixed_names += [f"{name}_{field}" for field in _FIELDS]
        parts = law if isinstance(law, Composite) else _recognised(law)
        if parts is None:
            _check_scalar_sampler(draft.owner, name, law)
            draft.keep(name, law, _another_law)
            draft.options[role] = (BY_TORCH, name)
            return
        if parts.kind == "constant" and not isinstance(law, _CONSTANTS):
            raise TypeError(
                f"{draft.owner}: {name} must be a distribution, a function of a shape or a number; got "
                f"{law!r}."
            )
        if role == "waits" and KERNEL_LAWS[parts.kind].as_wait is None:
            raise ValueError(
                f"{draft.owner}: {name} must give waits above 0, but is {law!r}. Choose a positive law."
            )
        draft.options[role] = (parts.kind, *draft.adopt(name, parts, f"{name}_"))

    return Argument(f"{meaning} It is a distribution, a function of a shape, or a number.", take=take)


def _recognised(law: Any) -> Composite | None:
    """The kind and the parameters of a law that the kernel knows."""
    if isinstance(law, OwnDistribution):
        return parts_of(law)
    if type(law) is distributions.Chi2:
        df = degrees_of_freedom(law)
        concentration = law.concentration if df is None else Multiple(df, 0.5)
        return Composite("gamma", {"concentration": concentration, "rate": law.rate})
    if type(law) in _KNOWN:
        kind = _KNOWN[type(law)]
        return Composite(kind, {name: getattr(law, name) for name in KERNEL_LAWS[kind].__match_args__})
    if type(law) is distributions.TransformedDistribution and law.transforms:
        base: Any = law.base_dist
        *inner, last = law.transforms
        kinds = (type(base), *map(type, inner))
        if kinds in _LOGNORMAL_FORMS and type(last) is distributions.AffineTransform:
            parts = {"loc": base.loc, "scale": base.scale, "shift": last.loc, "factor": last.scale}
            return Composite("shifted_lognormal", parts)
    if isinstance(law, distributions.Distribution) or callable(law):
        return None
    return Composite("constant", {"value": law})


def _another_law(values: Values, name: str, law: Any) -> Any:
    """The replacer for a law that torch draws."""
    if not (isinstance(law, distributions.Distribution) or callable(law)):
        raise fixed_error(values.owner, name, law)
    _check_scalar_sampler(values.owner, name, law)
    return law


def _check_scalar_sampler(owner: str, argument: str, law: Any) -> None:
    if isinstance(law, distributions.Distribution):
        if law.batch_shape + law.event_shape:
            raise ValueError(
                f"{owner}: {argument} draws shape {tuple(law.batch_shape + law.event_shape)}, but a law that "
                "torch draws must give single numbers. Give it scalar parameters."
            )
        return
    try:
        inspect.signature(law).bind((1, 1))
    except ValueError:
        pass  # A built-in function, whose signature is not known.
    except TypeError:
        raise TypeError(
            f"{owner}: {argument} must take a shape and draw that many values, but {law!r} does not. "
            "Pass a torch.distributions object, or a function such as lambda shape: torch.randn(shape)."
        ) from None


class Laws(Source):
    """The source of a model's laws of waits and sizes, which torch draws if the kernel cannot."""

    def __init__(self, options: Options) -> None:
        self.waits: LawSpec = options["waits"]
        self.sizes: LawSpec = options["sizes"]  # Empty if events have no size.
        of_waits = () if self.waits == POISSON else law_conditions(self.waits, "as_wait")
        self.conditions = of_waits + (law_conditions(self.sizes) if self.sizes else ())
        reasons = [
            f"The kernel does not know the law of {spec[1]}, so torch draws it."
            for spec in (self.waits, self.sizes)
            if by_torch(spec)
        ]
        self.fallback = " ".join(reasons) or None

    def draw_waits(self, values: Values, draw: Draw, count: int, is_counted: bool) -> Tensor:
        """The first ``count`` waits of each path. If they decide a count, they may have no derivative."""
        name = self.waits[1]
        if is_counted:
            refuse_derivatives(values.attributes[name], name, "it decides a count of events")
        waits = torch_waits(values.attributes[name], name, draw, count, STREAM_SITE)
        if is_counted and has_derivative(waits):  # A function shows the tensors it reads only in its draws.
            raise NotImplementedError(
                f"Cannot differentiate with respect to a tensor that {name} reads: it decides a count of "
                "events. Detach it."
            )
        return waits

    def draw_sizes(self, values: Values, draw: Draw, count: int) -> Tensor:
        """The first ``count`` sizes of each path."""
        name = self.sizes[1]
        return torch_draws(values.attributes[name], name, draw, count, STREAM_SITE + 1)


def pilot(values: Values) -> Draw:
    """A few paths of a fixed key, whose events tell how much room the others will need."""
    return Draw(key_from("key", 0, values.device), 32, 0, values.dtype, values.budget)


def by_torch(spec: LawSpec) -> bool:
    return spec[:1] == (BY_TORCH,)
