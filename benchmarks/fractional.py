"""Fractional Gaussian noise and rough Bergomi."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.harness import Work, beside, duration, optional, race, table
from torch_tensor0.processes import Fgn, RoughBergomi

stochastic_rs = optional("stochastic_rs")
HURST = 0.3
# hurst, nu, rho and v0, on a quarter of a year.
BERGOMI, STEPS, HORIZON = [0.07, 1.9, -0.9, 0.235], 312, 0.25


def torch_fgn(n: int, m: int, dtype: torch.dtype, device: str) -> Callable[[], torch.Tensor]:
    """The eigenvalues are made beforehand, and each transform gives two paths."""
    k = torch.arange(n + 1, dtype=torch.float64, device=device)
    covariance = ((k + 1) ** (2 * HURST) - 2 * k ** (2 * HURST) + (k - 1).abs() ** (2 * HURST)) / 2
    amplitudes = (torch.fft.hfft(covariance, norm="forward").sqrt() / n**HURST).to(dtype).unsqueeze(-1)

    def draw() -> torch.Tensor:
        noise = torch.randn(m // 2, 2 * n, 2, dtype=dtype, device=device).mul_(amplitudes)
        pairs = torch.view_as_real(torch.fft.fft(torch.view_as_complex(noise)))
        return pairs[:, :n].transpose(1, 2).reshape(m, n)

    return draw


def fgn_row(n: int, values: int, dtype: torch.dtype, device: str) -> list[object]:
    m, process = values // n, Fgn(HURST, n, device=device, dtype=dtype)
    peer = stochastic_rs.PyFgn(HURST, n) if stochastic_rs and device == "cpu" else None
    contenders = {
        "ours": partial(process.sample_par, m),
        "torch": torch_fgn(n, m, dtype, device),
        "stochastic-rs": peer and partial(peer.sample_par, m),
    }
    times = race(contenders, device, rounds=3)
    return [n, duration(times["ours"]), beside(times, "torch"), beside(times, "stochastic-rs")]


def torch_bergomi(p: torch.Tensor, m: int, by_matrix: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The hybrid scheme, with the convolution as an FFT or as a triangular matrix product."""
    hurst, nu, rho, v0 = p
    a, h, k = hurst + 0.5, HORIZON / STEPS, torch.arange(1, STEPS + 1, dtype=p.dtype, device=p.device)
    scale = nu / 2 * (2 * hurst).sqrt() * h**hurst
    weights = scale / a * torch.nn.functional.pad(k**a, (1, 0)).diff()
    z1, z2, z3 = torch.randn(3, m, STEPS, device=p.device)
    if by_matrix:
        memory = z1 @ weights[(k - k[:, None]).long().clamp(min=0)].triu()
    else:
        memory = torch.fft.irfft(torch.fft.rfft(z1, 640) * torch.fft.rfft(weights, 640), 640)[:, :STEPS]
    exponent = torch.addcmul(memory, z2, scale * (0.5 / hurst - 1 / a**2).sqrt())
    root = (exponent + (v0.log() - nu * nu / 4 * (h * k) ** (2 * hurst))).exp()
    root = torch.cat([v0.expand(m, 1), root], 1)
    v, noise = root * root, torch.addcmul(z1 * (rho * h**0.5), z3, ((1 - rho * rho) * h).sqrt())
    growth = torch.add(root[:, :-1] * noise, v[:, :-1], alpha=-h / 2).cumsum(1)
    return torch.nn.functional.pad(growth, (1, 0)).exp(), v


def bergomi(p: torch.Tensor | list[float], device: str) -> RoughBergomi:
    hurst, nu, rho, v0 = p
    return RoughBergomi(hurst, nu, 0.0, rho, STEPS + 1, v0, 1.0, HORIZON, device=device)


def bergomi_cases(m: int, device: str) -> dict[str, dict[str, Work]]:
    p = torch.tensor(BERGOMI, device=device, requires_grad=True)
    leaves = [torch.tensor(value, device=device, requires_grad=True) for value in BERGOMI]

    def gradient(s: torch.Tensor, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad((s[:, -1] - 1).relu().mean(), inputs)

    fixed, learnable = bergomi(BERGOMI, device), bergomi(leaves, device)
    cases = {
        "Paths stored": (
            lambda: fixed.sample_par(m),
            lambda by_matrix: torch_bergomi(p.detach(), m, by_matrix),
        ),
        "Price and four gradients": (
            lambda: gradient(learnable.sample_par(m, at=[-1]).s, leaves),
            lambda by_matrix: gradient(torch_bergomi(p, m, by_matrix)[0], [p]),
        ),
    }
    return {
        name: {"ours": ours, "fft": partial(theirs, False), "matrix": partial(theirs, True)}
        for name, (ours, theirs) in cases.items()
    }


def bergomi_rows(m: int, device: str) -> Iterator[list[str]]:
    for name, contenders in bergomi_cases(m, device).items():
        times = race(contenders, device)
        yield [name, duration(times["ours"]), beside(times, "fft"), beside(times, "matrix")]


def run(device: str) -> None:
    on_gpu = device == "cuda"
    power, dtype = (26, torch.float32) if on_gpu else (24, torch.float64)
    rows = (fgn_row(n, 2**power, dtype, device) for n in (1024, 4096, 16384, *[65536, 2**20] * on_gpu))
    table(f"Fgn, 2^{power} values of {dtype}", ["n", "Ours", "`torch.fft` pipeline", "stochastic-rs"], rows)
    power = 18 if on_gpu else 15
    header = ["Work", "Ours", "PyTorch, by FFT", "PyTorch, by matrix product"]
    table(f"Rough Bergomi, 2^{power} paths of {STEPS} steps, f32", header, bergomi_rows(2**power, device))
