"""A user's stochastic differential equation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.ir._arrays import Entries
from torch_tensor0.engine.ir._expr import Expr, rewrite
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, finite, fraction, may_check, throughout
from torch_tensor0.engine.tracing._family import Family, Outputs, normals
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.engine.tracing._in_paths import can_stand_for
from torch_tensor0.engine.tracing._tracer import formulas_of
from torch_tensor0.modelling._arguments import argument, choice, grid_points, horizon, parameter
from torch_tensor0.modelling._assignment import fixed_error
from torch_tensor0.modelling._draft import Draft, another_function
from torch_tensor0.modelling._parameters import (
    Value,
    as_parameter,
    check_domain,
    refuse_missing,
    vector_length,
)
from torch_tensor0.modelling._rates import refuse_discount_curve
from torch_tensor0.modelling._source import Options, Source, Walk
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import PerPath
from torch_tensor0.modelling._variant_reading import changes_with_time, params_argument
from torch_tensor0.modelling.dynamics._drivers import factored, numbered
from torch_tensor0.modelling.dynamics._equation import Equation, Vector, combined
from torch_tensor0.modelling.dynamics._matrices import correlation_matrix, root_source
from torch_tensor0.modelling.dynamics._sde_steps import SCHEMES, Step
from torch_tensor0.modelling.sources._coefficients import hold_formula, trial_value
from torch_tensor0.modelling.sources._fractional import FractionalNoise, fgn_table
from torch_tensor0.modelling.sources._grids import EitherWayGrid
from torch_tensor0.modelling.sources._multiplied_noise import (
    convergence_conditions,
    is_brownian_where_multiplied,
    multiplied_noises,
)
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._modes import transforms_active
from torch_tensor0.processes._process import Process

_FUNCTIONS = ("drift", "diffusion")
_MOST_COMPONENTS = 1 << 15


def _spectra(increments: int, noises: int, *, hurst: Tensor, t: Tensor) -> Tables:
    if noises == 1:
        return fgn_table(increments, hurst=hurst, t=t)
    return {"amplitudes": fgn_table(increments, hurst=hurst, t=t.unsqueeze(-1))["amplitudes"].flatten(-2)}


def _is_complex(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_is_complex, value))
    return value.is_complex() if isinstance(value, Tensor) else bool(np.iscomplexobj(value))


def _as_real_pairs(value: Any) -> Any:
    """``value`` with a last axis for its real and imaginary parts. A complex tensor gives a view."""
    if isinstance(value, (list, tuple)):
        return [_as_real_pairs(item) for item in value]
    if isinstance(value, Tensor):
        return torch.view_as_real(value.resolve_conj() if value.is_complex() else value + 0j)
    return np.stack([np.real(value), np.imag(value)], -1)


def _take_state(draft: Draft) -> tuple[int, bool]:
    """The number of components of ``x0``, or 0 if it is one value, and whether they are complex."""
    x0, drift = draft.given["x0"], draft.given["drift"]
    is_by_path = isinstance(x0, PerPath)
    values = x0.values if is_by_path else x0
    is_complex = isinstance(drift, Formula) and drift.is_complex  # A stored process has the pairs already.
    dtype = draft.given["dtype"]
    is_asked_for = isinstance(dtype, torch.dtype) and dtype.is_complex
    if is_asked_for:
        draft.given["dtype"] = dtype.to_real()
    if is_asked_for or _is_complex(values):
        values, is_complex = _as_real_pairs(values), True
        draft.given["x0"] = draft.parameters["x0"] = PerPath(values) if is_by_path else values
    start = as_parameter(draft.owner, "x0", values)
    size = 0
    if isinstance(start, Tensor) and start.dim() > is_by_path + is_complex:
        size = vector_length(draft.owner, {"x0": start[..., 0] if is_complex else start}, _MOST_COMPONENTS)
    if shape := (size,) * bool(size) + (2,) * is_complex:
        draft.set_shape(shape, "x0")
    return size, is_complex


def _take_parameter_shapes(draft: Draft) -> tuple[tuple[int, ...], ...]:
    """The shape that the functions see of each of ``params``, or nothing if none has axes of its own."""
    owner, names, dims = draft.owner, draft.settings["params"].parts, draft.given["param_dims"] or {}
    if not isinstance(dims, Mapping) or not set(dims) <= set(names):
        raise ValueError(
            f"{owner}: param_dims must be a dict with names from params ({', '.join(names)}), got {dims!r}."
        )
    for name, count in dims.items():
        given = draft.parameters[name]
        if changes_with_time(given):
            raise ValueError(
                f"{owner}: {name} is in param_dims, so it cannot change with time. Index it by t."
            )
        value = as_parameter(owner, name, given.values if isinstance(given, PerPath) else given)
        shape = tuple(value.shape) if isinstance(value, Tensor) else ()
        label = f"{owner}: param_dims[{name!r}], for a value of shape {shape},"
        if own := shape[len(shape) - as_int_within(label, count, 0, len(shape)) :]:
            if 0 in own:
                raise ValueError(f"{owner}: {name} has shape {shape}, and so no entries. Leave it out.")
            draft.set_shape(own, name)
    draft.settings["param_dims"] = {name: len(draft.shapes.get(name, ())) for name in dims} or None
    shapes = tuple(draft.shapes.get(name, ()) for name in names)
    return shapes if any(shapes) else ()


def _take_functions(draft: Draft, size: int, is_complex: bool, one: Tensor) -> Formula:
    """Record the formulas of the drift and the diffusion as options, and give the diffusion's."""
    for name in _FUNCTIONS:
        refuse_discount_curve(draft, name, draft.given[name])
    shapes = _take_parameter_shapes(draft)
    functions = {name: draft.given[name] for name in _FUNCTIONS}
    formulas = list(functions.values())
    if not all(isinstance(formula, Formula) and formula.name in functions for formula in formulas):
        for name, function in functions.items():
            refuse_missing(draft.owner, name, function)
        names = tuple(draft.settings["params"].parts)
        blank = Formula("diffusion", size=size, parameters=names, shapes=shapes, is_complex=is_complex)
        blanks = [blank._replace(name="drift", is_solved=draft.given["scheme"] == "implicit"), blank]
        formulas = formulas_of(draft.owner, blanks, functions, one)
    for formula in formulas:
        hold_formula(draft, formula, functions[formula.name], partial(_of_the_same_shape, formula))
    return formulas[1]


