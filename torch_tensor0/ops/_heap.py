"""Gives freed host memory back to the system."""

import ctypes

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def release_free_pages() -> None:
    """Give back the pages of the holes in the heap, where the C library can.

    Tensors that are freed between small objects which live on leave holes. To align the next tensor,
    glibc asks for more than their size, so the process grows as if nothing had been freed.
    """
    if _trim is not None:
        _trim(0)
