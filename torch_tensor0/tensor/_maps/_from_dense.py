"""The packed array of a dense one, which may carry a charge, and the reason why an array has none."""

import math
from typing import Any

from torch_tensor0.tensor._backends._backend import Array, Backend
from torch_tensor0.tensor._planning import _plans
from torch_tensor0.tensor._planning._dense import require_dense_form
from torch_tensor0.tensor._spaces._hom import HomSpace, hom
from torch_tensor0.tensor._spaces._vector_spaces import (
    ElementarySpace,
    ProductSpace,
    fuse,
    labels_of,
    sorted_space,
)
from torch_tensor0.tensor._symmetry._sectors import Label, as_label, label_dim, unit_label

# The search for a multiplet, which only words an error, forms arrays of at most this many entries.
_MAX_SEARCHED_ENTRIES = 1 << 24


def _with_charge(space: HomSpace, charge: Label) -> HomSpace:
    return hom(space.codomain, [*space.domain, sorted_space(space.sector_spec, {charge: 1})])


def _shapes(space: HomSpace) -> tuple[tuple[int, ...], ...]:
    """The shapes in which a dense array may come: with an axis for each leg, or as a matrix."""
    dims = space.dims
    return dims, (math.prod(dims[: space.numout]), math.prod(dims[space.numout :]))


def _projection(backend: Backend, space: HomSpace, flat: Array) -> tuple[Array, Array]:
    """The nearest symmetric array, packed, and dense without a derivative."""
    packed = backend.move(_plans.expanding(space, True), flat)
    return packed, backend.move(_plans.expanding(space, False), backend.detach(packed))


def _is_near(backend: Backend, found: Array, flat: Array, tol: float) -> Array:
    return (abs(found - flat) <= tol * backend.largest(flat) + tol * abs(flat)).all()


def _label_at(leg: ElementarySpace, index: int) -> Label:
    """The sector that holds the state ``index`` of the leg's dense axis."""
    for label, count in leg.sectors:
        index -= count * int(label_dim(leg.sector_spec, label))
        if index < 0:
            break
    return label


def _charges_of_entry(space: HomSpace, index: int) -> tuple[Label, ...]:
    """The charges that an operator may have if the entry ``index`` of its flat dense form is not zero."""
    sectors = []
    for leg, length in zip(space.visible_legs[::-1], space.dims[::-1], strict=True):
        index, position = divmod(index, length)
        sectors.append(sorted_space(space.sector_spec, {_label_at(leg, position): 1}))
    return labels_of(fuse(ProductSpace(space.sector_spec, tuple(sectors))))


def _charge_of(backend: Backend, space: HomSpace, flat: Array, tol: float) -> Label | None:
    """The one sector in which the operator ``flat`` lies, if there is one."""
    searched = 0
    for charge in _charges_of_entry(space, int(abs(flat).argmax())):
        count = int(label_dim(space.sector_spec, charge))
        searched += count**2 * len(flat)
        if count > 1 and searched > _MAX_SEARCHED_ENTRIES:
            break
        # By Schur's lemma, the part in this sector is `count` times the sum, over the components m, of
        # component m of the projection of a multiplet that has `flat` at m and zeros elsewhere.
        places = backend.eye(count, count, flat)[:, None, :]
        trials = (flat[:, None] * places).reshape((count, -1))
        _, projected = _projection(backend, _with_charge(space, charge), trials)
        part = count * (projected.reshape((count, -1, count)) * places).sum((0, 2))
        if _is_near(backend, part, flat, tol):
            return charge
    return None


def _advice(backend: Backend, space: HomSpace, flat: Array, tol: float, given: Label | None) -> str:
    """What to do about an array whose fastest axis runs over one or more components of an operator."""
    components = backend.detach(flat).reshape((math.prod(space.dims), -1))
    largest = components[:, int(abs(components).argmax()) % components.shape[1]]
    charge = _charge_of(backend, space, largest, tol)
    unit = unit_label(space.sector_spec)
    if charge is None or (charge == unit and given in (None, unit)):
        return (
            "No single charge was found for it either. Check its order of sectors, split it into operators "
            "of one charge each, or raise tol, which is relative to its largest entry."
        )
    shown, count = charge[0] if len(charge) == 1 else charge, label_dim(space.sector_spec, charge)
    if count > 1:
        return (
            f"It lies in a multiplet of the charge {shown}. Pass charge={shown}, with its {count} components "
            "along a last axis, in the basis of that sector: for SU2, the spherical ones from m = j down."
        )
    if charge == unit:
        return "It carries no charge, so leave that argument out."
    return f"It carries the charge {shown}. Pass charge={shown}, which adds a leg for it to the domain."


def _check_shape(space: HomSpace, shape: tuple[int, ...], charge: Label | None) -> None:
    count = 1 if charge is None else label_dim(space.sector_spec, charge)
    if count == 1 and shape in _shapes(space):
        return
    if charge is not None and shape[-1:] == (count,) and shape[:-1] in _shapes(space):
        return
    message = f"from_dense: data has shape {shape}, but the legs have the lengths {space.dims}."
    if count > 1:
        message += f" The charge needs a further, last axis for its {count} components."
    elif charge is None and shape[:-1] in _shapes(space):
        message += " If the last axis runs over the components of a multiplet, pass its label as charge."
    raise ValueError(message)


def packed_from_dense(
    backend: Backend, space: HomSpace, dense: Array, tol: float | None, charge: Any
) -> tuple[HomSpace, Array]:
    """The space of the map, which has a further leg if there is a ``charge``, and its packed array."""
    if tol is not None and (isinstance(tol, str) or not tol >= 0):
        raise ValueError(f"from_dense: tol must be None or a number that is at least 0, got {tol!r}.")
    require_dense_form("from_dense", space.sector_spec)
    label = None if charge is None else as_label("from_dense: charge", space.sector_spec, charge)
    target = space if label is None else _with_charge(space, label)
    _check_shape(space, tuple(dense.shape), label)

    flat = dense.reshape(-1)
    allowed = backend.eps(dense) ** 0.5 if tol is None else tol
    packed, again = _projection(backend, target, flat)
    is_symmetric = _is_near(backend, again, flat, allowed)
    if not backend.is_readable(is_symmetric):
        return target, backend.xp.where(is_symmetric, packed, math.nan)
    if not is_symmetric:
        advice = _advice(backend, space, flat, allowed, label)
        raise ValueError(f"from_dense: data is not symmetric under {target!r}. {advice}")
    return target, packed
