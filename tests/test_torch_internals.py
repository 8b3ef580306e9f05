"""What we need from torch's private names, and what happens without them. A failure here points at ops/."""

import ast
import os
import re
import subprocess
import sys

import torch
from support.checks import ROOT
from torch.utils.checkpoint import checkpoint

from torch_tensor0.ops._modes import has_derivative, is_readable, outside_transforms, transforms_active
from torch_tensor0.ops._randomness import in_backward, in_checkpoint


def observed(probe, run):
    seen = []

    def function(x):
        seen.append(probe(x))
        return x.sin().sin().sum()

    run(function, torch.ones(2, requires_grad=True))
    return seen


def test_transforms_are_noticed_and_hide_values():
    def probe(x):
        return transforms_active(), is_readable(x)

    assert observed(probe, lambda f, x: f(x)) == [(False, True)]
    assert observed(probe, lambda f, x: torch.func.grad(f)(x)) == [(True, False)]
    assert observed(probe, lambda f, x: torch.vmap(f)(x)) == [(True, False)]


def test_checkpointing_and_its_replay_are_noticed():
    def probe(x):
        return "replay" if in_backward() else in_checkpoint()

    assert observed(probe, lambda f, x: f(x).backward()) == [False]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert observed(probe, lambda f, x: f(x)) == [False]
    assert observed(probe, lambda f, x: checkpoint(f, x, use_reentrant=False).backward()) == [True, "replay"]
    assert observed(probe, lambda f, x: checkpoint(f, x, use_reentrant=True).backward()) == [True, "replay"]


def test_a_derivative_is_seen_on_its_own_tensor_and_transforms_can_be_left():
    def probe(x):
        with outside_transforms():
            is_inside = transforms_active()
        return has_derivative(x), has_derivative(x.detach()), is_inside

    assert observed(probe, lambda f, x: torch.func.grad(f)(x)) == [(True, False, False)]
    assert observed(probe, lambda f, x: torch.func.jvp(f, (x.detach(),), (x.detach(),))) == [
        (True, False, False)
    ]


def run_alone(script):
    """Runs ``script`` in an interpreter of its own, and gives what it logged."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


EAGER_USE = """
import copy, io, pickle, sys
import torch
import torch_tensor0
from torch.autograd import forward_ad
from torch_tensor0 import processes as p, tensor

def price(paths):
    return (paths[:, -1] - 1).relu()

def without_dynamo(what):
    assert not {"torch._dynamo", "torch.distributed.tensor"} & set(sys.modules), what

without_dynamo("import")
assert not any("tensor0" in type(finder).__module__ for finder in sys.meta_path)
sigma = torch.tensor(0.2, requires_grad=True)
heston = p.Heston(kappa=2.0, theta=0.04, sigma=0.3, rho=-0.7, mu=0.0, n=9, seed=1)
heston.sample(), heston.sample_par(4), heston.sample_par(4, at=[-1], key=1)
p.Gbm(0.0, sigma, 9).sample_par(4).sum().backward()
with forward_ad.dual_level():
    p.Gbm(0.0, forward_ad.make_dual(torch.tensor(0.2), torch.tensor(1.0)), 9).sample_par(4)
without_dynamo("paths and their derivatives")

chunked = p.Gbm(0.0, sigma, 9, batch_budget=4096)
chunked.expectation(price, 1024).mean.backward()
chunked.greeks(price, 1024, [sigma])
p.Gbm(0.0, sigma, 9, sampler="sobol").expectation(price, 64).mean.backward()
without_dynamo("estimates")

p.CompoundPoisson(torch.distributions.Beta(2.0, 3.0), 3.0, t_max=1.0).sample_par(4)
p.CompoundPoisson(lambda shape: torch.randn(shape), 3.0, t_max=1.0).sample_par(4)
p.Fbm(sigma, 9).sample_par(4).sum().backward()
without_dynamo("laws and fractional noise")

file = io.BytesIO()
torch.save(heston.state_dict(), file), file.seek(0)
copy.deepcopy(pickle.loads(pickle.dumps(heston))).load_state_dict(torch.load(file))
without_dynamo("saving")

leg = tensor.space(tensor.U1Irrep, {0: 2, 1: 1})
a = tensor.random_normal(1, tensor.hom((leg,), (leg,)))
function = lambda a, scale: scale * (a @ a)
expected = function(a, torch.tensor(2.0))
without_dynamo("maps")

def first_to_compile(paths):
    return torch.compile(price, fullgraph=True, backend="eager")(paths)

