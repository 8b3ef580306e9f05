"""Equations solved by a plain PyTorch loop, which calls their functions once for each path and step."""

import torch


def normals(*shape, device="cpu", seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(device)


def euler_ends(drift, diffusion, x0, noise, of_path=lambda path: {}):
    """The states at time 1. `noise` is (paths, noises, steps), and `of_path` gives a path's parameters."""
    steps, ends = noise.shape[-1], []
    for path, shocks in enumerate(noise):
        x, params = x0, of_path(path)
        for step, shock in enumerate(shocks.unbind(-1)):
            t, dw = noise.new_tensor(step / steps), shock.to(x.dtype) / steps**0.5
            b = torch.as_tensor(diffusion(t, x, **params), dtype=x.dtype, device=x.device)
            x = x + drift(t, x, **params) / steps + (b @ dw if b.dim() == 2 else b * dw.reshape(x.shape))
        ends.append(x)
    return torch.stack(ends)


def assert_same_ends(found, expected, wrt):
    """The two agree, and so do the gradients of a function of them in the tensors `wrt`."""
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)
    losses = [(ends.sin() * (1 + 2j)).real.sum() for ends in (found, expected)]
    gradients = [torch.autograd.grad(loss, wrt, retain_graph=True, materialize_grads=True) for loss in losses]
    torch.testing.assert_close(*gradients, rtol=1e-8, atol=1e-10)
