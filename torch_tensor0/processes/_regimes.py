"""A price whose volatility follows a Markov chain."""

from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, finite, nonnegative, positive, turn_limit
from torch_tensor0.engine.tracing._family import Family, Outputs, add_score, discrete, is_scored, log_ratio
from torch_tensor0.engine.tracing._functions import entry_of, look_up, search, select
from torch_tensor0.modelling._arguments import argument, grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._source import Options, Source, Table, Walk
from torch_tensor0.modelling.dynamics._blocks import gbm
from torch_tensor0.modelling.dynamics._matrices import MAX_DIMENSION, TOLERANCE, identity_like, rows_of
from torch_tensor0.modelling.sources._curves import at_every_step
from torch_tensor0.modelling.sources._grids import FineUniformsGrid
from torch_tensor0.processes._process import Process


class RegimePaths(NamedTuple):
    """``s`` is the price, and ``regime`` the number of its regime, from 0, in the same dtype."""

    s: Tensor
    regime: Tensor


def _is_generator(q: Tensor) -> Tensor:
    has_signs = ((q >= 0) | (identity_like(q) == 1)).flatten(-2).all(-1)
    rows_cancel = (q.sum(-1).abs() <= TOLERANCE * q.abs().sum(-1)).all(-1)
    return has_signs & rows_cancel & q.isfinite().flatten(-2).all(-1)


def _thresholds(is_exact: bool, n: int, *, q_matrix: Tensor, t: Tensor) -> Tables:
    """The table whose row J has the cumulative chances of the next regime, and last the rate of leaving J.

    For likelihood ratios, ``q_matrix`` becomes the chances of a step, or in the exact scheme its rates.
    """
    rates = q_matrix * (1 - identity_like(q_matrix))
    leaving = rates.sum(-1, keepdim=True)
    step = (t / max(n - 1, 1))[..., None, None]
    if is_exact:
        chances, scored = rates / leaving.where(leaving > 0, 1), rates * step
    else:
        generator = rates - torch.diag_embed(leaving.squeeze(-1))
        chances = scored = torch.linalg.matrix_exp((generator * step).nan_to_num(0.0, 0.0, 0.0)).clamp(min=0)
    cumulative = chances.cumsum(-1)
    thresholds = cumulative[..., :-1] / cumulative[..., -1:]
    table = torch.cat([thresholds, leaving.expand_as(cumulative[..., :1])], -1)
    return {"thresholds": table.flatten(-2).detach(), "q_matrix": scored.flatten(-2)}


class _Thresholds(Table):
    """The thresholds as a curve that repeats at every step, since the kernel looks up only in curves."""

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        return {"thresholds": at_every_step(walk.inputs["thresholds"], walk.n)}


class RegimeSwitchingDiffusion(Process):
    r"""A lognormal price whose volatility switches with the regime J of a Markov chain (Hamilton 1989).

    .. math:: dS = \mu S\,dt + \mathrm{vols}[J]\,S\,dW

    ``scheme="grid"`` is exact for J on the grid, and holds the volatility over each step. ``"exact"`` follows
    each switch. ``"euler"`` is ``"grid"`` with Euler steps of the level.
    """

    mu: Value = parameter("The drift rate of the price, in every regime.", finite)
    q_matrix: Value = parameter("The generator of J: entry (i, j) is the rate from i to j. Rows sum to 0.")
    vols: Value = parameter("The volatility of returns in each regime.", nonnegative)
    initial_state: int = argument("The regime at time 0, counted from 0.")
    n: int = grid_points()
    s0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("grid", "exact", "euler")

    _domain = (
        Condition(
            ("q_matrix",),
            "must have rows that add up to 0, and no negative entry off its diagonal",
            _is_generator,
            is_whole=True,
        ),
    )
    _result = RegimePaths

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        port, is_exact = Port("curve", "thresholds", options["count"] ** 2), options["scheme"] == "exact"
        return [FineUniformsGrid(), _Thresholds(_thresholds, ("q_matrix", "t"), port, settings=(is_exact,))]

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.options["count"] = count = draft.length_of("q_matrix", most=MAX_DIMENSION)
        draft.shapes |= {"q_matrix": (count, count), "vols": (count,)}
        draft.whole_number("initial_state", 0, count - 1)
        if draft.options["scheme"] == "exact":
            draft.limits.append(
                turn_limit(("q_matrix", "t"), lambda q, t: q.abs().amax((-1, -2)) * t, draft.n, is_whole=True)
            )

    @staticmethod
    def _declare(
        family: Family, scheme: str, count: int, initial_state: int, *, mu: Expr, t: Expr, **given: Any
    ) -> Outputs:
        h = family.step_size(t)
        regime = family.state(initial_state)
        table, vols, chances = given["thresholds"], given["vols"], given["q_matrix"]
        fixed = node("detach", h)

        def following(regime: Expr) -> Expr:
            return search(table, family.uniform(), regime * count, count - 1)

        def stay(_: Expr, regime: Expr, left: Expr, variance: Expr, score: Expr) -> list[Expr]:
            wait = family.exponential() / look_up(table, regime * count + (count - 1))
            switches, spent, other = wait < left, wait.min(left), following(regime)
            variance = variance + select(regime, [vol * vol for vol in vols]) * spent
            if is_scored(family):
                leaving = select(regime, [sum(row, lift(0.0)) for row in rows_of(chances, count)])
                rate = switches.where(select(regime * count + other, chances), 1.0)
                score = score + log_ratio(rate) - (leaving - node("detach", leaving)) * (spent / fixed)
            return [switches, switches.where(other, regime), left - spent, variance, score]

        if scheme == "exact":
            # Switches keep their places within a step that stretches, and their chances change instead.
            updated, _, variance, score = family.loop([1.0, regime, fixed, 0.0, 0.0], stay)
            variance = variance * (h / fixed)
            s = (
                given["s0"]
                * family.running_sum(mu * h - variance / 2 + variance.sqrt() * family.normal()).exp()
            )
        else:
            updated = following(regime)
            s = gbm(family, scheme, given["s0"], mu, entry_of(vols, regime), h)
        if is_scored(family):
            add_score(
                family, score if scheme == "exact" else log_ratio(entry_of(chances, regime * count + updated))
            )
        family.advance(regime, updated if is_scored(family) else discrete(updated, h, chances[0]))
        return {"s": s, "regime": regime}
