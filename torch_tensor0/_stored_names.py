"""Has pickles name the public modules ``torch_tensor0`` and ``finance``, so that private ones may move.

The packages ``processes``, ``stride`` and ``tensor`` do so for their own names.
"""

import torch

from torch_tensor0 import finance, tensor
from torch_tensor0.batched import sdeint, sdeint_fallback
from torch_tensor0.ops import DeviceError, DeviceInfo, Hardware, HardwareProperties, Refusal

for _value in (DeviceError, DeviceInfo, Hardware, HardwareProperties, Refusal, sdeint, sdeint_fallback):
    _value.__module__ = "torch_tensor0"
for _name in finance.__all__:
    getattr(finance, _name).__module__ = finance.__name__

# Results open under ``weights_only``, as those of a process do.
torch.serialization.add_safe_globals(
    [finance.Bounds, finance.Exposure, finance.Level, finance.MultilevelEstimate, tensor.SolverInfo]
)
