import doctest
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from catalogue import gallery, reference
from torch_tensor0.engine import _expr

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page):
    names = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_docstring_examples():
    failed, attempted = doctest.testmod(_expr)
    assert attempted > failed == 0


def test_the_model_reference_is_that_of_the_classes():
    assert reference.PAGE.read_text() == reference.page(), "Run python -m catalogue.reference."


def test_the_gallery_draws_each_kind_of_result(tmp_path):
    gallery.draw(
        tmp_path / "gallery.png",
        [e for e in gallery.DEFAULTS if e.model.__name__ in ("Heston", "Wishart", "Hawkes", "Cfou", "Fbs")],
    )
    assert (tmp_path / "gallery.png").read_bytes().startswith(b"\x89PNG")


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


def test_dmrg_reaches_the_exact_energy_under_both_symmetries(device, tmp_path, monkeypatch, capsys):
    printed = run_tutorial(
        "dmrg.py", ["--device", device, "--plot", tmp_path / "dmrg.png"], monkeypatch, capsys
    )
    energies = [float(energy) for energy in re.findall(r"(?:U1|SU2) +energy (\S+)", printed)]
    assert energies == [pytest.approx(-8.682473334399, abs=1e-8)] * 2
    assert (tmp_path / "dmrg.png").read_bytes().startswith(b"\x89PNG")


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
