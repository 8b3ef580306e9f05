"""From market data to a priced trade: curves, surfaces, closed forms and early exercise.

docs/finance.md is the manual.
"""

__all__: list[str] = []
