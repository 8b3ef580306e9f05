"""The time value of an option from the cumulant function K of its log price, to a controlled error.

With k the log of the strike over the forward, and a contour that rises through a real vertex c,

    1 / (2 pi i) * integral of exp(K(z) - z (k + K(1)) + k) / (z (z - 1)) dz

is, as a share of the forward, the call if c > 1, the put if c < 0, and else the time value less min(1, e^k).
The contour is a hyperbola, on which the trapezoid rule converges exponentially however slowly K falls. The
rule on every second node has about half the digits, and so its distance from the full rule bounds the error.

All options first try the line through 1/2, where those of one expiry share the values of K. Those that do not
settle there, as in the far wings, get a contour of their own. Its vertex is near the saddle point, so that
nothing cancels, and it leans to the side where the integrand dies soonest.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.finance._cumulants import Law
from torch_tensor0.ops._modes import can_read

# Of the time value, for the rule on every second node.
TOLERANCE = 1e-8
# Of the lesser of the forward and the strike. It serves where rounding keeps a tiny value from TOLERANCE.
FLOOR = 1e-14
ROUNDING = 1e-15  # Of the sum of the terms' sizes.
NEGLIGIBLE = -32.0  # The log of a term's size, over that of the first, from which a contour is cut off.
TILT = math.pi / 8  # Half the angle within which a normal law's integrand falls.
LONGEST = 36  # The greatest parameter y of a contour, whose points are about e^y from its vertex.
SHARED_LONGEST, SHARED_STEP, SHARED_HALVINGS = 12, 1 / 32, 2
# Nodes and tilts, in the order in which they are tried. Jumps of almost one size allow only a slight tilt.
ATTEMPTS = ((128, TILT), (512, TILT), (2048, TILT), (8192, TILT / 8), (32768, TILT / 32))
FIXED_NODES = 1024  # Where values cannot be read, so that no rule can be refined.
CHUNK = 1 << 20  # The most terms that are held at once, unless autograd keeps them.
CPU_BLOCK = 1 << 15  # So many terms stay in a CPU's cache, and take no fresh pages from the system.


def time_values(law: Law, growth: Tensor, expiry: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Time values as shares of the forward, and whether each has met the tolerance.

    ``k`` has shape (members, options). The tensors of ``law``, and its ``growth`` K(1), broadcast to
    (members, expiries), and ``expiry`` has the place of each option on that last axis.
    """
    shape, shifted = k.shape, k + growth[:, expiry]
    member = torch.arange(len(k), device=k.device).unsqueeze(-1).expand(shape)
    options = _Options(member.flatten(), expiry.expand(shape).flatten(), k.flatten(), shifted.flatten())
    whole = law.map(lambda field: field.expand(growth.shape))
    if not all([can_read(tensor) for part in (*law.parts, (k,)) for tensor in part]):
        values, is_settled = _on_own_contours(whole, options, FIXED_NODES, TILT)
        return values.view(shape), is_settled.view(shape)

    values, is_settled = [x.flatten() for x in _on_shared_line(law, growth, expiry, k)]
    for nodes, tilt in ATTEMPTS:
        if is_settled.all():
            break
        for places in (~is_settled).nonzero().squeeze(-1).split(CHUNK // nodes):
            own, has_settled = _on_own_contours(whole, _Options(*[x[places] for x in options]), nodes, tilt)
            values, is_settled = (
                values.index_put((places,), own),
                is_settled.index_put((places,), has_settled),
            )
            if (nodes, tilt) == ATTEMPTS[-1] and not has_settled.all():
                break
    return values.view(shape), is_settled.view(shape)


def _lesser(k: Tensor) -> Tensor:
    """min(1, e^k), which at the money takes the side that ``intrinsic_value`` does."""
    return k.where(k <= 0, 0.0).exp()


def _range(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.float64, device=like.device)


def _trapezoid_weights(count: int, like: Tensor) -> Tensor:
    """(node, 2): the weights of a rule from 0 in unit steps, and how those of double steps differ."""
    nodes = _range(count, like)
    weights = torch.where(nodes == 0, 0.5, 1.0).double()
    return torch.stack([weights, weights * (1 - 2 * (nodes % 2))], -1)


def _on_shared_line(law: Law, growth: Tensor, expiry: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The integral along z = 1/2 + i sinh(y)."""
    law, growth = law.map(lambda field: field.unsqueeze(-1)), growth.unsqueeze(-1)

    def points(y: Tensor) -> Tensor:
        return torch.complex(torch.full_like(y, 0.5), y.sinh())

    def sums(y: Tensor, weights: Tensor) -> Tensor:
        z, u = points(y), y.sinh()
        exponent = law.cumulant(z) - growth * z
        sizes = exponent.real.contiguous().exp() * (y.cosh() / (u * u + 0.25))
        phases, falling = exponent.imag.contiguous(), -u

        def of_block(places: Tensor, log_strikes: Tensor) -> Tensor:
            waves = torch.addcmul(phases.index_select(1, places), log_strikes.unsqueeze(-1), falling).cos()
            return (sizes.index_select(1, places) * waves) @ weights

        block = max((CPU_BLOCK if k.is_cpu else CHUNK) // (len(k) * len(y)), 1)
        return torch.cat(list(map(of_block, expiry.split(block), k.split(block, 1))), 1)

    def in_chunks(y: Tensor, weights: Tensor) -> Tensor:
        size = max(CHUNK // k.numel(), 1)
        first, *others = map(sums, y.split(size), weights.split(size))
        return sum(others, first)

    probes = (_range(4 * SHARED_LONGEST - 7, k) + 8) / 4
    log_sizes = law.map(Tensor.detach).envelope(points(probes)) - growth.detach() / 2
    is_left_out = log_sizes < NEGLIGIBLE + probes / 2
    has_ended = is_left_out[..., -1]
    reach = probes.where(~is_left_out & has_ended.unsqueeze(-1), 2.0).max().item() + 0.25

    step, count = SHARED_STEP, round(reach / SHARED_STEP)
    integral, change = (step * in_chunks(step * _range(count, k), _trapezoid_weights(count, k))).unbind(-1)
    factor, lesser = (k / 2).exp() / math.pi, _lesser(k)
    for halvings_left in range(SHARED_HALVINGS, -1, -1):
        values = lesser - factor * integral
        allowed = TOLERANCE * values / factor - ROUNDING
        is_hopeful = (allowed > 0) & has_ended[:, expiry]
        is_settled = is_hopeful & (change.abs() <= allowed)
        if not halvings_left or is_settled.equal(is_hopeful):
            break
        middles = step * (_range(count, k) + 0.5)
        change = (step * in_chunks(middles, torch.ones_like(middles)) - integral) / 2
        integral, step, count = integral + change, step / 2, 2 * count
    return values, is_settled


class _Options(NamedTuple):
    """Options in a row, with the place of each one's law. ``shifted`` is k + K(1)."""

    member: Tensor
    expiry: Tensor
    k: Tensor
    shifted: Tensor


class _Contour(NamedTuple):
    """The upper half of a hyperbola, which leaves ``vertex`` upwards and then leans right by ``tilt``."""

    vertex: Tensor
    scale: Tensor
    tilt: Tensor

    def point(self, y: Tensor) -> Tensor:
        across, up = self.tilt.sin() * (y.cosh() - 1), self.tilt.cos() * y.sinh()
        return torch.complex(self.vertex + self.scale * across, self.scale * up)

    def velocity(self, y: Tensor) -> Tensor:
        return self.scale * torch.complex(self.tilt.sin() * y.sinh(), self.tilt.cos() * y.cosh())


def _on_own_contours(whole: Law, options: _Options, nodes: int, tilt: float) -> tuple[Tensor, Tensor]:
    law = whole.map(lambda field: field[options.member, options.expiry].unsqueeze(-1))
    k, shifted = options.k.unsqueeze(-1), options.shifted.unsqueeze(-1)
    fixed_law, fixed_shifted = law.map(Tensor.detach), shifted.detach()
    vertex, scale = _vertex(fixed_law, k.detach(), fixed_shifted)
    contour, reach = _best_tilt(fixed_law, fixed_shifted, vertex, scale, tilt)

    step = reach / nodes
    y = step * _range(nodes, k)
    z = contour.point(y)
    terms = (law.cumulant(z) - z * shifted + k).exp() * (
        contour.velocity(y) / (z * (z - 1)) * (step / math.pi)
    )
    integral, change = (terms.imag @ _trapezoid_weights(nodes, k)).unbind(-1)
    lesser = _lesser(options.k)
    values = integral + lesser.where(vertex.squeeze(-1) == 0.5, 0.0)
    sizes = terms.detach().abs()
    error = change.abs() + ROUNDING * sizes.sum(-1) + sizes[:, -1] / step.squeeze(-1)
    is_settled = error <= TOLERANCE * values
    if nodes >= FIXED_NODES:
        is_settled = is_settled | (error <= FLOOR * lesser)
    # Rounding may leave a value of 0 just below it. Its derivatives stay.
    return values - values.detach().clamp(max=0), is_settled | (sizes[:, 0] == 0)


def _vertex(law: Law, k: Tensor, shifted: Tensor) -> tuple[Tensor, Tensor]:
    """A real point where the integrand is within a factor e of its least, and the room that it has there."""
    is_call = k > 0

    def point(distance: Tensor) -> Tensor:
        """The point at this distance from the pole, on the side of the option that is out of the money."""
        return (1 + distance).where(is_call, -distance)

    def log_size(x: Tensor) -> Tensor:
        size = law.envelope(x.to(torch.complex128)) - x * shifted - (x * (x - 1)).abs().log()
        return size.where(law.has_moment(x) & size.isfinite(), math.inf)

    # The size is convex, so a grid of log distances closes in on its least value.
    centre = torch.full_like(k, 9.0)
    for spacing in (1.2, 0.075, 0.0047):
        grid = centre + spacing * (_range(33, k) - 16)
        least, place = log_size(point(grid.exp())).min(-1, keepdim=True)
        centre = grid.gather(-1, place)
    # The least may lie against a singularity, so the vertex steps back from it as far as it can.
    distance = centre.exp()
    retreats = distance * 0.5 ** (1 + _range(16, k))
    is_close = log_size(point(distance - retreats)) <= least + 1
    room = retreats.where(is_close, retreats[:, -1:]).amax(-1, keepdim=True)

    middle = torch.full_like(k, 0.5)
    is_middle_better = log_size(middle) + math.log(0.5) < least + room.log()
    return middle.where(is_middle_better, point(distance - room)), middle.where(is_middle_better, room)


def _best_tilt(
    law: Law, shifted: Tensor, vertex: Tensor, scale: Tensor, tilt: float
) -> tuple[_Contour, Tensor]:
    """The contour, of three through ``vertex``, that can be cut off soonest, and the y of that cut."""
    tilts = tilt * ((_range(3, vertex) + 1) % 3 - 1)  # Upright comes first, and wins a tie.
    y = _range(2 * LONGEST + 1, vertex) / 2
    z = _Contour(vertex, scale, tilts.view(3, 1, 1)).point(y)
    # Without the poles' share, this is the size of the terms of a second derivative in the strike.
    log_sizes = law.envelope(z) - z.real * shifted
    log_sizes = log_sizes - log_sizes[..., :1]
    reach = y.where(~(log_sizes + y < NEGLIGIBLE), 0.0).amax(-1) + 0.5
    # A contour on which the terms grow loses digits, or does not converge at all.
    growth = (log_sizes - y).nan_to_num(math.inf).amax(-1)
    best = (reach + 4 * growth).argmin(0, keepdim=True)
    return _Contour(vertex, scale, tilts[best].T), reach.gather(0, best).T
