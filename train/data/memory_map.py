"""A read-only memory map that keeps no file open. `np.memmap` keeps one each, and many systems allow only 1,024."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_LIBC.mmap.restype = ctypes.c_void_p
_LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
MAP_FAILED = ctypes.c_void_p(-1).value


def map_file(path: Path) -> memoryview:
    """The bytes of a file that is not empty. Python 3.13 offers this as `mmap.mmap(..., trackfd=False)`."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        address = _LIBC.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot map a token file into memory ({os.strerror(code)})", str(path))
    data = (ctypes.c_char * size).from_address(address)
    weakref.finalize(data, _LIBC.munmap, address, size).atexit = False  # at exit, a thread may still be reading
    return memoryview(data).toreadonly()
