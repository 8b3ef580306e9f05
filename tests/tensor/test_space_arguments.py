"""What the functions of spaces say about arguments of the wrong type."""

import pytest

from torch_tensor0 import tensor as t0


def test_what_is_not_a_space_is_named():
    leg = t0.Vect(2)
    assert t0.identity(iter([leg, leg])).dims == (2, 2, 2, 2)
    for call, message in (
        (lambda: t0.hom(leg, 3), "leg 1 is 3, not a space"),
        (lambda: t0.identity(3), "leg 0 is 3, not a space"),
        (lambda: t0.hom([], [], sector_type="U1Irrep"), "sector_type must be a SectorType"),
        (lambda: t0.infimum(leg, 3), "infimum takes a space"),
    ):
        with pytest.raises(TypeError, match=message):
            call()
