"""Short rates with several factors."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Unpack

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, Operand, lift
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import (
    Condition,
    correlation,
    finite,
    nonnegative,
    positive,
    renamed,
)
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import dot, polynomial
from torch_tensor0.modelling._curve_reading import MIDDLES, POINTS
from torch_tensor0.modelling._parameters import Value, default
from torch_tensor0.modelling._variation import GRID
from torch_tensor0.modelling.dynamics._blocks import correlated_pair, ou
from torch_tensor0.modelling.dynamics._bounded_roots import with_bounded_roots
from torch_tensor0.modelling.dynamics._matrices import (
    MAX_DIMENSION,
    correlated_normals,
    linear_tables,
    matrix_of,
    rows_of,
)
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.processes._curves import Curve, WithCurves, at_points
from torch_tensor0.processes._points import Located, selection_of
from torch_tensor0.processes._process import Common, Points, Process
from torch_tensor0.processes._square_root import Cir


def _pair_tables(drift: Tensor, sigma1: Tensor, sigma2: Tensor, rho: Tensor, h: Tensor) -> Tables:
    cross = rho * sigma1 * sigma2
    return linear_tables(drift, matrix_of([sigma1 * sigma1, cross], [cross, sigma2 * sigma2], like=h), h)


def _pair_ports(scheme: str) -> tuple[Port, ...]:
    return (Port("param", "flow", 4), Port("param", "root", 4)) if scheme == "exact" else ()


def _pair_changes(
    family: Family, scheme: str, drifts: Sequence[Expr], scale: Operand, given: Mapping[str, Any]
) -> list[Expr]:
    """Of two states with linear ``drifts``, and noise that is ``scale`` times a constant."""
    if scheme == "exact":
        moves, noises = (
            [dot(row, drifts) for row in rows_of(given["flow"], 2)],
            correlated_normals(family, given["root"], 2),
        )
    else:
        h, normals = family.step_size(given["t"]), correlated_pair(family, given["rho"])
        moves, noises = (
            [drift * h for drift in drifts],
            [given[f"sigma{i + 1}"] * h.sqrt() * normals[i] for i in (0, 1)],
        )
    return [move + scale * noise for move, noise in zip(moves, noises, strict=True)]


class HullWhite2FPaths(NamedTuple):
    """The whole short rate, and the factor that moves its level."""

    r: Tensor
    u: Tensor


def _hull_white_tables(n: int, *, theta: Tensor, b: Tensor, t: Tensor, **noise: Tensor) -> Tables:
    return _pair_tables(matrix_of([-theta, 1], [0, -b], like=t), **noise, h=t / max(n - 1, 1))


class HullWhite2F(WithCurves):
    r"""The two-factor short rate of Hull and White (1994). Gives ``(r, u)``.

    .. math:: dr = (k(t) + u - \theta r)\,dt + \sigma_1\,dW_1, \qquad du = -b u\,dt + \sigma_2\,dW_2, \qquad
        dW_1\,dW_2 = \rho\,dt

    Here ``k`` is the curve and ``theta`` the speed. ``scheme="exact"`` is exact for a ``k`` that is constant
    within each step.
    """

    _domain = (
        finite("theta", "b", "x0") + nonnegative("sigma1", "sigma2") + correlation("rho") + positive("t")
    )
    _curves: ClassVar = {"k": MIDDLES}
    _result = HullWhite2FPaths

    def __init__(
        self,
        k: Curve,
        theta: Value,
        sigma1: Value,
        sigma2: Value,
        rho: Value,
        b: Value,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"k": k, "theta": theta, "sigma1": sigma1, "sigma2": sigma2, "rho": rho, "b": b}
        parameters |= {"x0": default(x0, 0.0), "t": default(t, 1.0)}
        super().__init__(n, parameters, self._scheme(scheme, "exact", "euler"), **common)

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        return super()._ports(*options) + _pair_ports(options[0])

    def _tables(self) -> Tables:
        if self._options["scheme"] != "exact":
            return super()._tables()
        names = ("theta", "b", "t", "sigma1", "sigma2", "rho")
        return {**super()._tables(), **self._tabulate(_hull_white_tables, (self.n,), *names)}

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, k: Expr, theta: Expr, b: Expr, x0: Expr, **given: Any
    ) -> Outputs:
        r, u = family.state(x0), family.state(0.0)
        changes = _pair_changes(family, scheme, [k + u - theta * r, -b * u], 1.0, given)
        family.advance_all([r, u], [r + changes[0], u + changes[1]])
        return {"r": r, "u": u}


class Cir2F(WithCurves):
    r"""The sum of two independent :class:`Cir` processes and the curve ``phi`` (Brigo and Mercurio 2006).

    .. math:: r = x + y + \phi(t)

    ``x`` and ``y`` share ``n`` and ``t``. It takes over their schemes, and their parameters as ``x_theta``,
    ``y_theta`` and so on. Its device and dtype default to those of ``x``, and its seed to the first of
    theirs.
    """

    _domain = renamed(Cir._domain, {name: f"x_{name}" for name in ("theta", "mu", "sigma", "x0")}) + renamed(
        Cir._domain, {name: f"y_{name}" for name in ("theta", "mu", "sigma", "x0", "t")}
    )
    _curves: ClassVar = {"phi": POINTS}

    def __init__(self, x: Cir, y: Cir, phi: Curve, **common: Unpack[Common]) -> None:
        parameters: dict[str, Any] = {}
        origins = {}
        for label, factor in (("x", x), ("y", y)):
            if not isinstance(factor, Cir):
                raise TypeError(f"Cir2F: {label} must be a Cir process, got {type(factor).__name__}.")
            if not factor._is_plain:
                raise ValueError(
                    f"Cir2F: {label} must have constant parameters. Give times and the like to Cir2F."
                )
            for name, value in factor._values().items():
                own = "t" if (label, name) == ("x", "t") else f"{label}_{name}"
                parameters[own] = value.clone() if name in factor._numeric else value
                origins[own] = (factor, name)
        if x.n != y.n:
            raise ValueError(f"Cir2F: x has n={x.n} and y has n={y.n}. Give them the same grid.")
        inherited: Common = {"seed": default(x.stream, y.stream), "device": x.device, "dtype": x.dtype}
        options = {"x_scheme": x._options["scheme"], "y_scheme": y._options["scheme"]}
        super().__init__(x.n, parameters | {"phi": phi}, options, **(inherited | common))
        self._numeric += tuple(f"x_{name}" if name != "t" else "t" for name in x._numeric)
        self._numeric += tuple(f"y_{name}" for name in y._numeric)
        for own, (factor, name) in origins.items():
            self._follow_like(own, factor, name)

    def _early_checks(self) -> tuple[Condition, ...]:
        return (
            Condition(("t", "y_t"), "must be the same horizon", lambda t, other: abs(t - other) <= 1e-5 * t),
        )

    @staticmethod
    def _declare(family: Family, *schemes: str, **given: Any) -> Outputs:
        r = at_points(family, "phi", given)
        for label, scheme, t in zip("xy", schemes, (given["t"], given["y_t"]), strict=True):
            own = {name: given[f"{label}_{name}"] for name in ("theta", "mu", "sigma", "x0")}
            r = r + lift(Cir._declare(family, scheme, **own, t=t)["x"])
        return {"r": r}


class DuffieKanPaths(NamedTuple):
    """The short rate and the second factor."""

    r: Tensor
    x: Tensor


def _duffie_kan_tables(
    n: int, *, a1: Tensor, b1: Tensor, a2: Tensor, b2: Tensor, t: Tensor, **noise: Tensor
) -> Tables:
    return _pair_tables(matrix_of([a1, b1], [a2, b2], like=t), **noise, h=t / max(n - 1, 1))


class _Affine(Process):
    _domain = (
        *finite("alpha", "beta", "gamma_", "a1", "b1", "c1", "a2", "b2", "c2", "r0", "x0"),
        *nonnegative("sigma1", "sigma2", "lambda_", "jump_scale"),
        *correlation("rho"),
        *positive("t"),
        Condition(
            ("alpha", "r0", "beta", "x0", "gamma_"),
            "must have alpha r0 + beta x0 + gamma_ >= 0",
            lambda alpha, r0, beta, x0, gamma: alpha * r0 + beta * x0 + gamma >= 0,
        ),
    )
    _result = DuffieKanPaths

    @staticmethod
    def _declare(family: Family, scheme: str, **given: Any) -> Outputs:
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


class DuffieKan(_Affine):
    r"""The two-factor affine model of Duffie and Kan (1996). Gives ``(r, x)``.

    .. math:: dr = (a_1 r + b_1 x + c_1)\,dt + \sigma_1 \sqrt{w}\,dW_1, \qquad
        dx = (a_2 r + b_2 x + c_2)\,dt + \sigma_2 \sqrt{w}\,dW_2, \qquad w = \alpha r + \beta x + \gamma

    ``rho`` correlates the drivers. ``scheme="euler"`` counts a negative w as 0. ``"exact"`` is for the
    Gaussian case, where ``alpha`` and ``beta`` are 0.
    """

    def __init__(
        self,
        alpha: Value,
        beta: Value,
        gamma_: Value,
        rho: Value,
        a1: Value,
        b1: Value,
        c1: Value,
        sigma1: Value,
        a2: Value,
        b2: Value,
        c2: Value,
        sigma2: Value,
        n: int,
        r0: Value | None = 0.0,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "euler",
        **common: Unpack[Common],
    ) -> None:
        parameters = {
            "alpha": alpha,
            "beta": beta,
            "gamma_": gamma_,
            "rho": rho,
            "a1": a1,
            "b1": b1,
            "c1": c1,
        }
        parameters |= {"sigma1": sigma1, "a2": a2, "b2": b2, "c2": c2, "sigma2": sigma2}
        parameters |= {"r0": default(r0, 0.0), "x0": default(x0, 0.0), "t": default(t, 1.0)}
        super().__init__(n, parameters, self._scheme(scheme, "euler", "exact"), **common)

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        gaussian = Condition(
            ("alpha", "beta"), "must be 0 under scheme='exact'", lambda a, b: (a == 0) & (b == 0)
        )
        return (*cls._domain, gaussian) if options[0] == "exact" else cls._domain

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        return _pair_ports(options[0])

    def _tables(self) -> Tables:
        if self._options["scheme"] != "exact":
            return {}
        return self._tabulate(
            _duffie_kan_tables, (self.n,), "a1", "b1", "a2", "b2", "t", "sigma1", "sigma2", "rho"
        )


class DuffieKanJumpExp(_Affine):
    r""":class:`DuffieKan` with jumps in x at the rate ``lambda_``, by Euler steps. Gives ``(r, x)``.

    .. math:: dx = (a_2 r + b_2 x + c_2)\,dt + \sigma_2 \sqrt{w}\,dW_2 + Y\,dN

    The waits are exponential, whence the name. The sizes Y are normal, with mean 0 and deviation
    ``jump_scale``.
    """

    def __init__(
        self,
        alpha: Value,
        beta: Value,
        gamma_: Value,
        rho: Value,
        a1: Value,
        b1: Value,
        c1: Value,
        sigma1: Value,
        a2: Value,
        b2: Value,
        c2: Value,
        sigma2: Value,
        lambda_: Value,
        jump_scale: Value,
        n: int,
        r0: Value | None = 0.0,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "euler",
        **common: Unpack[Common],
    ) -> None:
        parameters = {
            "alpha": alpha,
            "beta": beta,
            "gamma_": gamma_,
            "rho": rho,
            "a1": a1,
            "b1": b1,
            "c1": c1,
        }
        parameters |= {"sigma1": sigma1, "a2": a2, "b2": b2, "c2": c2, "sigma2": sigma2, "lambda_": lambda_}
        parameters |= {
            "jump_scale": jump_scale,
            "r0": default(r0, 0.0),
            "x0": default(x0, 0.0),
            "t": default(t, 1.0),
        }
        super().__init__(n, parameters, self._scheme(scheme, "euler"), **common)


class Adg(WithCurves):
    r"""``xn`` independent quadratic Gaussian rates (Ahn, Dittmar and Gallant 2002).

    .. math:: r_i = \phi(t) + b(t)\,x_i + c(t)\,x_i^2, \qquad dx_i = (k(t) - \theta(t)\,x_i)\,dt +
        \sigma_i\,dW_i

    One path has shape ``(xn, n)``. ``k``, ``theta``, ``phi``, ``b`` and ``c`` are curves. ``sigma`` and
    ``x0`` have length ``xn``, and ``x0`` starts the factors. ``scheme="exact"`` is exact if ``k`` and
    ``theta`` are constant within each step.
    """

    _domain = nonnegative("sigma") + finite("x0") + positive("t")
    _curves: ClassVar = {"k": MIDDLES, "theta": MIDDLES, "phi": POINTS, "b": POINTS, "c": POINTS}

    def __init__(
        self,
        k: Curve,
        theta: Curve,
        sigma: Value,
        phi: Curve,
        b: Curve,
        c: Curve,
        n: int,
        xn: int,
        x0: Value,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        parameters = {
            "k": k,
            "theta": theta,
            "sigma": sigma,
            "phi": phi,
            "b": b,
            "c": c,
            "x0": x0,
            "t": default(t, 1.0),
        }
        rows = (as_int_within("Adg: xn", xn, 1, MAX_DIMENSION),)
        super().__init__(
            n, parameters, self._scheme(scheme, "exact", "euler"), {"sigma": rows, "x0": rows}, **common
        )

    def short_rate(self, rows: Tensor, at: Points | None = None, *, at_times: Value | None = None) -> Tensor:
        """The one rate of the model with all the factors, from ``rows`` sampled at the same points."""
        points, rank = selection_of(self, at, at_times), rows.dim() - 1
        if self._variant.is_uneven:
            grid = self._aligned(self._value(GRID), rank - 1, own=1)
        else:
            grid = self._aligned(self.t, rank) * counting(0, self.n, self._like.double()) / max(self.n - 1, 1)
        times = points.picked(grid) if isinstance(points, Located) else self._select([grid], points)[0]
        shift = self._curve_at("phi", times, rank)
        return rows.sum(-2) - (rows.shape[-2] - 1) * shift.to(rows.dtype)

    @staticmethod
    def _declare(family: Family, scheme: str, *, k: Expr, theta: Expr, t: Expr, **given: Any) -> Outputs:
        quadratic = [at_points(family, name, given) for name in ("phi", "b", "c")]
        rows = zip(given["x0"], given["sigma"], strict=True)
        factors = [ou(family, scheme, x0, k, theta, sigma, family.step_size(t)) for x0, sigma in rows]
        return {"r": [polynomial(quadratic, x) for x in factors]}
