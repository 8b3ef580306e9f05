"""Arrays of draws whose sites lie apart, as when each of several factors takes a few sites in turn.

Such a draw has the fields ``(site, stride, offset)``: it starts ``offset`` sites into a block of ``stride``
sites for each entry. It exists only in Python. A program's text draws the whole block, and gathers from it.
"""

from torch_tensor0.engine.ir._arrays import every
from torch_tensor0.engine.ir._expr import Expr, node
from torch_tensor0.engine.ir._opcodes import OPCODES


def is_strided(value: Expr) -> bool:
    return OPCODES[value.op].is_replaceable and len(value.fields) == 3


def sites_of(draw: Expr) -> range:
    """The site of each entry of ``draw``."""
    site, stride = draw.fields[0], draw.fields[1] if is_strided(draw) else 1
    return range(site, site + stride * draw.size, stride)


def from_its_block(draw: Expr) -> Expr:
    """The strided ``draw``, gathered from draws at neighbouring sites."""
    site, stride, offset = draw.fields
    block = node(draw.op, fields=(site - offset,), size=stride * draw.size)
    return every(block, offset, stride, draw.size)
