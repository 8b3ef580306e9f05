"""Runs a model: a ``Sampler``, and the chunks, estimates and ranks around it."""
