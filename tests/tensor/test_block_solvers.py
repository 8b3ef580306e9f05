"""The accuracy of factorisations on hard blocks of every size, whose spectra are known by construction."""

import math

import pytest
import torch
from support.tensors import assert_same, every_dtype, normal

from torch_tensor0 import tensor as t0

# Our own solver takes the first few on both devices and the next on a GPU. The last go to torch on both.
SHAPES = [(1, 1), (1, 7), (2, 2), (9, 3), (13, 13), (11, 16), (40, 65), (96, 96), (130, 100), (110, 150)]
SPECTRA = {
    "14 decades": lambda n: torch.logspace(0, -14, n, dtype=torch.float64),
    "degenerate": lambda n: 0.5 ** (torch.arange(n) // 5).double(),
    "flat": lambda n: torch.ones(n, dtype=torch.float64),
    "rank-deficient": lambda n: (torch.arange(n) <= n // 3).double(),
    "zero": lambda n: torch.zeros(n, dtype=torch.float64),
}


def isometry(rows, columns, dtype):
    return torch.linalg.qr(torch.randn(rows, columns, dtype=torch.promote_types(dtype, torch.float64)))[0]


def with_blocks(blocks, dtype, device):
    legs = [t0.space(t0.U1Irrep, {c: block.shape[side] for c, block in enumerate(blocks)}) for side in (0, 1)]
    return t0.from_blocks(t0.hom(*legs), dict(enumerate(blocks)), dtype, device=device)


def with_spectra(spectrum, dtype, device, shapes=SHAPES):
    blocks = [
        (isometry(m, min(m, n), dtype) * spectrum(min(m, n))) @ isometry(n, min(m, n), dtype).mH
        for m, n in shapes
    ]
    return with_blocks(blocks, dtype, device)


def widened(tensor):
    return tensor.astype(torch.promote_types(tensor.dtype, torch.float64))


def assert_within(found, expected, roundings, dtype):
    assert_same(found, expected, rtol=0, atol=roundings * torch.finfo(dtype).eps)


def assert_orthonormal(tensor):
    for _, block in widened(tensor).blocks():
        gram = block.mH @ block
        error = abs(gram - torch.eye(len(gram), device=gram.device)).max()
        assert error <= (16 + len(gram) / 3) * torch.finfo(tensor.dtype).eps


def assert_accurate_svd(a, spectrum):
    eps = torch.finfo(a.dtype).eps
    u, s, vh = t0.svd_compact(a)
    assert_orthonormal(u)
    assert_orthonormal(vh.adjoint())
    assert_within(widened(u) @ widened(s) @ widened(vh), widened(a), 100, a.dtype)
    for values in (s.diag(), t0.svd_vals(a)):
        for _, found in values.pairs():
            expected = spectrum(len(found))
            assert (found[1:] <= found[:-1]).all()
            # Rounding the block moves any value by eps times its norm. In float64 that is 3% of 1e-14.
            allowed = eps * (4 * expected.norm() + (8 + 2 * len(found)) * expected)
            assert (abs(found.cpu() - expected) <= allowed).all()


@every_dtype
@pytest.mark.parametrize("name", SPECTRA)
def test_an_svd_keeps_orthogonality_and_small_values(device, scalars, name):
    assert_accurate_svd(with_spectra(SPECTRA[name], scalars, device), SPECTRA[name])


@every_dtype
@pytest.mark.parametrize("name", SPECTRA)
def test_a_qr_is_orthogonal_and_triangular(device, scalars, name):
    a = with_spectra(SPECTRA[name], scalars, device)
    q, r = t0.qr_compact(a)
    assert_orthonormal(q)
    assert_within(widened(q) @ widened(r), widened(a), 20, scalars)
    for _, block in r.blocks():
        assert torch.equal(block, block.triu())
        assert torch.equal(block.diagonal(), block.diagonal().abs().to(scalars))


@every_dtype
@pytest.mark.parametrize("name", SPECTRA)
def test_eigh_keeps_orthogonality_and_small_values(device, scalars, name):
    spectra = [SPECTRA[name](n) * (-1) ** torch.arange(n) for n in (1, 2, 7, 16, 41, 96, 100, 131)]
    bases = [isometry(len(values), len(values), scalars) for values in spectra]
    blocks = [(basis * values) @ basis.mH for basis, values in zip(bases, spectra, strict=True)]
    unread = with_blocks([b.tril() + torch.full_like(b, math.nan).triu(1) for b in blocks], scalars, device)
    d, v = t0.eigh_full(unread)
    assert_orthonormal(v)
    whole = widened(with_blocks(blocks, scalars, device))
    assert_within(widened(v) @ widened(d) @ widened(v).adjoint(), whole, 50, scalars)
    for values in (d.diag(), t0.eigh_vals(unread)):
        for c, spectrum in enumerate(spectra):
            found, expected = values.block(c).cpu(), spectrum.sort().values
            allowed = torch.finfo(scalars).eps * (4 * expected.norm() + (8 + len(found)) * abs(expected))
            assert (abs(found - expected) <= allowed).all()


@pytest.mark.parametrize("side", [12, 100])
def test_blocks_with_empty_rows_and_columns_and_tiny_entries(device, side):
    corner = torch.nn.functional.pad(torch.randn(4, 5).double() / 5, (2, side - 7, side - 4, 0))
    graded = torch.randn(side, side).double() / side * torch.logspace(0, -320, side, dtype=torch.float64)
    a = with_blocks([corner, graded, graded.T, torch.ones(side, side).double() / side], torch.float64, device)
    (u, s, vh), (q, r) = t0.svd_compact(a), t0.qr_compact(a)
    for factor in (u, vh, q):
        assert_orthonormal(factor)
    assert_within(u @ s @ vh, a, 50, torch.float64)
    assert_within(q @ r, a, 50, torch.float64)


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_large_blocks_take_the_whole_range(device, scale):
    a = with_spectra(SPECTRA["degenerate"], torch.float64, device, [(100, 100), (120, 120), (3, 3)])
    for values in (t0.svd_vals, t0.eigh_vals):
        found, expected = values(a * scale).storage.data / scale, values(a).storage.data
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-13)
    q, r = t0.qr_compact(a * scale)
    assert_within(q @ (r / scale), a, 50, torch.float64)


@pytest.mark.parametrize("side", [3, 100])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_block_that_is_not_finite_spoils_only_its_own_factors(device, side, poison):
    bad = torch.eye(side).double()
    bad[-1, 0] = poison
    a = with_blocks([torch.eye(side).double(), bad], torch.float64, device)
    for factor in (*t0.qr_compact(a), *t0.eigh_full(a)):
        assert factor.block(0).isfinite().all()
        assert factor.block(1).diagonal().isnan().all()
    with pytest.raises(ValueError, match="NaN or infinity"):
        t0.svd_trunc(a, trunc=t0.truncrank(2))


def test_threads_that_take_whole_blocks_give_the_bits_of_one():
    a = with_spectra(SPECTRA["14 decades"], torch.float64, "cpu", [(140, 140), (130, 130), (120, 120)])
    found = []
    for threads in (1, 4):
        torch.set_num_threads(threads)
        found.append(t0.svd_compact(a)[0])
    assert t0.equal(*found)


def test_threads_batches_and_strides_change_nothing(device):
    a = with_spectra(SPECTRA["14 decades"], torch.complex128, device)
    torch.set_num_threads(1)
    expected = t0.svd_vals(a).storage.data
    torch.set_num_threads(3)
    batch = torch.stack([a.storage.data, 2 * a.storage.data.conj()], 1)
    with torch.inference_mode():
        found = torch.vmap(lambda x: t0.svd_compact(t0.TensorMap(a.space, x))[1].storage.data, 1)(batch)
    torch.testing.assert_close(found, torch.stack([expected, 2 * expected]), rtol=0, atol=1e-13)


@every_dtype
@pytest.mark.parametrize("name", SPECTRA)
def test_an_svd_that_fails_to_converge_is_found_as_on_a_gpu(scalars, name):
    a, calls = with_spectra(SPECTRA[name], scalars, "cpu", [(30, 20), (40, 40), (20, 30)]), []

    def fails(matrix, *_, **__):
        calls.append(tuple(matrix.shape))
        raise torch.linalg.LinAlgError("The algorithm failed to converge")

    torch.set_num_threads(1)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("linalg_svd", fails, "CPU")
        library.impl("linalg_svdvals", fails, "CPU")
        assert_accurate_svd(a, SPECTRA[name])
    assert calls == [(40, 40), (30, 20), (20, 30)] * 2


def test_a_gpu_reads_nothing_for_small_blocks_and_can_capture_them(cuda):
    small = with_spectra(SPECTRA["degenerate"], torch.float64, cuda, [(20, 20), (96, 96)])
    large = with_spectra(SPECTRA["flat"], torch.float64, cuda, [(100, 100), (120, 110)])

    def factors():
        return *t0.svd_compact(small), *t0.eigh_full(small), *t0.qr_compact(large)

    expected, graph = factors(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = factors()
    graph.replay()
    for pair in zip(found, expected, strict=True):
        assert_within(*pair, 50, torch.float64)


def test_tf32_does_not_reach_a_factorisation(cuda):
    a = with_spectra(SPECTRA["flat"], torch.float32, cuda, [(128, 128), (160, 128)])
    torch.set_float32_matmul_precision("high")
    try:
        u, _, _ = t0.svd_compact(a)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_orthonormal(u)


@pytest.mark.parametrize(
    ("packed", "shapes", "method", "message"),
    [
        (torch.ones(6), [2, 3], "lu", "method must be"),
        (torch.ones(6), [2, 3], "x" + "\u00e9" * 30, "method must be"),  # Its excerpt ends inside a letter.
        (torch.ones(6), [2, 3, 1], "svd", "two for each block"),
        (torch.ones(6), [2, 2], "svd", "the blocks have 4"),
        (torch.ones(6), [2**62, 2**62], "qr", "end within block 0"),
        (torch.ones(6), [-2, -3], "qr", "must be positive"),
        (torch.ones(6), [2, 3], "eigh", "equal for eigh"),
        (torch.ones(6).half(), [2, 3], "svd", "torch.float16"),
        (torch.ones(()), [1, 1], "svd", r"shape \(\)"),
        (torch.ones(1).expand(2**40, 1), [1, 1], "svd", "over the limit"),
    ],
    ids=lambda value: "",
)
def test_the_raw_operator_refuses_bad_input(packed, shapes, method, message):
    with pytest.raises(ValueError, match=message):
        torch.ops.tensor0._factorise(packed, shapes, method)


def test_the_operator_of_the_first_release_still_runs():
    matrix = torch.randn(2, 5, 3, dtype=torch.float64)
    u, values, vh = torch.ops.tensor0._svd(matrix, False)
    torch.testing.assert_close((u * values[:, None]) @ vh, matrix)
    torch.testing.assert_close(torch.ops.tensor0._svd(matrix, True), [torch.linalg.svdvals(matrix)])


def falling(n):
    """All that a small bond keeps lies in the first block, which its first sketch is too narrow for."""
    return 0.7 ** torch.arange(n).double() * (1 if n == 90 else 1e-4)


@every_dtype
@pytest.mark.parametrize(
    "rule",
    [
        t0.truncrank(30),
        t0.trunctol(rtol=3e-4),
        t0.truncerror(rtol=3e-4) & t0.truncrank(99),
        t0.truncspace(t0.space(t0.U1Irrep, {0: 9, 2: 1})),
    ],
    ids=["rank", "tol", "error", "space"],
)
def test_a_randomised_truncation_finds_what_the_full_one_keeps(device, scalars, rule):
    a = with_spectra(falling, scalars, device, [(120, 90), (100, 140), (110, 110), (2, 3)])
    _, expected, _, least = t0.svd_trunc(a, trunc=rule)
    u, s, vh, error = t0.svd_trunc(a, trunc=rule, alg="randomized")
    assert_within(s, expected, 200, scalars)
    assert_orthonormal(u)
    torch.testing.assert_close(error, (a - u @ s @ vh).norm())
    assert error.item() == pytest.approx(least.item(), rel=1e-2)


def test_a_randomised_truncation_of_a_flat_spectrum_meets_its_error_bound(device):
    leg = t0.space(t0.SU2Irrep, {0: 150, 2: 90})
    a = normal(t0.hom(leg, leg), device=device)
    u, s, vh, error = t0.svd_trunc(a, trunc=t0.truncerror(rtol=0.8), alg="randomized")
    torch.testing.assert_close(error, (a - u @ s @ vh).norm())
    assert 0.79 < error / a.norm() <= 0.8


def test_a_randomised_truncation_has_the_gradient_of_the_full_one(device):
    a = with_spectra(lambda n: 0.7 ** torch.arange(n).double(), torch.float64, device, [(60, 50)])
    weights = normal(a.space, device=device)

    def gradient(alg):
        def loss(x):
            left, right = t0.left_orth(x, trunc=t0.truncrank(4), alg=alg)
            return weights.inner(left @ right)

        return t0.grad(loss)(a)

    assert_same(gradient("randomized"), gradient("svd"), rtol=0, atol=1e-6)


def test_a_randomised_truncation_refuses_what_it_cannot_serve():
    a = normal(t0.hom(t0.Vect(5), t0.Vect(5)))
    with pytest.raises(ValueError, match="only the largest"):
        t0.svd_trunc(a, trunc=t0.truncrank(2, rev=False), alg="randomized")
    with pytest.raises(ValueError, match="alg must be"):
        t0.svd_trunc(a, alg="qr")
