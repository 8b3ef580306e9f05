"""Each tutorial, at a small size."""

import math
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from monte_carlo.test_ranks import torchrun

from torch_tensor0 import tensor as t0
from tutorials.dmrg import EXACT_ENERGIES, Chain

ROOT = Path(__file__).parent.parent


def run_tutorial(name, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "tutorials" / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_quickstart_prices_permutes_and_plots(device, tmp_path, monkeypatch, capsys):
    plot = tmp_path / "paths.png"
    printed = run_tutorial(
        "quickstart.py", ["--device", device, "--paths", 2048, "--plot", plot], monkeypatch, capsys
    )
    prices = re.findall(r"([\d.]+) \+- ([\d.]+) +published +([\d.]+)", printed)
    assert len(prices) == 3
    for mean, error, published in prices:
        assert abs(float(mean) - float(published)) < 4 * float(error)
    assert "same values: True, same gradient: True" in printed
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_rough_bergomi_tutorial_finds_the_parameters(device, tmp_path, monkeypatch, capsys):
    plot = tmp_path / "fit.png"
    arguments = ["--device", device, "--paths", 8192, "--iterations", 80, "--plot", plot]
    printed = run_tutorial("fit_rough_bergomi.py", arguments, monkeypatch, capsys)
    hurst, nu = map(float, re.findall(r"fit +H ([\d.]+) +nu ([\d.]+)", printed)[0])
    assert (hurst, nu) == (pytest.approx(0.1, abs=0.04), pytest.approx(1.9, abs=0.15))
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_bermudan_tutorial_reaches_the_published_values(device, tmp_path, monkeypatch, capsys):
    plot = tmp_path / "bermudan.png"
    arguments = ["--device", device, "--paths", 8192, "--spots", 2, "--plot", plot]
    printed = run_tutorial("bermudan.py", arguments, monkeypatch, capsys)
    prices = re.findall(r"([\d.]+) \+- ([\d.]+) +published +([\d.]+)", printed)
    assert len(prices) == 3
    for mean, error, published in prices:
        assert abs(float(mean) - float(published)) < 4 * float(error)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_swap_of_the_exposure_tutorial_is_at_par(device, tmp_path, monkeypatch, capsys):
    plot = tmp_path / "swap.png"
    arguments = ["--device", device, "--paths", 8192, "--plot", plot]
    printed = run_tutorial("swap_exposure.py", arguments, monkeypatch, capsys)
    value, peak, cva = map(float, re.findall(r"today (\S+) +peak exposure (\S+) +CVA (\S+)", printed)[0])
    assert abs(value) < 0.4
    assert 0 < cva < 0.6 * 0.2 * peak
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_dmrg_reaches_the_exact_energy_under_both_symmetries(device, tmp_path, monkeypatch, capsys):
    printed = run_tutorial(
        "dmrg.py", ["--device", device, "--plot", tmp_path / "dmrg.png"], monkeypatch, capsys
    )
    energies = [float(energy) for energy in re.findall(r"(?:U1|SU2) +energy (\S+)", printed)]
    assert energies == [pytest.approx(-8.682473334399, abs=1e-8)] * 2
    assert min(energies) > -8.682473334399 - 2e-12
    assert (tmp_path / "dmrg.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("symmetry", ["U1", "SU2"])
def test_no_dmrg_step_goes_below_the_ground_state(device, symmetry):
    chain = Chain(t0, lambda values: torch.tensor(values, device=device), symmetry, 12)
    energies = [energy for _ in range(4) for energy in chain.sweep(64)]
    assert min(energies) == pytest.approx(EXACT_ENERGIES[12], rel=0, abs=2e-12)


def test_gradient_descent_finds_the_ground_state(device, tmp_path, monkeypatch, capsys):
    arguments = ["--device", device, "--sites", 6, "--plot", tmp_path / "mps.png"]
    printed = run_tutorial("variational_mps.py", arguments, monkeypatch, capsys)
    swaps = [torch.eye(64).reshape(64, *[2] * 6).transpose(i, i + 1).reshape(64, 64) for i in range(1, 6)]
    exact = torch.linalg.eigvalsh(sum(swaps).double())[0] / 2 - 5 / 4
    assert float(re.findall(r"energy (\S+)", printed)[0]) == pytest.approx(exact.item(), abs=1e-8)


def test_the_jax_tutorial_prices_and_relaxes(device, monkeypatch, capsys):
    printed = run_tutorial("from_jax.py", ["--device", device, "--paths", 2**14], monkeypatch, capsys)
    price, error = map(float, re.findall(r"strike 100: price (\S+) \+- ([\d.]+)", printed)[0])
    assert abs(price - 34.9997584) < 4 * error
    assert "to -2.0000" in printed


@pytest.fixture
def tutorial(device, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "tutorials")  # As Python does for a script, which may import another.

    def run(name, *arguments):
        printed = run_tutorial(
            name, ["--device", device, "--plot", tmp_path / "plot.png", *arguments], monkeypatch, capsys
        )
        assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
        return printed

    return run


def numbers(pattern, printed):
    return [float(number) for number in re.findall(pattern + r" +(-?[\d.]+)", printed)]


def test_the_hubbard_tutorial_meets_both_limits_of_free_fermions(tutorial):
    printed = tutorial("hubbard.py", "--sites", 6, "--electrons", 3, "--repulsions", 0, 1e5, "--sweeps", 6)
    levels = [-2 * math.cos(math.pi * k / 7) for k in (1, 2, 3)]
    limits = [2 * levels[0] + levels[1], sum(levels)]
    assert numbers("exact", printed) == pytest.approx(limits, abs=1e-9)
    # The exchange of spins lowers the second by about 1 / U.
    assert numbers("energy", printed) == [
        pytest.approx(limits[0], abs=1e-9),
        pytest.approx(limits[1], abs=1e-4),
    ]


def test_the_golden_chain_has_a_central_charge_of_seven_tenths(tutorial):
    printed = tutorial("golden_chain.py", "--sites", 32, "--bond", 40, "--sweeps", 4)
    assert numbers("central charge", printed) == [pytest.approx(0.7, abs=0.005)]


def test_tdvp_follows_free_fermions_to_second_order(tutorial):
    runs = (tutorial("quench.py", "--sites", 6, "--steps", steps, "--dt", 1 / steps) for steps in (5, 10))
    coarse, fine = (float(re.findall(r"error of a density (\S+)", printed)[0]) for printed in runs)
    assert fine < 1e-3
    assert coarse / fine == pytest.approx(4, rel=0.1)


def test_the_autocallable_has_the_price_and_greeks_of_quadrature(tutorial):
    printed = tutorial("exotics.py", "--paths", 2**15, "--spots", 3)
    truths = [93.4017, 0.1577, 0.2038, 0.2907, -30.513, -35.584, -47.756, 1.7895, 1.7666, 4.8166]
    for (mean, error), truth in zip(re.findall(r"(\S+) \+- (\S+)", printed), truths, strict=True):
        assert abs(float(mean) - truth) < 4 * float(error)


def test_the_buckets_of_vega_add_up_to_a_bump_of_all(tutorial):
    printed = tutorial("bucketed_vega.py", "--paths", 2**14)
    _, (vega, error) = re.findall(r"(\S+) \+- (\S+)", printed)
    assert abs(float(vega) - float(printed.split()[-1])) < 5 * float(error) < 0.5


def test_calibration_finds_the_parameters(tutorial):
    printed = tutorial("calibrate_heston.py", "--paths", 2**16, "--iterations", 8)
    fits, errors, truths = (numbers(label, printed) for label in ("fit", r"\+-", "true"))
    assert len(fits) == 5
    for fit, error, true in zip(fits, errors, truths, strict=True):
        assert abs(fit - true) < 4 * error < 0.8 * abs(true)
    assert fits == pytest.approx(truths, rel=0.2)


def test_deep_hedging_comes_close_to_the_delta_hedge(tutorial, fresh_compiler):
    network, delta, unhedged = numbers(
        "risk", tutorial("deep_hedging.py", "--iterations", 200, "--backend", "aot_eager")
    )
    assert network < 1.15 * delta < unhedged / 4


def test_a_neural_sde_learns_the_drift(tutorial):
    printed = tutorial("neural_sde.py", "--iterations", 150)
    assert numbers("error", printed)[0] < numbers("of", printed)[-1] / 2


def test_the_prior_of_a_latent_sde_learns_to_oscillate(tutorial):
    printed = tutorial("latent_sde.py", "--iterations", 150)
    assert "in one kernel" in printed
    assert numbers("error", printed)[0] < numbers("of", printed)[-1] / 2


def test_the_torchrun_job(device, tmp_path):
    ranks = torch.cuda.device_count() if device == "cuda" else 2
    printed = torchrun(
        ranks,
        "tutorials/many_devices.py",
        "--device",
        device,
        "--stderr",
        0.05,
        "--plot",
        tmp_path / "plot.png",
    )
    assert numbers("price", printed) == [pytest.approx(10.93, abs=0.25)]
    assert "the same as one process: True" in printed
    assert (tmp_path / "plot.png").exists()
