"""TENSOR0_DEVICE places the processes that nothing else places."""

import pickle

import pytest
import torch

from catalogue.table import EXAMPLES
from torch_tensor0 import DeviceError, sdeint
from torch_tensor0.ops._library import native
from torch_tensor0.processes import Gbm, Joint, Sde


@pytest.fixture
def bad_setting(monkeypatch):
    """Whatever reads the setting raises."""
    return lambda: monkeypatch.setenv("TENSOR0_DEVICE", "gpu")


def test_the_setting_places_a_process_of_numbers(device, monkeypatch):
    monkeypatch.setenv("TENSOR0_DEVICE", device)
    with torch.device("meta"):  # Torch's default, which no process accepts.
        assert Gbm(0.05, 0.2, 5).device.type == device
    assert Gbm(0.05, 0.2, 5).sample().device.type == device
    assert Sde(lambda x, t: -x, lambda x, t: 0.3, x0=1.0, n=5).sample().device.type == device
    assert Joint({"a": Gbm(0.05, 0.2, 5), "b": Gbm(0.05, 0.3, 5)}).device.type == device


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("TENSOR0_DEVICE", "gpu")
    with pytest.raises(ValueError, match=r"TENSOR0_DEVICE 'gpu'.* Use 'cpu' or 'cuda'"):
        Gbm(0.05, 0.2, 5)
    monkeypatch.setenv("TENSOR0_DEVICE", "cuda:99")
    with pytest.raises(DeviceError if native.WITH_CUDA else ValueError, match=r"TENSOR0_DEVICE '?cuda:99"):
        Gbm(0.05, 0.2, 5)


def test_an_argument_and_a_tensor_come_before_the_setting(bad_setting):
    bad_setting()
    assert Gbm(0.05, 0.2, 5, device="cpu").sample().is_cpu
    assert Gbm(0.05, torch.tensor(0.2), 5).sample().is_cpu


def test_no_model_reads_the_setting_once_it_is_placed(bad_setting):
    bad_setting()
    for example in EXAMPLES:
        process = example.build(5, device="cpu")
        assert pickle.loads(pickle.dumps(process)).device.type == "cpu", example


def test_sdeint_follows_its_start(bad_setting):
    class Decay:
        noise_type, sde_type = "diagonal", "ito"

        def f(self, t, y):
            return -y

        def g(self, t, y):
            return 0.1 * y

    bad_setting()
    assert sdeint(Decay(), torch.ones(3, 2), torch.tensor([0.0, 0.1]), dt=0.05).is_cpu


def test_jax_follows_its_key(bad_setting):
    jax = pytest.importorskip("jax")
    from torch_tensor0.jax import processes

    bad_setting()
    assert processes.Gbm(0.05, 0.2, 5).sample(jax.random.key(0)).shape == (5,)
