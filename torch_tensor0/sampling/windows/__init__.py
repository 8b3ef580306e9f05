"""Derivatives of a mean across the jumps and kinks of functions that run in PyTorch.

Every jump is a decision ``gap > 0``. Let a decision go the wrong way with a chance that falls from a half to
0 across a narrow window around ``gap = 0``. The mean over those chances is smooth, and differs from the true
mean by the square of the width. Its derivatives come from one more call of the function, in which some
decisions are flipped, weighted by the chance of those flips. All code after a decision runs as it is written.

A kink ``relu(gap)`` needs no second call. It gains a term whose value and slope are 0, and whose curvature is
an estimate of the density of the gap at 0.

Read ``_widths``, ``_jumps``, ``_kinks``, ``_units``, ``_flips``, ``_watcher``, ``_unwatched``,
``_custom_operators``, ``_passes``, ``_clusters``, ``_lookout``, ``_pilot``, ``_own_noise`` and then
``_estimator``.
"""
