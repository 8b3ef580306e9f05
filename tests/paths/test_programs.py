"""The program format, and raw calls of the operator."""

import contextlib
import random

import pytest
import torch
from support.array_programs import ArrayRecursion
from support.programs import PROBE, probe_inputs, run

from torch_tensor0.engine.autodiff._adjoint import adjoint
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.tracing._family import trace
from torch_tensor0.ops._library import native

# Version 1, written by hand: x starts at 1 and is multiplied by `rate` at each step.
GROWTH = """tensor0-program 1
input param rate 0
output path x 0
states 1
setup
param 0 0
constant 1.0
start
set 1 0
observe
get 0
store 3 0 0
step
get 0
mul 5 0
set 6 0"""

# Version 2: x starts at (0, 1, 2), and at each step is rolled by one entry and multiplied by a matrix.
ROLLING = """tensor0-program 2
input param matrix 9
output path x 3
states 1
setup
param [9] 0 0
range [3]
start
set 1 0
observe
get [3] 0
store 3 0 0
step
get [3] 0
slice 5 2
slice [2] 5 0
join [3] 6 7
product [3] 0 8 3 0
set 9 0"""


def test_a_program_written_by_hand_runs_and_differentiates(device):
    rate = torch.tensor(2.0, device=device, requires_grad=True)
    (x,) = run(GROWTH, [rate], 1, 4, device)
    assert x.tolist() == [[1, 2, 4, 8]]
    assert torch.autograd.grad(x[0, -1], rate)[0] == 12


def test_a_program_with_arrays_written_by_hand_runs(device):
    matrix = torch.tensor([[1.0, 0, 0], [0, 2, 0], [1, 0, 3]], device=device)
    (x,) = run(ROLLING, [matrix.flatten()], 1, 3, device)
    assert x[0].T.tolist() == [[0, 1, 2], [2, 0, 5], [5, 4, 5]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("range [3]", "range [0]", r"a size is 0, outside \[1, 4194304\]"),
        ("range [3]", "range [3", r"expected a size but found '\[3'"),
        ("range [3]", "constants [3] 1 2", "expected a number but found 'start'"),
        ("range [3]", "range [4194304]\n" * 8, "more than 33554432 entries in all"),
        ("range [3]", "range [2]", "'get' has size 3, but its place has size 2"),
        ("param [9] 0 0", "param [9] 0 1", "a component is 1"),
        ("slice [2] 5 0", "slice [2] 5 2", "'slice' of size 2 does not fit"),
        ("join [3] 6 7", "join [3] 7 7", "'join' of size 3 does not fit"),
        ("join [3] 6 7", "add [3] 5 7", "'add' of size 3 does not fit"),
        ("join [3] 6 7", "gather [3] 5 7", "'gather' of size 3 does not fit"),
        ("join [3] 6 7", "scatter [3] 5 7", "'scatter' of size 3 does not fit"),
        ("join [3] 6 7", "gamma [3] 5 0", "'gamma' of size 3 does not fit"),
        ("join [3] 6 7", "normal [3] 65534", "a draw site is 65534"),
        ("8 3 0", "8 2 0", "'product' of size 3 does not fit"),
        ("8 3 0", "8 0 0", "a depth is 0"),
        ("8 3 0", "8 3 4", "a choice of turned factors is 4"),
        ("store 3 0 0", "store 3 0 0\nstore 1 0 0", "writes the same place twice"),
    ],
    ids=lambda value: value[:24],
)
def test_arrays_whose_sizes_disagree_are_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        run(ROLLING.replace(old, new), [torch.ones(9)], 1, 3, "cpu")


