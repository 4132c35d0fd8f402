"""The calls that the C library offers to Python."""

import ctypes

Callback = ctypes.CFUNCTYPE(None, ctypes.c_size_t)

_library = ctypes.CDLL("libcuda.so.1")
_library.stand_in_enqueue.argtypes = ctypes.c_void_p, Callback, ctypes.c_size_t, ctypes.c_double
_library.stand_in_launch.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_double
_library.stand_in_device_of.argtypes = (ctypes.c_void_p,)
_library.stand_in_is_timing.restype = ctypes.c_bool


def log(kind, detail):
    _library.stand_in_log(kind.encode(), detail.encode())


def fault(why):
    """End the process's contexts, as an illegal address does."""
    _library.stand_in_fault(why.encode())


def device_of(address):
    """The index of the device in whose live memory the address lies. Negative if there is none."""
    return _library.stand_in_device_of(address)


def enqueue(stream, callback, argument, duration_us):
    _library.stand_in_enqueue(stream, callback, argument, duration_us)


def launch(stream, description, duration_us):
    """Queue a kernel that only takes time. Each time that it runs, the record of launches gets its description."""
    _library.stand_in_launch(stream, description.encode(), duration_us)


def is_timing():
    """Whether the replay that is running came straight after a timing event."""
    return _library.stand_in_is_timing()
