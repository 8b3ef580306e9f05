"""One price on several ranks: ``torchrun --nproc-per-node 2 tutorials/many_devices.py``.

Each rank draws its share by global path index, so the paths do not depend on the number of ranks.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch.distributed.device_mesh import init_device_mesh

from torch_tensor0 import plot
from torch_tensor0.processes import Heston


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--stderr", type=float, default=0.01, help="the error of the price at which to stop")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "many_devices.png")
    options = parser.parse_args()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    mesh = init_device_mesh(options.device, (dist.get_world_size(),))

    s0 = torch.tensor(100.0, device=options.device, requires_grad=True)
    heston = Heston(2.0, 0.04, 0.3, -0.7, 0.05, 33, s0)
    price, stderr = heston.expectation(
        lambda paths: (paths.s[:, 0] - 100).relu(),
        10**10,
        at=[-1],
        key=1,
        mesh=mesh,
        target_stderr=options.stderr,
    )
    price.backward()  # Every rank now has the whole gradient.
    with torch.no_grad():
        shared = heston.sample_par(1001, key=2, mesh=mesh).s
        whole, alone = shared.full_tensor(), heston.sample_par(1001, key=2).s
    if dist.get_rank() == 0:
        print(f"price {price:.3f} +- {stderr:.3f}, delta {s0.grad:.3f}")
        print(
            f"rank 0 holds {len(shared.to_local())} of {len(whole)} paths; the same as one process: "
            f"{torch.equal(whole, alone)}"
        )
        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        for rank, share in enumerate(whole.chunk(mesh.size())):
            plot(share, heston.times, lines=3, bands=[0.9], ax=axes, label=f"rank {rank}")
        axes.set(xlabel="Time", title="Each rank's median, and 90% of its paths")
        axes.legend()
        options.plot.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(options.plot, dpi=110)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
