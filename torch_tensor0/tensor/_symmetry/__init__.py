"""Sectors, how they fuse, and the recoupling of SU(2)."""
