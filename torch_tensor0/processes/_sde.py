"""A user's stochastic differential equation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift, rewrite
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, finite, fraction, may_check, throughout
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.engine.tracing._functions import dot
from torch_tensor0.engine.tracing._in_paths import tried_formula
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
from torch_tensor0.modelling._source import Options, Source, Walk
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import PerPath
from torch_tensor0.modelling._variant_reading import params_argument
from torch_tensor0.modelling.dynamics._bounded_roots import with_bounded_roots
from torch_tensor0.modelling.dynamics._matrices import (
    MAX_DIMENSION,
    correlation_matrix,
    root_source,
    rows_of,
)
from torch_tensor0.modelling.sources._coefficients import hold_formula, trial_value
from torch_tensor0.modelling.sources._fractional import FractionalNoise, fgn_table
from torch_tensor0.modelling.sources._grids import EitherWayGrid
from torch_tensor0.modelling.sources._multiplied_noise import (
    convergence_conditions,
    is_brownian_where_multiplied,
    multiplied_noises,
)
from torch_tensor0.ops._modes import transforms_active
from torch_tensor0.processes._process import Process

Vector = Sequence[Expr]
_FUNCTIONS = ("drift", "diffusion")


def _combined(*terms: tuple[Any, Vector]) -> list[Expr]:
    """The linear combination of vectors whose ``terms`` are pairs of a factor and a vector."""
    factors, vectors = zip(*terms, strict=True)
    return [dot(factors, column) for column in zip(*vectors, strict=True)]


def _spectra(increments: int, noises: int, *, hurst: Tensor, t: Tensor) -> Tables:
    if noises == 1:
        return fgn_table(increments, hurst=hurst, t=t)
    return {"amplitudes": fgn_table(increments, hurst=hurst, t=t.unsqueeze(-1))["amplitudes"].flatten(-2)}


def _state_size(draft: Draft) -> int:
    """The number of components of ``x0``, or 0 if it is one value."""
    x0 = draft.given["x0"]
    start = as_parameter(draft.owner, "x0", x0.values if isinstance(x0, PerPath) else x0)
    is_vector = isinstance(start, Tensor) and start.dim() > isinstance(x0, PerPath)
    return vector_length(draft.owner, {"x0": start}, MAX_DIMENSION) if is_vector else 0


def _take_functions(draft: Draft, size: int, one: Tensor) -> Formula:
    """Record the formulas of the drift and the diffusion as options, and give the diffusion's."""
    functions = {name: draft.given[name] for name in _FUNCTIONS}
    formulas = list(functions.values())
    if not all(isinstance(formula, Formula) and formula.name in functions for formula in formulas):
        for name, function in functions.items():
            refuse_missing(draft.owner, name, function)
        formulas = formulas_of(draft.owner, functions, one, size, tuple(draft.settings["params"].parts))
    for formula in formulas:
        hold_formula(draft, formula, functions[formula.name], partial(_of_the_same_shape, formula))
    return formulas[1]


def _of_the_same_shape(formula: Formula, values: Values, name: str, function: Any) -> Any:
    """The replacer for a function that is stepped in PyTorch, which has to keep its shape and layout."""
    function = another_function(values, name, function)
    blank = formula._replace(columns=0, is_one=True, is_per_path=False)
    if tried_formula(values.owner, blank, function, values.like.new_ones(())) != formula:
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
        if not options["diffusion"].reason or not may_check(values.like) or transforms_active():
            return
        horizon = values.tensors["t"].detach().to(values.like).nan_to_num(0.0, 0.0).flatten()[:1].sum()
        multiplied = multiplied_noises(options["diffusion"], values.attributes["diffusion"], horizon)
        if multiplied != options["multiplied"]:
            conditions = convergence_conditions(options["scheme"], options["is_correlated"], multiplied)
            check_domain(values.owner, conditions, values.tensors)


