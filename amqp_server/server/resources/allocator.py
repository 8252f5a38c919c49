"""Tune glibc's allocator, and give the system back what it keeps for later.

`malloc_trim` takes 10 ms for each 100 MB, and holds the allocator's lock throughout, so even in a
thread it would stop the turn. `trimming` does its work in steps: it allocates the free blocks,
drops their pages, and frees them again. With another C library, nothing here has any effect.
"""

import ctypes
import mmap

from amqp_server.runtime.chores import Steps

KIB = 1024
MIB = 1024 * KIB
_PIECES_BYTES = MIB, 128 * KIB, 32 * KIB, 12 * KIB  # each keeps a page, so the large go first
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

_LIBC = ctypes.PyDLL(None)  # these calls are too short to give up the interpreter's lock for
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
if _IS_GLIBC:
    _LIBC.malloc.argtypes, _LIBC.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    _LIBC.sbrk.argtypes, _LIBC.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_void_p
    _LIBC.free.argtypes, _LIBC.free.restype = [ctypes.c_void_p], None
    _LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def tune_allocator() -> None:
    """Call this before any thread starts, so that they all use what the others have freed.

    By default glibc also returns the heap's top after each batch, and faults it in for the next.
    """
    if _IS_GLIBC:
        _LIBC.mallopt(_M_ARENA_MAX, 1)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 32 * MIB)
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 16 * MIB)


def trimming(most_bytes: int) -> Steps:
    """It takes pieces of a size until the heap must grow for one, or it has `most_bytes` in all."""
    pieces: list[int] = []
    for size_bytes in _PIECES_BYTES if _IS_GLIBC else ():
        has_grown = False
        while most_bytes > 0 and not has_grown:
            heap_end = _LIBC.sbrk(0)
            piece = _LIBC.malloc(size_bytes)
            if piece is None:
                break
            has_grown = _LIBC.sbrk(0) != heap_end
            pieces.append(piece)
            most_bytes -= size_bytes
            _drop_pages(piece, piece + size_bytes)
            yield None
    while pieces:
        _LIBC.free(pieces.pop())
        yield None


def _drop_pages(start: int, end: int) -> None:
    """Only those that lie wholly inside."""
    start += -start % mmap.PAGESIZE
    end -= end % mmap.PAGESIZE
    if start < end:
        _LIBC.madvise(start, end - start, mmap.MADV_DONTNEED)
