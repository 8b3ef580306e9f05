"""What the build chooses, on machines made of scripts that stand in for the tools."""

import shlex
import subprocess
import sys

import pytest

from builder import cuda_toolkit, headers
from builder.architectures import architecture_flags, choose_targets
from builder.compiler import find_compiler
from builder.cuda_toolkit import Nvcc, choose_nvcc
from builder.driver import Driver, find_driver
from builder.libraries import KERNELS, Libraries

CUDA_12_8 = [(7, 0), (7, 5), (8, 0), (8, 6), (8, 7), (8, 9), (9, 0), (10, 0), (10, 1), (12, 0)]
CUDA_13 = [(7, 5), (8, 0), (8, 6), (8, 7), (8, 9), (9, 0), (10, 0), (10, 3), (11, 0), (12, 0), (12, 1)]
OLD_DRIVER = Driver((12, 4), ((7, 5),))
NEW_DRIVER = Driver((13, 0), ((9, 0),))


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Empties the machine. The function then puts an nvcc in a place, which is a variable or "usual"."""
    for name in ("TENSOR0_CUDA", "CUDA_HOME", "CUDA_PATH", "NVCC_CCBIN", "CXXFLAGS", "LDFLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "PATH" / "bin"))
    monkeypatch.setattr(cuda_toolkit, "USUAL_HOME", str(tmp_path / "usual"))

    def install_nvcc(place, release):
        if place.startswith("CUDA_"):
            monkeypatch.setenv(place, str(tmp_path / place))
        answers = f"echo 'Cuda compilation tools, release {release}, V{release}.1'; echo sm_100 sm_75 sm_90"
        return script(tmp_path / place / "bin" / "nvcc", answers)

    return install_nvcc


def choose(driver=None, torch_cuda=None):
    notices = []
    nvcc = choose_nvcc(driver, torch_cuda, notices.append)
    return nvcc and nvcc.path, "\n".join(notices)


def test_nvcc_is_looked_for_in_torchs_order(install):
    for place in ("usual", "PATH", "CUDA_PATH", "CUDA_HOME"):
        path = install(place, "12.8")
        assert choose() == (path, "")
    assert Nvcc(path, (12, 8)).capabilities() == [(7, 5), (9, 0), (10, 0)]


def test_a_build_without_cuda_says_why(install, monkeypatch):
    path, notices = choose()
    assert path is None
    assert "without CUDA, because no nvcc" in notices
    install("PATH", "13.0")
    monkeypatch.setenv("TENSOR0_CUDA", "0")
    assert choose() == (None, "building without CUDA, because TENSOR0_CUDA=0.")
    monkeypatch.setenv("TENSOR0_CUDA", "yes")
    with pytest.raises(SystemExit, match="0 or 1, got 'yes'"):
        choose()


def test_an_old_or_broken_nvcc_is_passed_over_aloud(install, monkeypatch):
    old, broken = install("PATH", "11.8"), install("CUDA_HOME", "unknown")
    path, notices = choose()
    assert path is None
    for words in (f"passing over {old} (CUDA 11.8)", f"passing over {broken}", "without CUDA"):
        assert words in notices
    monkeypatch.setenv("TENSOR0_CUDA", "1")
    with pytest.raises(SystemExit, match="TENSOR0_CUDA=1, but no nvcc"):
        choose()
    good = install("usual", "12.10")
    assert choose()[0] == good


def test_nvcc_13_is_refused_beside_an_older_driver_unless_it_is_asked_for(install, monkeypatch):
    nvcc = install("PATH", "13.0")
    with pytest.raises(SystemExit, match=r"driver 580 .* stops at CUDA 12\.4\. Set CUDA_HOME"):
        choose(OLD_DRIVER, 12)
    monkeypatch.setenv("TENSOR0_CUDA", "1")
    path, notices = choose(OLD_DRIVER, 12)
    assert path == nvcc
    assert "may not run on your GPU" in notices


def test_torch_stands_in_for_the_driver_only_where_there_is_none(install):
    nvcc = install("PATH", "13.0")
    assert choose(NEW_DRIVER, 12) == choose(None, 13) == choose(None, None) == (nvcc, "")
    path, notices = choose(None, 12)
    assert path == nvcc
    assert "torch is built for CUDA 12" in notices


@pytest.mark.parametrize("driver", [OLD_DRIVER, None])
def test_an_nvcc_that_fits_is_preferred(install, driver):
    too_new, fitting = install("PATH", "13.0"), install("usual", "12.9")
    path, notices = choose(driver, 12)
    assert path == fitting
    assert too_new in notices


@pytest.mark.parametrize(
    ("setting", "cards", "known", "expected"),
    [
        ("", [], CUDA_12_8, "7.5 8.0 8.6 9.0 10.0 12.0+PTX"),
        ("", [(9, 0), (7, 5), (9, 0)], CUDA_13, "7.5 9.0+PTX"),
        ("native", [(12, 1)], CUDA_12_8, "12.0+PTX"),
        ("", [(11, 0), (12, 0)], CUDA_12_8, "10.1+PTX 12.0+PTX"),
        ("8.0;9.0a  12.0+PTX", [(7, 5)], CUDA_13, "8.0 9.0a 12.0+PTX"),
        ("Turing;Ampere Ada;Hopper;9.0", [], CUDA_13, "7.5+PTX 8.0 8.6+PTX 8.9+PTX 9.0+PTX"),
        ("Ampere+Tegra+PTX", [], CUDA_13, "8.7+PTX"),
        ("Blackwell", [], CUDA_13, "10.0 10.3 12.0 12.1+PTX"),
        ("Blackwell", [], CUDA_12_8, "10.0 10.1 12.0+PTX"),
    ],
)
def test_architectures(setting, cards, known, expected):
    assert " ".join(map(str, choose_targets(setting, cards, known))) == expected


def test_the_flags_of_architectures():
    assert architecture_flags(choose_targets("9.0a 12.0+PTX", [], CUDA_13)) == [
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_120,code=sm_120",
        "-gencode=arch=compute_120,code=compute_120",
    ]


@pytest.mark.parametrize(
    ("setting", "cards", "message"),
    [
        ("sm_90", [], "holds 'sm_90'.*Hopper"),
        ("7.0", [], r"7\.0 is unknown to this nvcc.*7\.5 8\.0"),
        ("Volta", [], r"Volta has compute capability 7\.0, but this nvcc starts at 7\.5"),
        ("", [(6, 1)], r"A GPU of this machine has compute capability 6\.1"),
        ("native", [], "no GPU is visible"),
    ],
)
def test_architectures_that_cannot_be_built_are_refused(setting, cards, message):
    with pytest.raises(SystemExit, match=message):
        choose_targets(setting, cards, CUDA_13)


def test_the_driver_is_asked_for_its_release_and_its_cards(tmp_path):
    source = """extern "C" {
        int cuInit(unsigned) { return 0; }
        int cuDriverGetVersion(int* version) { *version = 12040; return 0; }
        int cuDeviceGetCount(int* count) { *count = 2; return 0; }
        int cuDeviceGet(int* device, int ordinal) { *device = ordinal ? 120 : 75; return 0; }
        int cuDeviceGetAttribute(int* value, int attribute, int device) {
            *value = attribute == 75 ? device / 10 : device % 10;
            return attribute != 75 && attribute != 76;
        }
    }"""
    library = str(tmp_path / "driver.so")
    assert find_driver(library) is None
    command = [*find_compiler().command, "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    assert find_driver(library) == Driver((12, 4), ((7, 5), (12, 0)))


def ninja_text(tmp_path, monkeypatch, macros, nvcc=None, command="{}"):
    compiler = script(tmp_path / "cxx", "\n".join(f"echo '#define {name} 1'" for name in macros))
    monkeypatch.setenv("CXX", command.format(compiler))
    libraries = Libraries(find_compiler(), nvcc)
    libraries.add_kernels([])
    libraries.add_operators(tmp_path)
    return libraries.ninja.text()


@pytest.mark.parametrize(
    ("macros", "present", "absent"),
    [
        (["__x86_64__"], ["-mavx512f", "-fschedule-insns", "$$ORIGIN", "--no-undefined"], ["@loader_path"]),
        (["__aarch64__"], ["TENSOR0_ISA=baseline", f"-soname={KERNELS}"], ["-mavx"]),
        (
            ["__aarch64__", "__APPLE__", "__clang__"],
            ["@loader_path", f"-install_name,@rpath/{KERNELS}"],
            ["-mavx", "-fschedule-insns", "ORIGIN", "-soname", "-Wl,--", "-Bsymbolic"],
        ),
    ],
)
def test_flags_follow_the_compilers_target(install, tmp_path, monkeypatch, macros, present, absent):
    text = ninja_text(tmp_path, monkeypatch, macros)
    assert [flag for flag in present + absent if flag in text] == present


def test_nvcc_is_given_the_host_compiler_and_its_flags(install, tmp_path, monkeypatch):
    launcher = script(tmp_path / "launcher", 'exec "$@"')
    monkeypatch.setenv("CXXFLAGS", "-Wp,-DFORTIFY=2")
    monkeypatch.setenv("LDFLAGS", "-L/opt/lib")
    text = ninja_text(tmp_path, monkeypatch, ["__x86_64__"], Nvcc("nvcc", (12, 8)), launcher + " {} -m64")
    tools = [shlex.split(line)[2:] for line in text.splitlines() if line.startswith("  tool")]
    *compiles, link = [tool for tool in tools if tool[1] == "nvcc"]
    for tool in (compiles[0], link):
        assert tool[:5] == [launcher, "nvcc", "-ccbin", str(tmp_path / "cxx"), "-Xcompiler=-m64"]
    assert r"-Xcompiler=-Wp\,-DFORTIFY=2" in compiles[0]
    assert "-Xcompiler=-L/opt/lib" in link


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemExit, match="`no-such-compiler` does not run"):
        find_compiler()


@pytest.mark.parametrize(
    ("release", "cuda", "major"), [("2.11.0+cu128", "'12.8'", 12), ("2.16.0", None, None)]
)
def test_an_isolated_build_finds_the_torch_of_the_environment(tmp_path, monkeypatch, release, cuda, major):
    for place, version in (("old", "2.9.1"), ("hidden", release)):
        folder = tmp_path / place / "torch"
        folder.mkdir(parents=True)
        (folder / "__init__.py").touch()
        (folder / "version.py").write_text(f"__version__ = {version!r}\ncuda: Optional[str] = {cuda}\n")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path / "old")])
        patch.setattr(headers.site, "getusersitepackages", lambda: str(tmp_path / "absent"))
        patch.setattr(headers.site, "getsitepackages", list)
        assert headers.installed_torch() is None
        patch.setattr(headers.site, "getsitepackages", lambda: [str(tmp_path / "hidden")])
        assert headers.installed_torch() == headers.Torch(folder, major)
