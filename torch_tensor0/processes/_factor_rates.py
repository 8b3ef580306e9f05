"""Short rates with several factors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, Operand, lift
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, correlation, finite, nonnegative, renamed
from torch_tensor0.engine.tracing._family import Family, Outputs, side_by_side
from torch_tensor0.engine.tracing._functions import dot, polynomial
from torch_tensor0.modelling._arguments import (
    argument,
    grid_points,
    horizon,
    parameter,
    schemes,
    whole_number,
)
from torch_tensor0.modelling._curve_reading import POINTS
from torch_tensor0.modelling._discount_curve import DiscountCurve
from torch_tensor0.modelling._draft import Composite, Draft
from torch_tensor0.modelling._holder import copied
from torch_tensor0.modelling._hooks import conditions_of, declared
from torch_tensor0.modelling._parameters import Value, default
from torch_tensor0.modelling._source import Options, Source, Table, selected
from torch_tensor0.modelling._variant import GRID
from torch_tensor0.modelling.dynamics._blocks import correlated_pair, ou, phi
from torch_tensor0.modelling.dynamics._bounded_roots import with_bounded_roots
from torch_tensor0.modelling.dynamics._drivers import Profile
from torch_tensor0.modelling.dynamics._matrices import (
    MAX_DIMENSION,
    correlated_normals,
    linear_tables,
    matrix_of,
    rows_of,
)
from torch_tensor0.modelling.sources._curves import Curve, aligned, at_points, curve_argument, curve_at
from torch_tensor0.processes._fitted_rates import FittedHullWhite2F
from torch_tensor0.processes._process import Points, Process, definition_of, values_of
from torch_tensor0.processes._square_root import Cir
from torch_tensor0.sampling._points import Located, selection_of


def _pair_tables(drift: Tensor, sigma1: Tensor, sigma2: Tensor, rho: Tensor, h: Tensor) -> Tables:
    cross = rho * sigma1 * sigma2
    return linear_tables(drift, matrix_of([sigma1 * sigma1, cross], [cross, sigma2 * sigma2], like=h), h)


_PAIR_PORTS = Port("param", "flow", 4), Port("param", "root", 4)


def _pair_changes(
    family: Family,
    scheme: str,
    drifts: Sequence[Expr],
    scale: Operand,
    given: Mapping[str, Any],
    drivers: Sequence[Mapping[str, Profile]] = (),
) -> list[Expr]:
    """One step's changes in two states with linear ``drifts``, whose noise is ``scale`` times a constant.

    ``drivers`` says what the noise of an exact step is made of.
    """
    if scheme == "exact":
        moves = [dot(row, drifts) for row in rows_of(given["flow"], 2)]
        noises = list(correlated_normals(family, given["root"], 2, drivers))
    else:
        h = family.step_size(given["t"])
        normals = correlated_pair(family, given["rho"])
        moves = [drift * h for drift in drifts]
        noises = [given[f"sigma{i + 1}"] * h.sqrt() * normals[i] for i in (0, 1)]
    return [move + scale * noise for move, noise in zip(moves, noises, strict=True)]


class HullWhite2FPaths(NamedTuple):
    """``r`` is the whole short rate, and ``u`` the factor that moves its level."""

    r: Tensor
    u: Tensor


def _hull_white_tables(n: int, *, theta: Tensor, b: Tensor, t: Tensor, **noise: Tensor) -> Tables:
    return _pair_tables(matrix_of([-theta, 1], [0, -b], like=t), **noise, h=t / max(n - 1, 1))


def _hull_white_drivers(
    theta: Expr, b: Expr, sigma1: Expr, sigma2: Expr, h: Expr
) -> list[dict[str, Profile]]:
    """What a shock of each driver leaves in r and in u when the step ends."""

    def left(speed: Expr, sigma: Expr) -> Callable[[float], Expr]:
        return lambda place: sigma * h.sqrt() * (-speed * h * (1 - place)).exp()

    def through_u(place: float) -> Expr:
        return left(theta, sigma2)(place) * phi(b - theta, h * (1 - place))

    return [{"r": left(theta, sigma1), "u": through_u}, {"u": left(b, sigma2)}]


class HullWhite2F(Process):
    r"""The two-factor short rate of Hull and White (1994).

    .. math:: dr = (k(t) + u - \theta r)\,dt + \sigma_1\,dW_1, \qquad du = -b u\,dt + \sigma_2\,dW_2, \qquad
        dW_1\,dW_2 = \rho\,dt

    ``scheme="exact"`` is exact for a ``k`` that is constant within each step. :meth:`from_curve` fits the
    model to a discount curve.
    """

    k: Curve = curve_argument("The drift of the short rate where r and u are 0.")
    theta: Value = parameter("The speed at which the short rate reverts.", finite)
    sigma1: Value = parameter("The volatility of the short rate.", nonnegative)
    sigma2: Value = parameter("The volatility of u.", nonnegative)
    rho: Value = parameter("The correlation of the drivers of r and u.", correlation)
    b: Value = parameter("The speed at which u reverts to 0, where it starts.", finite)
    n: int = grid_points()
    x0: Value | None = parameter("The short rate at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        names = "theta", "b", "t", "sigma1", "sigma2", "rho"
        return [Table(_hull_white_tables, names, *_PAIR_PORTS)] if options["scheme"] == "exact" else []

    _result = HullWhite2FPaths

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, k: Expr, theta: Expr, b: Expr, x0: Expr, **given: Any
    ) -> Outputs:
        r, u = family.state(x0), family.state(0.0)
        drivers = _hull_white_drivers(
            theta, b, given["sigma1"], given["sigma2"], family.step_size(given["t"])
        )
        changes = _pair_changes(family, scheme, [k + u - theta * r, -b * u], 1.0, given, drivers)
        family.advance_all([r, u], [r + changes[0], u + changes[1]])
        return {"r": r, "u": u}

    @staticmethod
    def from_curve(
        curve: DiscountCurve,
        theta: Value,
        sigma1: Value,
        sigma2: Value,
        rho: Value,
        b: Value,
        n: int,
        t: Value | None = 1.0,
        **keywords: Any,
    ) -> FittedHullWhite2F:
        """The model whose ``k`` reprices ``curve``. It gives ``(r, u, discount)``, and has ``zero_bond``.

        :class:`FittedHullWhite2F` explains the arguments.
        """
        return FittedHullWhite2F(curve, theta, sigma1, sigma2, rho, b, n, t, **keywords)


def _take_factor(draft: Draft, name: str, factor: Any) -> None:
    """Take over the parameters of a ``Cir``. The first gives the grid, and the default device and dtype."""
    parts = factor if isinstance(factor, Composite) else _factor_parts(draft, name, factor)
    draft.adopt(name, parts, f"{name}_")
    draft.options[f"{name}_scheme"] = parts.settings["scheme"]
    if name == "x":
        draft.n = parts.settings["n"]
        draft.parameters["t"] = draft.parameters.pop("x_t")
        draft.settings[name].parts["t"] = "t"


def _factor_domain(label: str, horizon: str) -> tuple[Condition, ...]:
    names = {name: f"{label}_{name}" for name in Cir.__arguments__.positional}
    return renamed(conditions_of(Cir, {}, []), names | {"t": horizon})


def _factor_parts(draft: Draft, name: str, factor: Any) -> Composite:
    if not isinstance(factor, Cir):
        raise TypeError(f"{draft.owner}: {name} must be a Cir process, got {type(factor).__name__}.")
    definition = definition_of(factor)
    if not definition.variant.is_default:
        raise ValueError(
            f"{draft.owner}: {name} must have constant parameters. Give statistics and the like to Cir2F."
        )
    for keyword, value in {"seed": factor.stream, "device": factor.device, "dtype": factor.dtype}.items():
        draft.given[keyword] = default(draft.given[keyword], value)
    parameters = {own: copied(factor, own) for own in definition.names}
    return Composite("Cir", parameters, {"n": factor.n, "scheme": definition.options["scheme"]})


class Cir2F(Process):
    r"""A short rate that is the sum of two independent CIR factors and a curve (Brigo and Mercurio 2006).

    .. math:: r = x + y + \phi(t)

    The process takes over the factors' schemes, and their parameters as ``x_theta``, ``y_theta`` and so on.
    Its device and dtype default to those of ``x``, and its seed to the first of theirs.
    """

    x: Cir = argument("The first factor, a ``Cir`` process. It gives the grid.", take_process=_take_factor)
    y: Cir = argument("The second factor, a ``Cir`` with the same n and t.", take_process=_take_factor)
    phi: Curve = curve_argument("The shift that is added to the factors.", POINTS, is_rate=True)

    _domain = _factor_domain("x", "t") + _factor_domain("y", "y_t")

    @staticmethod
    def _prepare(draft: Draft) -> None:
        x_n, y_n = (draft.settings[name].settings["n"] for name in "xy")
        if x_n != y_n:
            raise ValueError(f"{draft.owner}: x has n={x_n} and y has n={y_n}. Give them the same grid.")
        draft.limits.append(
            Condition(("t", "y_t"), "must be the same horizon", lambda t, other: abs(t - other) <= 1e-5 * t)
        )

    @staticmethod
    def _declare(family: Family, x_scheme: str, y_scheme: str, **given: Any) -> Outputs:
        r = at_points(family, "phi", given)
        for label, scheme, t in zip("xy", (x_scheme, y_scheme), (given["t"], given["y_t"]), strict=True):
            own = {name: given[f"{label}_{name}"] for name in ("theta", "mu", "sigma", "x0")}
            r = r + lift(declared(Cir, family, {"scheme": scheme}, own | {"t": t})["x"])
        return {"r": r}


class DuffieKanPaths(NamedTuple):
    """``r`` is the short rate, and ``x`` the second factor."""

    r: Tensor
    x: Tensor


def _duffie_kan_tables(
    n: int, *, a1: Tensor, b1: Tensor, a2: Tensor, b2: Tensor, t: Tensor, **noise: Tensor
) -> Tables:
    return _pair_tables(matrix_of([a1, b1], [a2, b2], like=t), **noise, h=t / max(n - 1, 1))


_HAS_VARIANCE = Condition(
    ("alpha", "r0", "beta", "x0", "gamma_"),
    "must have alpha r0 + beta x0 + gamma_ >= 0",
    lambda alpha, r0, beta, x0, gamma: alpha * r0 + beta * x0 + gamma >= 0,
)


def _duffie_kan(family: Family, scheme: str, **given: Any) -> Outputs:
    r, x = family.state(given["r0"]), family.state(given["x0"])
    drifts = [given[f"a{i}"] * r + given[f"b{i}"] * x + given[f"c{i}"] for i in (1, 2)]
    scale = (given["alpha"] * r + given["beta"] * x + given["gamma_"]).max(0).sqrt()
    changes = _pair_changes(family, scheme, drifts, scale, given)
    if scheme == "euler":
        changes = with_bounded_roots([r, x], changes, family.step_size(given["t"]))
    if "lambda_" in given:
        count = family.poisson(given["lambda_"] * family.step_size(given["t"]))
        changes[1] = changes[1] + given["jump_scale"] * count.sqrt() * family.normal()
    family.advance_all([r, x], [r + changes[0], x + changes[1]])
    return {"r": r, "x": x}


class DuffieKan(Process):
    r"""The two-factor affine model of Duffie and Kan (1996).

    .. math:: dr = (a_1 r + b_1 x + c_1)\,dt + \sigma_1 \sqrt{w}\,dW_1, \qquad
        dx = (a_2 r + b_2 x + c_2)\,dt + \sigma_2 \sqrt{w}\,dW_2, \qquad w = \alpha r + \beta x + \gamma

    ``scheme="euler"`` counts a negative w as 0. ``"exact"`` is for the Gaussian case, where ``alpha`` and
    ``beta`` are 0.
    """

    alpha: Value = parameter("The coefficient of r in the variance w.", finite)
    beta: Value = parameter("The coefficient of x in the variance w.", finite)
    gamma_: Value = parameter("The constant term of the variance w.", finite)
    rho: Value = parameter("The correlation of the drivers of r and x.", correlation)
    a1: Value = parameter("The coefficient of r in the drift of r.", finite)
    b1: Value = parameter("The coefficient of x in the drift of r.", finite)
    c1: Value = parameter("The constant term of the drift of r.", finite)
    sigma1: Value = parameter("The volatility of r, as a multiple of sqrt(w).", nonnegative)
    a2: Value = parameter("The coefficient of r in the drift of x.", finite)
    b2: Value = parameter("The coefficient of x in the drift of x.", finite)
    c2: Value = parameter("The constant term of the drift of x.", finite)
    sigma2: Value = parameter("The volatility of x, as a multiple of sqrt(w).", nonnegative)
    n: int = grid_points()
    r0: Value | None = parameter("The short rate at time 0.", finite, default=0.0)
    x0: Value | None = parameter("The second factor at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("euler", "exact")

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        gaussian = Condition(
            ("alpha", "beta"), "must be 0 under scheme='exact'", lambda a, b: (a == 0) & (b == 0)
        )
        return (_HAS_VARIANCE, gaussian) if options["scheme"] == "exact" else (_HAS_VARIANCE,)

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        names = "a1", "b1", "a2", "b2", "t", "sigma1", "sigma2", "rho"
        return [Table(_duffie_kan_tables, names, *_PAIR_PORTS)] if options["scheme"] == "exact" else []

    _result = DuffieKanPaths
    _declare = staticmethod(_duffie_kan)


class DuffieKanJumpExp(Process):
    r"""The two-factor affine model of Duffie and Kan, with jumps in the second factor.

    .. math:: dx = (a_2 r + b_2 x + c_2)\,dt + \sigma_2 \sqrt{w}\,dW_2 + Y\,dN, \qquad
        w = \alpha r + \beta x + \gamma

    The short rate r follows :class:`DuffieKan`. The waits between jumps are exponential, whence the name.
    """

    alpha: Value = parameter("The coefficient of r in the variance w.", finite)
    beta: Value = parameter("The coefficient of x in the variance w.", finite)
    gamma_: Value = parameter("The constant term of the variance w.", finite)
    rho: Value = parameter("The correlation of the drivers of r and x.", correlation)
    a1: Value = parameter("The coefficient of r in the drift of r.", finite)
    b1: Value = parameter("The coefficient of x in the drift of r.", finite)
    c1: Value = parameter("The constant term of the drift of r.", finite)
    sigma1: Value = parameter("The volatility of r, as a multiple of sqrt(w).", nonnegative)
    a2: Value = parameter("The coefficient of r in the drift of x.", finite)
    b2: Value = parameter("The coefficient of x in the drift of x.", finite)
    c2: Value = parameter("The constant term of the drift of x.", finite)
    sigma2: Value = parameter("The volatility of x, as a multiple of sqrt(w).", nonnegative)
    lambda_: Value = parameter("The mean number of jumps in a unit of time.", nonnegative)
    jump_scale: Value = parameter("The standard deviation of a jump Y, normal with mean 0.", nonnegative)
    n: int = grid_points()
    r0: Value | None = parameter("The short rate at time 0.", finite, default=0.0)
    x0: Value | None = parameter("The second factor at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("euler")

    _domain = (_HAS_VARIANCE,)
    _result = DuffieKanPaths
    _declare = staticmethod(_duffie_kan)


class Adg(Process):
    r"""Independent quadratic Gaussian short rates (Ahn, Dittmar and Gallant 2002).

    .. math:: r_i = \phi(t) + b(t)\,x_i + c(t)\,x_i^2, \qquad
        dx_i = (k(t) - \theta(t)\,x_i)\,dt + \sigma_i\,dW_i

    ``scheme="exact"`` is exact if ``k`` and ``theta`` are constant within each step.

    Returns:
        ``sample_par(m)`` gives each factor's rate, as ``(m, xn, n)``. :meth:`short_rate` joins them into one.
    """

    k: Curve = curve_argument("The drift of a factor where it is 0.")
    theta: Curve = curve_argument("The speed at which the factors revert.")
    sigma: Value = parameter("The volatility of each of the xn factors.", nonnegative)
    phi: Curve = curve_argument("The constant term of a rate.", POINTS, is_rate=True)
    b: Curve = curve_argument("The coefficient of the factor in its rate.", POINTS)
    c: Curve = curve_argument("The coefficient of the factor's square in its rate.", POINTS)
    n: int = grid_points()
    xn: int = whole_number("The number of factors.", 1, MAX_DIMENSION)
    x0: Value = parameter("Each of the xn factors at time 0, not its rate.", finite)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.set_shape((draft.options["xn"],), "sigma", "x0")

    @staticmethod
    def _declare(family: Family, scheme: str, *, k: Expr, theta: Expr, t: Expr, **given: Any) -> Outputs:
        quadratic = [at_points(family, name, given) for name in ("phi", "b", "c")]
        x0, sigma, h = given["x0"].array, given["sigma"].array, family.step_size(t)
        factors = side_by_side(family, x0.size, lambda each: ou(each, scheme, x0, k, theta, sigma, h))
        return {"r": [polynomial(quadratic, factors)]}

    def short_rate(self, rows: Tensor, at: Points | None = None, *, at_times: Value | None = None) -> Tensor:
        """The short rate of the model with all the factors: the sum of their rates, with ``phi`` only once.

        ``rows`` are paths of this process, sampled with the same ``at`` or ``at_times``.
        """
        values, rank = values_of(self), rows.dim() - 1
        points = selection_of(definition_of(self), values, at, at_times)
        if values.variant.is_uneven:
            grid = aligned(values, values.tensors[GRID], rank - 1, own=1)
        else:
            steps = counting(0, self.n, values.like.double())
            grid = aligned(values, values.tensors["t"], rank) * steps / max(self.n - 1, 1)
        times = points.picked(grid) if isinstance(points, Located) else selected([grid], points)[0]
        shift = curve_at(values, "phi", times, rank)
        return rows.sum(-2) - (rows.shape[-2] - 1) * shift.to(rows.dtype)