class Sde(Process):
    r"""A stochastic differential equation whose drift a and diffusion b are functions that you write.

    .. math:: dX = a(t, X)\,dt + b(t, X)\,dW

    Both functions mean what they mean in PyTorch on one path. For fractional noise the equation is pathwise.
    A fractional component that b multiplies by a function of the state needs a ``hurst`` of at least 1/2, and
    exactly 1/2 needs Euler steps.

    ``"euler"`` has strong order 1/2. So has ``"tamed"``, whose Euler steps divide a by 1 + h |a|, so that a
    drift which grows faster than the state cannot make them explode (Hutzenthaler, Jentzen and Kloeden 2012).
    The other schemes have at least order 1 if the columns of b commute, as they do for one noise, and else
    1/2. The default is ``"euler"``, but ``"srk2"`` where fractional noise is multiplied, as Euler's order is
    then 2H - 1.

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
    x0: Value | PerPath = parameter(
        "The state at the first time: one number, or d that x unpacks into.", finite
    )
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    params: Mapping[str, Any] | None = params_argument("The parameters of drift and diffusion, by name.")
    hurst: Value | None = parameter(
        "The Hurst exponent in (0, 1) of W, or one for each of its components. None makes W Brownian.",
        default=None,
    )
    scheme: str | None = argument(
        '``"euler"``, ``"tamed"``, ``"milstein"``, ``"heun"``, ``"srk2"`` or ``"srk4"``.', default=None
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
        return outputs[0].mT if options["drift"].size else outputs[0]

    @staticmethod
    def _prepare(draft: Draft) -> None:
        size, hurst = _state_size(draft), draft.given["hurst"]
        if hurst is not None and draft.options["calculus"] != "ito":
            raise ValueError(
                f"{draft.owner}: with hurst={hurst!r} the equation is pathwise, so calculus='stratonovich' "
                "does not apply. Drop one."
            )
        functions = [draft.given[name] for name in _FUNCTIONS]
        one = trial_value(draft, *functions)
        if any(isinstance(each, torch.nn.Module) and list(each.parameters()) for each in functions):
            draft.given |= {"device": one.device, "dtype": one.dtype}
        diffusion = _take_functions(draft, size, one)
        noises = diffusion.columns or size or 1
        draft.shapes |= {"x0": (size,)} if size else {}
        draft.shapes |= {"hurst": (noises,)} if noises > 1 else {}
        draft.set_shape((noises, noises), "correlation")
        # A stored process may come without its function, which each call checks anyway.
        is_stand_in = diffusion.reason and isinstance(draft.given["diffusion"], Formula)
        is_tried = hurst is not None and not is_stand_in
        multiplied = multiplied_noises(diffusion, draft.given["diffusion"], one) if is_tried else ()
        may_upgrade = draft.given["scheme"] is None and any(multiplied)
        if may_upgrade and not is_brownian_where_multiplied(hurst, multiplied):
            draft.given["scheme"] = "srk2"
        draft.choose_scheme("euler", "tamed", "milstein", "heun", "srk2", "srk4")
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
        h, now = family.step_size(t), family.time(t)
        # On a grid that falls, h is negative. The noise and its corrections follow the length of a step.
        length, direction = abs(h), (h < 0).where(-1.0, 1.0)
        params = [inputs[name] for name in drift.parameters]
        x = [family.state(value) for value in (x0 if drift.size else [x0])]
        units = [[lift(float(i == j)) for j in range(noises)] for i in range(noises)]
        root = rows_of(inputs["root"], noises) if is_correlated else units

        def mixed(shocks: Vector) -> Vector:
            if not is_correlated:
                return shocks
            return [dot(row[: i + 1], shocks[: i + 1]) for i, row in enumerate(root)]

        # Normals are mixed last, so that the search for roots meets one in each noise, and not all of them.
        normals = [] if is_fractional else [family.normal() for _ in range(noises)]
        dw = mixed(inputs["increments"]) if is_fractional else [length.sqrt() * normal for normal in normals]

        def applied(b: Vector, w: Vector) -> list[Expr]:
            if not diffusion.columns:
                return [entry * shock for entry, shock in zip(b, w, strict=True)]
            return [dot(row, w) for row in rows_of(b, diffusion.columns)]

        def twice(time: Expr, at: Vector, b: Vector, w: Vector) -> list[Expr]:
            """The derivative of b w along b w."""
            return applied(diffusion.slope_at(time, at, params, applied(b, w)), w)

        def change(time: Expr, at: Vector, of_calculus: str) -> list[Expr]:
            """The change over a step with the coefficients at one point, and the drift ``of_calculus``."""
            a, b = drift.at(time, at, params), diffusion.at(time, at, params)
            if of_calculus != calculus and not is_fractional:
                half = direction * (0.5 if of_calculus == "ito" else -0.5)
                a = _combined(
                    (1, a), *[(half, twice(time, at, b, column)) for column in zip(*root, strict=True)]
                )
            if scheme == "tamed":
                size = dot(a, a).sqrt() if drift.size else abs(a[0])
                a = _combined((1 / (1 + length * size), a))
            moved = _combined((h, a), (1, applied(b, dw)))
            is_milstein = of_calculus == "stratonovich" and scheme == "milstein"
            return _combined((1, moved), (0.5, twice(time, at, b, dw))) if is_milstein else moved

        moved = euler = change(now, x, "ito")
        if scheme not in ("euler", "tamed"):
            moved = first = change(now, x, "stratonovich")
        if scheme == "heun":
            second = change(now + h, _combined((1, x), (1, first)), "stratonovich")
            moved = _combined((0.5, first), (0.5, second))
        if scheme in ("srk2", "srk4"):
            moved = second = change(now + h / 2, _combined((1, x), (0.5, first)), "stratonovich")
        if scheme == "srk4":
            third = change(now + h / 2, _combined((1, x), (0.5, second)), "stratonovich")
            fourth = change(now + h, _combined((1, x), (1, third)), "stratonovich")
            moved = _combined((1 / 6, first), (1 / 3, second), (1 / 3, third), (1 / 6, fourth))
        if normals:
            moved = with_bounded_roots(x, moved, length, euler)
            moved = rewrite(moved, dict(zip(normals, mixed(normals), strict=True)).get)
        family.advance_all(x, _combined((1, x), (1, moved)))
        return {"x": x if drift.size else x[0]}
