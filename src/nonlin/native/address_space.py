"""Checks for free address space. LLVM aborts the process when an allocation fails."""

import ctypes
import mmap
import sys

MIB = 1 << 20


def has_room(size: int) -> bool:
    """Whether `size` more bytes can be mapped now. No page is touched."""
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except OSError:
        return False
    return True


def require_room(size: int) -> None:
    """Raise `MemoryError` unless this thread can allocate `size` bytes in small pieces."""
    if _lacks_arena():
        size += 128 * MIB  # with this much free, glibc makes one
    if not has_room(size):
        raise MemoryError(
            f"nonlin's compiler needs {size // MIB} MiB of free address space here, and this "
            "process has less: look at ulimit -v and ulimit -d"
        )


def _lacks_arena() -> bool:
    """A thread for which glibc could not map a malloc arena gets a page for every allocation."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    block = ctypes.c_void_p(libc.malloc(1500))  # too large for the thread's cache of freed blocks
    size: int = libc.malloc_usable_size(block)
    libc.free(block)
    return size > mmap.PAGESIZE // 2
