"""Pieces of dynamics that several models share."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_tensor0.engine.ir._expr import Expr, Operand
from torch_tensor0.engine.tracing._family import Family, Outputs, normals
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling.dynamics._bounded_roots import with_bounded_roots
from torch_tensor0.modelling.dynamics._drivers import brownian, factored, numbered, orthogonal
from torch_tensor0.modelling.dynamics._root_slopes import without_slope


def phi(k: Expr, h: Operand) -> Expr:
    """(1 - exp(-k h)) / k. A series keeps it and its derivatives right at and near k = 0."""
    x = k * h
    series = Expr.lit(0.0)
    for power in range(10, -1, -1):
        series = 1 / math.factorial(power + 1) - x * series
    return h * (abs(x) < 0.1).where(series, -(-x).expm1() / x)


def euler(
    family: Family,
    x0: Expr,
    h: Expr,
    drift: Callable[[Expr], Operand],
    diffusion: Callable[[Expr], Operand],
    confine: Callable[[Expr], Expr] = lambda x: x,
) -> Expr:
    """Euler steps of a hidden state. The coefficients see, and the model reports, ``confine`` of it."""
    carried = family.state(x0)
    x = confine(carried)
    change = drift(x) * h + diffusion(x) * (h.sqrt() * brownian(family))
    family.advance(carried, carried + with_bounded_roots([carried], [change], h)[0])
    return x


def fading(k: Expr, h: Expr) -> Callable[[float], Expr]:
    """The weight, with a mean square of 1, of noise that decays at the speed ``k`` until the step ends."""
    scale = (h / phi(2 * k, h)).sqrt()
    return lambda place: scale * (-k * h * (1 - place)).exp()


def ou(family: Family, scheme: str, x0: Expr, a: Expr, k: Expr, s: Expr, h: Expr) -> Expr:
    """Declare dX = (a - k X) dt + s dW."""
    x = family.state(x0)
    # As an increment, because exp(-k h) rounded to float32 would misstate a slow decay.
    span, noise_span = (h, h) if scheme == "euler" else (phi(k, h), phi(2 * k, h))
    z = brownian(family, 1.0 if scheme == "euler" else fading(k, h))
    family.advance(x, x + (a * span + (-k * span) * x + s * noise_span.sqrt() * z))
    return x


def gbm(
    family: Family, scheme: str, x0: Expr, mu: Operand, sigma: Expr, h: Expr, z: Expr | None = None
) -> Expr:
    """Declare dX = mu X dt + sigma X dW. ``z`` is the step's normal, if it has been drawn already."""
    noise = sigma * h.sqrt() * (brownian(family) if z is None else z)
    if scheme == "euler":
        x = family.state(x0)
        family.advance(x, x + x * (mu * h + noise))
        return x
    return x0 * family.running_sum((mu - sigma * sigma / 2) * h + noise).exp()


def integral_of_rate(family: Family, rate: Expr, t: Expr, is_varying: bool) -> Expr:
    """The integral of ``rate`` up to the present point. A constant one takes no state."""
    change = rate * family.step_size(t)
    return family.running_sum(change) if is_varying else change * family.index


def correlated_gbm(
    family: Family,
    scheme: str,
    x0: Expr,
    mu: Operand,
    sigma: Expr,
    t: Expr,
    mixed: Callable[[Expr], Expr],
    is_varying: bool = False,
    root: Sequence[Expr] | None = None,
) -> Expr:
    """Declare an array of ``gbm`` prices, whose drivers are the linear map ``mixed`` of independent ones.

    Unless a coefficient ``is_varying`` with time, exact steps only add up the independent drivers, and these
    are mixed at the points that are observed. With the ``root`` of that map, the drivers have names.
    """
    h, z = family.step_size(t), normals(family, x0.size)
    if root is not None:
        factored(family, [z], root, numbered("x", x0.size))
    if scheme == "euler" or is_varying:
        return gbm(family, scheme, x0, mu, sigma, h, mixed(z))
    drivers = mixed(family.running_sum(h.sqrt() * z))
    return x0 * ((mu - sigma * sigma / 2) * family.time(t) + sigma * drivers).exp()


def logistic_step(x: Expr, r: Operand, q: Expr, s: Expr, h: Expr, z: Expr) -> tuple[Expr, Expr]:
    """A step of dX = X (r - q X) dt + s X dW that stays positive and is exact at q = 0, and its change."""
    log_growth = (r - s * s / 2) * h + s * h.sqrt() * z
    growth = log_growth.exp()
    crowding = q * h / 2 * x * (1 + growth)
    return x * growth / (1 + crowding), x * (log_growth.expm1() - crowding) / (1 + crowding)


def positive_root(a: Expr, b: Expr, c: Expr) -> Expr:
    """The x >= 0 with a x^2 = b x + c, for a > 0 and c >= 0, in the form that does not cancel."""
    total = abs(b) + (b * b + 4 * a * c).sqrt()
    return (b < 0).where(2 * c / total, total * (0.5 / a))


def price_drift(inputs: Mapping[str, Any]) -> Expr:
    """The drift of a price, from whichever parameters ``require_one_drift`` found."""
    return inputs["r"] - inputs["r_f"] if "r" in inputs else inputs["b" if "b" in inputs else "mu"]


def complement(rho: Expr) -> Expr:
    """sqrt(1 - rho^2), for a parameter ``rho``. At -1 and 1 its slope is infinite, and is given as NaN."""
    return without_slope(((1 - rho) * (1 + rho)).sqrt(), rho, abs(rho) == 1)


def correlated_pair(family: Family, rho: Expr) -> tuple[Expr, Expr]:
    first = brownian(family)
    return first, rho * first + complement(rho) * orthogonal(family, first, rho)


def reciprocal(s: Expr) -> Expr:
    """1 / s, for a branch that is not taken at s = 0. It stays finite there, and so do its derivatives."""
    return 1 / (s == 0).where(1.0, s)


def levy_paths(increment: Callable[..., Expr]) -> Callable[..., Outputs]:
    """Makes a declaration of ``increment(family, h, **parameters)``, which draws a step of length h."""

    def declare(family: Family, *, x0: Expr, t: Expr, **parameters: Any) -> Outputs:
        return {"x": x0 + family.running_sum(increment(family, family.step_size(t), **parameters))}

    return declare


def require_one_drift(draft: Draft) -> None:
    """Refuse a drift that is not given in just one way: as ``mu``, as ``b``, or as ``r`` and ``r_f``."""
    given = tuple([name for name in ("mu", "b", "r", "r_f") if name in draft.parameters])
    if given not in (("mu",), ("b",), ("r", "r_f")):
        found = " and ".join(f"{name}={draft.parameters[name]!r}" for name in given) or "nothing"
        raise ValueError(
            f"{draft.owner}: the drift is given by {found}. Give mu, b, or both r and r_f, and none of the "
            "others."
        )
