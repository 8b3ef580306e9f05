"""The notebook's cells, which are plain Python, and so run without Jupyter."""

import importlib.util
import json
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from matplotlib import pyplot
from torch.torch_version import TorchVersion

NOTEBOOK = json.loads((Path(__file__).parent.parent / "tutorials" / "tour.ipynb").read_text())
CELLS = ["".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]


def install(package):
    """Run the first cell, as a reader who has filled in its form."""
    exec(CELLS[0].replace('PACKAGE = ""', f"PACKAGE = {str(package)!r}"), {})


def test_the_cells_run_in_order_and_give_known_results(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    pyplot.switch_backend("agg")
    shown = []
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(pyplot.close()))
    names = {}
    for cell in CELLS:
        exec(cell, names)

    calls, ground = names["calls"], names["ground"]
    assert calls.mean.device.type == ground.device.type == device
    assert len(shown) == 2
    assert ((calls.mean - names["closed_forms"]).abs() < 4 * calls.stderr).all()
    assert names["slopes"][2].mean < -10 * names["slopes"][2].stderr  # A higher barrier knocks out more.
    assert names["energies"][0].item() == pytest.approx(-4.258035207283, abs=1e-9)  # Exact diagonalisation.
    assert names["errors"] == sorted(names["errors"], reverse=True)


@pytest.fixture
def target(tmp_path, monkeypatch):
    """The folder into which pip installs, offline."""
    monkeypatch.setenv("PIP_TARGET", str(tmp_path / "target"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    return tmp_path / "target"


def test_the_first_cell_installs_a_wheel_and_fetches_no_torch(target, tmp_path):
    wheel, about = tmp_path / "stand_in-1-py3-none-any.whl", "stand_in-1.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("stand_in.py", "")
        archive.writestr(
            f"{about}/METADATA", "Metadata-Version: 2.1\nName: stand-in\nVersion: 1\nRequires-Dist: torch"
        )
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        archive.writestr(f"{about}/RECORD", "")
    install(wheel)
    assert {entry.name for entry in target.iterdir()} - {"__pycache__"} == {"stand_in.py", about}


def test_the_first_cell_stops_and_shows_why_if_pip_fails(target, tmp_path, capsys):
    with pytest.raises(subprocess.CalledProcessError):
        install(tmp_path / "absent-1-py3-none-any.whl")
    assert "absent-1-py3-none-any.whl" in capsys.readouterr().out


def test_the_first_cell_says_what_to_do_if_no_package_is_given(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="set PACKAGE"):
        install("")


def test_the_first_cell_refuses_an_old_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.0+cu126"))
    with pytest.raises(RuntimeError, match=r"needs torch 2\.11"):
        install("")