def _of_the_same_shape(formula: Formula, values: Values, name: str, function: Any) -> Any:
    """The replacer for a function that the process holds, which has to keep its shape and layout."""
    function = another_function(values, name, function)
    if not can_stand_for(values.owner, formula, function, values.like.new_ones(())):
        raise fixed_error(values.owner, name, function)
    return function


class _FractionalIncrements(Source):
    """The stream ``increments``, with a row for each noise of a fractional equation."""

    most_points = FractionalNoise.most_points

    def __init__(self, options: Options) -> None:
        self.options = options
        self.noises: int = options["noises"]
        self.ports = (Port("stream", "increments", self.noises),)

    def tables(self, values: Values) -> Tables:
        self._check_convergence(values)
        return values.tabulate(_spectra, (values.n - 1, self.noises), "hurst", "t")

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        spectra = walk.inputs["amplitudes"].unflatten(-1, (self.noises, -1)).unbind(-2)
        rows = [draw.stationary(amplitudes, walk.n - 1, site) for site, amplitudes in enumerate(spectra)]
        return {"increments": rows[0].unsqueeze(-2) if len(rows) == 1 else torch.stack(rows, -2)}

    def scratch(self, walk: Walk) -> int:
        return 3 * self.noises * walk.n

    def _check_convergence(self, values: Values) -> None:
        """Check ``hurst`` again, since training may make a diffusion in PyTorch depend on the state."""
        options = self.options
        if options["diffusion"].instructions or not may_check(values.like) or transforms_active():
            return
        horizon = values.tensors["t"].detach().to(values.like).nan_to_num(0.0, 0.0).flatten()[:1].sum()
        multiplied = multiplied_noises(options["diffusion"], values.attributes["diffusion"], horizon)
        if multiplied != options["multiplied"]:
            conditions = convergence_conditions(options["scheme"], options["is_correlated"], multiplied)
            check_domain(values.owner, conditions, values.tensors)


