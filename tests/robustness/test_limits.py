import json
import math

import pytest
from support.checks import run_python

from robustness.limits import CASES
from torch_tensor0 import processes
from torch_tensor0.ops._library import native


def test_each_limit_is_refused_within_a_cap_on_memory_and_time():
    errors = json.loads(run_python("from robustness.limits import main; main()"))
    assert {name: errors[name] for name, (_, words) in CASES.items() if words not in errors[name]} == {}


def test_equal_operations_count_once_towards_the_length_of_a_model(monkeypatch):
    def declare(family, t):
        x = family.state(1.0)
        terms = [x.sin().cos().atan() for _ in range(40)]
        family.advance(x, sum(terms) / 40)
        return x

    monkeypatch.setattr(native, "MAX_INSTRUCTIONS", 100)
    last = processes.Recursion(declare, 2).sample()[-1]
    assert last.item() == pytest.approx(math.atan(math.cos(math.sin(1.0))))
