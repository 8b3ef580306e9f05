"""The Markov lift: memory that depends on the state, carried by one more state for each exponential.

The newest step uses the true kernel, and older ones the exponentials (Bennedsen, Lunde and Pakkanen 2017).
"""

from typing import Any, NamedTuple

from torch_tensor0.engine.ir._arrays import filled, total
from torch_tensor0.engine.ir._expr import Expr, Operand
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.tracing._family import Family
from torch_tensor0.engine.tracing._laws import inverse_gaussian
from torch_tensor0.modelling._arguments import Argument
from torch_tensor0.modelling._draft import Composite, Draft
from torch_tensor0.modelling._source import Options, Source, Table
from torch_tensor0.modelling.dynamics._root_slopes import PASSIVE_SHARE, Edge, bounded_root, feedback_noise
from torch_tensor0.modelling.sources._kernels import kernel_domain, kernel_parts, lift_tables

# The mean of an integrated variance stays above this, which keeps its derivatives within float32.
_LEAST_MEAN = 1e-20


class Lift(NamedTuple):
    """The terms of a step. Its arrays have an entry for each node, whose *memory* is its share of X."""

    decays: Expr  # Less 1, since float32 would misstate a slow decay.
    gains: Expr
    integral: Expr  # Of the kernel over one step.
    mean: Expr
    residual: Expr  # The deviation of that step's stochastic integral, given its Brownian increment.
    is_exact: bool  # The kernel is one exponential, whose step needs no separate newest cell.

    @classmethod
    def of(cls, kernel: str, inputs: dict[str, Any]) -> "Lift":
        integral, mean, residual = inputs["first_cell"]
        decays, gains = inputs["decays"].array, inputs["gains"].array
        return cls(decays, gains, integral, mean, residual, kernel == "exponential")

    def remembering(self, memories: Expr, change: Expr) -> Expr:
        return memories + (self.decays * memories + self.gains * change)

    def fading(self) -> Expr:
        """The share of a shock that is gone a step later. The factors of a derivative fade likewise."""
        return 1 - total(self.gains) / self.mean

    def memories(self, family: Family) -> Expr:
        return family.state(filled(0.0, self.decays.size))

    def gaussian(self, family: Family, h: Expr, drift: Operand = 0.0, diffusion: Operand = 1.0) -> Expr:
        """Declare the memories, and give X - x0 after the step. It draws at two sites."""
        memories = self.memories(family)
        change = drift * h + diffusion * (h.sqrt() * family.normal())
        value = total(memories) + self.mean * change + self.residual * (diffusion * family.normal())
        updated = value + self.decays * value if self.is_exact else self.remembering(memories, change)
        family.advance(memories, updated)
        return value


class VarianceStep(NamedTuple):
    variance: Expr
    integral: Expr  # Of V over the step.
    root: Expr  # Of that integral.
    noise: Expr  # The integral of sqrt(V) dW.


def square_root_lift(
    family: Family, lift: Lift, scheme: str, kappa: Expr, theta: Expr, nu: Expr, v0: Expr, h: Expr
) -> VarianceStep:
    """Declare V = v0 + K * (kappa (theta - V) dt + nu sqrt(V) dW).

    The implicit scheme draws the integral of V as an inverse Gaussian (Abi Jaber and Attal 2025), so it needs
    no truncation. Its V is the average over the step that ends at each point.
    """
    v, memories = family.state(v0), lift.memories(family)
    past = v0 + total(memories)
    if scheme == "euler":
        edge = Edge(kappa * theta * lift.mean, kappa + lift.fading() / h, (nu * lift.mean) ** 2)
        layer = edge.euler_layer(h)
        shock = h.sqrt() * family.normal()
        integral, noise = v * h, bounded_root(v, PASSIVE_SHARE * layer) * shock
        own_noise = feedback_noise(noise, v, layer, shock)
        root = bounded_root(integral, PASSIVE_SHARE * h * layer)
    else:
        damping = 1 / (1 + kappa * lift.integral)
        mean = (h * damping * (past + lift.integral * kappa * theta)).max(_LEAST_MEAN)
        ratio, surprise = inverse_gaussian(family, nu * lift.integral * damping / mean.sqrt())
        integral, noise = mean * ratio, mean.sqrt() * surprise
        own_noise, root = noise, integral.sqrt()
    change = kappa * (theta * h - integral) + nu * own_noise
    family.advance(v, (past + lift.mean * change).max(0) if scheme == "euler" else integral * (1 / h))
    family.advance(memories, lift.remembering(memories, change))
    return VarianceStep(v, integral, root, noise)


def lift_source(kernel: str, count: int) -> Source:
    """The source of a ``Lift`` with ``count`` nodes for the kind of ``kernel``."""
    ports = Port("param", "decays", count), Port("param", "gains", count), Port("param", "first_cell", 3)
    names = [condition.names[0] for condition in kernel_domain(kernel)]
    source = Table(lift_tables, ("t", *names), *ports, settings=(kernel, count))
    source.has_lifted_kernel = kernel not in ("exponential", "sum")
    return source


def kernel_argument(meaning: str) -> Any:
    """An argument that is a ``Kernel``, which the model lifts. Its options are ``kernel`` and ``degree``."""

    def take(draft: Draft, name: str, value: Any) -> None:
        parts = value if isinstance(value, Composite) else kernel_parts(draft.owner, value, draft.n)
        names = draft.adopt(name, parts)
        draft.options |= {"kernel": parts.kind, "degree": parts.settings["degree"]}
        if parts.kind == "sum":
            draft.set_shape((parts.settings["degree"],), *names)

    def sources(name: str, options: Options) -> list[Source]:
        source = lift_source(options["kernel"], options["degree"])
        source.conditions = kernel_domain(options["kernel"])
        return [source]

    return Argument(f"{meaning} The process takes over its parameters.", take=take, sources=sources)
