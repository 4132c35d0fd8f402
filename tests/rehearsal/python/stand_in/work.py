"""Computing on the host, in the order of a stream."""

import itertools
import json
import os
import traceback
import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch

from stand_in import driver

_LARGE_BYTES = int(os.environ.get("REHEARSE_LARGE_MIB", 128)) << 20


class Place(NamedTuple):
    """An address that must be live on a device whenever the work runs."""

    address: int
    device: int


class _Work(NamedTuple):
    compute: Callable[[], object] | None
    places: list[Place]


_queued: dict[int, _Work] = {}
_numbers = itertools.count(1)


def on_gpu(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def is_large(tensor):
    """Whether computing it would take too much of the host's memory."""
    return tensor.nbytes >= _LARGE_BYTES


def luck(*things):
    """A number from 0 to 1 that is the same in every run, so that tactics differ in their made-up times."""
    return zlib.crc32(repr(things).encode()) / 2**32


def alias(value):
    """A device tensor's memory as a CPU tensor, and the CPU for a device."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not on_gpu(value):
        return value
    with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        held = value.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), torch.device("cpu"), held.nbytes())
        empty = torch.empty(0, dtype=value.dtype, device="cpu")
        return empty.set_(storage, value.storage_offset(), value.shape, value.stride())


def enqueue(compute, tensors, duration_us):
    """Queue `compute`, which may be None, on the current stream of the first tensor's device."""
    places = [Place(tensor.data_ptr(), tensor.device.index) for tensor in tensors if tensor.numel()]
    with torch.cuda.device(tensors[0].device):
        enqueue_on(torch.cuda.current_stream().cuda_stream, compute, places, duration_us)


def launch(name, duration_us=1, **settings):
    """Queue a kernel that computes nothing on the current stream, under a name and settings that tests can read."""
    description = f"{name} {json.dumps(settings, default=str)}"
    driver.launch(torch.cuda.current_stream().cuda_stream, description, duration_us)


def enqueue_on(stream, compute, places, duration_us):
    number = next(_numbers)
    _queued[number] = _Work(compute, places)
    driver.enqueue(stream, _run, number, duration_us)
    if not torch.cuda.is_current_stream_capturing():  # or else every replay needs it
        del _queued[number]


@driver.Callback
def _run(number):
    compute, places = _queued[number]
    if any(driver.device_of(place.address) != place.device for place in places):
        driver.fault("a kernel used memory that has been released, or that is not its device's")
        return
    if compute is None:
        return
    try:
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            compute()
    except Exception as error:  # such as an index out of range, which on a GPU ends the context too
        traceback.print_exc()
        driver.fault(repr(error))
