"""What every process offers: parameters, a random stream, and the ways to sample."""

import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, Self, TypedDict

import torch
from torch import Tensor, nn

from torch_tensor0.engine._domain import Condition
from torch_tensor0.engine._draw import Draw
from torch_tensor0.engine._family import Outputs
from torch_tensor0.engine._keys import key_from, next_key, random_key
from torch_tensor0.engine._operator import paths
from torch_tensor0.engine._program import Port
from torch_tensor0.engine._sobol import check_dimension
from torch_tensor0.engine._tables import Tables, tables_of
from torch_tensor0.ops._arguments import as_dtype, as_int, as_int_within, constant
from torch_tensor0.ops._device import DeviceLike, resolve_device
from torch_tensor0.ops._library import native
from torch_tensor0.ops._torch_internals import call
from torch_tensor0.processes import _calls
from torch_tensor0.processes._curve_reading import traced_if_possible
from torch_tensor0.processes._estimates import Estimate
from torch_tensor0.processes._parameters import (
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
from torch_tensor0.processes._program_cache import (
    PLAIN,
    RESERVED_INPUTS,
    VALID,
    Summary,
    Variant,
    outline_of,
    program_of,
)
from torch_tensor0.processes._statistics import Statistic
from torch_tensor0.processes._variation import (
    GRID,
    RISING_FROM_ZERO,
    check_name,
    is_varying,
    own_shapes,
    result_class,
    sample_with_sampler,
    varied_tables,
    vary,
    walk_variant,
)

_DEFAULT_BUDGET = 1 << 30
_MAX_BUDGET = 1 << 60
_PRECISIONS = (torch.float32, torch.float64)

Key = int | Tensor
Points = int | Sequence[int] | Tensor


class Common(TypedDict, total=False):
    """The keywords that every process takes. See :class:`Process`."""

    seed: Key | None
    device: DeviceLike | None
    dtype: Any
    batch_budget: int | None
    times: Value | None
    statistics: Mapping[str, Statistic] | None
    sampler: str | None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _default_budget() -> int:
    setting = os.environ.get("TENSOR0_BATCH_BYTES")
    if not setting:
        return _DEFAULT_BUDGET
    if not setting.isdecimal() or not 1 <= int(setting) <= _MAX_BUDGET:
        raise ValueError(
            f"TENSOR0_BATCH_BYTES must be a positive number of bytes, such as 1073741824; got {setting!r}."
        )
    return int(setting)


class Process(nn.Module):
    """A stochastic process on a grid of ``n`` points. Its parameters are attributes, held as tensors.

    A parameter is a number, a NumPy value, a list, a tensor or an ``nn.Parameter``. Those with axes broadcast
    to a batch shape ``B``, and every member of the batch sees the same noise. Every process also takes:

    Args:
        seed: Starts a stream of its own, which each call advances. Without one, each call takes a key from
            torch's generator.
        device: Where to sample. By default the device of the tensor arguments, else torch's default.
        dtype: float32 or float64. By default that of the tensor arguments, else torch's default.
        batch_budget: Bytes for scratch and chunks. By default ``TENSOR0_BATCH_BYTES``, else 1 GiB.
        times: An uneven grid of ``n`` times from 0, in place of ``t``.
        statistics: Further results by name, such as ``{"high": RunningMax()}``, which the kernel keeps.
        sampler: ``"independent"``, ``"antithetic"`` or ``"sobol"``.
    """

    _version = 1  # Of the state_dict.

    _domain: ClassVar[tuple[Condition, ...]]
    _declare: ClassVar[Callable[..., Outputs]]
    _result: ClassVar[Callable[..., Any] | None] = None
    _components: ClassVar[int | None] = None  # Values at a point, for a model whose program cannot say.
    _variations: ClassVar[tuple[str, ...]] = ("PerStep", "PerPath", "times", "statistics", "sampler", "noise")
    _most_points: ClassVar[int] = native.MAX_GRID_POINTS

    t: Tensor
    stream: Tensor | None
    _like: Tensor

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
        self.batch_budget = (
            _default_budget()
            if batch_budget is None
            else as_int_within("batch_budget", batch_budget, 1, _MAX_BUDGET)
        )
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
                owner, self.n, parameters, self._shapes, times, statistics, sampler, _reserved(type(self))
            )
            self._require_variations(self._variant)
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
        self.register_buffer("stream", None if seed is None else key_from("seed", seed, place).clone())

        numbers = {name: value for name, value in values.items() if not isinstance(value, Tensor)}
        tensors.update(
            zip(numbers, constant(list(numbers.values()), torch.float64, place).unbind(), strict=True)
        )
        for name, value in parameters.items():
            if isinstance(value, nn.Parameter):
                self.register_parameter(name, value)
            else:
                self.register_buffer(name, value if isinstance(value, Tensor) else tensors[name].to(place))
        self._numeric = tuple(name for name, value in parameters.items() if not isinstance(value, Tensor))
        self._names = tuple(parameters)
        declared = [*("t" if name == GRID else name for name in parameters), *functions]
        self._widths = tuple((name, self._width(name)) for name in declared)
        for name, function in functions.items():
            setattr(self, name, traced_if_possible(owner, name, function))
        whole = [c.names for c in conditions if c.is_whole and all(name in parameters for name in c.names)]
        self._checked_whole = tuple(name for name in parameters if any(name in names for names in whole))
        if not self._is_plain:
            outputs, _, draws, _ = self._outline(self._variant)
            names = [name for name, _ in outputs]
            for name in names[len(names) - len(self._variant.statistics) :]:
                check_name(
                    owner,
                    name,
                    (
                        *names[: len(names) - len(self._variant.statistics)],
                        *getattr(type(self)._result, "_fields", ()),
                    ),
                )
            if self._variant.sampler == "sobol":
                check_dimension(owner, len(draws), self.n - 1)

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

    @property
    def noise_shape(self) -> tuple[int, int]:
        """Of one path's ``noise``: the normal, uniform and exponential draws of a step, and the steps."""
        self._require_variations(variant := self._variant._replace(takes_noise=True))
        return len(self._outline(variant)[2]), self.n - 1

    def device_ready(self) -> bool:
        """Whether the whole process runs inside one kernel on its device."""
        return self.device_fallback() is None

    def device_fallback(self) -> str | None:
        """Why part of the process is stepped in PyTorch instead; None if no part is."""
        return None

    def sample(self, *, at: Points | None = None, key: Key | None = None) -> Any:
        """One path: shape ``(*B, n)``, or a named tuple of such. See :meth:`sample_par`."""
        if at is None and (outputs := self._short_call(1, key, 0)):
            return self._pack([output[0] for output in outputs])
        inputs, batch = self._inputs()
        outputs = self._run(inputs, batch, self._draw(key, 1, 0), self._columns(at))
        return self._results_of([output.squeeze(len(batch)) for output in outputs])

    def sample_par(
        self,
        m: int,
        *,
        at: Points | None = None,
        key: Key | None = None,
        first_path: int = 0,
        noise: Any = None,
        out: Any = None,
        mesh: Any = None,
    ) -> Any:
        """``m`` paths: a contiguous tensor of shape ``(*B, m, n)``, or a named tuple of such.

        Args:
            m: The number of paths.
            at: The grid points to store, in any order; negative ones count from the end. All by default.
            key: An int or a key tensor. It fixes the draw and advances nothing.
            first_path: Give paths ``first_path`` to ``first_path + m - 1`` of the draw.
            noise: Standard normals of shape ``(m, *noise_shape)``, which stand in for the plain draws.
            out: Tensors on the host to fill, a chunk at a time.
            mesh: A ``DeviceMesh``. Each rank draws its share, and the results are ``DTensor``s.
        """
        m, first_path = path_range(m, first_path, 0)
        if noise is None and out is None and mesh is None:
            if at is None and (outputs := self._short_call(m, key, first_path)):
                return self._pack(outputs)
            (inputs, batch), columns = self._inputs(), self._columns(at)
            return self._results_of(self._run(inputs, batch, self._draw(key, m, first_path), columns))
        return _calls.sample_par(self, m, first_path, at, key, noise, out, mesh)

    def forward(self, m: int, **options: Any) -> Any:
        """The same as :meth:`sample_par`."""
        return self.sample_par(m, **options)

    def sample_map(
        self,
        m: int,
        f: Callable[[Any], Any],
        *,
        at: Points | None = None,
        key: Key | None = None,
        first_path: int = 0,
        noise: Any = None,
        mesh: Any = None,
    ) -> Any:
        """``f(self.sample_par(m))``, computed over chunks of paths that fit the batch budget.

        ``f`` returns a tensor, or a tuple or dict of them, with one entry for each path on axis ``len(B)``.
        It may be called again on the same paths during the backward pass.
        """
        return _calls.sample_map(self, f, *path_range(m, first_path, 0), at, key, noise, mesh)

    def expectation(
        self,
        f: Callable[[Any], Tensor],
        m: int,
        *,
        at: Points | None = None,
        key: Key | None = None,
        first_path: int = 0,
        noise: Any = None,
        mesh: Any = None,
        target_stderr: float | None = None,
        progress: bool = False,
    ) -> Estimate:
        """The mean of ``f`` over ``m`` paths, with its standard error. ``f`` is as in :meth:`sample_map`.

        The gradient of the mean includes a likelihood ratio for rates of jumps and of regimes.

        Args:
            mesh: The ranks share the paths. Each gets the whole estimate, and its whole gradient.
            target_stderr: Stop before ``m`` paths once every standard error is at most this.
            progress: Show a bar. It needs tqdm.
        """
        if not callable(f):
            raise TypeError(f"expectation takes the function first and then m, but f is {f!r}.")
        return _calls.expectation(
            self, f, *path_range(m, first_path, 1), at, key, noise, mesh, target_stderr, progress
        )

    def greeks(
        self,
        f: Callable[[Any], Tensor],
        m: int,
        wrt: Sequence[Tensor],
        *,
        at: Points | None = None,
        key: Key | None = None,
        mesh: Any = None,
        progress: bool = False,
    ) -> tuple[Estimate, tuple[Estimate, ...]]:
        """The mean of ``f`` and its gradient in each tensor of ``wrt``, all with standard errors.

        They come from 32 independent batches, which share at least ``m`` paths. If the mean has several
        entries, the gradients are those of their sum.
        """
        return _calls.greeks(self, f, path_range(m, 0, 1)[0], wrt, at, key, mesh, progress)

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
        return tables_of(make, settings, values, self._numeric, self._like, is_pure)

    def _require_variations(self, variant: Variant) -> None:
        asked = {
            "PerStep": variant.per_step,
            "PerPath": variant.per_path,
            "times": variant.is_uneven,
            "statistics": variant.statistics,
            "sampler": variant.sampler != PLAIN.sampler,
            "noise": variant.takes_noise,
        }
        for name in (name for name, is_asked in asked.items() if is_asked and name not in self._variations):
            what = "a parameter that changes with time" if name == "PerStep" else name
            raise ValueError(
                f"{type(self).__name__} is not a recursion on its grid, so it cannot take {what}."
            )
        if variant.takes_noise and variant.sampler != PLAIN.sampler:
            raise ValueError(
                f"{type(self).__name__}: noise takes the place of sampler={variant.sampler!r}. Drop one."
            )

    def _checks(self) -> tuple[Condition, ...]:
        """Those that are made where values can be read. Varying values are checked on their own."""
        checks, varying = (
            self._conditions(*self._options.values()) + self._early_checks(),
            (*self._variant.per_step, *self._variant.per_path),
        )
        if self._is_plain:
            return checks
        kept = [
            c
            for c in checks
            if not any(name in varying for name in c.names) or (len(c.names) == 1 and not c.is_whole)
        ]
        return (*kept, RISING_FROM_ZERO)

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
            if value.device != device or value.dtype not in _PRECISIONS:
                value = value.to(device, torch.float64)
            if name not in tables and name in self._shapes:
                value = value.flatten(-len(self._shapes[name]))
            own = value.shape[-1:] if name in tables or name in self._shapes else ()
            inputs[name] = (
                value.expand(*batch, *own).reshape(batch.numel(), *own) if value.dim() > len(own) else value
            )
        return inputs, batch

    def _short_call(self, m: int, key: Key | None, first_path: int) -> list[Tensor] | None:
        """What the general way gives if there is nothing to prepare, in a third of its fixed cost.

        Else None.
        """
        if torch.compiler.is_compiling() or not self._is_plain or self._shapes or not self._only_declares():
            return None
        (text, names, _), buffers, parameters = self._program(), self._buffers, self._parameters
        like: Any = buffers["_like"]
        inputs: list[Any] = [buffers[name] if name in buffers else parameters.get(name) for name in names]
        device = like.device
        for value in inputs:
            if value is None or value.ndim or value.dtype not in _PRECISIONS or value.device != device:
                return None
        return call(
            paths,
            inputs,
            text,
            self._key(key, device),
            inputs,
            m,
            first_path,
            self.n,
            None,
            like.dtype,
            self.batch_budget,
        )

    def _only_declares(self) -> bool:
        """Whether its program is all that it runs."""
        model: Any = type(self)
        return _keeps_the_hooks(model)

    def _key(self, key: Key | None, device: torch.device) -> Tensor:
        if key is not None:
            return key_from("key", key, device)
        stream = self._buffers["stream"]
        return random_key(device) if stream is None else next_key(stream)

    def _draw(self, key: Key | None, m: int, first_path: int) -> Draw:
        return Draw(self._key(key, self.device), m, first_path, self.dtype, self.batch_budget)

    def _columns(self, at: Any) -> list[int] | None:
        if at is None:
            return None
        listed = at.tolist() if hasattr(at, "tolist") else at
        points = [
            as_int("each entry of at", point)
            for point in (listed if isinstance(listed, Sequence) else [listed])
        ]
        for point in points:
            if not -self.n <= point < self.n:
                raise ValueError(
                    f"at holds {point}, but the grid has {self.n} points. Use {-self.n} to {self.n - 1}."
                )
        return [point % self.n for point in points]

    def _run(self, inputs: Tables, batch: torch.Size, draw: Draw, columns: list[int] | None) -> list[Tensor]:
        if self._variant.sampler == PLAIN.sampler:
            outputs = self._sample_within_budget(inputs, batch, draw, columns)
        else:
            outputs = sample_with_sampler(self, inputs, batch, draw, columns)
        return [output.unflatten(0, batch) for output in outputs] if len(batch) > 1 else outputs

    def _sample_within_budget(
        self, inputs: Tables, batch: torch.Size, draw: Draw, columns: list[int] | None
    ) -> list[Tensor]:
        return self._sample(inputs, draw, columns)

    def _program(self) -> Summary:
        return program_of(type(self), self._widths, tuple(self._options.values()), tuple(self._variant))

    def _outline(self, variant: Variant) -> Any:
        return outline_of(type(self), self._widths, tuple(self._options.values()), tuple(variant))

    def _sample(self, inputs: Tables, draw: Draw, columns: list[int] | None) -> list[Tensor]:
        return self._walk(inputs, draw, self.n, columns)

    def _walk(self, inputs: Tables, draw: Draw, n: int, columns: list[int] | None) -> list[Tensor]:
        if self._is_plain and draw.noise is None and not draw.is_scored:
            return self._execute(PLAIN, False, inputs, draw, n, columns)
        variant = self._variant._replace(takes_noise=draw.noise is not None, is_scored=draw.is_scored)
        return walk_variant(self, variant, inputs, draw, n, columns)

    def _execute(
        self, variant: Variant, is_first: bool, inputs: Tables, draw: Draw, n: int, columns: list[int] | None
    ) -> list[Tensor]:
        program = program_of(
            type(self), self._widths, tuple(self._options.values()), tuple(variant), is_first
        )
        return self._run_program(program, inputs, draw, n, columns)

    def _run_program(
        self, program: Summary, inputs: Tables, draw: Draw, n: int, columns: list[int] | None
    ) -> list[Tensor]:
        text, names, _ = program
        stored = None if columns is None else sorted(set(columns)) or [0]
        outputs = draw.run(text, [inputs[name] for name in names], n, stored)
        if columns is None or stored is None or stored == columns:
            return outputs
        position = {point: column for column, point in enumerate(stored)}
        return self._select(outputs, [position[point] for point in columns])

    def _select(self, outputs: list[Tensor], columns: list[int] | None) -> list[Tensor]:
        if columns is None:
            return outputs
        order = constant(columns, torch.int64, self.device)
        return [output.index_select(-1, order) for output in outputs]

    def _path_values(self, columns: list[int] | None) -> int:
        return (self._components or self._program()[2]) * (self.n if columns is None else len(columns))

    def _pack(self, outputs: list[Tensor]) -> Any:
        result = type(self)._result
        return outputs[0] if result is None else result(*outputs)

    def _results_of(self, outputs: list[Tensor]) -> Any:
        """The model's own, followed by its statistics."""
        count = len(outputs) - len(self._variant.statistics)
        if count == len(outputs):
            return self._pack(outputs)
        own, names = self._pack(outputs[:count]), [name for name, _ in self._outline(self._variant)[0]]
        fields = own._fields if hasattr(own, "_fields") else (names[0] if count == 1 else "x",)
        return result_class((*fields, *names[count:]))(
            *(own if isinstance(own, tuple) else (own,)), *outputs[count:]
        )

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
        if name in getattr(self, "_names", ()):
            converted = self._converted(name, value)
            check_domain(type(self).__name__, self._checks(), {**self._values(), name: converted})
            self._numeric = tuple(other for other in self._numeric if other != name)
            if not isinstance(value, Tensor):
                self._numeric += (name,)
                value = torch.as_tensor(converted, dtype=torch.float64, device=self.device)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        target = fn(self._like)
        _checked_precision(type(self).__name__, target.dtype)
        numbers = {name: getattr(self, name) for name in self._numeric}
        super()._apply(fn, recurse)
        # Numbers stay in float64, so that a process that was moved equals one that was built there.
        for name, value in numbers.items():
            if getattr(self, name).dtype != value.dtype:
                self._buffers[name] = value.to(target.device)
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any) -> None:
        version = local_metadata.get("version", 1)
        if version > self._version:
            raise ValueError(
                f"This state_dict has format version {version}, but this release reads up to "
                f"{self._version}. Upgrade torch-tensor0."
            )
        if self.stream is None and f"{prefix}stream" in state_dict:
            self.stream = torch.zeros(2, dtype=torch.int64, device=self.device)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _reserved(model: Any) -> tuple[str, ...]:
    own = [name for name in inspect.signature(model).parameters if name != "common"]
    return (
        *(name for name in dir(model) if name[0] != "_"),
        *own,
        *RESERVED_INPUTS,
        GRID,
        "x",
        "t",
        "n",
        "stream",
        "training",
        "batch_budget",
        "family",
    )


