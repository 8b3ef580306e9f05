"""The constructor of a model: the keywords that all share, and its signature for help and type checkers."""

import inspect
import os
from abc import ABCMeta
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, InitVar, field
from typing import TYPE_CHECKING, Any, dataclass_transform

import torch
from torch import Tensor, nn

from torch_tensor0.modelling._arguments import (
    Argument,
    argument,
    choice,
    grid_points,
    parameter,
    whole_number,
)
from torch_tensor0.modelling._hooks import Hooks
from torch_tensor0.modelling._parameters import (
    PRECISIONS,
    Value,
)
from torch_tensor0.modelling._statistics import Statistic
from torch_tensor0.modelling.sources._coefficients import coefficient_argument
from torch_tensor0.modelling.sources._curves import curve_argument, discount_curve_argument
from torch_tensor0.modelling.sources._forward_variance import forward_variance_argument
from torch_tensor0.modelling.sources._law_arguments import law_argument
from torch_tensor0.modelling.sources._lift import kernel_argument
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._device import DeviceLike
from torch_tensor0.ops._dynamo import constant_under_compile

_DEFAULT_BUDGET = 1 << 30
_MAX_BUDGET = 1 << 60
_SHARED_MEANINGS = {
    "seed": "An int that starts a stream of the process's own, which each call advances. Without one, each "
    "call takes a key from torch's generator.",
    "device": "Where to sample. By default the device of the tensor arguments, else "
    "``TENSOR0_DEVICE``, else torch's.",
    "dtype": "float32 or float64. By default that of the tensor arguments, else torch's.",
    "batch_budget": "Bytes for scratch and chunks. By default ``TENSOR0_BATCH_BYTES``, else 1 GiB.",
    "times": "An uneven grid of ``n`` times in place of ``t``, unless the model needs even steps. They rise "
    "from 0, except in an ``Sde``.",
    "statistics": 'Further results by name, such as ``{"high": RunningMax()}``. A model that is not a '
    "recursion on its grid refuses them, and a sampler too.",
    "sampler": '``"independent"``, the default, ``"antithetic"`` or ``"sobol"``.',
}
# They are read from a draft's given arguments, and are not among its settings.
SHARED_ARGUMENTS = {name: Argument(text, None, lambda *_: None) for name, text in _SHARED_MEANINGS.items()}


def _keyword(*, alias: str, default: None) -> Any:
    """For type checkers: a field whose keyword is ``alias``, a name that ``Process`` has a property for."""


@dataclass_transform(
    eq_default=False,
    field_specifiers=(
        field,
        _keyword,
        argument,
        choice,
        coefficient_argument,
        curve_argument,
        discount_curve_argument,
        forward_variance_argument,
        grid_points,
        kernel_argument,
        law_argument,
        parameter,
        whole_number,
    ),
)
class _ProcessType(ABCMeta):
    """Tells type checkers that a model's arguments are fields, and keeps Module's members out of help."""

    def __dir__(cls) -> list[str]:
        return [name for name in super().__dir__() if name == "__init__" or not hasattr(nn.Module, name)]


class SharedKeywords(metaclass=_ProcessType):
    """The keywords that every model takes, as type checkers see them."""

    if TYPE_CHECKING:
        _: KW_ONLY
        seed: InitVar[int | Tensor | None] = None
        _device: InitVar[DeviceLike | None] = _keyword(alias="device", default=None)
        _dtype: InitVar[Any] = _keyword(alias="dtype", default=None)
        batch_budget: Any = None
        _times: InitVar[Value | None] = _keyword(alias="times", default=None)
        statistics: InitVar[Mapping[str, Statistic] | None] = None
        sampler: InitVar[str | None] = None


def constructor_of(model: type[Hooks], build: Callable[..., None]) -> Callable[..., None]:
    """An ``__init__`` that shows the signature of ``model``, and calls ``build``."""

    def __init__(self: Hooks, /, *args: Any, **keywords: Any) -> None:
        build(self, *args, **keywords)

    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    __init__.__signature__ = inspect.Signature([own, *model.__arguments__.signature().parameters.values()])  # type: ignore[attr-defined]
    __init__.__qualname__ = f"{model.__qualname__}.__init__"
    __init__.__doc__ = "Build the process. The docstring of the class explains the arguments."
    return __init__


@constant_under_compile
def _default_budget() -> int:
    setting = os.environ.get("TENSOR0_BATCH_BYTES")
    if not setting:
        return _DEFAULT_BUDGET
    if not setting.isdecimal() or not 1 <= int(setting) <= _MAX_BUDGET:
        raise ValueError(
            f"TENSOR0_BATCH_BYTES must be a positive number of bytes, such as 1073741824; got {setting!r}."
        )
    return int(setting)


def checked_budget(budget: Any) -> int:
    """The argument ``batch_budget`` in bytes, or its default."""
    return _default_budget() if budget is None else as_int_within("batch_budget", budget, 1, _MAX_BUDGET)


def checked_precision(owner: str, dtype: torch.dtype) -> torch.dtype:
    if dtype not in PRECISIONS:
        raise ValueError(
            f"{owner}: dtype must be float32 or float64, got {dtype}. "
            "Pass dtype=, and convert the paths afterwards."
        )
    return dtype
