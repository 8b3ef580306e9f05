"""Whole processes in files: those of the first release, and those that are written now."""

import copy
import gzip
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

from catalogue.table import EXAMPLES
from stored import process_content
from stored.test_first_release import BY_NAME, EARLIER_DEFAULTS, MENDED, ROUNDING
from torch_tensor0 import processes as p

FILE = Path(__file__).with_name("v1") / "processes.pt.gz"
# These examples leave the scheme to a default that has changed, so a file keeps the earlier one.
WITH_THEIR_OWN_SCHEME = [name for name, options in EARLIER_DEFAULTS.items() if "scheme" in options]
LATER_MODELS = {p.FittedHullWhite, p.FittedHullWhite2F, p.LocalVol}


def first_release(device="cpu"):
    return torch.load(io.BytesIO(gzip.decompress(FILE.read_bytes())), device, weights_only=False)


def reloaded(value, device=None):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, device, weights_only=False)


def assert_same_draw(first, second, name):
    torch.testing.assert_close(first.sample_par(2), second.sample_par(2), rtol=0, atol=0, msg=name)


def test_a_process_of_the_first_release_goes_on_with_its_paths(device):
    saved = first_release(device)
    stored_models = {type(each) for each in saved["processes"].values()}
    assert {example.model for example in EXAMPLES} - stored_models == LATER_MODELS
    for name, process in saved["processes"].items():
        expected = saved["paths"][name]
        if name in MENDED and name not in WITH_THEIR_OWN_SCHEME:
            fresh = BY_NAME[name].build(5, **process_content.COMMON)
            fresh.sample_par(1)
            expected = fresh.sample_par(2)
        elif device != "cpu" and "does not know the law" in str(getattr(process, "device_fallback", str)()):
            continue  # Torch draws such a law from other numbers on each device.
        rounding = {} if name == "batch" else ROUNDING
        found = process.sample_par(2)
        torch.testing.assert_close(
            found, expected, **rounding, check_device=False, msg=lambda text, name=name: f"{name}: {text}"
        )


def test_a_file_of_the_first_release_keeps_what_surrounds_a_process():
    saved = first_release()
    network, priced = saved["processes"]["network"], saved["processes"]["subclass"]
    assert network.prices.sigma is network.sigma
    assert (type(priced), priced.strike, type(priced.head)) == (process_content.Priced, 1.1, torch.nn.Linear)
    assert list(map(repr, saved["arguments"])) == list(map(repr, process_content.arguments()))
    law = saved["arguments"][1]
    law.p = 0.25
    assert law.p == 0.25


def test_a_process_of_the_first_release_can_be_stored_again():
    processes = first_release()["processes"]
    for name, twin in reloaded(processes).items():
        assert_same_draw(twin, processes[name], name)


def test_a_stored_process_names_nothing_private_and_goes_on_as_it_would_have():
    processes = {str(example): example.build(5, seed=1) for example in EXAMPLES} | process_content.unusual()
    content = pickle.dumps(processes, protocol=2)
    named = {argument for code, argument, _ in pickletools.genops(content) if code.name == "GLOBAL"}
    assert "torch_tensor0.processes Heston" in named
    assert [
        name for name in named if name.startswith("torch_tensor0") and ("._" in name or " _" in name)
    ] == []
    for name, twin in pickle.loads(content).items():
        assert repr(twin) == repr(processes[name])
        assert_same_draw(twin, processes[name], name)


def test_a_stored_process_keeps_what_happened_to_it(device):
    entry = torch.nn.Parameter(torch.tensor(0.25))
    process = p.Heston(2.0, 0.04, [0.5, entry], -0.7, 0.05, 5, device=device).double().eval()
    process.kappa, process.seed, process.batch_budget = 1.0, 9, 1 << 20
    process.sample_par(1)
    for twin in (reloaded(process), copy.deepcopy(process), reloaded(process, "cpu").to(device)):
        assert (twin.dtype, twin.device, twin.training) == (torch.float64, process.device, False)
        assert (twin.kappa, twin.batch_budget, twin.stream.tolist()) == (1.0, 1 << 20, [9, 1])
        with torch.no_grad():
            next(twin.parameters()).add_(0.5)
        assert (twin.sigma.tolist(), process.sigma.tolist()) == ([0.5, 0.75], [0.5, 0.25])


def test_a_process_that_was_trained_out_of_its_domain_still_opens():
    sigma = torch.nn.Parameter(torch.tensor(0.2))
    process = p.Gbm(0.0, sigma, 5)
    with torch.no_grad():
        sigma.neg_()
    assert reloaded(process).sample().isnan().all()


def test_a_later_format_is_refused():
    state = p.Gbm(0.0, 0.2, 5).__getstate__() | {"version": 3}
    with pytest.raises(ValueError, match=r"This Gbm was stored in format version 3.*Upgrade"):
        object.__new__(p.Gbm).__setstate__(state)
