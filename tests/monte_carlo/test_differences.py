"""Where paths come near the zero of a root, the derivatives of a mean come from differences."""

import math

import pytest
import torch
from scipy import stats
from support.closed_forms import cir_laplace, cir_moments, heston_call, tensors
from support.models import on_stored_paths

from catalogue.roots import ROOT_CASES
from torch_tensor0 import finance
from torch_tensor0 import processes as p
from torch_tensor0.sampling import _differences

M = 1 << 16
# The speed, the level, the volatility, the start and the horizon. Feller's condition needs sigma < 0.35.
CIR = (1.5, 0.04, 0.6, 0.1, 1.0)


def leaves(*values, device="cpu"):
    return tensors(*values, device=device, requires_grad=True)


def cir(theta, mu, sigma, x0, t, n=9, scheme="qe", **options):
    return p.Cir(theta, mu, sigma, n, x0, t, scheme=scheme, **options)


def square(x):
    return x[..., -1] ** 2


def mean_square(*values):
    """QE has the first two moments of the process, on any grid."""
    mean, variance = cir_moments(*values)
    return mean**2 + variance


def assert_covers(estimate, expected, share=0.1):
    assert ((estimate.mean - expected).abs() < 4 * estimate.stderr).all(), (estimate, expected)
    assert (estimate.stderr < share * abs(expected)).all(), (estimate, expected)


def assert_greeks(found, closed_form, wrt, share=0.1):
    for estimate, expected in zip(found, torch.autograd.grad(closed_form, wrt), strict=True):
        assert_covers(estimate, expected, share)


def test_exact_steps_on_a_grid_too_coarse_for_a_layer(device):
    """The chance of a low variance after exact steps is that of a noncentral chi-square."""

    def chance(x0):
        scale = (1 - math.exp(-1.5)) / 6
        return stats.ncx2.cdf(1e-3 / scale, 0.24, x0 * math.exp(-1.5) / scale)

    (x0,) = leaves(0.04, device=device)
    process = cir(1.5, 0.04, 1.0, x0, 1.0, 65, "exact")  # A grid of half the steps has no layer.
    _, (slope,) = process.greeks(lambda x: x[:, 0] < 1e-3, 4 * M, [x0], at=[-1], key=1)
    assert_covers(slope, (chance(0.0401) - chance(0.0399)) / 0.0002, share=0.15)


def test_the_greeks_of_a_heston_call_are_those_of_the_fourier_integral(device):
    kappa, theta, sigma, rho, s0, v0, t = wrt = leaves(1.5, 0.04, 1.0, -0.7, 100.0, 0.04, 1.0, device=device)
    process = p.Heston(kappa, theta, sigma, rho, 0.0, 33, s0, v0, t, dtype=torch.float32)
    _, found = process.greeks(lambda q: (q.s[:, 0] - 100).relu(), 2 * M, wrt, at=[-1], key=1)
    on_host = [x.cpu() for x in wrt]
    assert_greeks(found, heston_call(100, *on_host[:4], torch.tensor(0.0), *on_host[4:]), wrt)


def test_a_count_of_rises_has_the_slope_of_its_mean(device):
    """It turns on the smallest moves of the price, so the slopes of its paths give a quarter too little."""

    def heston(v0):
        return p.Heston(1.5, 0.04, 0.6, -0.7, 0.0, 25, v0=v0, scheme="euler", dtype=torch.float32)

    def rises(paths):
        return (paths.s.diff() > 0).sum(1)

    (v0,) = leaves(0.04, device=device)
    _, (slope,) = heston(v0).greeks(rises, 8 * M, [v0], key=1)
    up, down = (heston(v0.detach() + x).expectation(rises, 16 * M, key=2).mean for x in (0.006, -0.006))
    assert_covers(slope, (up - down) / 0.012, share=0.04)


@pytest.mark.parametrize("route", [lambda f: f, on_stored_paths], ids=["kernel", "stored"])
@pytest.mark.parametrize("sampler", ["independent", "antithetic", "sobol"])
def test_greeks_and_autograd_agree_and_leave_the_price_alone(route, sampler, device):
    wrt = leaves(*CIR, device=device)
    process = cir(*wrt, sampler=sampler)
    _, found = process.greeks(route(square), M, wrt, key=1)
    assert_greeks(found, mean_square(*wrt), wrt, share=0.2)
    mean = process.expectation(route(square), M, key=1).mean
    for estimate, slope in zip(found, torch.autograd.grad(mean, wrt), strict=True):
        assert abs(slope - estimate.mean) < (2 * estimate.stderr if sampler == "sobol" else 1e-9)
    with torch.no_grad():
        assert mean == process.expectation(route(square), M, key=1).mean


