"""The base class of every model: a module that holds its parameters, and the calls that sample it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from operator import is_
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.operators._keys import (
    branched,
    key_from,
    new_key_stream,
    next_key,
    passing_key,
    random_key,
)
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.modelling._arguments import (
    collected_arguments,
)
from torch_tensor0.modelling._assignment import fixed_error, marking_construction
from torch_tensor0.modelling._definition import Definition, check_program, definition_from
from torch_tensor0.modelling._documentation import documented
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._holder import Holder, Part
from torch_tensor0.modelling._hooks import Hooks, draft_of, result_class_of
from torch_tensor0.modelling._parameters import (
    Value,
    as_parameter,
    check_parameters,
    device_of_process,
    dtype_of,
    tensors_in,
    with_shape,
)
from torch_tensor0.modelling._retracing import with_present_formulas
from torch_tensor0.modelling._stored_form import STORED_VERSION, present_arguments, restored, stored, upgraded
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import SAMPLERS
from torch_tensor0.ops._arguments import as_dtype, constant
from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.ops._modes import is_real_tensor, may_differentiate_real
from torch_tensor0.ops._randomness import keep_from_broadcast, worker_seed
from torch_tensor0.processes._constructor import (
    SHARED_ARGUMENTS,
    SharedKeywords,
    checked_budget,
    checked_precision,
    constructor_of,
)
from torch_tensor0.sampling import _calls, _greeks, _means
from torch_tensor0.sampling._calls import path_range
from torch_tensor0.sampling._derivatives import derivatives_from
from torch_tensor0.sampling._fused import fused_question
from torch_tensor0.sampling._points import Located, selection_of
from torch_tensor0.sampling._question import Question
from torch_tensor0.sampling._resuming import check_resumable, refuse_missed_jumps, resumed_call, states_of
from torch_tensor0.sampling._sampler import Sampler
from torch_tensor0.sampling._state import State

Key = int | Tensor
Points = int | Sequence[int] | Tensor
Payoff = Callable[[Any], Tensor | Mapping[Any, Tensor]]
Control = tuple[Callable[[Any], Tensor], Value]


class _Kept(NamedTuple):
    """A direct sampler on the very tensors that a process holds. It serves for as long as those stay."""

    sampler: Sampler
    tensors: tuple[Tensor | None, ...]
    path_axes: list[int]  # Counted from the end, as a tensor may gain a batch axis in place.
    may_share_key: bool  # Its keys come from torch's CPU generator, and so need no tensor of their own.


class Process(Holder, Hooks, SharedKeywords):
    """The base class of the stochastic processes: an ``nn.Module`` that samples paths on ``n`` points.

    A model's parameters are attributes, held as tensors. Each may be given as a number, a NumPy value, a
    list, a tensor or an ``nn.Parameter``. Parameters with axes broadcast to a batch shape ``B``, and every
    member of the batch sees the same noise. Every model also takes ``seed``, ``device``, ``dtype``,
    ``batch_budget``, ``times``, ``statistics`` and ``sampler``. For a model of your own, use :class:`Sde` or
    :class:`Recursion`.

    Example:
        >>> from torch_tensor0.processes import Gbm
        >>> process = Gbm(mu=0.05, sigma=[0.1, 0.2, 0.3], n=13, seed=1)
        >>> process.sample_par(500).shape
        torch.Size([3, 500, 13])
    """

    if TYPE_CHECKING:
        _like: Tensor = field(init=False)

    _version = 1  # Of the state_dict.
    _is_under_construction = False
    _worker = None  # The seed of the DataLoader worker that the stream belongs to, if any.
    _kept = None  # See _Kept. Any assignment drops it.

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if arguments := collected_arguments(cls, SHARED_ARGUMENTS):
            cls.__arguments__ = arguments
        if "__init__" in vars(cls):  # A user's own constructor, whose arguments we do not know.
            cls.__init__ = marking_construction(cls.__init__)  # type: ignore[method-assign]
            return
        if arguments:
            cls.__init__ = constructor_of(cls, Process.__init__)  # type: ignore[method-assign]
        if cls.__doc__ and hasattr(cls.__init__, "__signature__"):
            cls.__doc__ = documented(cls.__doc__, cls.__arguments__, result_class_of(cls))

    @marking_construction
    def __init__(self, /, *args: Any, **keywords: Any) -> None:
        super().__init__()
        if not hasattr(self, "__arguments__"):
            raise TypeError(
                f"{type(self).__name__} is no model. Build one such as Gbm, or your own with Sde."
            )
        draft = draft_of(type(self), args, keywords)
        self._definition = definition_from(draft)
        self._names = self._definition.names
        object.__setattr__(self, "n", draft.n)
        self.batch_budget = checked_budget(draft.given["batch_budget"])
        self._take_parameters(draft)
        if draft.given["seed"] is not None:
            self._start_stream("seed", draft.given["seed"])
        for name, value in draft.attributes.items():
            setattr(self, name, value)
        if not self._definition.variant.is_default or draft.is_traced_now:
            check_program(self._definition)
        self._inspect({})

    @property
    def device(self) -> torch.device:
        """The device on which the process samples."""
        return self._buffers["_like"].device  # type: ignore[union-attr]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the paths."""
        return self._buffers["_like"].dtype  # type: ignore[union-attr]

    @property
    def batch_shape(self) -> torch.Size:
        """The shape ``B`` to which the parameters broadcast. It comes first in every result."""
        return values_of(self).batch_shape

    @property
    def times(self) -> Tensor:
        """The times of the points: shape ``(n,)``, after the axes of ``t`` if it has any.

        They are the ends of the increments for a noise, and count from 0 for a series or for events.
        """
        return self._definition.grid.times(values_of(self))

    @property
    def noise_shape(self) -> tuple[int, int]:
        """The shape ``(draws, steps)`` that one path has in the ``noise`` argument of :meth:`sample_par`.

        ``draws`` counts the normal, uniform and exponential variates of one step.
        """
        return self._definition.noise_shape()

    def device_ready(self) -> bool:
        """Whether the whole process runs in native kernels, with no part left to slower PyTorch code."""
        return self.device_fallback() is None

    def device_fallback(
        self, f: Payoff | None = None, *, at: Points | None = None, at_times: Value | None = None
    ) -> str | None:
        """Why part of the process runs in PyTorch and not in a kernel; None if no part does.

        With a payoff ``f``, it also says why :meth:`expectation` and :meth:`greeks` would store the points
        ``at`` or ``at_times`` and leave ``f`` to PyTorch.

        Example:
            >>> from torch_tensor0.processes import Gbm
            >>> Gbm(0.05, 0.2, 13).device_fallback(lambda x: (x.mean(1) - 1).relu()) is None
            True
        """
        if f is None:
            return with_present_formulas(self._definition, values_of(self))[0].fallback()
        sampler, _, _, columns, *_ = self._call(1, 0, at, at_times, None)
        fused = fused_question(sampler, Question("device_fallback", f, None, Tensor), columns)
        reasons = [sampler.definition.fallback(), fused if isinstance(fused, str) else None]
        return " ".join([reason for reason in reasons if reason]) or None

    def sample(
        self, *, at: Points | None = None, at_times: Value | None = None, key: Key | None = None
    ) -> Any:
        """Draw one path.

        Args:
            at: The numbers of the grid points to store; negative ones count from the end. All by default.
            at_times: The times of those points, in place of ``at``.
            key: An int or a key tensor. The same key gives the same path, and advances no random stream.

        Returns:
            A tensor of shape ``(*batch_shape, n)``. A model with several results gives a named tuple of them.
        """
        return self._sample(1, 0, at, at_times, key, is_single=True)

    def sample_par(
        self,
        m: int,
        *,
        at: Points | None = None,
        at_times: Value | None = None,
        key: Key | None = None,
        first_path: int = 0,
        start: State | None = None,
        noise: Any = None,
        out: Any = None,
        mesh: Any = None,
    ) -> Any:
        """Draw ``m`` paths at once.

        Args:
            m: The number of paths.
            at: The numbers of the grid points to store, in any order; negative ones count from the end. All
                by default.
            at_times: The times of those points, in place of ``at``. Each must be on the grid, to rounding.
            key: An int or a key tensor. The same key gives the same paths, and advances no random stream.
            first_path: Give paths ``first_path`` to ``first_path + m - 1`` of the draw.
            start: A :class:`State` to go on from, with its own key. The points are then those from its own
                on, and ``first_path`` counts among its paths.
            noise: Standard normals of shape ``(m, *noise_shape)``, which stand in for the model's draws.
            out: Tensors on the host to fill, a chunk at a time.
            mesh: A ``DeviceMesh``. Each rank draws its share, and the results are ``DTensor``s.

        Returns:
            A contiguous tensor of shape ``(*batch_shape, m, n)``. A model with several results gives a named
            tuple of them.

        Example:
            >>> from torch_tensor0.processes import Gbm
            >>> Gbm(0.05, 0.2, 13).sample_par(1000, at=[6, -1], key=1).shape
            torch.Size([1000, 2])
        """
        m, first_path = path_range(m, first_path, 0)
        if start is None and noise is None and out is None and mesh is None:
            return self._sample(m, first_path, at, at_times, key, is_single=False)
        call = self._call(m, first_path, at, at_times, key, start)
        return _calls.sample_par(call._replace(noise=noise, mesh=mesh), out)

    def sample_state(
        self,
        m: int,
        *,
        at: Points | None = None,
        at_times: Value | None = None,
        key: Key | None = None,
        first_path: int = 0,
        start: State | None = None,
    ) -> Any:
        """Draw ``m`` paths up to a grid point, and return all that is needed to continue them from there.

        The result is a :class:`State`, or a list of them if ``at`` or ``at_times`` lists several points.
        Passed as ``start=``, a state gives the rest of the very paths that :meth:`sample_par` draws with the
        same keywords. :meth:`State.branch` gives them fresh noise instead.

        Example:
            >>> from torch_tensor0.processes import Gbm
            >>> process = Gbm(0.05, 0.2, 13)
            >>> early, late = process.sample_state(100, at=[3, 9], key=1)
            >>> process.sample_par(100, start=late).shape
            torch.Size([100, 4])
        """
        points: Any = at_times if at is None else at
        if points is None:
            raise TypeError(f"{type(self).__name__}: sample_state needs the points, as at or at_times.")
        check_resumable(self._definition)
        states = states_of(
            self._definition, self._call(*path_range(m, first_path, 0), at, at_times, key, start)
        )
        are_several = isinstance(points, Sequence) or getattr(points, "ndim", 0) > 0
        return states if are_several else states[0]

    def forward(self, m: int, **options: Any) -> Any:
        """Calling a process samples it: ``process(m)`` is ``process.sample_par(m)``."""
        return self.sample_par(m, **options)

    def sample_map(
        self,
        m: int,
        f: Callable[[Any], Any],
        *,
        at: Points | None = None,
        at_times: Value | None = None,
        key: Key | None = None,
        first_path: int = 0,
        start: State | None = None,
        noise: Any = None,
        mesh: Any = None,
    ) -> Any:
        """Compute ``f(self.sample_par(m))`` in chunks of paths, which need not all fit in memory at once.

        ``batch_budget`` bounds the size of a chunk. The keywords are those of :meth:`sample_par`.

        Args:
            m: The number of paths.
            f: It takes a chunk of paths, and returns a tensor, or a tuple or dict of them, with one entry for
                each path on the axis after ``batch_shape``. An entry must depend on its own path alone.
        """
        call = self._call(*path_range(m, first_path, 0), at, at_times, key, start)
        return _calls.sample_map(call._replace(noise=noise, mesh=mesh), f)

    def expectation(
        self,
        f: Payoff,
        m: int,
        *,
        at: Points | None = None,
        at_times: Value | None = None,
        key: Key | None = None,
        first_path: int = 0,
        start: State | None = None,
        noise: Any = None,
        mesh: Any = None,
        control: Control | Sequence[Control] | None = None,
        target_stderr: float | None = None,
        progress: bool = False,
    ) -> Any:
        """Estimate the mean of the payoff ``f`` from ``m`` paths, as ``Estimate(mean, stderr)``.

        The gradient of the mean includes a likelihood ratio for rates of jumps and of regimes. Keywords that
        are not listed here are as in :meth:`sample_par`.

        Args:
            f: It takes a chunk of paths, and returns a tensor with one entry for each path on the axis
                after ``batch_shape``. If it returns a dict of tensors, the result is a dict of estimates. It
                is traced into the kernel, so it should have no side effects. See :meth:`device_fallback`.
            m: The number of paths.
            mesh: The ranks share the paths. Each gets the whole estimate, and its whole gradient.
            control: A pair ``(g, known_mean)`` of a control variate and its exact mean, or a list of such.
                ``g`` is a function like ``f``. Each entry of ``f`` is regressed on all the controls' entries.
            target_stderr: Stop before ``m`` paths once every standard error is at most this, and rests on
                enough paths to be believed. With ``PerPath`` values or ``noise``, all paths are used.
            progress: Show a bar. It needs tqdm.

        Example:
            >>> from torch_tensor0.processes import Gbm
            >>> process = Gbm(0.0, 0.2, 13, x0=100.0)
            >>> call = process.expectation(lambda x: (x[:, 0] - 100).relu(), 100_000, at=[-1], key=1)
            >>> bool(abs(call.mean - 7.966) < 3 * call.stderr)
            True
        """
        question = Question("expectation", f, control, Tensor)
        call = self._call(*path_range(m, first_path, 1), at, at_times, key, start)
        refuse_missed_jumps(call)
        return _means.expectation(call._replace(noise=noise, mesh=mesh), question, target_stderr, progress)

    @never_compiled
    def greeks(
        self,
        f: Payoff,
        m: int,
        wrt: Sequence[Tensor],
        *,
        at: Points | None = None,
        at_times: Value | None = None,
        key: Key | None = None,
        first_path: int = 0,
        start: State | None = None,
        noise: Any = None,
        mesh: Any = None,
        control: Control | Sequence[Control] | None = None,
        jacobian: bool = False,
        order: int = 1,
        progress: bool = False,
    ) -> Any:
        """Estimate the mean of the payoff ``f`` and its derivatives, each with a standard error.

        The result is a pair: the ``Estimate`` of the mean, and one ``Estimate`` for each tensor in ``wrt``.
        The paths and the mean are those of :meth:`expectation`, which explains the keywords that are not
        listed here. If ``f`` returns a dict, each estimate becomes a dict of them.

        Args:
            f: The payoff, a function of a chunk of paths.
            m: The number of paths.
            wrt: Tensors that require a gradient, and that the process or ``f`` uses.
            control: Control variates, on which each derivative is regressed with weights of its own.
            jacobian: Give each entry of the mean its own derivatives, of shape ``(*mean.shape,
                *tensor.shape)``. Otherwise they are those of the sum of its entries.
            order: With 2, the result is ``(estimate, first, second)``. ``second[i][j]`` is the derivative of
                ``first[i]`` in ``wrt[j]``, whose axes come last.

        Example:
            >>> import torch
            >>> from torch_tensor0.processes import Gbm
            >>> spot = torch.tensor(100.0, requires_grad=True)
            >>> process = Gbm(0.0, 0.2, 13, x0=spot)
            >>> price, (delta,) = process.greeks(lambda x: (x[:, -1] - 100).relu(), 100_000, [spot], key=1)
            >>> round(delta.mean.item(), 2)
            0.54
        """
        question = Question("greeks", f, control, Tensor)
        derivatives = derivatives_from(wrt, order, jacobian)
        with torch.inference_mode(False), torch.enable_grad():
            call = self._call(*path_range(m, first_path, 1), at, at_times, key, start)
            refuse_missed_jumps(call)
            return _greeks.greeks(call._replace(noise=noise, mesh=mesh), question, derivatives, progress)

    def extra_repr(self) -> str:
        """The arguments of the process, as ``repr`` shows them."""

        def shown(value: Tensor) -> str:
            is_number = value.dim() == 0 and not value.is_meta
            return f"{value.item():g}" if is_number else f"<{'x'.join(map(str, value.shape))}>"

        definition = self._definition
        parts = [f"{name}={shown(value)}" for name, value in self._tensors().items()]
        for name, value in {"n": definition.n, **definition.settings}.items():
            if isinstance(value, (str, int, float)) and (name != "use_sym" or value):
                parts.append(f"{name}={value!r}")
        if definition.variant.sampler != SAMPLERS[0]:
            parts.append(f"sampler={definition.variant.sampler!r}")
        return ", ".join([*parts, f"device={str(self.device)!r}", f"dtype={self.dtype}"])

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(nn.Module)})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._names:
            self._assign_parameter(name, value)
        elif self._is_under_construction or name.startswith("_"):
            super().__setattr__(name, value)
        elif name in ("seed", "stream"):
            self._start_stream(name, value)
        elif name == "batch_budget":
            object.__setattr__(self, name, checked_budget(value))
        elif name in self._definition.replacers:
            super().__setattr__(name, self._definition.replacers[name](values_of(self), name, value))
        elif name == "n" or name in self.__arguments__.by_name or name in self._definition.fixed_names:
            raise fixed_error(type(self).__name__, name, value)
        else:
            super().__setattr__(name, value)
        if self._kept is not None:
            object.__setattr__(self, "_kept", None)

    def __getstate__(self) -> dict[str, Any]:
        """The stored form of a process: a version, its arguments, and what torch stores of any module."""
        among_arguments = [
            name for name in self._definition.attributes if isinstance(getattr(self, name), Formula)
        ]
        module = {
            name: value
            for name, value in super().__getstate__().items()
            if name not in (*_DERIVED, *among_arguments)
        }
        return {
            "version": STORED_VERSION,
            "arguments": stored(present_arguments(self._definition, values_of(self))),
            "numeric": self._numeric,
            "parts": {name: [tuple(part) for part in parts] for name, parts in self._parts.items()},
            "worker": self._worker,
            "module": module,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgraded(type(self), state)
        draft = draft_of(type(self), (), restored(state["arguments"]))
        definition = definition_from(draft)
        module = state["module"]
        # The module's own attributes win: for a function that was not traced, the draft has only a stand-in.
        held = {*module["_modules"], *module["_parameters"], *module["_buffers"]}
        super().__setstate__(
            {name: value for name, value in draft.attributes.items() if name not in held} | module
        )
        self.__dict__.update(
            _definition=definition,
            _names=definition.names,
            _numeric=state["numeric"],
            _parts={name: tuple(Part(*part) for part in parts) for name, parts in state["parts"].items()},
            _worker=state["worker"],
        )

    def _take_parameters(self, draft: Draft) -> None:
        """Check the parameters, settle the device and the dtype, and hold them."""
        owner, parameters = draft.owner, draft.parameters
        values = {name: self._converted(name, value) for name, value in parameters.items()}
        check_parameters(owner, values, draft.shapes, self._definition.checks)

        given = tensors_in(list(parameters.values()))
        device, dtype = draft.given["device"], draft.given["dtype"]
        place = device_of_process(device, given)
        precision = checked_precision(owner, dtype_of(given) if dtype is None else as_dtype(dtype))
        # Empty, but a buffer, so that it follows .to() and torch.load(map_location=...).
        self.register_buffer("_like", torch.empty(0, dtype=precision, device=place), persistent=False)
        self.register_buffer("stream", None)

        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        numbers = {name: value for name, value in values.items() if not isinstance(value, Tensor)}
        # Each gets a storage of its own: torch.export and safetensors cannot save views of one safely.
        packed = constant(list(numbers.values()), torch.float64, place)
        tensors.update({name: value.clone() for name, value in zip(numbers, packed.unbind(), strict=True)})
        for name, value in parameters.items():
            self._register(name, value if isinstance(value, Tensor) else tensors[name].to(place).contiguous())
            if given:
                self._follow(name, value)
        self._numeric = tuple([name for name, value in parameters.items() if not tensors_in(value)])

    def _assign_parameter(self, name: str, value: Any) -> None:
        owner = type(self).__name__
        values: dict[str, Any] = {**self._tensors(), name: self._converted(name, value)}
        check_parameters(owner, values, self._definition.shapes, self._definition.checks)
        held = value
        if not isinstance(value, Tensor):
            held = torch.as_tensor(values[name], dtype=torch.float64, device=self.device).contiguous()
        shaped = held.expand(self._definition.shapes.get(name, ())) if held.dim() == 0 else held
        self._inspect({name: shaped})
        super().__setattr__(name, held)
        self._follow(name, value)
        others = tuple([other for other in self._numeric if other != name])
        self._numeric = others if tensors_in(value) else (*others, name)

    def _inspect(self, changed: Tables) -> None:
        """Let the model refuse its values, with these parameters ``changed``."""
        for inspection in self._definition.inspections:
            values = values_of(self)
            inspection(self._definition, values._replace(tensors=values.tensors | changed))

    def _converted(self, name: str, value: Any) -> float | Tensor:
        owner, shapes = type(self).__name__, self._definition.shapes
        converted = as_parameter(owner, name, value)
        return with_shape(owner, name, converted, shapes[name]) if name in shapes else converted

    def _tensors(self) -> Tables:
        tensors = {name: getattr(self, name) for name in self._names}
        for name, shape in self._definition.shapes.items():
            if name in tensors and tensors[name].dim() == 0:
                tensors[name] = tensors[name].expand(shape)
        return tensors

    def _call(
        self, m: int, first_path: int, at: Any, at_times: Any, key: Key | None, start: State | None = None
    ) -> _calls.Call:
        values = values_of(self)
        columns = selection_of(self._definition, values, at, at_times)
        if start is not None and key is not None:
            raise ValueError(
                f"{values.owner}: start goes on with its own key, so it conflicts with key={key!r}. For "
                "other noise, pass start.branch(1, key=key)."
            )
        if start is not None:
            return resumed_call(self._definition, values, start, m, first_path, columns)
        return _calls.Call(Sampler(self._definition, values), m, first_path, columns, lambda: self._key(key))

    def _sample(
        self, m: int, first_path: int, at: Any, at_times: Any, key: Key | None, is_single: bool
    ) -> Any:
        """The result of one draw. A small call is mostly fixed cost, which a kept sampler spares it."""
        kept = None if torch.compiler.is_compiling() else self._kept
        if kept and all(map(is_, kept.tensors, (*self._buffers.values(), *self._parameters.values()))):
            sampler = kept.sampler
        else:
            sampler = sampler_of(self)
            kept = self._keep_if_lasting(sampler)
        columns = None
        if at is not None or at_times is not None:
            columns = selection_of(sampler.definition, sampler.values, at, at_times)
        if not kept or isinstance(columns, Located) or may_differentiate_real(sampler.operands):
            outputs = sampler.run(sampler.draw(self._key(key), m, first_path), columns)
            squeeze: Any = Tensor.squeeze
        else:
            drawn = passing_key() if key is None and kept.may_share_key else self._key(key)
            outputs = sampler.run_bare(drawn, m, first_path, columns)
            squeeze = Tensor.squeeze_
        if is_single and kept:
            outputs = [*map(squeeze, outputs, kept.path_axes)]
        elif is_single:
            outputs = [output.squeeze(len(sampler.batch)) for output in outputs]
        return sampler.result(outputs)

    def _keep_if_lasting(self, sampler: Sampler) -> _Kept | None:
        """Keep ``sampler`` for later calls, unless it has anything that each call must make afresh."""
        if torch.compiler.is_compiling() or not sampler.is_direct or sampler.batch:
            return None
        # Tables, converted tensors and those of torch.nn.utils.parametrize are not held.
        held = self._buffers | self._parameters
        are_held = all(tensor is held.get(name) for name, tensor in sampler.inputs.items())
        kept = None
        if are_held and all(
            each is None or (is_real_tensor(each) and each.is_leaf) for each in held.values()
        ):
            path_axes = [-3 if rows else -2 for _, rows in sampler.compiled.outputs]
            may_share_key = self.device.type == "cpu" and held["stream"] is None
            kept = _Kept(sampler, tuple(held.values()), path_axes, may_share_key)
        object.__setattr__(self, "_kept", kept)
        return kept

    def _key(self, key: Key | None) -> Tensor:
        if key is not None:
            return key_from("key", key, self.device)
        stream = self._own_stream()
        return random_key(self.device) if stream is None else next_key(stream)

    def _own_stream(self) -> Tensor | None:
        """The stream to draw from. Every worker of every epoch inherits the same, so each branches off."""
        stream = self._buffers["stream"]
        if stream is not None and (worker := worker_seed()) is not None and worker != self._worker:
            # Not in place: a spawned worker shares the memory with its parent.
            stream = self._buffers["stream"] = branched(stream, worker)
            self._worker = worker
        return stream

    def _start_stream(self, name: str, seed: Key | None) -> None:
        self._buffers["stream"] = None if seed is None else new_key_stream(name, seed, self.device)
        self._worker = worker_seed()

    def _replicate_for_data_parallel(self) -> Self:
        if self._buffers["stream"] is not None:
            raise ValueError(
                f"{type(self).__name__}: DataParallel would copy its stream, so every GPU would draw the "
                "same paths. Leave out the seed, or use DistributedDataParallel with a seed for each rank."
            )
        return super()._replicate_for_data_parallel()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        checked_precision(type(self).__name__, fn(self._like).dtype)
        self._kept = None  # It would keep the old tensors in memory.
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


# The attributes of a process that are not stored as they are.
_DERIVED = ("_definition", "_names", "_numeric", "_parts", "_worker", "_kept", "_is_under_construction")
# Its stream and its numbers are no statistics to agree on: ranks that were given different ones keep them.
keep_from_broadcast(Process)


def definition_of(process: Process) -> Definition:
    """All that was fixed when ``process`` was built."""
    return process._definition


def values_of(process: Process) -> Values:
    """What ``process`` holds now."""
    definition, like = process._definition, process._like
    return Values(
        owner=definition.model.__name__,
        n=definition.n,
        shapes=definition.shapes,
        variant=definition.variant,
        settings=definition.settings,
        tensors=process._tensors(),
        numeric=process._numeric,
        attributes={name: getattr(process, name) for name in definition.attributes},
        like=like,
        is_wide=definition.grid.needs_float64(definition.n, like.dtype),
        budget=process.batch_budget,
    )


def sampler_of(process: Process) -> Sampler:
    """A sampler on what ``process`` holds now."""
    return Sampler(process._definition, values_of(process))


def key_of(process: Process, key: Key | None) -> Tensor:
    """The key of a call that was given ``key``. Without one, it advances the stream of ``process``."""
    return process._key(key)
