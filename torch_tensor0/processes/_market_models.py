"""Market models of simple forward rates."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.ir._arrays import Entries, part, positions, spread, total
from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, correlation, finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs, normals, side_by_side
from torch_tensor0.engine.tracing._functions import starting_at
from torch_tensor0.modelling._arguments import argument, grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value, default
from torch_tensor0.modelling._source import InstantTable, Options, Source
from torch_tensor0.modelling._variant_reading import changes_with_time
from torch_tensor0.modelling.dynamics._blocks import correlated_gbm
from torch_tensor0.modelling.dynamics._heston_factor import Drivers, HestonFactor
from torch_tensor0.modelling.dynamics._matrices import (
    MAX_DIMENSION,
    correlation_matrix,
    is_correlation,
    lower_product,
    root_source,
    root_table,
)
from torch_tensor0.modelling.dynamics._square_root_steps import SquareRoot
from torch_tensor0.modelling.sources._tenor import TenorGrid, tenor_and_horizon
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.processes._process import Process, definition_of

_MARKET_SCHEMES = ("predictor_corrector", "log_euler", "euler")


def _until_reset(sigmas: Expr, given: Mapping[str, Any]) -> Expr:
    """The volatilities, with 0 for each rate that has reset, which so has no drift either."""
    return (given["reset"] <= positions(sigmas.size)).where(sigmas, 0.0)


def _lower_triangle(*, corr: Tensor) -> Tables:
    return {"lower": ((corr + corr.mT) / 2).tril().flatten(-2)}


def _drifts(rates: Expr, sigmas: Expr, given: Mapping[str, Any]) -> Expr:
    """The relative drift of each rate under the spot measure, over its volatility.

    Here and in the steps, ``rates`` have any displacement added, which makes them lognormal.
    """
    accruals, floor = given["accruals"].array, lift(1.0)
    if "displacement" in given:
        floor = 1 - accruals * given["displacement"].array  # The least that 1 can grow to over a period.
        floor = node("guard", floor, floor > 0)
    # In this form a rate that has overflowed gives no NaN, which the product would pass to earlier rates.
    terms = sigmas - sigmas * floor / (floor + accruals * rates)
    return lower_product(given["lower"], terms) if "lower" in given else terms


def _corrected(stepped: Callable[[Expr], Expr], rates: Expr, sigmas: Expr, given: Mapping[str, Any]) -> Expr:
    """The rates ``stepped`` with the mean of their drifts before a step and after a predicted one."""
    early = _drifts(rates, sigmas, given)
    late = _drifts(stepped(early), sigmas, given)
    return stepped(0.5 * (early + late))


def _forwards(
    family: Family, scheme: str, starts: Expr, sigmas: Expr, z: Expr, given: Mapping[str, Any]
) -> Expr:
    """Declare rates under the spot measure, whose volatilities are held over each step."""
    h, rates, sigmas = given["h"], family.state(starts), _until_reset(sigmas, given)

    def stepped(drifts: Expr) -> Expr:
        if scheme == "euler":
            return rates + rates * sigmas * (drifts * h + h.sqrt() * z)
        return rates * (sigmas * ((drifts - 0.5 * sigmas) * h + h.sqrt() * z)).exp()

    if scheme == "predictor_corrector":
        family.advance(rates, _corrected(stepped, rates, sigmas, given))
    else:
        family.advance(rates, stepped(_drifts(rates, sigmas, given)))
    return rates


def _correlated(given: Mapping[str, Any], independent: Expr) -> Expr:
    return lower_product(given["root"], independent) if "root" in given else independent


def _prepare_rates(draft: Draft, *vectors: str) -> None:
    """Read the tenor and the number of rates, of which each of the parameters ``vectors`` has one entry."""
    owner, tenor, count = draft.owner, draft.given["tenor"], draft.given.get("xn")
    if tenor is not None:
        tenor, draft.settings["t"] = tenor_and_horizon(owner, tenor, draft.given["t"])
        draft.parameters.pop("t", None)
        count = default(count, len(tenor) - 1)
    count = as_int_within(f"{owner}: xn", count, 1, MAX_DIMENSION)
    if tenor is not None and len(tenor) != count + 1:
        raise ValueError(f"{owner}: tenor has {len(tenor)} dates, but {count} rates need {count + 1}.")
    draft.settings["tenor"] = tenor
    draft.options |= {"count": count, "has_corr": "corr" in draft.parameters, "has_tenor": tenor is not None}
    draft.set_shape((count,), *vectors)
    draft.set_shape((count, count), "corr")


def _tenor_sources(options: Options, vector: str) -> list[Source]:
    """The grid, and the correlations that enter the drifts."""
    grid = TenorGrid(options["has_tenor"], options["count"], vector)
    if not (options["has_tenor"] and options["has_corr"]):
        return [grid]
    port = Port("param", "lower", options["count"] ** 2)
    return [grid, InstantTable(_lower_triangle, ("corr",), port, takes_n=False)]


def _rate_sources(options: Options, vector: str) -> list[Source]:
    roots = [root_source("corr", options["count"])] if options["has_corr"] else []
    return [*_tenor_sources(options, vector), *roots]


def _keeps_bonds_positive(tenor: tuple[float, ...], displacement: Any) -> Any:
    return displacement * np.diff(tenor) < 1


_ABOVE_ZERO = Condition(("l0",), "must be above 0, unless there is a displacement", lambda l0: l0 > 0)
_ABOVE_DISPLACEMENT = Condition(("l0", "displacement"), "must have a sum above 0", lambda l0, a: l0 + a > 0)


class _Market(Process):
    @property
    def tenor(self) -> Any:
        """The dates between which the rates accrue, as a tuple; None if there are none."""
        return definition_of(self).settings["tenor"]


class Lmm(_Market):
    r"""The LIBOR market model under the spot measure (Brace, Gatarek and Musiela 1997; Jamshidian 1997).

    .. math:: dL_i / L_i = \sigma_i \sum_{j \le i} \frac{\rho_{ij} \sigma_j d_j L_j}{1 + d_j L_j}\,dt +
        \sigma_i\,dW_i

    Rate i covers ``tenor[i]`` to ``tenor[i + 1]``, of length :math:`d_i`; from ``tenor[i]`` on it is frozen
    and leaves the sum. A step that holds a reset is split there. ``scheme="predictor_corrector"`` repeats
    each ``"log_euler"`` step with the mean of two drifts, which leaves about a tenth of its drift in deflated
    bonds. ``"euler"`` steps the levels.

    With a ``displacement`` :math:`a_i`, it is :math:`L_i + a_i` that is lognormal, so rates may fall to
    :math:`-a_i`. It takes the place of :math:`L_i` on the left, and of :math:`L_j` in the numerator.
    ``sigma`` and ``corr`` may change with time, as functions that give a vector and a matrix, or as
    :class:`PerStep`. Their entries for rates that have reset are not used, but must be valid.

    Returns:
        ``sample_par(m)`` gives the M simple forward rates as a tensor of shape ``(m, M, n)``.

    Example:
        >>> from torch_tensor0.processes import Lmm
        >>> lmm = Lmm(tenor=[0.0, 0.5, 1.0, 1.5], l0=[0.03, 0.032, 0.034], sigma=0.2, n=13, seed=0)
        >>> lmm.sample_par(1000).shape
        torch.Size([1000, 3, 13])
    """

    tenor: Value = argument("The M + 1 increasing dates between which the rates accrue, as plain numbers.")
    l0: Value = parameter("Each of the M forward rates at time 0, above 0 or -displacement.", finite)
    sigma: Value = parameter("The lognormal volatility of each of the M rates.", nonnegative)
    n: int = grid_points()
    t: Value | None = argument("The horizon, at most the last date. None means that date.", default=None)
    corr: Value | None = parameter("The M x M correlations of the W_i. None is the identity.", default=None)
    _: KW_ONLY
    scheme: str | None = schemes(*_MARKET_SCHEMES)
    displacement: Value | None = parameter(
        "The shift of each rate, below 1 over its period. None is no shift.", finite, default=None
    )

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        return (*correlation_matrix("corr"), _ABOVE_DISPLACEMENT if options["is_displaced"] else _ABOVE_ZERO)

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return _rate_sources(options, "l0")

    @staticmethod
    def _prepare(draft: Draft) -> None:
        _prepare_rates(draft, "l0", "sigma", "displacement")
        draft.options["is_displaced"] = "displacement" in draft.parameters
        draft.limits.append(
            Condition(
                ("displacement",),
                "must be below 1 over the rate's period, or a bond could be worth less than 0",
                partial(_keeps_bonds_positive, draft.settings["tenor"]),
            )
        )

    @staticmethod
    def _declare(
        family: Family, scheme: str, count: int, *, l0: Entries, sigma: Entries, **given: Any
    ) -> Outputs:
        z = _correlated(given, normals(family, count))
        if "displacement" not in given:
            return {"rates": [_forwards(family, scheme, l0.array, sigma.array, z, given)]}
        shift = given["displacement"].array
        shifted = _forwards(family, scheme, l0.array + shift, sigma.array, z, given)
        return {"rates": [starting_at(l0.array, shifted - shift)]}


class Bgm(_Market):
    r"""Lognormal forward rates after Brace, Gatarek and Musiela (1997).

    With ``tenor`` it is :class:`Lmm`. Without, each rate has its law under its own forward measure, which
    prices caplets but is not a joint model, and every scheme but ``"euler"`` is exact:

    .. math:: dL_i = \lambda_i L_i\,dW_i

    Returns:
        ``sample_par(m)`` gives the simple forward rates as a tensor of shape ``(m, xn, n)``.
    """

    lambda_: Value = parameter("The lognormal volatility of each of the xn rates.", nonnegative)
    x0: Value = parameter("Each of the xn forward rates at time 0.", positive)
    xn: int = argument("The number of rates.")
    n: int = grid_points()
    t: Value | None = horizon("The time of the last grid point, at most the last date of any tenor.")
    tenor: Value | None = argument("The xn + 1 increasing dates between which rates accrue.", default=None)
    corr: Value | None = parameter("The xn x xn correlations of the W_i. None is the identity.", default=None)
    _: KW_ONLY
    scheme: str | None = schemes(*_MARKET_SCHEMES)

    _domain = correlation_matrix("corr")

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return _rate_sources(options, "x0")

    @staticmethod
    def _prepare(draft: Draft) -> None:
        _prepare_rates(draft, "lambda_", "x0")
        draft.options["is_varying"] = any([changes_with_time(draft.given[x]) for x in ("lambda_", "corr")])

    @staticmethod
    def _declare(
        family: Family, scheme: str, count: int, has_tenor: bool, is_varying: bool, **given: Any
    ) -> Outputs:
        x0, sigmas, mixed = given["x0"].array, given["lambda_"].array, partial(_correlated, given)
        if has_tenor:
            return {"rates": [_forwards(family, scheme, x0, sigmas, mixed(normals(family, count)), given)]}
        return {"rates": [correlated_gbm(family, scheme, x0, 0.0, sigmas, given["t"], mixed, is_varying)]}


def _with_variance_driver(rho: Tensor, corr: Tensor | None = None) -> Tensor:
    """The correlation matrix of the variance's driver and then the rates'."""
    corr = torch.diag_embed(torch.ones_like(rho)) if corr is None else corr
    column, corr = torch.broadcast_tensors(rho.unsqueeze(-1), corr)
    top = torch.cat([torch.ones_like(column[..., :1, :1]), column[..., :1].mT], -1)
    return torch.cat([top, torch.cat([column[..., :1], corr], -1)], -2)


def _joint_root(**given: Tensor) -> Tables:
    return root_table(rho=_with_variance_driver(**given))


def _is_joint(*given: Tensor) -> Tensor:
    return is_correlation(_with_variance_driver(*given))


_COMMON_VARIANCE = tuple(
    Condition(
        (name,),
        "must be the same in every row, as there is a tenor",
        lambda x: (x == x[..., :1]).all(-1),
        is_whole=True,
    )
    for name in ("alpha", "beta", "nu", "v0")
)


def _forwards_on_qe(
    family: Family, block: SquareRoot, v0: Expr, drivers: Drivers, given: Mapping[str, Any]
) -> tuple[Expr, Expr]:
    """Declare rates under the spot measure, and their common variance, which takes QE steps."""
    pull, speed, nu, h = block
    rates, loadings = family.state(given["x0"].array), _until_reset(given["lambda_"].array, given)
    factor = HestonFactor(speed, pull, nu, given["rho"].array, v0, h, loadings)
    v, returns = factor.square_root(family, "qe", drivers=drivers)
    transition = block.quadratic_exponential(family, v, drivers.variance).transition
    integral = h / 2 * (v + block.steadied(transition.value, transition))

    def stepped(drifts: Expr) -> Expr:
        return rates * (loadings * drifts * integral + returns).exp()

    family.advance(rates, _corrected(stepped, rates, loadings, given))
    return rates, v


def _joint_names(options: Options) -> tuple[str, ...]:
    return ("rho", "corr") if options["has_corr"] else ("rho",)


class WuZhangD(_Market):
    r"""Forward rates with stochastic variance (Wu and Zhang 2006).

    .. math:: dF_i = \lambda_i \sqrt{v_i}\,F_i\,dW_i, \qquad
        dv_i = \beta_i (\alpha_i - v_i)\,dt + \nu_i \sqrt{v_i}\,dZ_i, \qquad dW_i\,dZ_i = \rho_i\,dt

    Without ``tenor`` the pairs are independent, each under its own forward measure. With it, one variance
    drives an :class:`Lmm`, so its four parameters must not differ between rates, and ``corr`` may be given.
    ``scheme="qe"`` steps each forward and its variance as :class:`Heston` does, with the drift of a
    predictor-corrector step. ``"euler"`` is full truncation with log steps of F.

    Returns:
        ``sample_par(m)`` gives a tensor of shape ``(m, 2 xn, n)``: the forward rates, then their variances.
    """

    alpha: Value = parameter("The long-run variance of each of the xn rates.", nonnegative)
    beta: Value = parameter("The speed at which each variance reverts to its alpha.", nonnegative)
    nu: Value = parameter("Each rate's volatility of variance.", nonnegative)
    lambda_: Value = parameter("Each rate's volatility, as a multiple of sqrt(v).", nonnegative)
    x0: Value = parameter("Each forward rate at time 0.", positive)
    v0: Value = parameter("Each rate's variance at time 0.", nonnegative)
    xn: int = argument("The number of rates.")
    n: int = grid_points()
    t: Value | None = horizon("The time of the last grid point, at most the last date of any tenor.")
    rho: Value | None = parameter("The correlation of each rate with its variance.", correlation, default=0.0)
    tenor: Value | None = argument("The xn + 1 increasing dates between which rates accrue.", default=None)
    corr: Value | None = parameter("The xn x xn correlations of the W_i. None is the identity.", default=None)
    _: KW_ONLY
    scheme: str | None = schemes("qe", "euler")

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        if not options["has_tenor"]:
            return ()
        requirement = "must make a correlation matrix of the variance and the rates"
        joint = Condition(_joint_names(options), requirement, _is_joint, is_whole=True, is_tabulated=True)
        return *_COMMON_VARIANCE, joint

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        sources = _tenor_sources(options, "x0")
        if not options["has_tenor"]:
            return sources
        port = Port("param", "root", (options["count"] + 1) ** 2)
        return [*sources, InstantTable(_joint_root, _joint_names(options), port, takes_n=False)]

    @staticmethod
    def _prepare(draft: Draft) -> None:
        if draft.given["tenor"] is None and draft.given["corr"] is not None:
            raise ValueError(
                f"{draft.owner}: without a tenor the pairs are independent, but corr was given. Give tenor "
                "too."
            )
        _prepare_rates(draft, "alpha", "beta", "nu", "lambda_", "x0", "v0", "rho")

    @staticmethod
    def _declare(family: Family, scheme: str, count: int, has_tenor: bool, **given: Any) -> Outputs:
        x0, loadings, rho = (given[name].array for name in ("x0", "lambda_", "rho"))
        alpha, beta, nu, v0 = (given[name].array for name in ("alpha", "beta", "nu", "v0"))
        if not has_tenor:
            factors = HestonFactor(beta, alpha * beta, nu, rho, v0, family.step_size(given["t"]), loadings)
            v, returns = side_by_side(family, count, lambda each: factors.square_root(each, scheme))
            return {"rows": [x0 * family.running_sum(returns).exp(), v]}
        alpha, beta, nu, v0 = (total(values) / count for values in (alpha, beta, nu, v0))
        block = SquareRoot(alpha * beta, beta, nu, given["h"])
        z = _correlated(given, normals(family, count + 1))
        drivers = Drivers(part(z, 0), part(z, 1, count))
        if scheme == "qe":
            rates, v = _forwards_on_qe(family, block, v0, drivers, given)
            return {"rows": [rates, spread(v, count)]}
        step = block.euler(family, v0, scheme, drivers.variance)
        rates = _forwards(family, "log_euler", x0, loadings * step.root, drivers.price, given)
        return {"rows": [rates, spread(step.level, count)]}
