"""A little of everything, with sizes and plans that depend on a number."""

import torch
from support.layouts import permutation_layout

from torch_tensor0 import processes, stride
from torch_tensor0 import tensor as t0


def mixed_work(number, device="cpu", backward=True):
    n, options = 5 + number % 23, {"device": device, "dtype": torch.float64}
    sigma = torch.tensor(0.2 + number % 7 / 100, requires_grad=True, **options)
    s = processes.Heston(2.0, 0.04, sigma, -0.7, 0.0, n).sample_par(300, key=number).s
    leg = t0.space(t0.SU2Irrep, {0: 1 + number % 3, 1: 2, 2 + number % 2: 1})
    a = t0.random_normal(number, t0.hom([leg, leg], [leg, leg]), **options).permute(((0, 2), (1, 3)))
    return [
        s.detach(),
        *(torch.autograd.grad(s.sum(), sigma) if backward else ()),
        processes.Fbm(0.3 + number % 5 / 10, n, **options).sample_par(9, key=number),
        stride.copy(s.detach().flatten(), permutation_layout((30, 10, n), (2, 0, 1))),
        (a.adjoint() @ a).storage.data,
    ]


class Work(torch.utils.data.Dataset):
    def __init__(self):
        self.unseeded, self.seeded = processes.Gbm(0.0, 0.2, 5), processes.Gbm(0.0, 0.2, 5, seed=3)

    def __len__(self):
        return 4

    def __getitem__(self, number):
        # Torch refuses a backward pass in the fork of a process whose autograd has started its GPU threads.
        work = mixed_work(number, backward=not torch.cuda.is_available())
        return self.unseeded.sample(), self.seeded.sample(key=number), *work