@cache
def _keeps_the_hooks(model: Any) -> bool:
    return all(
        getattr(model, hook) is getattr(Process, hook)
        for hook in ("_tables", "_sample", "_sample_within_budget")
    )


def named_parameters(model: Any, params: Any) -> dict[str, Any]:
    """Those that a user names."""
    if not isinstance(params or {}, Mapping):
        raise TypeError(f"{model.__name__}: params must be a dict from names to values, got {params!r}.")
    for name in params or {}:
        check_name(model.__name__, name, _reserved(model))
    return dict(params or {})


def _validity(model: Any, options: tuple[Any, ...], /, **values: Tensor) -> Tables:
    checks = [
        condition.holds(*[values[name].detach() for name in condition.names])
        for condition in model._conditions(*options)
        if condition.is_whole and all(name in values for name in condition.names)
    ]
    return {VALID: torch.stack(torch.broadcast_tensors(*checks), -1).all(-1, keepdim=True)}


def _checked_precision(owner: str, dtype: torch.dtype) -> torch.dtype:
    if dtype not in _PRECISIONS:
        raise ValueError(
            f"{owner}: dtype must be float32 or float64, got {dtype}. "
            "Pass dtype=, and convert the paths afterwards."
        )
    return dtype


def path_range(m: Any, first_path: Any, fewest: int) -> tuple[int, int]:
    count = as_int_within("the number of paths m", m, fewest, native.MAX_PATH_INDEX)
    return count, as_int_within("first_path", first_path, 0, native.MAX_PATH_INDEX - count)
