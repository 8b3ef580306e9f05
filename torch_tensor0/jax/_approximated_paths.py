"""Refuses the derivatives of a payoff that stays in JAX, where those of its paths are only stand-ins."""

import jax
import jax.numpy as jnp
import torch

from torch_tensor0.engine.operators._keys import key_from
from torch_tensor0.engine.tracing._domain import unchecked_tensors
from torch_tensor0.jax._arguments import is_traced
from torch_tensor0.jax._deferred import built, stand_ins
from torch_tensor0.jax._draws import Model, Request
from torch_tensor0.jax._functions._breaks import JUMP
from torch_tensor0.jax._refusals import Verdict, refusal
from torch_tensor0.jax._torch_function import CPU, Places
from torch_tensor0.processes._process import definition_of, sampler_of
from torch_tensor0.sampling._chain import Chain
from torch_tensor0.sampling._differences import CAUSE, approximated_tensors, watched_paths


def without_approximations(
    payoffs: list[jax.Array], model: Model, request: Request, words: jax.Array, reason: str
) -> list[jax.Array]:
    """The ``payoffs``, whose derivatives are refused if the paths of ``request`` near the zero of a root.

    Their values keep their bits. ``reason`` says why they stay in JAX, for the error.
    """
    recipe, leaves = model
    definition, examples = definition_of(model.on_cpu()), stand_ins(leaves)
    if not any(map(is_traced, leaves)) or not definition.compiled().approximated or definition.n < 2:
        return payoffs
    watched = Request(watched_paths(definition, request.m), request.first_path, None, None, is_watched=True)
    still = [jnp.asarray(jax.lax.stop_gradient(leaf)) for leaf in leaves]
    (has_met,), _ = Model(recipe, still).draw(watched, words)
    message = (
        f"Cannot take this derivative of a mean. {CAUSE}, so it needs a difference of means, but f stays in "
        f"JAX, since it {reason}. Write f so that it runs in the kernel."
    )

    def judge(moving: Places) -> Verdict | None:
        tensors = [each.detach().requires_grad_(place in moving) for place, each in enumerate(examples)]
        with unchecked_tensors(), torch.enable_grad():
            sampler = sampler_of(built(recipe, CPU, tensors))
            found = approximated_tensors(sampler, sampler.draw(key_from("key", 0, CPU), 1))
        movers = tuple(place for place in moving if Chain(found, [tensors[place]]).moving)
        return Verdict(message, movers, zeros=(len(leaves),)) if movers else None

    zero = refusal([*leaves, 1 - jnp.max(has_met, initial=0)], JUMP, judge)
    return [values * (1 + zero).astype(values.dtype) for values in payoffs]
