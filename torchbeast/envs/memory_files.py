"""Files that live in memory and have no name."""

import ctypes
import os

_MFD_CLOEXEC = 1


def create_memory_file(label: str) -> int:
    """Returns its descriptor. conda-forge's Python is built without os.memfd_create."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return descriptor
