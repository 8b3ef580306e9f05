import json

from support.checks import run_python

from robustness.limits import CASES


def test_each_limit_is_refused_within_a_cap_on_memory_and_time():
    errors = json.loads(run_python("from robustness.limits import main; main()"))
    assert {name: errors[name] for name, (_, words) in CASES.items() if words not in errors[name]} == {}