class Sde(Process):
    r"""A stochastic differential equation whose drift a and diffusion b are functions that you write.

    .. math:: dX = a(t, X)\,dt + b(t, X)\,dW

    Both functions mean what they mean in PyTorch on one path. They may be networks, and gradients reach the
    tensors that they capture. W is real. For fractional noise the equation is pathwise.
    A fractional component that b multiplies by a function of the state needs a ``hurst`` of at least 1/2, and
    exactly 1/2 needs Euler steps.

    ``"euler"`` has strong order 1/2. So has ``"tamed"``, whose Euler steps divide a by 1 + h |a|, so that a
    drift which grows faster than the state cannot make them explode (Hutzenthaler, Jentzen and Kloeden 2012).
    So has ``"implicit"``, which takes a at the end of each step, and is stable however stiff that is. It
    gives NaN where Newton's method finds no solution. The other schemes have at least order 1 if the columns
    of b commute, as they do for one noise, and else 1/2. The default is ``"euler"``, but ``"srk2"`` where
    fractional noise is multiplied, as Euler's order is then 2H - 1.

    ``times`` may start anywhere, and may fall. Then dt is negative, and dW has the variance |dt|.

    Returns:
        ``sample_par(m)`` gives a tensor of shape ``(m, n)``, or ``(m, n, d)`` if ``x0`` has d components.

    Example:
        >>> from torch_tensor0.processes import Sde
        >>> sde = Sde(lambda t, x, k: -k * x, lambda t, x, k: 0.1, x0=1.0, n=101, params={"k": 1.0}, seed=1)
        >>> round(sde.sample_par(10_000)[:, -1].mean().item(), 1)  # exp(-k)
        0.4
    """

    drift: Callable[..., Any] | Any = argument("a(t, x, **params): one value, or d for d components.")
    diffusion: Callable[..., Any] | Any = argument("b(t, x, **params): one value, d, or d rows of k.")
    x0: Value | complex | Sequence[complex] | PerPath = parameter(
        "The state at the first time: one number, or d. If it is complex, so are the paths.", finite
    )
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    params: Mapping[str, Any] | None = params_argument("The parameters of drift and diffusion, by name.")
    param_dims: Mapping[str, int] | None = argument(
        'How many last axes of a parameter the functions see, such as ``{"a": 2}`` for a matrix. Axes before '
        "those are a batch. By default each is one number.",
        default=None,
    )
    hurst: Value | None = parameter(
        "The Hurst exponent in (0, 1) of W, or one for each of its components. None makes W Brownian.",
        default=None,
    )
    scheme: str | None = argument(
        '``"euler"``, ``"tamed"``, ``"implicit"``, ``"milstein"``, ``"heun"``, ``"srk2"`` or ``"srk4"``.',
        default=None,
    )
    calculus: str | None = choice(
        'The integral against a Brownian W: ``"ito"`` or ``"stratonovich"``.',
        "ito",
        "stratonovich",
        default="ito",
    )
    correlation: Value | None = parameter(
        "The correlation matrix of the components of W. None makes them independent.", default=None
    )

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        exponents = throughout(fraction("hurst")) if options["noises"] > 1 else fraction("hurst")
        converges = convergence_conditions(options["scheme"], options["is_correlated"], options["multiplied"])
        params = finite(*options["drift"].parameters)
        return params + exponents + converges + correlation_matrix("correlation")

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        correlated = [root_source("correlation", options["noises"])] if options["is_correlated"] else []
        return [*correlated, _FractionalIncrements(options) if options["is_fractional"] else EitherWayGrid()]

    @staticmethod
    def _result(outputs: list[Tensor], options: Options) -> Tensor:
        (x,), drift = outputs, options["drift"]
        if drift.is_complex:
            x = torch.complex(*x.chunk(2, -2))
            return x.mT if drift.size else x.squeeze(-2)
        return x.mT if drift.size else x

    @staticmethod
    def _prepare(draft: Draft) -> None:
        hurst = draft.given["hurst"]
        if hurst is not None and draft.options["calculus"] != "ito":
            raise ValueError(
                f"{draft.owner}: with hurst={hurst!r} the equation is pathwise, so calculus='stratonovich' "
                "does not apply. Drop one."
            )
        size, is_complex = _take_state(draft)
        functions = [draft.given[name] for name in _FUNCTIONS]
        one = trial_value(draft, *functions)
        if any(isinstance(each, torch.nn.Module) and list(each.parameters()) for each in functions):
            draft.given |= {"device": one.device, "dtype": one.dtype}
        diffusion = _take_functions(draft, size, is_complex, one)
        noises = diffusion.columns or size or 1
        draft.shapes |= {"hurst": (noises,)} if noises > 1 else {}
        draft.set_shape((noises, noises), "correlation")
        # A stored process may come without its function, which each call checks anyway.
        is_stand_in = not diffusion.instructions and isinstance(draft.given["diffusion"], Formula)
        is_tried = hurst is not None and not is_stand_in
        multiplied = multiplied_noises(diffusion, draft.given["diffusion"], one) if is_tried else ()
        may_upgrade = draft.given["scheme"] is None and any(multiplied)
        if may_upgrade and not is_brownian_where_multiplied(hurst, multiplied):
            draft.given["scheme"] = "srk2"
        draft.choose_scheme(*SCHEMES)
        draft.options |= {
            "noises": noises,
            "is_fractional": hurst is not None,
            "is_correlated": "correlation" in draft.parameters,
            "multiplied": multiplied,
        }

    @staticmethod
    def _declare(
        family: Family,
        scheme: str,
        calculus: str,
        drift: Formula,
        diffusion: Formula,
        noises: int,
        is_fractional: bool,
        is_correlated: bool,
        /,
        *,
        x0: Any,
        t: Expr,
        **inputs: Any,
    ) -> Outputs:
        params = [_as_array(inputs[name]) for name in drift.parameters]
        equation = Equation(drift, diffusion, params, noises, inputs["root"] if is_correlated else None)
        h, now = family.step_size(t), family.time(t)
        x = [family.state(value) for value in equation.start(_as_array(x0))]
        shocks: Vector = []
        if is_fractional:
            dw = equation.mixed(equation.vector([inputs["increments"].array], noises))
        else:
            shocks = (
                [family.normal() for _ in range(noises)] if equation.is_apart else [normals(family, noises)]
            )
            is_diagonal = not (diffusion.columns or drift.is_complex) and noises == drift.size
            factored(
                family,
                shocks,
                equation.root,
                numbered("x" if is_diagonal else "w", noises) if noises > 1 else ["x"],
            )
            dw = [abs(h).sqrt() * shock for shock in shocks]
        change = Step(family, equation, scheme, None if is_fractional else calculus, x, now, h, dw).change()
        if shocks:  # They are mixed last, so that the search for roots meets one in each noise, and not all.
            change = rewrite(change, dict(zip(shocks, equation.mixed(shocks), strict=True)).get)
        family.advance_all(x, combined((1, x), (1, change)))
        return {"x": x if drift.size or drift.is_complex else x[0]}


def _as_array(value: Expr | Entries) -> Expr:
    return value.array if isinstance(value, Entries) else value
