"""Loops and tables, on both executors and in both modes of differentiation."""

import contextlib
import math
import random

import pytest
import torch
from support.checks import assert_paths_agree
from support.programs import LOOPS, elementwise, loop_inputs, loops_in_torch, run
from torch.autograd import gradcheck, gradgradcheck

from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.tracing._family import trace
from torch_tensor0.engine.tracing._functions import log_gamma, look_up, search


@pytest.mark.parametrize("m", [5, 301])
def test_loops_match_plain_pytorch(device, dtype, m):
    a, rate, table = loop_inputs(7, device, dtype)
    expected = loops_in_torch(a.cpu(), rate.item(), table.double().cpu(), m)
    assert_paths_agree(run(LOOPS, [a, rate, table], m, 7, device, dtype)[0], expected, dtype)


def test_derivatives_of_loops_and_tables(device):
    a, rate, table = loop_inputs(4, device, torch.float64)
    inputs = a.requires_grad_(), table.requires_grad_()

    def paths(a, table):
        return run(LOOPS, [a, rate, table], 40, 4, device)[0]

    assert gradcheck(paths, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(paths, inputs, fast_mode=True)


def test_a_table_that_a_loop_reads_refuses_its_gradient(device):
    def declare(family, table):
        return {
            "x": family.running_sum(
                family.sums(family.steps, lambda: [look_up(table, 2 * family.uniform())])[0]
            )
        }

    table = torch.tensor([[1.0] * 3, [3.0] * 3], dtype=torch.float64, device=device, requires_grad=True)
    (x,) = run(trace(declare, [Port("curve", "table", 2)]), [table], 99, 4, device)
    assert set(x.diff().flatten().tolist()) == {3, 5, 7, 9}
    with pytest.raises(NotImplementedError, match="respect to table: it is a table that a loop reads"):
        x.sum().backward()


def test_a_lookup_stays_inside_its_table(device, dtype):
    text = trace(
        lambda family, table, row: {"x": family.holding(look_up(table, row))},
        [Port("curve", "table", 3), Port("stream", "row")],
    )
    rows = torch.tensor(
        [-1e30, -1, 0.5, 1, 2.9, 3, 1e30, math.inf, -math.inf, math.nan], dtype=dtype, device=device
    )
    (x,) = run(text, [torch.tensor([[10], [11], [12]]).to(rows), rows[:, None]], len(rows), 2, device, dtype)
    assert x[:, 1].tolist() == [10, 10, 10, 11, 12, 12, 12, 12, 10, 10]


@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_search_counts_the_rows_that_are_not_above(count):
    text = trace(
        lambda family, table, x: {"x": family.holding(search(table, x, 0, count))},
        [Port("curve", "table", count), Port("stream", "x")],
    )
    table, x = torch.arange(count).double(), torch.arange(-1, count + 1, 0.5).double()
    assert torch.equal(
        run(text, [table[:, None], x[:, None]], len(x), 2, "cpu")[0][:, 1].long(),
        torch.searchsorted(table, x, right=True),
    )


def test_log_gamma():
    x = torch.logspace(-3, 2, 99, dtype=torch.float64)
    torch.testing.assert_close(elementwise(log_gamma, x), x.lgamma(), rtol=1e-13, atol=1e-13)


def test_a_loop_that_would_not_end_gives_nan(device):
    def declare(family, count):
        endless = family.loop([count == 1, 0.0], lambda going, x: [going, x + 1])[0]
        return {"x": family.holding(endless + family.sums(count, lambda: [count])[0])}

    counts = torch.tensor([[3], [1], [1e30], [math.nan], [-2]], dtype=torch.float64, device=device)
    (x,) = run(trace(declare, [Port("stream", "count")]), [counts], 5, 2, device)
    assert x[:, 1].nan_to_num(-1).tolist() == [9, -1, -1, -1, 0]


# x doubles three times in each step.
DOUBLING = (
    "tensor0-program 1; output path x 0; states 1; setup; constant 1; constant 3; start; set 0 0;"
    "observe; get 0; store 3 0 0; step; get 0; carry 1; carry 5; loop; sub 6 0; add 7 7; next 9; next 10; "
    "set 7 0"
)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("next 10; set 7 0", "", "lacks its 'loop' or a 'next'"),
        ("set 7 0", "set 10 0", "operand 10 is not a value"),
        ("add 7 7", "get 0", "'get' is out of place"),
        ("add 7 7", "set 7 0", "'set' is out of place"),
        ("next 10", "neg 7", "'neg' is out of place"),
        ("set 7 0", "next 7", "'next' is out of place"),
        ("set 7 0", "loop", "'loop' is out of place"),
        ("carry 5", "carry 6", "a carry starts from another carry"),
        ("sub 6 0", "carry 0; loop; carry 0; loop", "at most 2 deep"),
    ],
)
def test_a_malformed_loop_is_refused(old, new, message):
    assert run(DOUBLING, [], 1, 3, "cpu")[0].tolist() == [[1, 8, 64]]
    with pytest.raises(ValueError, match=message):
        run(DOUBLING.replace(old, new), [], 1, 3, "cpu")


def test_a_program_with_mutated_loops_is_refused_or_assembles():
    generator, words, ran = random.Random(0), LOOPS.split(), 0
    inputs = loop_inputs(2, "cpu", torch.float64)
    for _ in range(1500):
        mutant = list(words)
        mutant[generator.randrange(len(words) // 2, len(words))] = generator.choice(words)
        with contextlib.suppress(ValueError):
            run(" ".join(mutant), inputs, 3, 2, "cpu", at=[0])  # No step is taken, as a loop may now be long.
            ran += 1
    assert 20 < ran < 1400
