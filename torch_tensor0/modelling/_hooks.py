"""The five hooks with which a class declares a model, and the only code that reads them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from torch_tensor0.engine.tracing._domain import Condition
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._arguments import Arguments
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._source import Options, Source


class Hooks:
    """What a model may define beside its arguments. docs/extending.md explains each hook."""

    __arguments__: ClassVar[Arguments]

    # The conditions that no single argument states, or a function of the options that gives them.
    _domain: ClassVar[Any] = ()
    # The makers of the inputs that are not parameters, with at most one Grid. It too may follow the options.
    _sources: ClassVar[Any] = ()
    # A function of a Family, options by position and inputs by keyword. Without it, streams are the outputs.
    _declare: ClassVar[Callable[..., Outputs] | None] = None
    # The named tuple of the outputs, or a function of the outputs and the options that gives the result.
    _result: ClassVar[Any] = None

    @staticmethod
    def _prepare(draft: Draft) -> None:
        """Do what takes several arguments together, such as finding shapes and refusing conflicts."""


def draft_of(model: type[Hooks], args: Sequence[Any], keywords: Mapping[str, Any]) -> Draft:
    """The prepared draft for a call of the constructor of ``model``."""
    draft = model.__arguments__.drafted(model, args, keywords)
    model._prepare(draft)
    return draft


def sources_of(model: type[Hooks], options: Options) -> list[Source]:
    """The sources that the arguments of ``model`` bring, followed by its own."""
    arguments = model.__arguments__.by_name.items()
    brought = [source for name, argument in arguments for source in argument.sources(name, options)]
    return [*brought, *(model._sources(options) if callable(model._sources) else model._sources)]


def conditions_of(model: type[Hooks], options: Options, sources: Sequence[Source]) -> tuple[Condition, ...]:
    """The conditions on the parameters of ``model``. Users of them skip those on absent parameters."""
    own = model._domain(options) if callable(model._domain) else model._domain
    of_sources = [condition for source in sources for condition in source.conditions]
    return (*model.__arguments__.conditions, *own, *of_sources)


def rates_of(model: type[Hooks]) -> set[str]:
    """The arguments of ``model`` for which a discount curve may stand."""
    return {name for name, argument in model.__arguments__.by_name.items() if argument.is_rate}


def has_program(model: type[Hooks]) -> bool:
    return model._declare is not None


def declared(model: type[Hooks], family: Family, options: Options, inputs: Mapping[str, Any]) -> Outputs:
    """Run the declaration of ``model``. Its positional parameters after ``family`` name options.

    One that is called ``options`` gets them all.
    """
    assert model._declare is not None
    _, *parameters = inspect.signature(model._declare).parameters.values()
    named = {**options, "options": options}
    wanted = [named[each.name] for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return model._declare(family, *wanted, **inputs)


def result_class_of(model: type[Hooks]) -> Any:
    """The named tuple that ``model`` always gives, or None."""
    return model._result if isinstance(model._result, type) else None


def result_of(
    model: type[Hooks], outputs: list[Tensor], options: Options, ports: Sequence[tuple[str, int]]
) -> Any:
    """What ``model`` makes of the outputs of its program, or None if it has several and does not say.

    A function finds the name and the rows of each in ``ports``, as the option ``outputs``.
    """
    result = model._result
    if result is None:
        return outputs[0] if len(outputs) == 1 else None
    return result(*outputs) if isinstance(result, type) else result(outputs, {**options, "outputs": ports})
