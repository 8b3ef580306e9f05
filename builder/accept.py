"""Tests a wheel as users get it: installed, and away from the package's sources.

The tests and the docs are copied to a temporary folder, and the wheel is installed in the place of the
package. So every interpreter that a test starts imports the wheel too. Torch and the test tools are those
of the running Python, and nothing is downloaded. Other arguments go to pytest.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

CHECKOUT = Path(__file__).resolve().parents[1]
NOT_COPIED = {"torch_tensor0", "build", "dist", "site"}
ALWAYS_EXPECTED = ["Only CUDA has graphs.", "Dynamo in torch 2.11 cannot resume from this break"]
NO_GPU = "no CUDA device"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m builder.accept", description=__doc__, allow_abbrev=False)
    parser.add_argument("wheel", type=Path)
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="NAME",
        help="expect the skips that come from having no 'gpu', or no package NAME; may be repeated",
    )
    parser.add_argument("--record", type=Path, help="where to write the result; beside the wheel by default")
    arguments, pytest_options = parser.parse_known_args()
    wheel = arguments.wheel.resolve()
    if wheel.suffix != ".whl" or not wheel.is_file():
        parser.error(f"the first argument must be a wheel, got {arguments.wheel}. .ci/wheels builds them.")

    with tempfile.TemporaryDirectory(prefix="accept-") as name:
        record = accept(wheel, Path(name).resolve(), arguments.without, pytest_options)
    text = json.dumps(record, indent=2)
    print(text)
    (arguments.record or wheel.with_suffix(".json")).write_text(text + "\n")
    sys.exit(0 if record["accepted"] else 1)


def accept(wheel: Path, folder: Path, without: list[str], pytest_options: list[str]) -> dict[str, object]:
    """Install ``wheel`` in the empty ``folder``, test it there, and return the record of that."""
    copy_checkout(folder)
    started = time.perf_counter()
    install = ["install", "--quiet", "--no-index", "--no-deps", "--target", str(folder), str(wheel)]
    subprocess.run([sys.executable, "-m", "pip", *install], cwd=folder, check=True)
    install_seconds = time.perf_counter() - started

    environment = {
        # Threads that spin while they wait would take the cores from the other workers.
        "OMP_WAIT_POLICY": "passive",
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(folder), *_inherited_path()]),
        "TENSOR0_REQUIRE_CUDA": "0" if "gpu" in without else "1",
    }
    example_seconds = time_readme_example(folder, environment)
    report = describe_installation(folder, environment)

    results = folder / "results.xml"
    pytest = [sys.executable, "-m", "pytest", *pytest_options, f"--junitxml={results}"]
    status = subprocess.run(pytest, cwd=folder, env=environment).returncode
    outcomes, skips = read_results(results) if results.exists() else (Counter(), {})
    unexpected = unexpected_skips(skips, without)
    commit = folder / "torch_tensor0" / "commit.txt"
    return {
        "wheel": wheel.name,
        "sha256": hashlib.sha256(wheel.read_bytes()).hexdigest(),
        "commit of the wheel": commit.read_text().strip() if commit.exists() else None,
        "commit of the tests": _checkout_commit(),
        "python": sys.version.split()[0],
        "installation": report,
        "seconds to install": round(install_seconds, 1),
        "seconds for the README's example": round(example_seconds, 1),
        "pytest options": pytest_options,
        "pytest status": status,
        "outcomes": outcomes,
        "expected skips": Counter(reason for test, reason in skips.items() if test not in unexpected),
        "unexpected skips": unexpected,
        "accepted": status == 0 and outcomes["passed"] > 0 and not unexpected,
    }


def copy_checkout(folder: Path) -> None:
    for entry in CHECKOUT.iterdir():
        is_environment = (entry / "pyvenv.cfg").exists()
        if entry.name in NOT_COPIED or entry.name[0] == "." or entry.suffix == ".egg-info" or is_environment:
            continue
        if entry.is_dir():
            shutil.copytree(entry, folder / entry.name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(entry, folder)


def time_readme_example(folder: Path, environment: dict[str, str]) -> float:
    """The seconds that the README's first example takes in a new interpreter that can find no compiler."""
    example = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[0]
    bare = {name: value for name, value in environment.items() if name not in ("CC", "CXX")}
    bare["PATH"] = str(folder / "no-programs")
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", example], cwd=folder, env=bare, check=True)
    return time.perf_counter() - started


def describe_installation(folder: Path, environment: dict[str, str]) -> list[str]:
    """What ``python -m torch_tensor0`` prints, after checking that it is the wheel's, and has CUDA."""
    script = (
        "import os, runpy, torch_tensor0._native as native\n"
        "assert os.path.dirname(native.__file__) == os.path.abspath('torch_tensor0'), native.__file__\n"
        "assert native.WITH_CUDA, 'The wheel was built without CUDA.'\n"
        "runpy.run_module('torch_tensor0', run_name='__main__')"
    )
    report = subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=environment, text=True)
    return report.splitlines()


def read_results(junit: Path) -> tuple[Counter[str], dict[str, str]]:
    """How many tests had each outcome, and the reason for each test or module that was skipped."""
    outcomes: Counter[str] = Counter()
    skips = {}
    for case in ElementTree.parse(junit).iter("testcase"):
        skipped = case.find("skipped")
        if case.find("failure") is not None or case.find("error") is not None:
            outcomes["failed"] += 1
        elif skipped is None:
            outcomes["passed"] += 1
        elif skipped.get("type") == "pytest.xfail":
            outcomes["failed as expected"] += 1
        else:
            outcomes["skipped"] += 1
            # A module that is skipped whole has its reason in the text.
            reason = skipped.get("message") if skipped.get("type") else skipped.text
            skips[f"{case.get('classname')}::{case.get('name')}"] = reason or ""
    return outcomes, skips


def unexpected_skips(skips: dict[str, str], without: list[str]) -> dict[str, str]:
    lacking = [NO_GPU if name == "gpu" else f"No module named '{name}'" for name in without]
    expected = [*ALWAYS_EXPECTED, *lacking]
    return {test: reason for test, reason in skips.items() if not any(known in reason for known in expected)}


def _inherited_path() -> list[str]:
    entries = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return [str(entry) for entry in entries if entry not in (CHECKOUT, CHECKOUT / "tests")]


def _checkout_commit() -> str | None:
    if not (CHECKOUT / ".git").exists():
        return None
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.check_output(describe, cwd=CHECKOUT, text=True).strip()


if __name__ == "__main__":
    main()
