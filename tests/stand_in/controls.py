"""What a test or a benchmark can set and see of the stand-in driver. See `driver/gpu.h`."""

import contextlib
import ctypes
import functools
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p


class Pace(ctypes.Structure):
    _fields_ = (
        ("link_bytes_per_s", c_double),
        ("drive_bytes_per_s", c_double),
        ("kernel_gap_s", c_double),
        ("skips_bytes", c_bool),
    )


class Counts(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int64)
        for name in (
            "launches",
            "batches",
            "batches_in_any_order",
            "largest_batch_bytes",
            "registered_transfers",
            "bounced_transfers",
            "registered_buffers",
        )
    )


@functools.cache
def library():
    driver = ctypes.CDLL("libcuda.so.1")
    driver.stand_in_reach.argtypes = driver.stand_in_adopt.argtypes = c_void_p, c_size_t, c_int
    driver.stand_in_reach.restype = driver.stand_in_adopt.restype = c_void_p
    driver.stand_in_describe_kernel.argtypes = c_void_p, c_void_p, c_int
    driver.stand_in_keep_busy.argtypes = c_void_p, c_double
    driver.stand_in_take_fault.argtypes = c_char_p, c_size_t
    return driver


@contextlib.contextmanager
def _setting(structure, symbol, **values):
    live = structure.in_dll(library(), symbol)
    before = bytes(live)
    ctypes.memmove(ctypes.byref(live), bytes(structure(**values)), len(before))
    try:
        yield live
    finally:
        ctypes.memmove(ctypes.byref(live), before, len(before))


def paced(**pace):
    """With a link rate, streams run on time. Otherwise they run only when they are waited for."""
    return _setting(Pace, "stand_in_pace", **pace)


def counted():
    """Gives counts that start from 0 and follow the driver's, until the block ends."""
    return _setting(Counts, "stand_in_counts")


def take_fault():
    """The first illegal access since the last call, or an empty text."""
    message = ctypes.create_string_buffer(500)
    library().stand_in_take_fault(message, len(message))
    return message.value.decode()
