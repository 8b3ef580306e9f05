"""Derivatives against differences and closed forms, and under torch.func and torch.compile."""

import pytest
import torch
from paths.test_gradients import assert_gradient
from support.checks import as_real, assert_same_bits, parts, run_python
from support.closed_forms import tensors
from support.rough_forms import rl_variance, rough_heston_transform
from torch.autograd import gradcheck, gradgradcheck

from catalogue.table import example_of
from torch_tensor0 import processes as p


def as_function(example, device, n=5, m=3, **options):
    """Of one vector, so that every parameter is differentiated by the same few programs."""
    names = list(example.values)

    def paths(x):
        process = example.build(n, **dict(zip(names, x.unbind(), strict=True)), **options)
        return torch.cat(
            [as_real(part).flatten() for part in parts(process.sample_par(m, key=2, first_path=1))]
        )

    return paths, tensors([example.values[name] for name in names], device=device, requires_grad=True)[0]


@pytest.mark.parametrize("model", [p.Fgn, p.Fou, p.RoughBergomi, p.RlFBm, p.Fbs])
def test_second_derivatives(device, model):
    paths, x = as_function(example_of(model), device, n=4, m=2)
    assert gradcheck(paths, x, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(paths, x, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("model", [p.Fbm, p.RoughBergomi, p.Lfsm, p.Fbs])
def test_a_small_budget_keeps_the_gradient(device, model):
    def gradient(budget):
        paths, x = as_function(example_of(model), device, n=20, m=101, batch_budget=budget)
        return torch.autograd.grad(paths(x).sin().sum(), x)

    torch.testing.assert_close(gradient(60_000), gradient(2**30))


@pytest.mark.parametrize("hurst", [0.1, 0.5, 0.8])
def test_the_gradient_in_hurst_is_that_of_the_variance(device, dtype, hurst):
    def estimate(key, **values):
        return p.Fbm(n=33, **values, dtype=dtype).sample_par(2**11, key=key, at=[8, -1]).square().mean()

    assert_gradient(
        estimate, lambda h, t: (t ** (2 * h) + (t / 4) ** (2 * h)) / 2, {"hurst": hurst, "t": 3.0}, device
    )


@pytest.mark.parametrize("scheme", ["lift", "convolution"])
def test_riemann_liouville_gradients(device, scheme):
    def estimate(key, **values):
        return (
            p.RlFBm(n=33, **values, scheme=scheme, dtype="f32")
            .sample_par(2**11, key=key, at=-1)
            .square()
            .mean()
        )

    assert_gradient(estimate, rl_variance, {"hurst": 0.15, "t": 3.0}, device)


def test_rough_bergomi_gradients(device):
    def estimate(key, **values):
        return (
            p.RoughBergomi(r=0, rho=-0.5, n=33, **values, dtype="f32")
            .sample_par(2**12, key=key, at=-1)
            .v.sqrt()
            .mean()
        )

    values = {"hurst": 0.1, "nu": 1.2, "v0": 0.2, "t": 2.0}
    assert_gradient(
        estimate, lambda h, nu, v0, t: v0 * torch.exp(-nu * nu * t ** (2 * h) / 8), values, device
    )


def test_rough_heston_gradients_are_those_of_the_characteristic_function(device, dtype):
    def estimate(key, **values):
        s = p.RlHeston(s0=1, mu=0, n=65, **values, dtype=dtype).sample_par(2**12, key=key, at=-1).s
        return (torch.cos(4 * s.log()) + torch.sin(4 * s.log())).mean()

    def closed_form(*values):
        transform = rough_heston_transform(torch.tensor(4j, dtype=torch.complex128), *values, steps=200)
        return transform.real + transform.imag

    values = {"hurst": 0.2, "v0": 0.06, "kappa": 1.5, "theta": 0.09, "sigma": 0.3, "rho": -0.7, "t": 1.0}
    assert_gradient(estimate, closed_form, values, device, bias=0.02)  # The grid's error is about 1 / n.


EDGES = [
    (p.RoughHeston, {"nu": 0.0}),
    (p.RoughHeston, {"hurst": 0.5, "rho": -1.0}),
    (p.RoughHeston, {"v0": 0.0, "theta": 0.0}),
    (p.RoughHeston, {"nu": 2.0, "v0": 0.1, "theta": 0.01}),
    (p.RoughBergomi, {"hurst": 0.5, "rho": 1.0, "v0": 0.0}),
    (p.Fcir, {"x0": 0.0, "sigma": 3.0}),
    (p.Cfgns, {"rho": 1.0}),
    (p.Lfsm, {"alpha": 2.0, "beta": 1.0}),
    (p.FJacobi, {"x0": 0.0, "sigma": 5.0}),
]


@pytest.mark.parametrize(("model", "edge"), EDGES, ids=str)
def test_gradients_at_the_edges_of_the_domain_are_finite_but_for_that_of_rho(device, model, edge):
    example = example_of(model)
    paths, x = as_function(example._replace(values=example.values | edge), device, n=19, m=500, dtype="f32")
    is_finite = torch.autograd.grad(paths(x).mean(), x)[0].isfinite().tolist()
    unknown = [name for name, is_known in zip(example.values, is_finite, strict=True) if not is_known]
    # No path shows how the mean moves as rho leaves an end, unless there is no noise to correlate.
    assert unknown == (["rho"] if "rho" in edge and edge.get("v0") != 0 else [])


def test_derivatives_that_would_be_biased_are_refused_by_name(device):
    (x,) = tensors(0.2, device=device)
    with pytest.raises(NotImplementedError, match="respect to lambda_: it sets the mean of a Poisson"):
        torch.func.grad(lambda rate: example_of(p.FBatesSvj).build(lambda_=rate).sample(key=1).s.sum())(x)
    with pytest.raises(NotImplementedError, match=r"respect to nu: .* scheme='euler'"):
        torch.func.hessian(lambda nu: example_of(p.RoughHeston).build(nu=nu).sample(key=1).s.sum())(x)


LOSSES = {
    "Fgn": lambda x: p.Fgn(x[0], 9, x[1]).sample_par(5, key=1).sin().sum(),
    "Fou": lambda x: p.Fou(x[0], 1.0, 0.0, x[1], 9).sample_par(5, key=1).sin().sum(),
    "RoughBergomi": lambda x: p.RoughBergomi(x[0], x[1], 0.0, -0.7, 9, 0.2).sample_par(5, key=1).s.sum(),
    "RlFBm": lambda x: p.RlFBm(x[0], 9, x[1], 4).sample_par(5, key=1).sin().sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_vmap_of_gradients(device, name):
    (rows,) = tensors([[0.1, 1.0], [0.3, 2.0]], device=device)
    gradient = torch.func.grad(LOSSES[name])
    torch.testing.assert_close(torch.vmap(gradient)(rows), torch.stack([gradient(row) for row in rows]))


@pytest.mark.parametrize(
    ("name", "backend"),
    [("Fgn", "inductor"), ("RoughBergomi", "inductor"), ("Fou", "aot_eager"), ("RlFBm", "aot_eager")],
)
def test_a_process_built_inside_a_compiled_loss_follows_new_values(device, name, backend, fresh_compiler):
    compiled = torch.compile(LOSSES[name], fullgraph=True, backend=backend)
    for stance, hurst in (("default", 0.1), ("fail_on_recompile", 0.3)):
        (x,) = tensors([hurst, 1.5], device=device, requires_grad=True)
        with torch.compiler.set_stance(stance):
            value = compiled(x)
        torch.testing.assert_close(
            (*torch.autograd.grad(value, x), value), torch.func.grad_and_value(LOSSES[name])(x)
        )


def test_an_exported_program_runs_in_a_fresh_process(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rough, self.noise = example_of(p.RoughBergomi).build(seed=7), p.Fgn(0.3, 5, seed=8)

        def forward(self, strike):
            return (self.rough.sample_par(100).s - strike).relu().mean() + self.noise.sample().sum()

    file, strike = tmp_path / "model.pt2", torch.tensor(1.4)
    torch.export.save(torch.export.export(Model(), (strike,)), file)
    printed = run_python(
        "import torch, torch_tensor0; "
        f"print(torch.export.load({str(file)!r}).module()(torch.tensor(1.4)).item())"
    )
    assert float(printed) == pytest.approx(Model()(strike).item())


def test_a_replayed_cuda_graph_draws_afresh_and_follows_the_exponent(cuda):
    def build():
        return p.Fbm(0.3, 20_000, seed=1, device=cuda), example_of(p.RoughBergomi).build(seed=2, device=cuda)

    def work(processes):
        return processes[0].sample_par(3), processes[1].sample_par(3).s

    side, graph, processes, twins = torch.cuda.Stream(), torch.cuda.CUDAGraph(), build(), build()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work(build())
        with torch.cuda.graph(graph, stream=side):
            results = work(processes)
        for hurst in (0.3, 0.3, 0.2):
            for process in (*processes, *twins):
                process.hurst.fill_(hurst)
            graph.replay()
            assert_same_bits(results, work(twins))
