"""Noise as tensors: independent, correlated and quasi-random."""
