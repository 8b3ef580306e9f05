"""Reads the law of a process's log price at given times from its parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0 import processes
from torch_tensor0.finance._cumulants import (
    Diffusion,
    ExponentialJumps,
    GammaClock,
    InverseGaussianClock,
    Law,
    NormalJumps,
    Part,
    StochasticVariance,
    TemperedJumps,
)
from torch_tensor0.finance._terms import require
from torch_tensor0.modelling._curve_reading import MIDDLES, call_on_times, read_curve
from torch_tensor0.modelling._rates import term_structure
from torch_tensor0.modelling._variant import GRID
from torch_tensor0.modelling.sources._curve_integrals import integral_of_function
from torch_tensor0.ops._modes import has_derivative
from torch_tensor0.processes._process import Process, definition_of, values_of


class LogPrice(NamedTuple):
    """The price ``spot * exp(drift + X)``, where X has this ``law``."""

    spot: Tensor
    drift: Tensor
    law: Law


class Parameters:
    """The parameters of a process at the times ``t``, a vector.

    Each is a float64 tensor that broadcasts to (members of the batch, times). ``is_valid`` gathers the checks
    whose values could not be read.
    """

    def __init__(self, owner: str, process: Process, t: Tensor) -> None:
        self.definition, self.values = definition_of(process), values_of(process)
        self.owner = f"{owner} of {self.values.owner}"
        self.t = t.unsqueeze(0)
        self.batch = self.values.batch_shape
        self.is_valid = torch.ones_like(self.t, dtype=torch.bool)
        if per_path := self.values.variant.per_path:
            raise ValueError(f"{self.owner}: {per_path[0]} is PerPath. Give its values as a batch instead.")
        self._constants = {
            name: self._by_member(tensor.unsqueeze(-1))
            for name, tensor in self.values.tensors.items()
            if name not in self.values.shapes
        }
        self._check_domain()

    def __contains__(self, name: str) -> bool:
        is_held = name in self.values.tensors or name in self.values.variant.per_step
        return is_held or term_structure(self.values, name) is not None

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._constants:
            raise ValueError(
                f"{self.owner}: {name} changes with time, and only a drift may. Give it one value, or use "
                "the process's expectation."
            )
        return self._constants[name]

    def require(self, holds: Tensor, rule: str, **shown: Tensor) -> None:
        if holds.numel() == 1:  # There is no entry to name.
            holds, shown = holds.reshape(()), {name: value.reshape(()) for name, value in shown.items()}
        self.is_valid = self.is_valid & require(self.owner, holds, rule, **shown)

    def integral(self, name: str) -> Tensor:
        """The integral of the drift ``name`` from 0 to each time."""
        if name in self._constants:
            return self[name] * self.t
        if (curve := term_structure(self.values, name)) is not None:
            return self._by_member(curve.with_axes(1).integral(self.t[0]))
        if name in self.values.tensors:
            return self._integral_of_steps(name)
        function = self.values.attributes[name]
        start = self.t.new_zeros(())
        return integral_of_function(name, lambda times: call_on_times(name, function, times), start, self.t)

    def _integral_of_steps(self, name: str) -> Tensor:
        n = self.values.n
        steps = self._by_member(read_curve(name, MIDDLES, n, None, **{name: self.values.tensors[name]})[name])
        if self.values.variant.is_uneven:
            grid = self._by_member(self.values.tensors[GRID])
        else:
            grid = self["t"] * torch.linspace(0, 1, n, dtype=torch.float64, device=self.t.device)
        horizon = grid[:, -1:]
        rule = f"{name} is PerStep, so t must be within the grid"
        self.require(self.t <= horizon * (1 + 1e-6), rule, t=self.t, horizon=horizon)
        # At a grid point the slope in t is that of the step before it.
        is_begun = self.t.unsqueeze(-1) > grid[:, None, :-1].where(grid[:, None, :-1] > 0, -1.0)
        changes = torch.nn.functional.pad(steps, (1, 0)).diff().unsqueeze(1)
        return (changes * (self.t.unsqueeze(-1) - grid[:, None, :-1]) * is_begun).sum(-1)

    def _by_member(self, tensor: Tensor) -> Tensor:
        """``tensor``, which has one axis of its own, with one axis before that for any batch."""
        tensor = tensor.to(self.t.device, torch.float64)
        if tensor.dim() == 1:
            return tensor.unsqueeze(0)
        return tensor.expand(*self.batch, -1).reshape(self.batch.numel(), tensor.shape[-1])

    def _check_domain(self) -> None:
        """An optimiser may have moved a tensor since the process checked it. Numbers stay."""
        for condition in self.definition.conditions:
            names = set(condition.names)
            if not condition.is_whole and names <= set(self._constants) and names - set(self.values.numeric):
                shown = {name: self[name] for name in condition.names}
                rule = f"{' and '.join(condition.names)} {condition.requirement}"
                self.require(condition.holds(*shown.values()), rule, **shown)


def _carry(p: Parameters) -> Tensor:
    if "r" in p:
        return p.integral("r") - p.integral("r_f")
    return p.integral("b" if "b" in p else "mu")


def _priced(p: Parameters, *parts: Part) -> LogPrice:
    """The log price of a model that gives a price, whose mean grows at its drift."""
    law = Law(parts)
    return LogPrice(p["s0" if "s0" in p else "x0"], _carry(p) - law.growth(p.t), law)


def _logged(p: Parameters, drift: Tensor, *parts: Part) -> LogPrice:
    """The log price of a model that gives the log price itself."""
    return LogPrice(p["x0"].exp(), drift, Law(parts))


def _diffusion(p: Parameters) -> Diffusion:
    return Diffusion(p["sigma"].square() * p.t)


def _variance(p: Parameters, *names: str) -> StochasticVariance:
    v0, kappa, theta, sigma, rho = [p[name] for name in names]
    return StochasticVariance(p.t, v0, kappa * theta, kappa, sigma, rho)


def _bates_variance(p: Parameters) -> StochasticVariance:
    v0 = p["v0"] if "v0" in p else p["alpha"] / p["beta"]
    return StochasticVariance(p.t, v0, p["alpha"], p["beta"], p["sigma"], p["rho"])


def _normal_jumps(p: Parameters, mean: str = "nu", deviation: str = "omega") -> NormalJumps:
    return NormalJumps(p["lambda_"] * p.t, p[mean], p[deviation])


def _double_exponential_jumps(p: Parameters, chance_up: str, up: str, down: str) -> tuple[Part, ...]:
    events = p["lambda_"] * p.t
    return ExponentialJumps(events * p[chance_up], p[up]), ExponentialJumps(
        events * (1 - p[chance_up]), -p[down]
    )


def _jumps_of_distribution(p: Parameters) -> tuple[Part, ...]:
    kind, *names = p.definition.options["sizes"]
    if kind == "normal":
        return (_normal_jumps(p, *names),)
    if kind == "double_exponential":
        return _double_exponential_jumps(p, *names)
    raise ValueError(
        f"{p.owner}: distribution must be a Normal or a DoubleExponential. For another law, use the "
        "process's expectation."
    )


def _merton(p: Parameters) -> LogPrice:
    diffusion, jumps = _diffusion(p), _jumps_of_distribution(p)
    compensation = p["lambda_"] * p.integral("theta") if "theta" in p else Law(jumps).growth(p.t)
    return _logged(p, p.integral("alpha") - diffusion.variance / 2 - compensation, diffusion, *jumps)


def _bates_1996(p: Parameters) -> LogPrice:
    kind, *names = p.definition.options["sizes"]
    rule = (
        "1 + Y must be lognormal: a LogNormal under an AffineTransform(-1, scale), whose -1 has no derivative"
    )
    if kind != "shifted_lognormal" or (names[2] not in p.values.numeric and has_derivative(p[names[2]])):
        raise ValueError(f"{p.owner}: {rule}. For another law, use the process's expectation.")
    mean, deviation, shift, factor = [p[name] for name in names]
    p.require((shift == -1) & (factor > 0), rule, shift=shift, scale=factor)
    price = _priced(p, _bates_variance(p), NormalJumps(p["lambda_"] * p.t, mean + factor.log(), deviation))
    return price._replace(drift=_carry(p) - p["lambda_"] * p.integral("k")) if "k" in p else price


def _cgmy(p: Parameters) -> LogPrice:
    sides = [TemperedJumps(p["c"] * p.t, rate, p["alpha"]) for rate in (p["lambda_plus"], -p["lambda_minus"])]
    return _logged(p, 0 * p.t, *sides)


_READERS: dict[type, Callable[[Parameters], LogPrice]] = {
    processes.Gbm: lambda p: _priced(p, _diffusion(p)),
    processes.GbmLog: lambda p: _priced(p, _diffusion(p)),
    processes.Heston: lambda p: _priced(p, _variance(p, "v0", "kappa", "theta", "sigma", "rho")),
    processes.HestonLog: lambda p: _priced(p, _variance(p, "v0", "kappa", "theta", "xi", "rho")),
    processes.DoubleHeston: lambda p: _priced(
        p, *[_variance(p, f"v{k}_0", f"kappa{k}", f"theta{k}", f"sigma{k}", f"rho{k}") for k in (1, 2)]
    ),
    processes.BatesSvj: lambda p: _priced(p, _bates_variance(p), _normal_jumps(p)),
    processes.Bates1996: _bates_1996,
    processes.Hkde: lambda p: _priced(
        p,
        _variance(p, "v0", "kappa", "theta", "sigma_v", "rho"),
        *_double_exponential_jumps(p, "p_up", "eta1", "eta2"),
    ),
    processes.MjdLog: lambda p: _priced(p, _diffusion(p), _normal_jumps(p)),
    processes.Merton: _merton,
    processes.Kou: _merton,
    processes.LevyDiffusion: lambda p: _logged(
        p, p.integral("gamma_"), _diffusion(p), *_jumps_of_distribution(p)
    ),
    processes.Vg: lambda p: _logged(p, 0 * p.t, GammaClock(p.t, p["mu"], p["sigma"], p["nu"])),
    processes.Nig: lambda p: _logged(
        p, 0 * p.t, InverseGaussianClock(p.t, p["theta"], p["sigma"], p["kappa"])
    ),
    processes.Cgmy: _cgmy,
}


def reader_of(owner: str, process: Any) -> Callable[[Parameters], LogPrice]:
    """What reads the log price of ``process``. A subclass with no steps of its own counts as its base."""
    for model in type(process).__mro__:
        if model in _READERS:
            if definition_of(process).options.get("power") == "3/2":
                raise ValueError(
                    f"{owner}: Heston with pow='3/2' has no closed form here. Use its expectation."
                )
            return _READERS[model]
        if "_declare" in model.__dict__:
            break
    names = ", ".join([model.__name__ for model in _READERS])
    raise TypeError(
        f"{owner}: process must be one of {names}; got {type(process).__name__}. For another model, use its "
        "expectation."
    )
