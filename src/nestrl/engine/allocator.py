"""How the C library hands out memory."""

import ctypes
import platform


def reuse_freed_memory() -> None:
    """Make glibc keep freed blocks, since fresh pages cost more than most operations.

    Call it before any thread starts. One that has an arena of its own keeps it, and with it
    gigabytes that no other can use.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_above, map_above, arenas = -1, -3, -8
        for option, value in (trim_above, 1 << 30), (map_above, 32 << 20), (arenas, 1):
            ctypes.CDLL(None).mallopt(option, value)
