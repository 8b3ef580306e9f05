"""Stochastic processes. Each model is a :class:`Process`; docs/processes.md is the manual."""

from torch_tensor0.modelling._results import make_public as _make_public
from torch_tensor0.modelling._results import rebuilt_result as rebuilt_result  # Files name it here.
from torch_tensor0.modelling._statistics import (
    Accumulator,
    FirstPassage,
    RunningMax,
    RunningMean,
    RunningMin,
    RunningSum,
    TimeIntegral,
)
from torch_tensor0.modelling._variant import PerPath, PerStep
from torch_tensor0.modelling.dynamics._heston_factor import HestonPaths
from torch_tensor0.modelling.sources._distributions import (
    DoubleExponential,
    Rademacher,
    Stable,
    TemperedStable,
)
from torch_tensor0.modelling.sources._kernels import (
    ExponentialKernel,
    GammaKernel,
    Kernel,
    RlKernel,
    SumOfExponentials,
)
from torch_tensor0.processes._brownian import Bm, BrownianBridge, Cbms, Cgns, Gn, Mcgns, PairPaths, Wn
from torch_tensor0.processes._cev import Cev
from torch_tensor0.processes._correlation import TengSCP, TransformedOU, VanEmmerich
from torch_tensor0.processes._dupire import LocalVol
from torch_tensor0.processes._ergodic import (
    AitSahalia,
    Hyperbolic,
    Hyperbolic2,
    ModifiedCIR,
    NonLinearSDE,
    Pearson,
)
from torch_tensor0.processes._factor_rates import (
    Adg,
    Cir2F,
    DuffieKan,
    DuffieKanJumpExp,
    DuffieKanPaths,
    HullWhite2F,
    HullWhite2FPaths,
)
from torch_tensor0.processes._fitted_rates import (
    FittedHullWhite,
    FittedHullWhite2F,
    FittedRate2FPaths,
    FittedRatePaths,
)
from torch_tensor0.processes._fractional_diffusions import Cfou, Fcir, Fgbm, FJacobi, Fou, FVasicek
from torch_tensor0.processes._fractional_noise import Cfbms, Cfgns, Fbm, Fgn
from torch_tensor0.processes._garch import Agarch, Arch, Egarch, Garch, GarchPaths, GjrGarch
from torch_tensor0.processes._gaussian import FouqueOU2D, Ou, StatePair
from torch_tensor0.processes._heston import (
    DoubleHeston,
    DoubleHestonPaths,
    Heston,
    HestonLog,
    MultifactorHeston,
)
from torch_tensor0.processes._heston_hybrids import (
    CorrelationPaths,
    Heston2D,
    Heston2DPaths,
    HestonHullWhite2F,
    HestonStochCorr,
    HybridPaths,
)
from torch_tensor0.processes._hjm import Hjm, HjmPaths
from torch_tensor0.processes._joint import Joint
from torch_tensor0.processes._jump_diffusions import (
    Ctrw,
    HawkesJD,
    JumpFou,
    JumpFOUCustom,
    Kou,
    LevyDiffusion,
    Merton,
    MjdLog,
)
from torch_tensor0.processes._jump_volatility import Bates1996, BatesSvj, Bns, Hkde
from torch_tensor0.processes._levy import BilateralGamma, BilateralGammaMotion, Ig, Nig, Vg
from torch_tensor0.processes._lfsm import Lfsm
from torch_tensor0.processes._linear_series import Arima, ARp, MAq, Sarima
from torch_tensor0.processes._local_volatility import HestonSlv
from torch_tensor0.processes._lognormal import DisplacedDiffusion, Gbm, GbmIh, GbmLog, LinearSDE, MultiGbm
from torch_tensor0.processes._market_models import Bgm, Lmm, WuZhangD
from torch_tensor0.processes._point_processes import (
    CompoundCustom,
    CompoundEvents,
    CompoundPaths,
    CompoundPoisson,
    CustomJt,
    Events,
    Hawkes,
    LabelledEvents,
    LabelledPaths,
    MultivariateHawkes,
    Poisson,
)
from torch_tensor0.processes._population import (
    FellerLogistic,
    Gompertz,
    Jacobi,
    Kimura,
    Logistic,
    Quadratic,
    Verhulst,
)
from torch_tensor0.processes._process import Process
from torch_tensor0.processes._recursion import Recursion
from torch_tensor0.processes._regimes import RegimePaths, RegimeSwitchingDiffusion
from torch_tensor0.processes._riemann_liouville import RlBlackScholes, RlFBm, RlFOU
from torch_tensor0.processes._rough_volatility import FBatesSvj, RlHeston, RoughBergomi, RoughHeston
from torch_tensor0.processes._sabr import Bergomi, MultifactorSabr, Sabr, SabrPaths
from torch_tensor0.processes._sde import Sde
from torch_tensor0.processes._short_rates import (
    BlackKarasinski,
    Cheyette,
    CirPlusPlus,
    HoLee,
    HullWhite,
    Vasicek,
)
from torch_tensor0.processes._square_root import (
    Bessel,
    Cir,
    Ckls,
    FellerRoot,
    RadialOU,
    SquaredBessel,
    ThreeHalf,
)
from torch_tensor0.processes._subordinators import (
    AlphaStableSubordinator,
    GammaSubordinator,
    IGSubordinator,
    InverseAlphaStableSubordinator,
    PoissonSubordinator,
    TemperedStableSubordinator,
)
from torch_tensor0.processes._surface import Fbs
from torch_tensor0.processes._tempered_stable import Cgmy, Cts, KoBoL, Rdts, Svcgmy, SvcgmyPaths
from torch_tensor0.processes._volterra import GaussianPolynomialVolatility, Volterra, VolterraSquareRoot
from torch_tensor0.processes._volterra_sde import VolterraSde
from torch_tensor0.processes._wishart import Wishart
from torch_tensor0.sampling._estimates import Estimate
from torch_tensor0.sampling._state import State

