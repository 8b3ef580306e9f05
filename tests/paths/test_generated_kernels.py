"""Rendering, compiling and caching CUDA kernels. NVRTC needs no GPU."""

import pytest
import torch
from support.array_programs import ArrayRecursion
from support.models import text_of
from support.programs import LOOPS, PROBE

from catalogue.table import example_of
from torch_tensor0 import processes
from torch_tensor0.engine.autodiff._adjoint import adjoint
from torch_tensor0.engine.autodiff._tangent import tangent
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.tracing._family import trace
from torch_tensor0.ops._library import native
from torch_tensor0.processes import Gbm
from torch_tensor0.processes._process import definition_of

GPU = native.Hardware(
    {
        "plane_size_min": 32,
        "plane_size_max": 32,
        "plane_ops": True,
        "max_units_per_cube": 1024,
        "max_shared_memory": 100 << 10,
    }
)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSOR0_CACHE_DIR", str(tmp_path / "cache"))


def assert_compiles(text, double_precision=False, architecture=90):
    code, _ = native.compile_cuda(
        native.cuda_source(text, double_precision, double_precision, GPU), architecture
    )
    assert code.startswith(b"\x7fELF")
    assert b"tensor0_paths" in code


# Between them these have every kind of draw, port and loop. The whole table compiles where it runs, on a GPU.
@pytest.mark.parametrize(
    "model", ["Heston", "Cir", "Lfsm", "RoughBergomi", "RegimeSwitchingDiffusion", "Bns"]
)
def test_models_and_their_adjoints_compile(model):
    text = text_of(example_of(getattr(processes, model)).build())
    assert_compiles(text)
    assert_compiles(adjoint(text, (0,), (0,)))


@pytest.mark.parametrize("model", ["Heston", "Bns"])
def test_resumed_programs_and_their_adjoints_compile(model):
    text, inputs = definition_of(example_of(getattr(processes, model)).build()).compiled(resumes=True).main
    assert_compiles(adjoint(text, (len(inputs) - 1,), (0,)))


# The length's logarithm, the precision, and the numbers of a source and a sink: whole kernels, then passes.
@pytest.mark.parametrize(
    "plan",
    [(13, False, 0, 0), (6, True, 1, 1), (15, True, 0, 0), (14, False, 1, 2), (14, False, 3, 1)],
    ids=str,
)
def test_fourier_kernels_compile(plan):
    sources = native.fourier_sources(*plan, GPU)
    assert len(sources) == (1 if plan[0] <= 13 else 2)
    assert all(b"tensor0_fourier" in native.compile_cuda(source, 80)[0] for source in sources)


@pytest.mark.parametrize(("double_precision", "architecture"), [(False, 80), (True, 90)])
def test_every_opcode_compiles(double_precision, architecture):
    for text in (
        PROBE,
        tangent(PROBE, (0, 1, 3, 4)),
        adjoint(PROBE, (0, 1, 3, 4), (0, 1)),
        adjoint(LOOPS, (0, 2), (0,)),
    ):
        assert_compiles(text, double_precision, architecture)


# The first keeps its arrays in registers, and the second has too many entries for them.
@pytest.mark.parametrize(
    ("seed", "width", "operations", "double_precision"), [(2, 9, 8, False), (3, 300, 2, True)]
)
def test_arrays_compile(seed, width, operations, double_precision):
    assert_compiles(
        adjoint(ArrayRecursion(seed, width, operations).text(), (1, 2, 3), (0,)), double_precision
    )


def test_no_name_reaches_the_source():
    name = "*/__trap()/*"
    text = trace(lambda family, **inputs: {name: inputs[name]}, [Port("param", name)])
    assert "__trap" in text
    assert "__trap" not in native.cuda_source(text, False, False, GPU)


def test_paths_are_ordered_on_the_current_stream(cuda):
    x0, side = torch.ones((), device=cuda), torch.cuda.Stream()
    process = Gbm(0.0, 0.0, 5, x0)
    process.sample()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        x0.fill_(3.0)
        assert process.sample_par(1000).eq(3).all()
