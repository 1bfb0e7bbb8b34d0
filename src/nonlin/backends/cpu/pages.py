"""Huge pages for fresh outputs, whose page faults otherwise cost more than the arithmetic.

NumPy asks for them itself.
"""

import ctypes
import sys

WORTHWHILE = 8 << 20
_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14

_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None
if _madvise:
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def advise_huge_pages(address: int, size: int) -> None:
    """Only whole huge pages inside the block are asked for, so no memory is added."""
    if _madvise and size >= WORTHWHILE:
        start, end = -(-address // _HUGE_PAGE) * _HUGE_PAGE, (address + size) & -_HUGE_PAGE
        _madvise(start, end - start, _MADV_HUGEPAGE)  # a refusal leaves ordinary pages
