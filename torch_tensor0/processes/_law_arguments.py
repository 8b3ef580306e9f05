"""Takes a law as people pass it, and gives the options and parameters that stand for it in a process."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor, distributions

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.operators._keys import key_from
from torch_tensor0.engine.tracing._domain import Condition
from torch_tensor0.modelling._assignment import fixed_error
from torch_tensor0.modelling._parameters import Multiple, Value
from torch_tensor0.modelling.sources._derived_laws import degrees_of_freedom
from torch_tensor0.modelling.sources._distributions import OwnDistribution
from torch_tensor0.modelling.sources._horizon import MAX_EVENTS
from torch_tensor0.modelling.sources._kernel_laws import KERNEL_LAWS, LawSpec, law_conditions
from torch_tensor0.modelling.sources._torch_laws import refuse_derivatives, torch_draws, torch_waits
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.processes._pipeline import Pipeline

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
_FIELDS = tuple({field for law in KERNEL_LAWS.values() for field in law.__match_args__})


def _recognised(law: Any) -> tuple[str, dict[str, Any]] | None:
    if isinstance(law, OwnDistribution):
        return law._spec[0], dict(law._given)
    if type(law) is distributions.Chi2:
        df = degrees_of_freedom(law)
        return "gamma", {
            "concentration": law.concentration if df is None else Multiple(df, 0.5),
            "rate": law.rate,
        }
    if type(law) in _KNOWN:
        kind = _KNOWN[type(law)]
        return kind, {name: getattr(law, name) for name in KERNEL_LAWS[kind].__match_args__}
    if type(law) is distributions.TransformedDistribution and law.transforms:
        base, (*inner, last) = law.base_dist, law.transforms
        kinds = (type(base), *map(type, inner))
        is_lognormal = kinds in (
            (distributions.LogNormal,),
            (distributions.Normal, distributions.ExpTransform),
        )
        if is_lognormal and type(last) is distributions.AffineTransform:
            given: Any = base
            return "shifted_lognormal", {
                "loc": given.loc,
                "scale": given.scale,
                "shift": last.loc,
                "factor": last.scale,
            }
    return (
        None if isinstance(law, distributions.Distribution) or callable(law) else ("constant", {"value": law})
    )


class LawArgument(NamedTuple):
    spec: LawSpec
    parameters: dict[str, Any]
    law: Any = None  # If torch draws it.


def law_argument(owner: str, argument: str, law: Law, is_wait: bool = False) -> LawArgument:
    """The parameters of a law that the kernel knows become the process's, named after the argument."""
    known = _recognised(law)
    if known is None:
        _check_scalar_sampler(owner, argument, law)
        return LawArgument((BY_TORCH, argument), {}, law)
    if known[0] == "constant" and not isinstance(law, int | float | Tensor | np.ndarray | np.number | list):
        raise TypeError(
            f"{owner}: {argument} must be a distribution, a function of a shape or a number; got {law!r}."
        )
    if is_wait and KERNEL_LAWS[known[0]].as_wait is None:
        raise ValueError(
            f"{owner}: {argument} must give waits above 0, but is {law!r}. Choose a positive law."
        )
    parameters = {f"{argument}_{name}": value for name, value in known[1].items()}
    return LawArgument((known[0], *parameters), parameters)


def _check_scalar_sampler(owner: str, argument: str, law: Any) -> None:
    if isinstance(law, distributions.Distribution):
        if law.batch_shape + law.event_shape:
            raise ValueError(
                f"{owner}: {argument} draws shape {tuple(law.batch_shape + law.event_shape)}, but a law that "
                "torch "
                "draws must give single numbers. Give it scalar parameters."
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


class WithLaws(Pipeline):
    """Its first two options are the specs of its waits and its sizes. Without sizes, the second is empty."""

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        waits = () if options[0] == POISSON else law_conditions(options[0], "as_wait")
        return super()._conditions(*options) + waits + (law_conditions(options[1]) if options[1] else ())

    def device_fallback(self) -> str | None:
        names = [spec[1] for spec in (self._options["waits"], self._options["sizes"]) if by_torch(spec)]
        return (
            " ".join(f"The kernel does not know the law of {name}, so torch draws it." for name in names)
            or None
        )

    def _adopt(self, *given: LawArgument | None) -> None:
        for argument in given:
            if argument is not None and by_torch(argument.spec):
                setattr(self, argument.spec[1], argument.law)

    def _fixed_names(self) -> tuple[str, ...]:
        """These include any name for a law's parameter, since only some laws give the process theirs."""
        arguments = super()._fixed_names()
        return *arguments, *(f"{argument}_{field}" for argument in arguments for field in _FIELDS)

    def _replacement(self, name: str, value: Any) -> Any:
        owner = type(self).__name__
        if name == "max_events" and "t_max" in self._names:
            return None if value is None else as_int_within(f"{owner}: max_events", value, 0, MAX_EVENTS)
        if (BY_TORCH, name) not in (self._options["waits"], self._options["sizes"]):
            return super()._replacement(name, value)
        if not (isinstance(value, distributions.Distribution) or callable(value)):
            raise fixed_error(owner, name, value)
        _check_scalar_sampler(owner, name, value)
        return value

    def _pilot(self) -> Draw:
        """A few paths of a fixed key, whose events tell how much room the others will need."""
        return Draw(key_from("key", 0, self.device), 32, 0, self.dtype, self.batch_budget)

    def _torch_waits(self, draw: Draw, count: int, is_counted: bool) -> Tensor:
        name = self._options["waits"][1]
        if is_counted:
            refuse_derivatives(getattr(self, name), name, "it decides a count of events")
        return torch_waits(getattr(self, name), name, draw, count, STREAM_SITE)

    def _torch_sizes(self, draw: Draw, count: int) -> Tensor:
        name = self._options["sizes"][1]
        return torch_draws(getattr(self, name), name, draw, count, STREAM_SITE + 1)


def by_torch(spec: LawSpec) -> bool:
    return spec[:1] == (BY_TORCH,)
