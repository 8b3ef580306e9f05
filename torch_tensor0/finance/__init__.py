"""Curves, volatility surfaces, closed-form prices, Bermudans, exposure and multilevel Monte Carlo.

docs/finance.md is the manual.
"""

from torch_tensor0.finance._bermudan import bermudan
from torch_tensor0.finance._black import bachelier_price, black_price, implied_volatility
from torch_tensor0.finance._dual import Bounds, bermudan_bounds
from torch_tensor0.finance._exposure import Exposure, exposure
from torch_tensor0.finance._multilevel import Level, MultilevelEstimate, fixed_levels, multilevel
from torch_tensor0.finance._vanilla import characteristic_function, vanilla
from torch_tensor0.modelling._discount_curve import DiscountCurve
from torch_tensor0.modelling.sources._vol_surface import VolSurface

__all__ = [
    "Bounds",
    "DiscountCurve",
    "Exposure",
    "Level",
    "MultilevelEstimate",
    "VolSurface",
    "bachelier_price",
    "bermudan",
    "bermudan_bounds",
    "black_price",
    "characteristic_function",
    "exposure",
    "fixed_levels",
    "implied_volatility",
    "multilevel",
    "vanilla",
]
