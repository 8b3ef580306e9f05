"""The operators, by name."""

import torch

from torch_tensor0.ops import _library  # noqa: F401  (loading it defines them)

COPY = torch.ops.tensor0.copy.default
UPDATE = torch.ops.tensor0.update.default
UPDATE_IN_PLACE = torch.ops.tensor0.update_.default
CHECK_ALIASING = torch.ops.tensor0._check_aliasing.default
ACCUMULATE = torch.ops.tensor0.accumulate.default
REDUCE = torch.ops.tensor0.reduce.default
BLOCK_MATMUL = torch.ops.tensor0.block_matmul.default
DOT = torch.ops.tensor0.dot.default
NETWORK = torch.ops.tensor0.network.default
