"""Builds the native code with ninja. ``setup.py`` calls it, and docs/building.md lists the settings.

``compiler``, ``cuda_toolkit`` and ``headers`` find what the machine has, ``architectures`` chooses the GPUs
to compile for, and ``libraries`` describes the build from those. ``accept`` tests a finished wheel.
"""
