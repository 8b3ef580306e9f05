"""A correlation matrix is checked and factored at each call, by few operators and with no read of a value."""

import math

import pytest
import torch

from catalogue.wide import correlations, wide_example
from torch_tensor0 import processes as p
from torch_tensor0.ops._watching import effects_of, watching

NO_CORRELATIONS = {
    "lopsided": [[1, 0.5], [0.50001, 1]],
    "long diagonal": [[1, 0.5], [0.5, 1.00001]],
    "short diagonal": [[0.99999, 0.5], [0.5, 1]],
    "indefinite": [[1, 1.00001], [1.00001, 1]],
    "zero": [[0, 0], [0, 0]],
    "infinite": [[1, math.inf], [math.inf, 1]],
    "NaN above": [[1, math.nan], [0.5, 1]],
    "NaN below": [[1, 0.5], [math.nan, 1]],
}


@pytest.mark.parametrize("matrix", NO_CORRELATIONS.values(), ids=NO_CORRELATIONS)
def test_a_bad_matrix_is_refused_or_spoils_its_own_member_of_a_batch(device, matrix):
    with pytest.raises(ValueError, match="rho must be a correlation matrix"):
        p.MultiGbm(0.0, 0.2, matrix, 3, 1.0)
    rho = torch.tensor([correlations(2)] * 2, device=device)
    process = p.MultiGbm(0.0, 0.2, rho, 3, 1.0)
    rho[1] = torch.tensor(matrix)
    rho.requires_grad_()
    paths = process.sample_par(4, key=1)
    for good, bad in (paths, *torch.autograd.grad(paths.sum(), rho)):
        assert good.isfinite().all()
        assert bad.isnan().all()


def test_the_matrix_and_the_other_arrays_of_a_model_are_each_checked(device):
    for name in ("corr", "alpha"):
        example = wide_example("WuZhangD-xn-tenor-euler", 4)
        process = example.build(3, alpha=[1.1] * 4, device=device)
        assert process.sample().isfinite().all()
        getattr(process, name).view(-1)[1] += 0.01
        assert process.sample().isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_matrix_of_low_rank_keeps_its_correlations_and_has_no_slope(device, dtype):
    angles = torch.arange(6, dtype=torch.float64, device=device)
    rho = (angles[:, None] - angles).cos().to(dtype)
    noise = torch.eye(6, dtype=dtype, device=device)[..., None]

    def root(rho):
        return p.MultiGbm(0.5, 1.0, rho, 2, 1.0).sample_par(6, noise=noise)[..., 1].log().T

    torch.testing.assert_close(root(rho) @ root(rho).T, rho, rtol=0, atol=1e-5)
    assert torch.func.grad(lambda x: root(x).sum())(rho.new_ones(6, 6)).isnan().all()
    assert torch.func.jvp(lambda x: root(x).sum(), (rho.new_ones(6, 6),), (rho,))[1].isnan()


def test_the_gradient_of_a_basket_takes_few_operators(device):
    rho = torch.tensor(correlations(30), device=device, requires_grad=True)
    process, names = p.MultiGbm(0.0, 0.2, rho, 3, 1.0), []

    def counted(operator, args, keywords):
        if not effects_of(operator).is_view:
            names.append(operator.overloadpacket.__name__)
        return operator(*args, **keywords)

    with watching(counted):
        process.sample_par(4, key=1).sum().backward()
    assert names.count("linalg_cholesky_ex") == 2
    assert "_local_scalar_dense" not in names
    assert len(names) < 55