def test_the_errors_cover_the_truth(device):
    (sigma,) = leaves(1.0, device=device)
    theta, mu, _, x0, t = tensors(*CIR, device=device)
    (truth,) = torch.autograd.grad(cir_laplace(20, theta, mu, sigma, x0, t), sigma)
    process = cir(theta, mu, sigma, x0, t, 17, "exact", dtype=torch.float32)
    found = [
        process.greeks(lambda x: (-20 * x[:, -1]).exp(), 4096, sigma, key=key)[1][0] for key in range(100)
    ]
    assert sum(abs(mean - truth) < 2 * stderr for mean, stderr in found) >= 90


@pytest.mark.parametrize("sigma", [1.0, 0.2])
def test_every_transform_gives_the_same_derivative(sigma, device):
    def mean(x):
        return cir(1.5, 0.04, x, 0.04, 1.0).expectation(square, 2048, key=1).mean

    (x,) = leaves(sigma, device=device)
    (expected,) = torch.autograd.grad(mean(x), x)
    point = x.detach()
    compiled = torch.compile(mean, backend="aot_eager", fullgraph=True)
    found = [
        torch.func.grad(mean)(point),
        torch.func.jvp(mean, (point,), (torch.ones_like(point),))[1],
        torch.func.vmap(torch.func.grad(mean))(torch.stack([point, 1.2 - point]))[0],
        torch.autograd.grad(compiled(x), x)[0],
    ]
    torch.testing.assert_close(found, [expected] * 4)


def test_an_exported_mean_has_its_differences_or_refuses(device):
    class Mean(torch.nn.Module):
        def forward(self, sigma, x0):
            return cir(1.5, 0.04, sigma, x0, 1.0).expectation(square, 256, key=1).mean

    sigma, x0 = leaves(1.0, 0.04, device=device)
    exported = torch.export.export(Mean(), (sigma, x0.detach())).module()
    found, expected = (torch.autograd.grad(mean(sigma, x0.detach()), sigma) for mean in (exported, Mean()))
    torch.testing.assert_close(found, expected)
    with pytest.raises(NotImplementedError, match="Export again"):
        exported(sigma, x0).backward()
    with torch.no_grad():
        exported = torch.export.export(Mean(), (sigma, x0)).module()
    with pytest.raises(NotImplementedError, match="Export again"):
        exported(sigma, x0).backward()


@pytest.mark.parametrize("scheme", ["qe", "euler"])
def test_where_feller_holds_the_derivatives_are_those_of_the_paths(scheme, device):
    wrt = leaves(1.5, 0.04, 0.3, 0.04, 1.0, device=device)
    process = cir(*wrt, scheme=scheme)
    _, found = process.greeks(square, 4096, wrt, key=1)
    expected = torch.autograd.grad(square(process.sample_par(4096, key=1)).mean(), wrt)
    torch.testing.assert_close([estimate.mean for estimate in found], list(expected))


def test_a_delta_takes_no_difference(monkeypatch, device):
    monkeypatch.setattr(_differences, "meet_approximations", None)
    s0, sigma = leaves(100.0, 1.0, device=device)
    process = p.Heston(1.5, 0.04, sigma, -0.7, 0.0, 33, s0)
    _, (delta,) = process.greeks(lambda q: q.s[:, -1], 4096, [s0], key=1)
    assert_covers(delta, 1.0)


@pytest.mark.parametrize(
    "name", ["Heston2D, qe", "RlHeston, euler", "Wishart, euler", "Fcir, euler", "Sde, euler"]
)
def test_each_kind_of_root_is_found(name, device):
    case = ROOT_CASES[name]
    (x,) = leaves(case.volatility, device=device)

    def process(volatility):
        return case.build(volatility, n=25, scheme=case.scheme)

    slope = process(x).greeks(case.payoff, 1 << 13, [x], at=[-1], key=1)[1][0]
    (of_paths,) = torch.autograd.grad(process(x).sample_map(1 << 13, case.payoff, at=[-1], key=1).mean(), x)
    assert abs(slope.mean - of_paths) > 1e-3 * slope.stderr
    up, down = (process(x.detach() * f).expectation(case.payoff, M, at=[-1], key=2).mean for f in (1.1, 0.9))
    assert abs(slope.mean - (up - down) / (0.2 * x)) < 4 * slope.stderr


