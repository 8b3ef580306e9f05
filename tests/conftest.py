import os
import zlib
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from torch_tensor0.engine.operators._keys import _checkpoint_log
from torch_tensor0.ops._library import native

# JAX reads these when it starts. It shares the GPU with torch, and with the other workers.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def cuda():
    if not (native.WITH_CUDA and torch.cuda.is_available()):
        reason = "no CUDA device, or a build without CUDA"
        if os.environ.get("TENSOR0_REQUIRE_CUDA") == "1":
            pytest.fail(f"TENSOR0_REQUIRE_CUDA=1, but there is {reason}")
        pytest.skip(reason)
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture(params=[torch.float32, torch.float64], ids=["f32", "f64"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _same_start_for_every_test():
    torch.manual_seed(0)
    _checkpoint_log._entries.clear()  # Its tickets come from the generator that was just rewound.
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    # That cache knows nothing of our derivative rules, so it would go on serving those of an older checkout.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--sample-sweeps",
        action="store_true",
        help="run a third of the CPU cases of each test in tests/slow_sweeps.txt",
    )


def unsampled(items):
    """The cases of slow sweeps that are left out. A hash chooses, as a stride could follow a parameter."""
    sweeps = set(Path(__file__).with_name("slow_sweeps.txt").read_text().split())
    cases = defaultdict(list)
    for item in items:
        test = item.nodeid.partition("[")[0]
        if test in sweeps and not item.get_closest_marker("cuda"):
            cases[test].append(item)
    for listed in cases.values():
        listed.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        yield from listed[-(-len(listed) // 3) :]


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a CUDA device")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        parameters = getattr(item, "callspec", None)
        if "cuda" in item.fixturenames or (parameters and parameters.params.get("device") == "cuda"):
            item.add_marker("cuda")
    if config.getoption("--sample-sweeps"):
        left_out = set(unsampled(items))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
