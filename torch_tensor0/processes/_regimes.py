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
from torch_tensor0.engine.tracing._family import (
    Family,
    Outputs,
    add_score,
    discrete,
    drawing_from_site,
    is_scored,
    log_ratio,
)
from torch_tensor0.engine.tracing._functions import entry_of, look_up, search, select
from torch_tensor0.modelling._arguments import argument, grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._rates import Rate
from torch_tensor0.modelling._source import Options, Source, Table, Walk
from torch_tensor0.modelling.dynamics._blocks import gbm
from torch_tensor0.modelling.dynamics._matrices import MAX_DIMENSION, TOLERANCE, identity_like, rows_of
from torch_tensor0.modelling.sources._curves import at_every_step
from torch_tensor0.modelling.sources._grids import FineUniformsGrid
from torch_tensor0.ops._modes import is_readable, unwrapped
from torch_tensor0.processes._process import Process

# The draws that only twins use lie apart, so that the paths are the same with them and without.
_TWIN_SITE = 1 << 11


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
    Those have 1 on the diagonal, since a 0 stands for a switch that only a twin of the path can make.
    """
    rates = q_matrix * (1 - identity_like(q_matrix))
    leaving = rates.sum(-1, keepdim=True)
    step = (t / max(n - 1, 1))[..., None, None]
    if is_exact:
        chances, scored = rates / leaving.where(leaving > 0, 1), rates * step + identity_like(rates)
    else:
        generator = rates - torch.diag_embed(leaving.squeeze(-1))
        chances = scored = torch.linalg.matrix_exp((generator * step).nan_to_num(0.0, 0.0, 0.0)).clamp(min=0)
    cumulative = chances.cumsum(-1)
    thresholds = cumulative[..., :-1] / cumulative[..., -1:]
    table = torch.cat([thresholds, leaving.expand_as(cumulative[..., :1])], -1)
    return {"thresholds": table.flatten(-2).detach(), "q_matrix": scored.flatten(-2)}


def _sum_of_possible(chances: list[Expr]) -> Expr:
    """The sum of ``chances``, without the derivatives of those that are 0."""
    return sum([(chance == 0).where(0.0, chance) for chance in chances], lift(0.0))


class _Thresholds(Table):
    """The thresholds as a curve that repeats at every step, since a loop looks up only in curves."""

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        return {"thresholds": at_every_step(walk.inputs["thresholds"], walk.n)}


class _Grid(FineUniformsGrid):
    """Spares a walk the twins of its paths if every switch is known to have a chance above 0."""

    def single_walk(self, walk: Walk, draw: Draw) -> tuple[Walk, Draw]:
        if draw.is_scored and not torch.compiler.is_compiling():
            chances = unwrapped(walk.inputs["q_matrix"])
            if is_readable(chances) and (chances != 0).all():
                walk = walk._replace(options=(("may_have_zeros", False),))
        return super().single_walk(walk, draw)


class RegimeSwitchingDiffusion(Process):
    r"""A lognormal price whose volatility switches with the regime J of a Markov chain (Hamilton 1989).

    .. math:: dS = \mu S\,dt + \mathrm{vols}[J]\,S\,dW

    ``scheme="grid"`` is exact for J on the grid, and holds the volatility over each step. ``"exact"`` follows
    each switch. ``"euler"`` is ``"grid"`` with Euler steps of the level.
    """

    mu: Rate = parameter("The drift rate of the price, in every regime.", finite, is_rate=True)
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
        return [_Grid(), _Thresholds(_thresholds, ("q_matrix", "t"), port, settings=(is_exact,))]

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.options["count"] = count = draft.length_of("q_matrix", most=MAX_DIMENSION)
        draft.options["may_have_zeros"] = count > 1
        draft.shapes |= {"q_matrix": (count, count), "vols": (count,)}
        draft.whole_number("initial_state", 0, count - 1)
        if draft.options["scheme"] == "exact":
            draft.limits.append(
                turn_limit(("q_matrix", "t"), lambda q, t: q.abs().amax((-1, -2)) * t, draft.n, is_whole=True)
            )

    @staticmethod
    def _declare(
        family: Family,
        scheme: str,
        count: int,
        initial_state: int,
        may_have_zeros: bool,
        *,
        mu: Expr,
        t: Expr,
        **given: Any,
    ) -> Outputs:
        h = family.step_size(t)
        regime = family.state(initial_state)
        table, vols, chances = given["thresholds"], given["vols"], given["q_matrix"]
        fixed, rows = node("detach", h), [list(row) for row in rows_of(chances, count)]
        has_twins = is_scored(family) and may_have_zeros

        def tried(regime: Expr) -> tuple[Expr, Expr]:
            """Another regime at random, and the event of a switch to it, if that has a chance of 0."""
            other = ((count - 1) * family.uniform()).floor().min(count - 2)
            other = other + (other >= regime)
            return other, node("chance", (count - 1) * entry_of(chances, regime * count + other)) < 0

        def following(regime: Expr) -> Expr:
            return search(table, family.uniform(), regime * count, count - 1)

        def stay(_: Expr, regime: Expr, left: Expr, variance: Expr, score: Expr) -> list[Expr]:
            wait = family.exponential() / look_up(table, regime * count + (count - 1))
            switches, spent, other = wait < left, wait.min(left), following(regime)
            variance = variance + select(regime, [vol * vol for vol in vols]) * spent
            if is_scored(family):
                leaving = select(
                    regime, [_sum_of_possible([*row[:i], *row[i + 1 :]]) for i, row in enumerate(rows)]
                )
                rate = switches.where(select(regime * count + other, chances), 1.0)
                score = score + log_ratio(rate) - (leaving - node("detach", leaving)) * (spent / fixed)
            return [switches, switches.where(other, regime), left - spent, variance, score]

        def step_with_a_twin() -> tuple[Expr, Expr, Expr]:
            """The regime, the variance and the score of an exact step. A twin switches at a uniform time."""
            with drawing_from_site(family, _TWIN_SITE):
                rest = fixed * family.uniform()

            def noting(going: Expr, regime: Expr, left: Expr, variance: Expr, *others: Expr) -> list[Expr]:
                score, regime_then, variance_then = others
                until = variance + select(regime, [vol * vol for vol in vols]) * (left - rest)
                noted = [
                    (left >= rest).where(regime, regime_then),
                    (left >= rest).where(until, variance_then),
                ]
                return [*stay(going, regime, left, variance, score), *noted]

            updated, _, variance, score, regime_then, variance_then = family.loop(
                [1.0, regime, fixed, 0.0, 0.0, regime, 0.0], noting
            )
            with drawing_from_site(family, _TWIN_SITE + 1):
                other, is_tried = tried(regime_then)
                last, _, whole, _ = family.loop([is_tried, other, rest, variance_then, 0.0], stay)
            return is_tried.where(last, updated), is_tried.where(whole, variance), score

        if scheme == "exact":
            # Switches keep their places within a step that stretches, and their chances change instead.
            if has_twins:
                updated, variance, score = step_with_a_twin()
            else:
                updated, _, variance, score = family.loop([1.0, regime, fixed, 0.0, 0.0], stay)
            variance = variance * (h / fixed)
            s = (
                given["s0"]
                * family.running_sum(mu * h - variance / 2 + variance.sqrt() * family.normal()).exp()
            )
        else:
            updated = following(regime)
            if is_scored(family):
                # The chances of 0 are left out, so the others are shares of their own sum.
                possible = select(regime, [_sum_of_possible(row) for row in rows])
                score = log_ratio(entry_of(chances, regime * count + updated) / possible)
            if has_twins:
                with drawing_from_site(family, _TWIN_SITE):
                    other, is_tried = tried(regime)
                updated = is_tried.where(other, updated)
            s = gbm(family, scheme, given["s0"], mu, entry_of(vols, regime), h)
        if is_scored(family):
            add_score(family, score)
        family.advance(regime, updated if is_scored(family) else discrete(updated, h, chances[0]))
        return {"s": s, "regime": regime}
