"""Flower's spare copies of a message are freed before the app loads, but glibc holds on to them."""

import ctypes
import platform


def return_spare_copies() -> None:
    """Give the freed copies back to the system, before torch would add its own memory to theirs."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
