"""A process as a module: its parameters, their checks, and the inputs that they make for a program."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables, tables_of
from torch_tensor0.engine.operators._keys import branched, key_from, new_key_stream, next_key, random_key
from torch_tensor0.engine.tracing._domain import Condition
from torch_tensor0.engine.tracing._family import Outputs
from torch_tensor0.modelling._assignment import arguments_of, fixed_error, marking_construction
from torch_tensor0.modelling._compiled import (
    PLAIN,
    VALID,
    Summary,
    Variant,
    outline_of,
    program_of,
)
from torch_tensor0.modelling._curve_reading import traced_if_possible
from torch_tensor0.modelling._holder import Holder
from torch_tensor0.modelling._parameters import (
    Shapes,
    Value,
    as_parameter,
    batch_shape,
    check_domain,
    choose_scheme,
    device_of,
    dtype_of,
    tensors_in,
    with_shape,
)
from torch_tensor0.modelling._statistics import Statistic
from torch_tensor0.modelling._variation import (
    GRID,
    check_outline,
    is_varying,
    own_shapes,
    require_variations,
    reserved_names,
    varied_checks,
    varied_tables,
    vary,
)
from torch_tensor0.ops._arguments import as_dtype, as_int_within, constant
from torch_tensor0.ops._device import DeviceLike, resolve_device
from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._library import native
from torch_tensor0.ops._randomness import keep_from_broadcast, worker_seed

_DEFAULT_BUDGET = 1 << 30
_MAX_BUDGET = 1 << 60
PRECISIONS = (torch.float32, torch.float64)

Key = int | Tensor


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


def _checked_budget(budget: Any) -> int:
    return _default_budget() if budget is None else as_int_within("batch_budget", budget, 1, _MAX_BUDGET)


class Model(Holder):
    """The half of :class:`Process` that holds state and draws no paths."""

    _version = 1  # Of the state_dict.

    _domain: ClassVar[tuple[Condition, ...]]
    _declare: ClassVar[Callable[..., Outputs]]
    _result: ClassVar[Callable[..., Any] | None] = None
    _variations: ClassVar[tuple[str, ...]] = ("PerStep", "PerPath", "times", "statistics", "sampler", "noise")
    _most_points: ClassVar[int] = native.MAX_GRID_POINTS

    t: Tensor
    stream: Tensor | None
    _like: Tensor
    _is_under_construction = False
    _worker: int | None = None  # The seed of the DataLoader worker that the stream belongs to, if any.

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "__init__" in vars(cls):
            cls.__init__ = marking_construction(cls.__init__)  # type: ignore[method-assign]

    @marking_construction
    def __init__(
        self,
        n: int,
        parameters: Mapping[str, Any],
        options: Mapping[str, Any],
        shapes: Shapes | None = None,
        *,
        seed: Key | None = None,
        device: DeviceLike | None = None,
        dtype: Any = None,
        batch_budget: int | None = None,
        times: Value | None = None,
        statistics: Mapping[str, Statistic] | None = None,
        sampler: str | None = None,
    ) -> None:
        super().__init__()
        owner = type(self).__name__
        self.n = as_int_within(f"{owner}: n", n, 1, self._most_points)
        self.batch_budget = _checked_budget(batch_budget)
        self._options, self._shapes = dict(options), dict(shapes or {})
        functions: dict[str, Any] = {}
        self._variant, parameters = PLAIN, dict(parameters)
        self._is_plain = (
            times is None
            and not statistics
            and sampler in (None, PLAIN.sampler)
            and not any(map(is_varying, parameters.values()))
        )
        if not self._is_plain:
            self._variant, functions = vary(
                owner,
                self.n,
                parameters,
                self._shapes,
                times,
                statistics,
                sampler,
                reserved_names(type(self)),
            )
            require_variations(type(self), self._variant)
        values = {name: self._converted(name, value) for name, value in parameters.items()}
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        batch_shape(owner, tensors, self._shapes)
        conditions = self._conditions(*options.values())
        check_domain(owner, self._checks(), values)

        given = tensors_in(list(parameters.values()))
        place = resolve_device(device_of(given) if device is None else device)
        precision = _checked_precision(owner, dtype_of(given) if dtype is None else as_dtype(dtype))
        # Empty, but a buffer, so that it follows .to() and torch.load(map_location=...).
        self.register_buffer("_like", torch.empty(0, dtype=precision, device=place), persistent=False)
        self.register_buffer("stream", None)
        if seed is not None:
            self._start_stream("seed", seed)

        numbers = {name: value for name, value in values.items() if not isinstance(value, Tensor)}
        # Each gets a storage of its own: torch.export and safetensors cannot save views of one safely.
        packed = constant(list(numbers.values()), torch.float64, place)
        tensors.update({name: value.clone() for name, value in zip(numbers, packed.unbind(), strict=True)})
        for name, value in parameters.items():
            self._register(name, value if isinstance(value, Tensor) else tensors[name].to(place).contiguous())
            if given:
                self._follow(name, value)
        self._numeric = tuple(name for name, value in parameters.items() if not tensors_in(value))
        self._names = tuple(parameters)
        declared = [*("t" if name == GRID else name for name in parameters), *functions]
        self._widths = tuple((name, self._width(name)) for name in declared)
        for name, function in functions.items():
            setattr(self, name, traced_if_possible(owner, name, function))
        whole = [c.names for c in conditions if c.is_whole and all(name in parameters for name in c.names)]
        self._checked_whole = tuple(name for name in parameters if any(name in names for names in whole))
        if not self._is_plain:
            check_outline(owner, self._variant, self._outline(self._variant), type(self)._result, self.n)

    @property
    def device(self) -> torch.device:
        return self._buffers["_like"].device  # type: ignore[union-attr]

    @property
    def dtype(self) -> torch.dtype:
        return self._buffers["_like"].dtype  # type: ignore[union-attr]

    @property
    def batch_shape(self) -> torch.Size:
        return batch_shape(type(self).__name__, self._values(), self._shapes)

    @property
    def times(self) -> Tensor:
        """The grid: shape ``(n,)``, after the axes of ``t`` if it has any. A series counts from 0."""
        if self._variant.is_uneven:
            return self._value(GRID).to(self.device, self.dtype)
        if not hasattr(self, "t"):
            return torch.arange(self.n, dtype=self.dtype, device=self.device)
        return self._grid(self.t, 0, self.n - 1)

    @classmethod
    def _scheme(cls, scheme: str | None, *choices: str, use_sym: bool | None = False) -> dict[str, Any]:
        """The options of a model whose first is its scheme. The first choice is the default."""
        return {"scheme": choose_scheme(cls.__name__, scheme, use_sym, choices)}

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        """One that names a parameter that was left out does not apply."""
        return cls._domain

    def _early_checks(self) -> tuple[Condition, ...]:
        """Conditions that are checked only where values can be read, such as those that depend on ``n``."""
        return ()

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        """The inputs of the program that are not parameters: tables, curves and streams."""
        return ()

    def _tables(self) -> Tables:
        """What a call computes once from the parameters. Each has one last axis, after any batch axes."""
        return {}

    def _tabulate(
        self, make: Callable[..., Tables], settings: tuple[Any, ...], *names: str, is_pure: bool = True
    ) -> Tables:
        if not self._is_plain:
            varying = (*self._variant.per_step, *self._variant.per_path, *["t"] * self._variant.is_uneven)
            for name in (name for name in names if name in varying):
                remedy = (
                    "Leave out times." if name == "t" and self._variant.is_uneven else "Give it one value."
                )
                raise ValueError(
                    f"{type(self).__name__}: this scheme prepares its steps for one {name}. {remedy}"
                )
        values = {name: self._value(name) for name in names}
        like = self._like.double() if self._walks_in_float64() else self._like
        return tables_of(make, settings, values, self._numeric, like, is_pure)

    def _walks_in_float64(self) -> bool:
        """Whether it does so whatever its dtype. See :class:`WideWalk`."""
        return False

    def _checks(self) -> tuple[Condition, ...]:
        """Those that are made where values can be read. Varying values are checked on their own."""
        checks = self._conditions(*self._options.values()) + self._early_checks()
        return checks if self._is_plain else varied_checks(self._variant, checks)

    def _converted(self, name: str, value: Any) -> float | Tensor:
        converted = as_parameter(type(self).__name__, name, value)
        if name not in self._shapes:
            return converted
        return with_shape(type(self).__name__, name, converted, self._shapes[name])

    def _width(self, name: str) -> int | None:
        shapes = self._shapes if self._is_plain else own_shapes(self._variant, self._shapes)
        return math.prod(shapes[name]) if name in shapes else None

    def _value(self, name: str) -> Tensor:
        value = getattr(self, name)
        return value.expand(self._shapes[name]) if name in self._shapes and value.dim() == 0 else value

    def _values(self) -> dict[str, Tensor]:
        return {name: self._value(name) for name in self._names}

    def _grid(self, horizon: Tensor, first: int, last: int) -> Tensor:
        fractions = torch.arange(first, last + 1, dtype=torch.float64, device=self.device) / max(last, 1)
        return (horizon.to(self.device).unsqueeze(-1) * fractions).to(self.dtype)

    def _inputs(self) -> tuple[Tables, torch.Size]:
        """Parameters and tables as the operators take them, with the batch shape flattened to one axis."""
        values, device = self._values(), self.device
        batch, tables = batch_shape(type(self).__name__, values, self._shapes), self._tables()
        if self._checked_whole:
            settings = (type(self), tuple(self._options.values()))
            tables = {**tables, **self._tabulate(_validity, settings, *self._checked_whole)}
        if self._variant.per_step or self._variant.per_path or self._variant.is_uneven:
            tables = {**tables, **varied_tables(self, values)}
        inputs = {}
        for name, value in {**values, **tables}.items():
            if value.device != device or value.dtype not in PRECISIONS:
                value = value.to(device, value.dtype if value.dtype in PRECISIONS else torch.float64)
            if name not in tables and name in self._shapes:
                value = value.flatten(-len(self._shapes[name]))
            own = value.shape[-1:] if name in tables or name in self._shapes else ()
            inputs[name] = (
                value.expand(*batch, *own).reshape(batch.numel(), *own) if value.dim() > len(own) else value
            )
        return inputs, batch

    def _key(self, key: Key | None) -> Tensor:
        if key is not None:
            return key_from("key", key, self.device)
        stream = self._own_stream()
        return random_key(self.device) if stream is None else next_key(stream)

    def _own_stream(self) -> Tensor | None:
        """Every worker of every epoch inherits the same stream, so each branches off before it draws."""
        stream = self._buffers["stream"]
        if stream is not None and (worker := worker_seed()) is not None and worker != self._worker:
            # Not in place: a spawned worker shares the memory with its parent.
            stream = self._buffers["stream"] = branched(stream, worker)
            self._worker = worker
        return stream

    def _program(self, variant: Variant | None = None, is_first: bool = False) -> Summary:
        options = tuple(self._options.values())
        return program_of(type(self), self._widths, options, tuple(variant or self._variant), is_first)

    def _outline(self, variant: Variant) -> Any:
        return outline_of(type(self), self._widths, tuple(self._options.values()), tuple(variant))

    def extra_repr(self) -> str:
        def shown(value: Tensor) -> str:
            return (
                f"{value.item():g}"
                if value.dim() == 0 and not value.is_meta
                else f"<{'x'.join(map(str, value.shape))}>"
            )

        parts = [f"{name}={shown(value)}" for name, value in self._values().items()]
        parts += [
            f"{name}={value!r}"
            for name, value in {"n": self.n, **self._options}.items()
            if isinstance(value, (str, int, float))
        ]
        parts += [f"sampler={self._variant.sampler!r}"] * (self._variant.sampler != PLAIN.sampler)
        return ", ".join([*parts, f"device={str(self.device)!r}", f"dtype={self.dtype}"])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._names:
            self._assign_parameter(name, value)
        elif self._is_under_construction or name.startswith("_"):
            super().__setattr__(name, value)
        elif name in ("seed", "stream"):
            self._start_stream(name, value)
        elif name == "batch_budget":
            object.__setattr__(self, name, _checked_budget(value))
        elif name in self._fixed_names():
            super().__setattr__(name, self._replacement(name, value))
        else:
            super().__setattr__(name, value)

    def _assign_parameter(self, name: str, value: Any) -> None:
        owner, converted = type(self).__name__, self._converted(name, value)
        values: dict[str, Any] = {other: self._value(other) for other in self._names if other != name}
        batch_shape(
            owner, values | ({name: converted} if isinstance(converted, Tensor) else {}), self._shapes
        )
        check_domain(owner, self._checks(), values | {name: converted})
        if isinstance(value, Tensor):
            held = value
        else:
            held = torch.as_tensor(converted, dtype=torch.float64, device=self.device).contiguous()
        super().__setattr__(name, held)
        self._follow(name, value)
        others = tuple(other for other in self._numeric if other != name)
        self._numeric = others if tensors_in(value) else (*others, name)

    def _fixed_names(self) -> tuple[str, ...]:
        """Unless they are parameters, these were read when the process was built."""
        return *arguments_of(type(self)), *self._variant.per_step

    def _replacement(self, name: str, value: Any) -> Any:
        """What to hold for an assignment to one of ``_fixed_names``. It raises if no call would read it."""
        # A function is kept as an attribute only where each call looks it up.
        is_looked_up = callable(vars(self).get(name, self._modules.get(name)))
        if not is_looked_up or not callable(value) or isinstance(value, Expr):
            raise fixed_error(type(self).__name__, name, value)
        return value

    def _start_stream(self, name: str, seed: Key | None) -> None:
        self._buffers["stream"] = None if seed is None else new_key_stream(name, seed, self.device)
        self._worker = worker_seed()

    def _replicate_for_data_parallel(self) -> Self:
        if self.stream is not None:
            raise ValueError(
                f"{type(self).__name__}: DataParallel would copy its stream, so every GPU would draw the "
                "same paths. Leave out the seed, or use DistributedDataParallel with a seed for each rank."
            )
        return super()._replicate_for_data_parallel()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        _checked_precision(type(self).__name__, fn(self._like).dtype)
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any) -> None:
        version = local_metadata.get("version", 1)
        if version > self._version:
            raise ValueError(
                f"This state_dict has format version {version}, but this release reads up to "
                f"{self._version}. Upgrade torch-tensor0."
            )
        if f"{prefix}stream" in state_dict and self._own_stream() is None:
            self._start_stream("seed", 0)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)


# Its stream and its numbers are no statistics to agree on: ranks that were given different ones keep them.
keep_from_broadcast(lambda module: module._buffers if isinstance(module, Model) else ())


def _validity(model: Any, options: tuple[Any, ...], /, **values: Tensor) -> Tables:
    checks = [
        condition.holds(*[values[name].detach() for name in condition.names])
        for condition in model._conditions(*options)
        if condition.is_whole and all(name in values for name in condition.names)
    ]
    return {VALID: torch.stack(torch.broadcast_tensors(*checks), -1).all(-1, keepdim=True)}


def _checked_precision(owner: str, dtype: torch.dtype) -> torch.dtype:
    if dtype not in PRECISIONS:
        raise ValueError(
            f"{owner}: dtype must be float32 or float64, got {dtype}. "
            "Pass dtype=, and convert the paths afterwards."
        )
    return dtype
