"""Torch's functions on nested containers, which it keeps in a private module."""

from torch_tensor0.ops._private import do_nothing, private

_NESTED_RESULTS = "results in chunks, on the host or across ranks"
_CONTAINERS = "maps and views as arguments of torch.func and torch.export"

tree_flatten = private("torch.utils._pytree.tree_flatten", _NESTED_RESULTS)
tree_leaves = private("torch.utils._pytree.tree_leaves", _NESTED_RESULTS)
tree_map = private("torch.utils._pytree.tree_map", _NESTED_RESULTS)
tree_unflatten = private("torch.utils._pytree.tree_unflatten", _NESTED_RESULTS)
GetAttrKey = private("torch.utils._pytree.GetAttrKey", _CONTAINERS)
register_pytree_node = private("torch.utils._pytree.register_pytree_node", _CONTAINERS, do_nothing)