@pytest.mark.parametrize("place", [1, 3], ids=["level", "start"])
def test_a_parameter_at_zero_is_moved_to_one_side(place, device):
    values = tensors(*CIR, device=device)
    values[place] = torch.zeros_like(values[place], requires_grad=True)
    _, found = cir(*values).greeks(lambda x: x[:, -1], 4 * M, [values[place]], key=1)
    assert_greeks(found, cir_moments(*values)[0], [values[place]], share=0.25)


def test_a_parameter_next_to_the_end_of_its_domain(device):
    (x0,) = leaves(0.99, device=device)
    process = p.Jacobi(0.5, 1.0, 1.5, 33, x0, 0.25, scheme="euler")
    _, (slope,) = process.greeks(lambda x: x[:, -1], M, [x0], key=1)
    up, down = (p.Jacobi(0.5, 1.0, 1.5, 33, x0.detach() + d, 0.25, scheme="euler") for d in (0.005, -0.005))
    change = (
        up.expectation(lambda x: x[:, -1], 4 * M, key=2).mean
        - down.expectation(lambda x: x[:, -1], 4 * M, key=2).mean
    )
    assert_covers(slope, change / 0.01)


def test_a_step_follows_the_spread_of_the_paths_and_not_their_level(device):
    def chance(floor, x0):
        def above(x):
            return (x - floor).clamp(min=0)

        sde = p.Sde(lambda t, x: 1.5 * (0.04 - above(x)), lambda t, x: above(x).sqrt(), x0, 13)
        return sde.greeks(lambda x: x[:, -1] > floor + 0.05, 2 * M, [x0], key=1)[1][0]

    near, far = chance(0.0, *leaves(0.04, device=device)), chance(20.0, *leaves(20.04, device=device))
    assert abs(far.mean - near.mean) < 4 * near.stderr < near.mean


def test_no_difference_spans_a_change_in_the_law_of_the_first_step(device):
    """One step from 0.04 is quadratic up to a sigma of 0.585, and there the mean root of its end jumps."""
    (sigma,) = leaves(0.57, device=device)

    def first_root(x):
        return x[:, 1].sqrt()

    _, (slope,) = cir(1.5, 0.04, sigma, 0.04, 0.75, 4).greeks(first_root, 4 * M, [sigma], key=1)
    alone = cir(1.5, 0.04, sigma, 0.04, 0.25, 2).sample_map(16 * M, first_root, key=2)
    assert_covers(slope, torch.autograd.grad(alone.mean(), sigma)[0], share=0.03)


@pytest.mark.parametrize("route", [lambda f: f, on_stored_paths], ids=["kernel", "stored"])
def test_a_batch_a_dict_and_a_jacobian(route, device):
    sigma, x0 = wrt = leaves([[1.0, 0.7], [0.5, 0.2]], 0.04, device=device)
    theta, mu, *_, t = tensors(*CIR, device=device)

    def powers(x):
        return {"both": torch.stack([x[..., -1], square(x)], -1), "square": square(x)}

    process = cir(theta, mu, sigma, x0, t)
    exact = mean_square(theta, mu, sigma, x0, t)
    in_sigma, in_x0 = torch.autograd.grad(exact.sum(), wrt)
    _, found = process.greeks(route(powers), M, wrt, key=1)
    assert_covers(found[0]["square"], in_sigma, share=0.2)
    assert_covers(found[1]["square"], in_x0, share=0.2)
    _, (rows, _) = process.greeks(route(powers), M, wrt, jacobian=True, key=1)
    torch.testing.assert_close(
        rows["both"].mean[:, :, 1].reshape(4, 4), found[0]["square"].mean.flatten().diag()
    )


