"""Random programs full of branches, and what NumPy makes of them one instruction at a time."""

from random import Random

import numpy as np

from torch_tensor0.engine.ir._expr import lift, node, operands_first
from torch_tensor0.engine.ir._program import Port, Program, state

_STATES = 6
DRAWS = [node(law, fields=(site,)) for site, law in enumerate(["uniform", "normal", "exponential"] * 2)]
# Every device rounds these in the same way.
_EXACT = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "where": lambda condition, a, b: np.where(condition != 0, a, b),
}
_INPUTS = (Port("param", "a"), Port("param", "b"))


def showing(updated, noted=None):
    """The program that starts its states at 1, and stores them all."""
    states = [state(number) for number in range(len(updated))]
    initial = dict.fromkeys(range(len(states)), lift(1.0))
    outputs = (Port("path", "x", len(states)),)
    return Program(_INPUTS, outputs, initial, dict(enumerate(updated)), (tuple(states),), noted or {})


class _Section:
    def __init__(self, random, counter, draws):
        self.random, self.counter, self.draws = random, counter, draws
        self.parameters = [port.read(index) for index, port in enumerate(_INPUTS)]
        self.values = [counter, *self.parameters, *map(state, range(_STATES - 2))]
        self.conditions = []

    def condition(self, depth=2):
        """Some are met by all paths or none, and others by so few that only some tiles meet them."""
        choose = self.random.choice
        makers = [
            lambda: self.counter == self.random.randrange(12),
            lambda: choose(self.parameters) < 0,
            lambda: choose(self.draws[::3] or self.values) < choose([0.002, 0.01, 0.5, 0.997]),
            lambda: choose(self.values) <= choose(self.values),
            lambda: choose(self.conditions or self.values),
        ]
        if depth:
            makers.append(lambda: ~self.condition(depth - 1))
            makers.append(lambda: self.condition(depth - 1) & self.condition(depth - 1))
            makers.append(lambda: self.condition(depth - 1) | self.condition(depth - 1))
        self.conditions.append(choose(makers)())
        return self.conditions[-1]

    def value(self, depth):
        if depth == 0:
            return self.random.choice(self.values[-12:] + self.values[:7] + self.draws)
        op = self.random.choice(["where", "where", "div", "div", *list(_EXACT)[:9]])
        operands = [self.value(depth - 1) for _ in range(1 if op in ("neg", "abs", "floor") else 2)]
        if op == "div":
            operands[1] = node("add", abs(operands[1]), 1.0)
        self.values.append(node(op, *[self.condition()] * (op == "where"), *operands))
        return self.values[-1]

    def update(self, number):
        sides = [self.value(self.random.randrange(5)).clamp(-9, 9), state(number)]
        self.random.shuffle(sides)
        return node("where", self.condition(), *sides) if self.random.random() < 0.7 else sides[0]


def branching(seed):
    random = Random(seed)
    step, note = _Section(random, node("index"), DRAWS), _Section(random, node("column"), [])
    return showing([step.update(n) for n in range(_STATES)], {n: note.update(n) for n in (0, 4, 5)})


def in_numpy(program, parameters, draws):
    """The stored states of `program`. `draws[path, site, point]` were drawn on the way to each point."""
    paths, _, points = draws.shape
    states = np.ones((_STATES, paths), draws.dtype)
    stored = []
    for point in range(points):
        stored.append(states)
        for values in (program.noted, program.updated) if point + 1 < points else ():
            found = {}
            for value in operands_first(values.values()):
                dtype = draws.dtype if value.varies else np.float64
                if value.operands:
                    result = _EXACT[value.op](*(found[operand].astype(dtype) for operand in value.operands))
                elif value.op in ("index", "column", "constant"):
                    result = value.fields[0] if value.fields else point
                else:
                    source = {"get": states, "param": parameters}.get(value.op, draws[:, :, point + 1].T)
                    result = source[value.fields[0]]
                found[value] = np.full(paths, result, dtype)
            states = states.copy()
            for number, value in values.items():
                states[number] = found[value]
    return np.stack(stored, -1).swapaxes(0, 1)
