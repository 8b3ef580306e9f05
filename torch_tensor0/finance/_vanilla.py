"""European options and characteristic functions of the models whose law is known."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.finance._fourier import TOLERANCE, time_values
from torch_tensor0.finance._log_prices import Parameters, reader_of
from torch_tensor0.finance._terms import (
    as_float64,
    broadcast,
    intrinsic_value,
    is_call,
    nan_unless,
    require,
    require_finite,
    require_not_negative,
)
from torch_tensor0.ops._modes import can_read, is_differentiated
from torch_tensor0.processes._process import Process


def vanilla(process: Process, strikes: Any, t: Any, kind: str = "call", *, forward: Any = None) -> Tensor:
    """Undiscounted prices of European options on ``process``, from its characteristic function.

    A price is the mean of the payoff under the model in continuous time. The underlying is the price for
    ``Gbm``, ``GbmLog``, ``Heston``, ``HestonLog``, ``DoubleHeston``, ``BatesSvj``, ``Bates1996``, ``Hkde``
    and ``MjdLog``. It is ``exp(X)`` for ``Merton``, ``Kou``, ``LevyDiffusion``, ``Vg``, ``Nig`` and ``Cgmy``,
    whose paths X are log prices. Only a drift may change with time.

    Args:
        process: The model. Its grid and its scheme do not matter.
        strikes: Strikes, at least 0, which broadcast against ``t``.
        t: Times to expiry, at least 0. They may be off the grid, or past its end.
        kind: ``"call"`` or ``"put"``.
        forward: If given, the underlying is scaled to have this mean. It broadcasts as ``strikes`` does.

    Returns:
        A tensor on the device of ``process``: its batch axes, and then those of ``strikes`` and ``t``. It is
        float64, whatever the dtype of the paths. It has derivatives in the parameters and in the arguments.

    Raises:
        ValueError: The error of a price could not be brought below 1e-8 of its time value, nor below 1e-14 of
            the forward and the strike. Under ``torch.compile`` and ``vmap`` that price is NaN.

    Example:
        >>> from torch_tensor0 import finance
        >>> from torch_tensor0.processes import Heston
        >>> heston = Heston(kappa=0.5, theta=0.04, sigma=1.0, rho=-0.9, mu=0.0, n=2, s0=100.0)
        >>> finance.vanilla(heston, [70, 100, 140], [[1.0], [10.0]])[1]
        tensor([35.8498, 13.0847,  0.2958], dtype=torch.float64)
    """
    owner = "vanilla"
    call, read = is_call(owner, kind), reader_of(owner, process)
    given = {"strikes": strikes, "t": t} | ({} if forward is None else {"forward": forward})
    terms = {name: as_float64(owner, name, value, process.device) for name, value in given.items()}
    strike = broadcast(owner, terms)[0]
    is_valid = require_not_negative(owner, **terms).flatten()
    times, expiry = _distinct(terms["t"], strike.shape)
    p = Parameters(owner, process, times)
    spot, drift, law = read(p)
    shape, members = (*p.batch, *strike.shape), p.batch.numel()
    if members * strike.numel() == 0:
        return strike.new_empty(shape)

    rule = "the underlying must have a finite mean (thin the upper tail of its jumps)"
    has_mean = law.has_moment(p.t.new_ones(()))
    p.require(has_mean, rule, mean=torch.full_like(has_mean, torch.inf, dtype=torch.float64))
    growth = law.growth(p.t).expand(members, len(times))
    if forward is None:
        forward = (spot * (drift + growth).exp())[:, expiry]
    else:
        forward = terms["forward"].expand(strike.shape).flatten().expand(members, -1)
    strike = strike.flatten()
    is_valid = is_valid & p.is_valid.expand_as(growth)[:, expiry]
    is_valid = is_valid & require_finite(owner, forward=forward.view(shape)).view(members, -1)

    has_time_value = (strike > 0) & (forward > 0)
    k = (strike.where(has_time_value, 1.0) / forward.where(has_time_value, 1.0)).log()
    shares, is_settled = time_values(law, growth, expiry, k)
    shares = shares - shares.detach() * (times[expiry] == 0)  # Exactly 0, with the slopes of the limit.
    rule = (
        f"the integral must settle to {TOLERANCE:g} (a law close to a lattice cannot: add diffusion, or use "
        "the process's expectation)"
    )
    shown = {"strike": strike.expand_as(k).reshape(shape), "t": times[expiry].expand_as(k).reshape(shape)}
    is_settled = require(owner, (is_settled | ~has_time_value).view(shape), rule, **shown)
    prices = intrinsic_value(forward, strike, call) + (forward * shares).where(has_time_value, 0.0)
    return nan_unless(is_valid.view(shape) & is_settled, prices.view(shape))


def characteristic_function(process: Process, u: Any, t: Any) -> Tensor:
    """The characteristic function ``E exp(i u log S)`` of a model's log price at the time ``t``.

    S is the underlying that :func:`vanilla` prices options on. Where the paths are log prices, as for ``Vg``,
    this is the characteristic function of the paths themselves.

    Args:
        process: A model that :func:`vanilla` takes.
        u: Real or complex arguments, which broadcast against ``t``. So ``u = -1j`` gives the forward.
        t: Times, at least 0.

    Returns:
        A complex128 tensor on the device of ``process``: its batch axes, and then those of ``u`` and ``t``.

    Raises:
        ValueError: The moment of order ``-u.imag`` is infinite. Where values cannot be read, it gives NaN.

    Example:
        >>> from torch_tensor0 import finance
        >>> from torch_tensor0.processes import Gbm
        >>> finance.characteristic_function(Gbm(0.05, 0.2, n=2, x0=100.0), -1j, 1.0).real
        tensor(105.1271, dtype=torch.float64)
    """
    owner = "characteristic_function"
    read = reader_of(owner, process)
    u, t = _as_complex(owner, u, process.device), as_float64(owner, "t", t, process.device)
    u, t = broadcast(owner, {"u": u, "t": t})
    is_valid = require_not_negative(owner, t=t) & require_finite(owner, u=u)
    p = Parameters(owner, process, t.flatten())
    spot, drift, law = read(p)

    def shaped(tensor: Tensor) -> Tensor:
        return tensor.expand(p.batch.numel(), t.numel()).reshape((*p.batch, *t.shape))

    z = 1j * u.flatten()
    has_moment = shaped(law.has_moment(z.real.detach()))
    is_valid = is_valid & require(owner, has_moment, "the moment of order -u.imag must be finite", u=u, t=t)
    value = (z * (spot.log() + drift) + law.cumulant(z)).exp()
    return nan_unless(is_valid & shaped(p.is_valid), shaped(value))


def _distinct(t: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """A vector of times, without repeats if no entry needs a derivative, and each option's place in it."""
    if can_read(t) and not is_differentiated([t]):
        times, places = t.unique(return_inverse=True)
    else:
        times, places = t.flatten(), torch.arange(t.numel(), device=t.device).view(t.shape)
    return times, places.expand(shape).flatten()


def _as_complex(owner: str, u: Any, device: torch.device) -> Tensor:
    if isinstance(u, complex):
        return torch.full((), u, dtype=torch.complex128, device=device)
    if not isinstance(u, Tensor) and np.iscomplexobj(u):
        u = np.asarray(u)
    is_complex = u.is_complex() if isinstance(u, Tensor) else np.iscomplexobj(u)
    if is_complex:
        return torch.complex(as_float64(owner, "u", u.real, device), as_float64(owner, "u", u.imag, device))
    return as_float64(owner, "u", u, device).to(torch.complex128)