def test_controls_and_a_target_change_no_derivative(device):
    wrt = leaves(*CIR, device=device)
    process, control = cir(*wrt), (lambda x: x[:, -1], cir_moments(*wrt)[0].item())
    count = 1 << 14

    def discount(x):
        return (-20 * x[:, -1]).exp()

    plain = torch.autograd.grad(process.expectation(discount, count, key=1).mean, wrt)
    controlled = process.expectation(discount, count, key=1, control=control).mean
    torch.testing.assert_close(torch.autograd.grad(controlled, wrt), plain)
    # It stops after its first run, which has ``count`` paths. Both calls take the largest step.
    stopped = process.expectation(discount, 4 * count, key=1, target_stderr=0.1).mean
    torch.testing.assert_close(torch.autograd.grad(stopped, wrt), plain)
    assert_greeks(process.greeks(square, M, wrt, key=1, control=control)[1], mean_square(*wrt), wrt, 0.2)


@pytest.mark.parametrize("vary", ["step", "path", "times"])
def test_many_inputs_that_follow_one_tensor(vary, device):
    (scale,) = leaves(1.0, device=device)
    theta, mu, sigma, x0, t = tensors(*CIR, device=device)
    if vary == "times":
        times = scale * torch.linspace(0, 1, 9).to(scale) ** 1.5
        process, t = p.Cir(theta, mu, sigma, 9, x0, times=times, scheme="qe"), scale
    else:
        wrapper, count = (p.PerStep, 8) if vary == "step" else (p.PerPath, M)
        process, sigma = cir(theta, mu, wrapper(scale.expand(count)), x0, t), scale
    _, found = process.greeks(square, M, [scale], at=[-1], key=1)
    assert_greeks(found, mean_square(theta, mu, sigma, x0, t), [scale], share=0.2)


def test_second_derivatives(device):
    sigma, x0, weight = wrt = leaves(1.0, 0.3, 2.0, device=device)
    theta, mu, *_, t = tensors(*CIR, device=device)

    def exact(sigma, x0, weight):
        return weight**2 * mean_square(theta, mu, sigma, x0, t / 2)

    process = cir(theta, mu, sigma, x0, t / 2, 4)
    _, _, found = process.greeks(lambda x: weight**2 * square(x), 2 * M, wrt, order=2, key=1)
    for estimates, row in zip(found, torch.autograd.functional.hessian(exact, tuple(wrt)), strict=True):
        for estimate, expected in zip(estimates, row, strict=True):
            assert_covers(estimate, expected, share=1.0)
    assert_covers(found[0][2], torch.autograd.functional.hessian(exact, tuple(wrt))[0][2], share=0.05)


def test_only_second_derivatives_that_pass_a_difference_are_refused(device):
    sigma, s0 = wrt = leaves(1.0, 100.0, device=device)

    def mean(sigma, s0):
        process = p.Heston(1.5, 0.04, sigma, -0.7, 0.0, 5, s0)
        return process.expectation(lambda q: q.s[:, -1] ** 2, 256, key=1).mean

    price = mean(*wrt)
    vega, delta = torch.autograd.grad(price, wrt, create_graph=True)
    gamma = 2 * price.detach() / 100**2
    torch.testing.assert_close(torch.autograd.grad(delta, s0, retain_graph=True)[0], gamma)
    torch.testing.assert_close(torch.func.hessian(mean, 1)(*wrt), gamma)
    torch.testing.assert_close(torch.func.jacfwd(torch.func.jacfwd(mean, 1), 1)(*wrt), gamma)
    for first, x in [(vega, s0), (delta, sigma)]:
        with pytest.raises(NotImplementedError, match="greeks with order=2"):
            torch.autograd.grad(first, x, retain_graph=True)
    for first, second in [(0, 1), (1, 0)]:
        with pytest.raises(NotImplementedError, match="greeks with order=2"):
            torch.func.jacfwd(torch.func.jacfwd(mean, first), second)(*wrt)