__all__ = [
    "ARp",
    "Accumulator",
    "Adg",
    "Agarch",
    "AitSahalia",
    "AlphaStableSubordinator",
    "Arch",
    "Arima",
    "Bates1996",
    "BatesSvj",
    "Bergomi",
    "Bessel",
    "Bgm",
    "BilateralGamma",
    "BilateralGammaMotion",
    "BlackKarasinski",
    "Bm",
    "Bns",
    "BrownianBridge",
    "Cbms",
    "Cev",
    "Cfbms",
    "Cfgns",
    "Cfou",
    "Cgmy",
    "Cgns",
    "Cheyette",
    "Cir",
    "Cir2F",
    "CirPlusPlus",
    "Ckls",
    "CompoundCustom",
    "CompoundEvents",
    "CompoundPaths",
    "CompoundPoisson",
    "CorrelationPaths",
    "Ctrw",
    "Cts",
    "CustomJt",
    "DisplacedDiffusion",
    "DoubleExponential",
    "DoubleHeston",
    "DoubleHestonPaths",
    "DuffieKan",
    "DuffieKanJumpExp",
    "DuffieKanPaths",
    "Egarch",
    "Estimate",
    "Events",
    "ExponentialKernel",
    "FBatesSvj",
    "FJacobi",
    "FVasicek",
    "Fbm",
    "Fbs",
    "Fcir",
    "FellerLogistic",
    "FellerRoot",
    "Fgbm",
    "Fgn",
    "FirstPassage",
    "FittedHullWhite",
    "FittedHullWhite2F",
    "FittedRate2FPaths",
    "FittedRatePaths",
    "Fou",
    "FouqueOU2D",
    "GammaKernel",
    "GammaSubordinator",
    "Garch",
    "GarchPaths",
    "GaussianPolynomialVolatility",
    "Gbm",
    "GbmIh",
    "GbmLog",
    "GjrGarch",
    "Gn",
    "Gompertz",
    "Hawkes",
    "HawkesJD",
    "Heston",
    "Heston2D",
    "Heston2DPaths",
    "HestonHullWhite2F",
    "HestonLog",
    "HestonPaths",
    "HestonSlv",
    "HestonStochCorr",
    "Hjm",
    "HjmPaths",
    "Hkde",
    "HoLee",
    "HullWhite",
    "HullWhite2F",
    "HullWhite2FPaths",
    "HybridPaths",
    "Hyperbolic",
    "Hyperbolic2",
    "IGSubordinator",
    "Ig",
    "InverseAlphaStableSubordinator",
    "Jacobi",
    "Joint",
    "JumpFOUCustom",
    "JumpFou",
    "Kernel",
    "Kimura",
    "KoBoL",
    "Kou",
    "LabelledEvents",
    "LabelledPaths",
    "LevyDiffusion",
    "Lfsm",
    "LinearSDE",
    "Lmm",
    "LocalVol",
    "Logistic",
    "MAq",
    "Mcgns",
    "Merton",
    "MjdLog",
    "ModifiedCIR",
    "MultiGbm",
    "MultifactorHeston",
    "MultifactorSabr",
    "MultivariateHawkes",
    "Nig",
    "NonLinearSDE",
    "Ou",
    "PairPaths",
    "Pearson",
    "PerPath",
    "PerStep",
    "Poisson",
    "PoissonSubordinator",
    "Process",
    "Quadratic",
    "Rademacher",
    "RadialOU",
    "Rdts",
    "Recursion",
    "RegimePaths",
    "RegimeSwitchingDiffusion",
    "RlBlackScholes",
    "RlFBm",
    "RlFOU",
    "RlHeston",
    "RlKernel",
    "RoughBergomi",
    "RoughHeston",
    "RunningMax",
    "RunningMean",
    "RunningMin",
    "RunningSum",
    "Sabr",
    "SabrPaths",
    "Sarima",
    "Sde",
    "SquaredBessel",
    "Stable",
    "State",
    "StatePair",
    "SumOfExponentials",
    "Svcgmy",
    "SvcgmyPaths",
    "TemperedStable",
    "TemperedStableSubordinator",
    "TengSCP",
    "ThreeHalf",
    "TimeIntegral",
    "TransformedOU",
    "VanEmmerich",
    "Vasicek",
    "Verhulst",
    "Vg",
    "Volterra",
    "VolterraSde",
    "VolterraSquareRoot",
    "Wishart",
    "Wn",
    "WuZhangD",
]

_make_public([globals()[name] for name in __all__])
