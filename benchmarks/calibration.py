"""Calibrating Heston to 100 quotes by ``finance.vanilla``, beside QuantLib.

Both sides run MINPACK's Levenberg-Marquardt from one start, on the relative errors of the same prices, with a
Jacobian by forward differences. Ours takes the prices and those differences from one call, on a batch.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.harness import duration, optional, race, table
from torch_tensor0 import finance
from torch_tensor0.processes import Heston

NAMES = ("theta", "kappa", "sigma", "rho", "v0")  # In QuantLib's order.
START = np.array([0.04, 1.0, 0.5, -0.5, 0.04])
MARKETS = {"Feller holds": (0.05, 2.0, 0.4, -0.6, 0.03), "Feller broken": (0.06, 1.5, 0.9, -0.7, 0.03)}
SPOT, RATE = 100.0, 0.02
DAYS = (30, 61, 91, 182, 273, 365, 548, 730, 1095, 1825)
DEVIATIONS = np.linspace(-2, 1.5, 10)  # Where the strikes lie, at a volatility of 20%.
NOISE = 0.001  # Of a quoted volatility, so that no parameters fit exactly.
TOLERANCE, BUMP = 1e-8, 1e-7


class Quotes(NamedTuple):
    """A flat list of options. ``prices`` are of the one that is out of the money, and undiscounted."""

    days: np.ndarray
    strikes: np.ndarray
    volatilities: np.ndarray
    prices: np.ndarray


def time_values(parameters: np.ndarray, days: np.ndarray, strikes: np.ndarray, device: str) -> np.ndarray:
    """For one set of parameters, or for each row of several."""
    model = Heston(**dict(zip(NAMES, parameters.T, strict=True)), mu=RATE, n=2, s0=SPOT, device=device)
    calls = finance.vanilla(model, strikes, days / 365).cpu().numpy()
    return calls - np.maximum(SPOT * np.exp(RATE * days / 365) - strikes, 0)


def quotes_of(market: tuple[float, ...]) -> Quotes:
    days = np.repeat(DAYS, len(DEVIATIONS))
    t = days / 365
    forwards = SPOT * np.exp(RATE * t)
    strikes = forwards * np.exp(0.2 * np.sqrt(t) * np.tile(DEVIATIONS, len(DAYS)))
    intrinsic = np.maximum(forwards - strikes, 0)
    calls = time_values(np.array(market), days, strikes, "cpu") + intrinsic
    volatilities = finance.implied_volatility(calls, forwards, strikes, t).numpy()
    volatilities += NOISE * np.random.default_rng(0).standard_normal(len(days))
    prices = finance.black_price(forwards, strikes, t, volatilities).numpy() - intrinsic
    return Quotes(days, strikes, volatilities, prices)


def errors(parameters: np.ndarray, quotes: Quotes, device: str) -> np.ndarray:
    if abs(parameters.T[3]).max() > 1 or np.delete(parameters, 3, -1).min() < 0:
        return np.full((*parameters.shape[:-1], len(quotes.prices)), 1e3)  # The step is then taken back.
    return time_values(parameters, quotes.days, quotes.strikes, device) / quotes.prices - 1


@torch.inference_mode()
def ours(optimize: ModuleType, quotes: Quotes, device: str) -> np.ndarray:
    @lru_cache(1)
    def errors_and_jacobian(*parameters: float) -> tuple[np.ndarray, np.ndarray]:
        here, *bumped = errors(parameters + BUMP * np.eye(6, 5, -1), quotes, device)
        return here, (bumped - here).T / BUMP

    return optimize.leastsq(
        lambda x: errors_and_jacobian(*x)[0].copy(),
        START,
        Dfun=lambda x: errors_and_jacobian(*x)[1],
        ftol=TOLERANCE,
        xtol=TOLERANCE,
        gtol=TOLERANCE,
    )[0]


def quantlib(ql: ModuleType, quotes: Quotes, engine_of: Callable[[Any], Any]) -> Callable[[], np.ndarray]:
    """The calibration alone: the instruments and the engine are built before it is timed."""
    ql.Settings.instance().evaluationDate = today = ql.Date(1, 1, 2025)
    rates, dividends = [
        ql.YieldTermStructureHandle(ql.FlatForward(today, rate, ql.Actual365Fixed())) for rate in (RATE, 0.0)
    ]
    theta, kappa, sigma, rho, v0 = START
    spot = ql.makeQuoteHandle(SPOT)
    model = ql.HestonModel(ql.HestonProcess(rates, dividends, spot, v0, kappa, theta, sigma, rho))
    engine, options = engine_of(model), []
    for days, strike, volatility, _ in zip(*quotes, strict=True):
        expiry, quote = ql.Period(int(days), ql.Days), ql.makeQuoteHandle(volatility)
        options.append(ql.HestonModelHelper(expiry, ql.NullCalendar(), SPOT, strike, quote, rates, dividends))
        options[-1].setPricingEngine(engine)

    def calibrate() -> np.ndarray:
        model.setParams(ql.Array(START.tolist()))
        method = ql.LevenbergMarquardt(TOLERANCE, TOLERANCE, TOLERANCE)
        model.calibrate(options, method, ql.EndCriteria(1000, 100, TOLERANCE, TOLERANCE, TOLERANCE))
        return np.array(list(model.params()))

    return calibrate


def contenders(quotes: Quotes, device: str) -> dict[str, Callable[[], np.ndarray]]:
    works: dict[str, Callable[[], np.ndarray]] = {}
    if optimize := optional("scipy.optimize"):
        works["ours"] = partial(ours, optimize, quotes, device)
    if device == "cpu" and (ql := optional("QuantLib")):
        engines = {
            "AnalyticHestonEngine": ql.AnalyticHestonEngine,
            "The same, 64 nodes": lambda model: ql.AnalyticHestonEngine(model, 64),
            "The same, 32 nodes": lambda model: ql.AnalyticHestonEngine(model, 32),
            "ExponentialFittingHestonEngine": ql.ExponentialFittingHestonEngine,
            "COSHestonEngine": ql.COSHestonEngine,
        }
        works |= {name: quantlib(ql, quotes, engine_of) for name, engine_of in engines.items()}
    return works


def run(device: str) -> None:
    rows = []
    for name, market in MARKETS.items():
        quotes = quotes_of(market)
        works = contenders(quotes, device)
        if "ours" not in works:
            return
        times, fits = race(works, device, rounds=3), {label: work() for label, work in works.items()}
        for label, fit in fits.items():
            error = np.sqrt(np.mean(errors(fit, quotes, "cpu") ** 2))
            distance = np.abs(fit / fits["ours"] - 1).max()
            ratio = times[label] / times["ours"]
            rows.append(
                [name, label, duration(times[label]), f"{ratio:.2f}", f"{error:.6%}", f"{distance:.0e}"]
            )
    header = ["Market", "Pricer", "Time", "Over ours", "RMS price error", "Parameters, from ours"]
    table("Calibrating Heston to 100 quotes", header, rows)
