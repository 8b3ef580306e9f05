"""From market data to a priced trade: curves, surfaces, closed forms and early exercise.

docs/finance.md is the manual.
"""

from torch_tensor0.finance._black import bachelier_price, black_price, implied_volatility

__all__ = ["bachelier_price", "black_price", "implied_volatility"]
