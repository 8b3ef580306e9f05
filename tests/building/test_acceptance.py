import os
import subprocess
import sys

from builder.accept import read_results, unexpected_skips

CASES = """
import pytest

def test_passes(): pass
def test_fails(): assert False
def test_known_fault(): pytest.xfail("known")
def test_gpu(): pytest.skip("no CUDA device, or a build without CUDA")
def test_package(): pytest.importorskip("absent_package")
def test_anything_else(): pytest.skip("not today")
"""


def test_every_skip_of_a_real_run_is_unexpected_until_its_cause_is_named(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent_package')\n")
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "--junitxml=results.xml"]
    subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)

    outcomes, skips = read_results(tmp_path / "results.xml")
    assert outcomes == {"passed": 1, "failed": 1, "failed as expected": 1, "skipped": 4}
    assert len(unexpected_skips(skips, [])) == len(unexpected_skips(skips, ["absent"])) == 4
    assert unexpected_skips(skips, ["gpu", "absent_package"]) == {
        "test_cases::test_anything_else": "not today"
    }
