"""What the passes over a program need to know about each opcode. docs/programs.md says what each computes."""

from collections import defaultdict
from typing import NamedTuple

# Only the derivative of a mean reads these marks (see _marks.py). To all else, a mark is its operand.
MARKS = ("edge", "kink", "chance", "standard")


class Opcode(NamedTuple):
    """The defaults describe a smooth function of its operands, such as ``exp``. Operands go by position."""

    # Whether it differs between paths or steps. None: if an operand does, or if it has no operands.
    varies: bool | None = None
    draws: bool = False  # It gives a new value at each turn of a loop, whatever its operands are.
    is_replaceable: bool = False  # A caller's noise or Sobol points can stand in for this draw.
    reads_input: bool = False  # Its first field is the number of an input.
    is_effect: bool = False  # It puts its operand somewhere.
    crosses: bool = False  # An entry of its result comes from other entries of its operands.

    smooth: tuple[int, ...] | None = None  # The operands that its derivative follows. None: all of them.
    selects: bool = False  # One operand gets a cotangent of exactly 0, and that one's slopes may be NaN.
    is_taped: bool = False  # The way back reads it from the tape, and recomputes all else.
    is_marker: bool = False  # It directs derivatives, so it must stay in the program that it directs.
    may_refuse: bool = False  # Some inputs that reach it have no first derivative.

    terms: tuple[int, ...] = ()  # The operands through which a state can pass to its next value, unscaled.
    factors: tuple[int, ...] = ()  # The operands through which it can pass while it is multiplied.
    rounds: bool = False  # A state that passes through it gains a rounding error.


OPCODES: dict[str, Opcode] = defaultdict(
    Opcode,
    # Leaves and reads.
    constant=Opcode(varies=False),
    constants=Opcode(varies=False),
    range=Opcode(varies=False),
    steps=Opcode(varies=False),
    param=Opcode(varies=False, reads_input=True),
    load=Opcode(reads_input=True),
    lookup=Opcode(varies=True, reads_input=True, smooth=()),
    get=Opcode(is_taped=True),
    # Arithmetic.
    add=Opcode(terms=(0, 1), rounds=True),
    sub=Opcode(terms=(0,), rounds=True),
    mul=Opcode(factors=(0, 1), rounds=True),
    scale=Opcode(factors=(0, 1), rounds=True),
    fma=Opcode(terms=(2,), factors=(0, 1), rounds=True),
    abs=Opcode(terms=(0,)),
    floor=Opcode(smooth=()),
    # Comparisons and choices.
    lt=Opcode(smooth=()),
    le=Opcode(smooth=()),
    eq=Opcode(smooth=()),
    max=Opcode(selects=True, terms=(0, 1)),
    min=Opcode(selects=True, terms=(0, 1)),
    where=Opcode(smooth=(1, 2), selects=True, terms=(1, 2)),
    guard=Opcode(smooth=(0,), terms=(0,)),
    # Arrays.
    slice=Opcode(crosses=True),
    join=Opcode(crosses=True),
    gather=Opcode(crosses=True, smooth=(0,)),
    scatter=Opcode(crosses=True, smooth=(0,)),
    product=Opcode(crosses=True),
    # Markers, whose value is their first operand.
    detach=Opcode(smooth=(), is_marker=True, terms=(0,)),
    opaque=Opcode(is_marker=True, terms=(0,)),
    steer=Opcode(smooth=(0, 1), is_marker=True, terms=(0,)),
    discrete=Opcode(smooth=(0,), is_marker=True, may_refuse=True, terms=(0,)),
    **dict.fromkeys(MARKS, Opcode(terms=(0,))),
    # Draws and loops.
    uniform=Opcode(draws=True, is_replaceable=True),
    normal=Opcode(draws=True, is_replaceable=True),
    exponential=Opcode(draws=True, is_replaceable=True),
    gamma=Opcode(varies=True, draws=True, is_taped=True),
    poisson=Opcode(varies=True, draws=True, is_taped=True, may_refuse=True),
    loop=Opcode(varies=True, draws=True, smooth=(), may_refuse=True),
    result=Opcode(is_taped=True),
    # Effects.
    set=Opcode(is_effect=True),
    save=Opcode(is_effect=True),
    sum=Opcode(is_effect=True),
    sum_squares=Opcode(is_effect=True),
    store=Opcode(is_effect=True),
    # In Python only: a function that PyTorch must call, and the two forms of a step.
    call=Opcode(varies=True, crosses=True),
    forms=Opcode(varies=True),
)
