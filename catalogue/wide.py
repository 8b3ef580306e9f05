"""The models that have a width, such as a number of assets or of lags, as examples of any width."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from catalogue.diffusions import T
from catalogue.example import Example, Part, examples
from catalogue.markets import HESTON, MARKET, QUOTES, SURFACE
from catalogue.memory import VARIANCE
from torch_tensor0 import processes as p


def between(first: float, last: float, width: int) -> Any:
    return np.linspace(first, last, width).tolist()


def correlations(width: int) -> Any:
    """A correlation matrix whose entries fall with their distance from the diagonal."""
    places = np.arange(width)
    return (0.3 + 0.7 * 0.8 ** abs(places[:, None] - places)).tolist()


def weights(total: float, width: int) -> Any:
    """Coefficients that fall with their lag, and add up to ``total``."""
    falling = 1 / np.arange(1, width + 1)
    return (total * falling / falling.sum()).tolist()


def leverage_table(times: int, spots: int) -> dict[str, Any]:
    knots, dates = np.geomspace(0.6, 3.5, spots), np.linspace(0.05, 1.4, times)
    values = 1 + 0.1 * dates[:, None] - 0.3 * np.tanh(knots - 1.5)
    parts = {"leverage_spots": knots, "leverage_times": dates, "leverage_values": values}
    return {name: part.tolist() for name, part in parts.items()}


def _prices(width: int) -> list[Example]:
    assets = {
        "mu": between(0.01, 0.05, width),
        "sigma": between(0.15, 0.35, width),
        "rho": correlations(width),
        "x0": between(0.8, 1.2, width),
    }
    factors = {
        "v0": weights(0.1, width),
        "kappa": between(2.0, 0.7, width),
        "theta": weights(0.12, width),
        "sigma": between(0.05, 0.02, width),
        "rho": between(-0.6, 0.3, width),
    }
    market = {"s0": between(1.4, 1.6, width), "q": between(0.0, 0.02, width), "rho": correlations(width)}
    table = leverage_table(width, width)
    leverage = Part("table", lambda *parts: parts, tuple(table))
    generator = (np.ones((width, width)) / width - np.eye(width)).tolist()
    regimes = {"mu": 0.05, "q_matrix": generator, "vols": between(0.1, 0.6, width)}
    return [
        *examples(p.MultiGbm, assets | T, "exact", "euler"),
        *examples(p.LocalVol, market | QUOTES | T, surface=SURFACE),
        *examples(p.Mcgns, {"rho": correlations(width), **T}),
        *examples(p.MultifactorHeston, factors | {"mu": 0.03, **T}, "qe", "euler"),
        *examples(p.HestonSlv, HESTON | {"eta": 0.7} | table, leverage=leverage),
        *examples(p.RegimeSwitchingDiffusion, regimes | T, refused="q_matrix t", initial_state=0),
    ]


def _rates(width: int) -> list[Example]:
    forwards, volatilities = between(0.03, 0.05, width), between(0.3, 0.15, width)
    dates, corr = {"tenor": between(0.0, width / 4, width + 1)}, {"corr": correlations(width)}
    rates = {"lambda_": volatilities, "x0": forwards}
    variances = {"alpha": 1.1, "beta": 1.0, "nu": 0.4, "v0": 0.9, "rho": between(-0.3, -0.2, width)}
    quadratic = {"k": 0.1, "theta": 0.8, "phi": 0.01, "b": 0.3, "c": 0.5}
    return [
        *examples(p.Lmm, {"l0": forwards, "sigma": volatilities} | corr, *MARKET, **dates),
        *examples(p.Bgm, rates | corr | T, xn=width),
        *examples(p.WuZhangD, rates | variances | T, "qe", "euler", xn=width),
        *examples(p.WuZhangD, rates | variances | corr, "qe", "euler", xn=width, **dates),
        *examples(p.Adg, quadratic | {"sigma": volatilities, "x0": forwards} | T, xn=width),
    ]


def _series(width: int) -> list[Example]:
    garch = {"omega": 0.1, "alpha": weights(0.15, width), "beta": weights(0.6, (width + 1) // 2)}
    seasonal = {
        "non_seasonal_ar_coefs": weights(0.4, width),
        "non_seasonal_ma_coefs": [0.3],
        "seasonal_ar_coefs": [0.2, 0.1],
        "seasonal_ma_coefs": [-0.4],
        "sigma": 0.1,
    }
    return [
        *examples(p.ARp, {"phi": weights(0.9, width), "sigma": 0.1}),
        *examples(p.MAq, {"theta": weights(0.9, width), "sigma": 0.1}),
        *examples(p.Sarima, seasonal, d=1, d_seasonal=1, s=width),
        *examples(p.Garch, garch),
        *examples(p.GjrGarch, garch | {"gamma_": weights(0.1, width)}),
        *examples(p.Agarch, garch | {"delta": between(0.3, -0.1, width)}),
        *examples(p.Egarch, garch | {"gamma_": weights(-0.2, width)}),
    ]


def _memory(width: int) -> list[Example]:
    terms = {"nodes": np.geomspace(0.1, 40.0, width).tolist(), "weights": weights(1.5, width)}
    kernel = Part("SumOfExponentials", p.SumOfExponentials, tuple(terms))
    excitation = {
        "mu": weights(2.0, width),
        "alpha": (np.array(correlations(width)) / width).tolist(),
        "beta": [between(2.0, 4.0, width)] * width,
    }
    return [
        *examples(p.VolterraSquareRoot, terms | VARIANCE | {"nu": 0.1}, "implicit", "euler", kernel=kernel),
        *examples(p.GaussianPolynomialVolatility, terms | {"coefficients": [0.1, 0.5], **T}, kernel=kernel),
        *examples(p.MultivariateHawkes, excitation, refused="mu alpha beta"),
    ]


def wide_examples(width: int) -> Iterator[Example]:
    """An example of each model and scheme, with this ``width``."""
    return (example for group in (_series, _prices, _rates, _memory) for example in group(width))


def wide_example(name: str, width: int) -> Example:
    return next(example for example in wide_examples(width) if str(example) == name)
