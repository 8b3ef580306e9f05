"""The behaviour that we need from torch's private names. A failure here points at ops/."""

import torch
from torch.utils.checkpoint import checkpoint

from torch_tensor0.ops._modes import has_derivative, is_readable, outside_transforms, transforms_active
from torch_tensor0.ops._randomness import in_backward, in_checkpoint


def observed(probe, run):
    seen = []

    def function(x):
        seen.append(probe(x))
        return x.sin().sin().sum()

    run(function, torch.ones(2, requires_grad=True))
    return seen


def test_transforms_are_noticed_and_hide_values():
    def probe(x):
        return transforms_active(), is_readable(x)

    assert observed(probe, lambda f, x: f(x)) == [(False, True)]
    assert observed(probe, lambda f, x: torch.func.grad(f)(x)) == [(True, False)]
    assert observed(probe, lambda f, x: torch.vmap(f)(x)) == [(True, False)]


def test_checkpointing_and_its_replay_are_noticed():
    def probe(x):
        return "replay" if in_backward() else in_checkpoint()

    assert observed(probe, lambda f, x: f(x).backward()) == [False]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert observed(probe, lambda f, x: f(x)) == [False]
    assert observed(probe, lambda f, x: checkpoint(f, x, use_reentrant=False).backward()) == [True, "replay"]
    assert observed(probe, lambda f, x: checkpoint(f, x, use_reentrant=True).backward()) == [True, "replay"]


def test_a_derivative_is_seen_on_its_own_tensor_and_transforms_can_be_left():
    def probe(x):
        with outside_transforms():
            is_inside = transforms_active()
        return has_derivative(x), has_derivative(x.detach()), is_inside

    assert observed(probe, lambda f, x: torch.func.grad(f)(x)) == [(True, False, False)]
    assert observed(probe, lambda f, x: torch.func.jvp(f, (x.detach(),), (x.detach(),))) == [
        (True, False, False)
    ]
