"""The caches of plans. They are defined below the stride primitives, whose own plans can then share them."""

from torch_tensor0.ops._caches import cache_info, cached, clear_caches, set_cache_limit

__all__ = ["cache_info", "cached", "clear_caches", "set_cache_limit"]
