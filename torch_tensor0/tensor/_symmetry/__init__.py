"""Sectors, and how they fuse, recouple and braid: the built-in symmetries, and those of ``SectorRules``."""
