"""Torch's functions on nested containers, which it keeps in a private module."""

from torch.utils._pytree import (
    GetAttrKey,
    register_pytree_node,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
)

__all__ = ["GetAttrKey", "register_pytree_node", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]
