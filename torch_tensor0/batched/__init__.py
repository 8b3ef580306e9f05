"""Equations whose functions are written for a batch of paths, as those of torchsde are."""

from torch_tensor0.batched._sdeint import sdeint, sdeint_fallback

__all__ = ["sdeint", "sdeint_fallback"]
