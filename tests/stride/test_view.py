import math
from random import Random

import numpy as np
import pytest
import torch

from torch_tensor0.stride import StridedView


def random_index(random, shape):
    def entry(size):
        if size and random.random() < 0.2:
            return random.randrange(-size, size)
        return slice(
            *(random.choice([None, None, random.randint(-6, 6)]) for _ in range(2)),
            random.choice([None, 1, 2, -1, -3]),
        )

    entries = [entry(size) for size in shape]
    start = random.randint(0, len(entries))
    entries[start : start + random.randint(0, 2)] = random.choice([[...], [None, ...]])
    return tuple(entries)


def random_shape(random, count):
    shape = [1] * random.randint(1, 4)
    for prime in (2, 3, 5):
        while count and count % prime == 0:
            shape[random.randrange(len(shape))] *= prime
            count //= prime
    return [*shape[1:], shape[0] * count]


def test_views_follow_numpy_and_share_their_data(device):
    for seed in range(500):
        random = Random(seed)
        shape = [random.choice([1, 2, 3, 4, 6]) for _ in range(random.randint(0, 4))]
        expected = np.arange(float(math.prod(shape))).reshape(shape)
        memory, view = expected, StridedView.from_dense(tensor := torch.tensor(expected, device=device))
        for _ in range(3):
            order, index = (
                random.sample(range(expected.ndim), expected.ndim),
                random_index(random, expected.shape),
            )
            if random.random() < 0.5:
                view, expected = view[index], expected[index]
            else:
                view, expected = view.permute(order), expected.transpose(order)
            sizes = random_shape(random, expected.size)
            if expected.size == 0 or np.shares_memory(expected.reshape(sizes), memory):
                view, expected = view.reshape(*sizes), expected.reshape(sizes)
            else:
                with pytest.raises(ValueError, match="Materialize it first"):
                    view.reshape(sizes)
        assert view.data.data_ptr() == tensor.data_ptr()
        np.testing.assert_array_equal(view.materialize().cpu().numpy(), expected, strict=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1:, ::2, 1:],
        lambda x: x[:, 0].T,
        lambda x: x[:, :1].expand(3, 4, 5),
    ],
)
@pytest.mark.parametrize("batch_axes", [0, 1])
def test_from_dense_takes_any_strides_and_keeps_the_gradient(device, make, batch_axes):
    dense = make(torch.randn(3, 4, 5, device=device)).requires_grad_()
    view = StridedView.from_dense(dense, dense.shape[batch_axes:])
    assert view.batch_shape == dense.shape[:batch_axes]
    assert view.data.data_ptr() == dense.data_ptr() or 0 in dense.stride() or batch_axes
    weights = torch.randn_like(dense)
    assert torch.equal(view.materialize(), dense)
    assert torch.equal(torch.autograd.grad(view.materialize(), dense, weights)[0], weights)


def test_computing_on_views(device):
    x, y = (
        torch.randn(2, 3, 4, dtype=torch.complex128, device=device),
        torch.randn(2, 4, 3, dtype=torch.complex128, device=device),
    )
    left, right = (
        StridedView.from_dense(x, (3, 4))[:, ::2],
        StridedView.from_dense(y, (4, 3)).permute(1, 0)[:, :1:-1],
    )
    a, b = x[..., ::2], y.mT[..., [3, 2]]
    close = torch.testing.assert_close
    close(left.materialize(dtype="complex64"), a.to(torch.complex64))
    close(left.scale(2j).materialize(), 2j * a)
    close(left.add(right, alpha=2, beta=-1).materialize(), 2 * a - b)
    close(left.add(right).data.view(2, 3, 4)[..., 1::2], x[..., 1::2])
    close((left.dotu(right), left.dotc(right)), ((a * b).sum((1, 2)), (a.conj() * b).sum((1, 2))))
    close(
        (right.reduce_sum(), right.reduce_sum(-1), right.reduce_sum([0]), right.reduce_sum(())),
        (b.sum((1, 2)), b.sum(2), b.sum(1), b),
    )


def test_views_that_repeat_elements(device):
    data = torch.arange(5.0, device=device)
    windows, rows = StridedView(data, np.array([3, 3]), [1, 1], 0), StridedView(data, (3, 3), (0, -2), 4)
    assert torch.equal(windows.materialize(), data.unfold(0, 3, 1))
    assert windows.dotu(windows) == data.unfold(0, 3, 1).square().sum()
    assert windows.dotu(rows) == (data.unfold(0, 3, 1) * data[[4, 2, 0]]).sum()
    assert windows.reduce_sum(0, dtype=torch.float64).tolist() == [3, 6, 9]


def test_a_view_is_a_pytree(device):
    x = torch.randn(3, 6, device=device)
    out = torch.vmap(lambda view: view.permute(1, 0).scale(2))(StridedView(x, (2, 3), (3, 1), 0))
    assert torch.equal(out.materialize(), 2 * x.view(3, 2, 3).mT)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (
            lambda v: StridedView(v.data, (7,), (1,), 0),
            ValueError,
            "reaches from index 0 to 6, but data has 6",
        ),
        (lambda v: StridedView(v.data, (2,), (-1,), 0), ValueError, "reaches from index -1"),
        (lambda v: StridedView(v.data, (2, 3), (1,), 0), ValueError, "one each of the strides"),
        (lambda v: StridedView([1.0], (), (), 0), TypeError, "data must be a tensor"),
        (lambda v: StridedView.from_dense(v.data, (3,)), ValueError, "does not end with sizes"),
        (lambda v: v.permute(0, 0), ValueError, "each at most once"),
        (lambda v: v.permute(0), ValueError, "not an order of all 2 axes"),
        (lambda v: v[2], IndexError, "out of range for axis 0"),
        (lambda v: v[0, 0, 0], IndexError, "does not index"),
        (lambda v: v.reshape(4, -1), ValueError, "cannot take sizes"),
        (lambda v: v.add(v.permute(1, 0)), ValueError, r"sizes \(2, 3\) and \(3, 2\)"),
        (lambda v: v.dotu(v.data), TypeError, "must be a StridedView"),
        (lambda v: v.reduce_sum(2), ValueError, "rank 2"),
    ],
)
def test_bad_views_say_what_is_wrong(use, error, message):
    with pytest.raises(error, match=message):
        use(StridedView.from_dense(torch.ones(2, 3)))
