"""Krylov solvers, each written once for both array libraries. docs/solvers.md is the manual."""
