"""Payoffs that loop over dates, whose comparisons are merged into one for all dates."""

import math

import pytest
import torch
from torch.distributions import Normal

from torch_tensor0 import processes as p
from torch_tensor0.engine.jumps import _surrogate
from tutorials.exotics import MARKET, autocallable, basket

TIMES = [0.0, 0.002, 0.1, 0.5, 0.6, 1.0, 3.0]


@pytest.mark.parametrize("columns", [(1, 2, 3, 4, 5, 6), (2, 3, 4), (1, 4, 6)])
@pytest.mark.parametrize("method", ["solved", "window"])
def test_a_strip_of_digitals_has_the_slope_of_each_in_its_own_level(columns, method, device):
    levels = torch.tensor([100.0, 100.5, 97.0, 110.0, 90.0, 120.0, 70.0], dtype=torch.float64, device=device)
    levels.requires_grad_()
    # No draw can be solved for in a square.
    bent = (lambda x: x) if method == "solved" else (lambda x: x * x)

    def strip(x):
        return sum(column * (bent(x[:, column]) > bent(levels[column])) for column in columns).to(x.dtype)

    model = p.Gbm(0.0, 0.2, len(TIMES), 100.0, times=TIMES, dtype=torch.float64, device=device)
    assert model.device_fallback(strip) is None
    _, (slopes,) = model.greeks(strip, 1 << 18, [levels], key=3)
    for column, level in enumerate(levels.tolist()):
        truth = 0.0
        if column in columns:
            deviation = 0.2 * math.sqrt(TIMES[column])
            law = Normal(math.log(100) - deviation**2 / 2, deviation)
            truth = -column * law.log_prob(torch.tensor(math.log(level))).exp().item() / level
        assert abs(slopes.mean[column].item() - truth) <= 4 * slopes.stderr[column].item() + 1e-6 * abs(truth)
        assert slopes.stderr[column].item() <= abs(truth) / 25


def test_the_offers_of_an_autocallable_do_not_grow_with_its_dates(monkeypatch):
    counts = []
    offers = _surrogate.Offers

    def counted(program, watched, *rest):
        counts.append(len(watched))
        return offers(program, watched, *rest)

    monkeypatch.setattr(_surrogate, "Offers", counted)
    for count in (3, 7):
        dates = [date / 4 for date in range(1, count + 1)]
        market = torch.tensor(MARKET, requires_grad=True)
        basket(*market, dates).greeks(lambda x, dates=dates: autocallable(x, dates), 64, [market])
    assert counts == [9, 9]


def test_small_coupons_add_little_noise_to_a_large_jump(device):
    """Chosen as often as the large one, the eleven coupons would take it from most paths."""
    spot = torch.tensor(100.0, dtype=torch.float64, device=device, requires_grad=True)
    model = p.Gbm(0.0, 0.2, 13, spot)

    def note(x, coupon):
        return 100 * (x[:, 12] > 100) + sum(coupon * (x[:, date] > 100) for date in range(1, 12))

    def delta_of_digital(date):
        deviation = 0.2 * math.sqrt(date / 12)
        return Normal(0.0, deviation).log_prob(torch.tensor(deviation**2 / 2)).exp().item() / 100

    m = 1 << 16
    _, (delta,) = model.greeks(lambda x: note(x, 0.01), m, [spot], key=1)
    truth = 100 * delta_of_digital(12) + 0.01 * sum(map(delta_of_digital, range(1, 12)))
    assert abs(delta.mean.item() - truth) < 4 * delta.stderr.item()
    assert delta.stderr.item() * math.sqrt(m) < 2.5 * truth