def test_tracing_merges_equal_work_hoists_invariants_and_drops_dead_states():
    def declare(family, a):
        x, unused = family.state(1.0), family.state(2.0)
        family.advance(x, (x * a.exp()).sin() + (x * a.exp()).sin())
        family.advance(unused, unused.cos())
        return {"x": x}

    instructions = native.parse_program(trace(declare, [Port("param", "a")]))[2]
    assert [(section, op) for section, op, *_ in instructions if op in ("exp", "sin", "cos")] == [
        ("setup", "exp"),
        ("step", "sin"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (GROWTH, "", "it ends where tensor0-program should be"),
        ("program 1", "program 3", "format version 3, but this release reads version 2"),
        ("mul 5 0", "frobnicate 5 0", "line 15: 'frobnicate' is not an opcode"),
        ("mul 5 0", "mul 5 7", r"an operand is 7, outside \[0, 5\]"),
        ("mul 5 0", "mul 3 0", "operand 3 is not a value of this section"),
        ("mul 5 0", "mul 5 é", r"expected an operand but found '\?\?'"),
        ("mul 5 0", "constant 2.0", "'constant' may not appear in section step"),
        ("mul 5 0", "load 0 0", "section step cannot use param 'rate'"),
        ("param 0 0", "param 1 0", "an input is 1"),
        ("param 0 0", "param 0 1", "a component is 1"),
        ("set 6 0", "set 6 1", "a state is 1"),
        ("set 6 0", "set 6 0\nset 6 0", "writes the same place twice"),
        ("set 6 0", "save 6 3", "a tape slot is 3"),
        ("states 1", "states 2", "start must set every state"),
        ("states 1", "states 99999999999999999999", "expected the number of states"),
        ("path x 0", "path x 2", "leaves an output unwritten"),
        ("path x 0", "tensor x 0", "'tensor' is not a port kind"),
        ("set 6 0", "neg 5\n" * 2**18, "more than 262144 instructions"),
    ],
    ids=lambda value: value[:24],
)
def test_a_malformed_program_is_refused(device, old, new, message):
    with pytest.raises(ValueError, match=message):
        run(GROWTH.replace(old, new), [torch.tensor(2.0, device=device)], 1, 4, device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda to: {"key": to([1.0, 2.0])}, r"key must be torch\.int64, got torch\.float32"),
        (lambda to: {"key": to([1, 2, 3])}, r"key has shape \(3,\), but it must be \(2,\)"),
        (lambda to: {"inputs": []}, "takes 1 inputs, got 0"),
        (lambda to: {"inputs": [to(2)]}, r"rate must be torch\.float32 or torch\.float64, got torch\.int64"),
        (lambda to: {"inputs": [to([[2.0]])]}, r"rate has shape \(1, 1\)"),
        (lambda to: {"inputs": [to([2.0] * 3)], "key": to([[1, 2]] * 2)}, "key has a batch of 2"),
        (lambda to: {"inputs": [to(2.0).expand(2**40)], "m": 2**40}, r"more than 2\^48 paths"),
        (lambda to: {"m": -1}, "m must be between"),
        (lambda to: {"first_path": 2**63 - 1}, "first_path must be between"),
        (lambda to: {"n": 0}, "n must be between"),
        (lambda to: {"at": []}, "at is empty"),
        (lambda to: {"at": [2, 1]}, "strictly increasing"),
        (lambda to: {"at": [4]}, r"within \[0, 3\]"),
        (lambda to: {"dtype": torch.float16}, r"got torch\.float16"),
        (lambda to: {"budget": 0}, "budget must be at least 1"),
    ],
)
def test_bad_arguments_to_the_raw_operator_are_refused(device, change, message):
    def to(values):
        return torch.tensor(values, device=device)

    arguments = {
        "key": to([1, 2]),
        "inputs": [to(2.0)],
        "m": 2,
        "first_path": 0,
        "n": 4,
        "at": None,
        "dtype": torch.float32,
        "budget": 99,
    }
    with pytest.raises(ValueError, match=message):
        torch.ops.tensor0.paths(GROWTH, **arguments | change(to))


def test_a_tensor_without_its_data_is_refused(device):
    rate = torch.ones(1000, device=device)
    rate.untyped_storage().resize_(4)
    with pytest.raises(ValueError, match="storage holds only 4 bytes"):
        run(GROWTH, [rate], 1, 4, device)


def test_tensors_on_two_devices_are_refused(cuda):
    with pytest.raises(ValueError, match="rate is on cpu, but key is on cuda:0"):
        run(GROWTH, [torch.tensor(2.0)], 1, 4, cuda)
    with pytest.raises(ValueError, match="rate is on cuda:0, but key is on cpu"):
        run(GROWTH, [torch.tensor(2.0, device=cuda)], 1, 4, "cpu")


@pytest.mark.parametrize("has_arrays", [False, True])
def test_a_mutated_program_runs_or_is_refused(has_arrays):
    generator, ran = random.Random(0), 0
    if has_arrays:
        recursion = ArrayRecursion(2, 9)
        text, inputs = adjoint(recursion.text(), (1, 2, 3, 5), (1,)), recursion.inputs(5, 6)
    else:
        text, inputs = adjoint(PROBE, (0, 1, 3, 4), (0,)), probe_inputs(5, 6, "cpu", torch.float64)
    inputs = [*inputs, torch.ones(5, 6, dtype=torch.float64)]
    words = text.partition("origin")[0].split()
    for _ in range(3000):
        mutant = list(words)
        mutant[generator.randrange(len(words))] = generator.choice([*generator.sample(words, 3), "-1", ""])
        with contextlib.suppress(ValueError):
            run(" ".join(mutant), inputs, 5, 6, "cpu")
            ran += 1
    assert 100 < ran < 2900
