"""Graded vector spaces, their products, and spaces of maps."""