means = [chunked.expectation(f, 1024, key=1).mean for f in (price, first_to_compile)]
assert torch.equal(*[torch.autograd.grad(mean, sigma)[0] for mean in means])
found = torch.compile(function, fullgraph=True, backend="eager")(a, torch.tensor(2.0))
assert tensor.equal(found, expected)
compiled = torch.compile(lambda key: heston.sample_par(4, key=key).s, fullgraph=True, backend="eager")
assert compiled(torch.tensor([1, 0])).equal(heston.sample_par(4, key=1).s)
"""


def test_eager_use_never_imports_dynamo_and_it_works_when_it_comes_later():
    run_alone(EAGER_USE)


WITHOUT_NAMES = """
import pkgutil, torch

def lose(*paths):
    for path in paths:
        owner, _, name = path.rpartition(".")
        delattr(pkgutil.resolve_name(owner), name)

def refused(function, feature, name):
    try:
        function()
    except ImportError as error:
        assert all(word in str(error) for word in (feature, name, torch.__version__, "Upgrade")), error
    else:
        raise AssertionError(f"{feature} ran without {name}.")
"""

LOST_FEATURES = """
import torch._dynamo
usual = torch._dynamo.variables.BuiltinVariable.call_function
lose(
    "torch._C._after_autograd_keyset",
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "torch._C._dynamo.eval_frame.set_eval_frame",
    "torch._C._functorch._add_batch_dim",
    "torch._dynamo.variables.UserDefinedObjectVariable",
    "torch._functorch.utils.enable_single_level_autograd_function",
    "torch.autograd.function._SingleLevelFunction",
    "torch.fx.experimental.proxy_tensor.get_proxy_mode",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch.utils._python_dispatch._disable_current_modes",
    "torch.utils._pytree.register_pytree_node",
)
from torch_tensor0 import processes as p, tensor

assert p.Gbm(0.0, 0.2, 9).sample().shape == (9,)
assert p.Gbm(0.0, 0.2, 9, seed=1).sample_par(4, at=[-1]).shape == (4, 1)
assert p.Fbm(0.3, 9).sample_par(4).shape == (4, 9)
sigma = torch.tensor(0.2, requires_grad=True)
refused(lambda: p.Gbm(0.0, sigma, 9).sample(), "derivatives", "_SingleLevelFunction")
refused(lambda: p.Gbm(0.0, 0.2, 9, sampler="sobol").sample_par(32), "Sobol", "_disable_current_modes")
law = torch.distributions.Beta(2.0, 3.0)
refused(lambda: p.CompoundPoisson(law, 50.0, t_max=1.0).sample(), "laws", "TorchDispatchMode")
assert tensor.dim(tensor.space(tensor.U1Irrep, {0: 2})) == 2
assert torch._dynamo.variables.BuiltinVariable.call_function is usual
"""


def test_a_lost_name_costs_only_its_own_feature():
    logged = run_alone(WITHOUT_NAMES + LOST_FEATURES)
    assert "needs torch._dynamo.variables.UserDefinedObjectVariable for torch.compile of maps" in logged


LOST_SHORT_ROUTES = """
import torch._dynamo
lose("torch._C._any_requires_grad", "torch._C._current_graph_task_id")
from torch_tensor0 import processes as p

sigma = torch.tensor(0.2, requires_grad=True)
paths = p.Gbm(0.0, sigma, 9).sample_par(4, key=1)
paths.sum().backward()
assert sigma.grad != 0 and p.Gbm(0.0, sigma.detach(), 9).sample_par(4, key=1).equal(paths)
refused(p.Gbm(0.0, 0.2, 9, seed=1).sample, "a process with a seed", "_current_graph_task_id")

gbm = p.Gbm(0.0, 0.2, 9)
torch.compile(lambda key: gbm.sample(key=key), fullgraph=True, backend="eager")(torch.tensor([1, 0]))
assert torch._dynamo.variables.BuiltinVariable.call_function.__module__.startswith("torch._dynamo")
"""


def test_small_calls_survive_their_short_routes_and_a_compiled_process_patches_no_operator():
    logged = run_alone(WITHOUT_NAMES + LOST_SHORT_ROUTES)
    assert logged.count("needs torch._C._any_requires_grad for the speed of small calls") == 1


def test_each_private_name_of_torch_is_declared_in_the_file_that_uses_it():
    for file in (ROOT / "torch_tensor0" / "ops").glob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        declared = " ".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                imported = [f"{node.module}.{alias.name}" for alias in node.names]
                assert not [name for name in imported if re.match(r"torch\b.*\._", name)], file.name
            elif isinstance(node, ast.Attribute) and re.fullmatch(
                r"torch[\w.]*\._[a-zA-Z][\w.]*", ast.unparse(node)
            ):
                assert ast.unparse(node) in declared, file.name