def test_the_parameters_of_fractional_noise(device):
    def process(hurst, t):
        return p.Fcir(hurst, 1.5, 0.04, 1.0, 9, 0.04, t, scheme="euler")

    wrt = leaves(0.7, 1.0, device=device)
    _, found = process(*wrt).greeks(square, M // 4, wrt, key=1)
    slopes = torch.autograd.grad(process(*wrt).expectation(square, M // 4, key=1).mean, wrt)
    point = torch.stack(wrt).detach()
    for estimate, slope, step in zip(found, slopes, 0.02 * torch.eye(2).to(point), strict=True):
        up, down = (process(*x).expectation(square, 4 * M, key=2).mean for x in (point + step, point - step))
        assert_covers(estimate, (up - down) / 0.04)
        assert abs(slope - estimate.mean) < 4 * estimate.stderr


def test_the_paths_are_watched_within_the_budget(monkeypatch, device):
    counts, meet = [], _differences.meet_approximations

    def counted(sampler, draw):
        counts.append(draw.m)
        return meet(sampler, draw)

    monkeypatch.setattr(_differences, "meet_approximations", counted)
    for sigma, expected in zip(leaves(0.2, 1.0, device=device), ([256] * 4, [256]), strict=True):
        counts.clear()
        cir(1.5, 0.04, sigma, 0.04, 1.0, batch_budget=8192).greeks(square, 1 << 14, [sigma], key=1)
        assert counts == expected


@pytest.mark.parametrize("sigma", [1.0, 0.0])
def test_two_payoffs_of_exact_steps_have_the_slopes_that_each_has_alone(sigma, device):
    (x,) = leaves(sigma, device=device)
    process = p.Heston(1.5, 0.04, x, -0.7, 0.0, 5, scheme="exact")
    _, (alone,) = process.greeks(lambda q: square(q.s), 256, [x], key=1)
    _, (both,) = process.greeks(lambda q: {"s": square(q.s), "v": square(q.v)}, 256, [x], key=1)
    torch.testing.assert_close(both["s"].mean, alone.mean)


def test_a_payoff_that_draws_gets_the_same_numbers_at_each_shift(device):
    (sigma,) = leaves(1.0, device=device)
    process = cir(1.5, 0.04, sigma, 0.04, 1.0)
    noisy = process.greeks(lambda x: square(x) + torch.randn_like(x[:, -1]), 4096, [sigma], key=1)[1][0]
    torch.testing.assert_close(noisy, process.greeks(on_stored_paths(square), 4096, [sigma], key=1)[1][0])


def test_jumps_members_and_levels(device):
    sigma, rate = wrt = leaves(1.0, 0.5, device=device)
    theta, mu, _, x0, t = tensors(*CIR, device=device)
    joint = p.Joint({"v": cir(theta, mu, sigma, x0, t), "jumps": p.PoissonSubordinator(rate, 9)})
    _, found = joint.greeks(lambda q: square(q.v.x) * q.jumps.x[:, -1], 4 * M, wrt, key=1)
    assert_greeks(found, rate * mean_square(theta, mu, sigma, x0, t), wrt, share=0.2)
    levels = finance.fixed_levels(
        cir(theta, mu, sigma, x0, t), square, [M, M // 4, M // 4], wrt=[sigma], key=1
    )
    assert_greeks(levels.greeks, mean_square(theta, mu, sigma, x0, t), [sigma], share=0.3)


def test_a_resumed_mean_follows_its_parameters_and_not_its_state(device):
    (sigma,) = leaves(1.0, device=device)
    theta, mu, _, x0, t = tensors(*CIR, device=device)
    process = cir(theta, mu, sigma, x0, t)
    with torch.no_grad():
        (state,), halfway = process.sample_state(M, at=[4], key=1), process.sample_par(M, at=[4], key=1)
    _, found = process.greeks(square, M, [sigma], start=state)
    assert_greeks(found, mean_square(theta, mu, sigma, halfway, t / 2).mean(), [sigma], share=0.2)
    (state,) = process.sample_state(256, at=[4], key=1)
    with pytest.raises(NotImplementedError, match=r"through start\. Paths come near the zero"):
        process.expectation(square, 256, start=state).mean.backward()


def test_what_has_no_difference_is_refused(device):
    (sigma,) = leaves(1.0, device=device)
    mean, stderr = cir(1.5, 0.04, sigma, 0.04, 1.0).expectation(square, 256, key=1)
    with pytest.raises(NotImplementedError, match="derivative of stderr"):
        stderr.backward(retain_graph=True)
    (slope,) = torch.autograd.grad(mean, sigma, create_graph=True)
    with pytest.raises(NotImplementedError, match="greeks with order=2"):
        slope.backward()
    each = cir(1.5, 0.04, p.PerPath(sigma.expand(2048)), 0.04, 1.0).expectation(square, 2048, key=1)
    with pytest.raises(NotImplementedError, match=r"in sigma.* over 1024"):
        each.mean.backward()
