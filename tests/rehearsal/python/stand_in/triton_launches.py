"""Holds each Triton launch to what its binary was compiled for, as a GPU would by faulting or by being wrong."""

import functools
import importlib
import math
from typing import NamedTuple
from unittest import mock

import torch
from triton._utils import canonicalize_dtype, type_canonicalisation_dict

from stand_in import driver
from stand_in.work import Place, enqueue_on, luck

_LEAST_US = 2
_US_PER_PROGRAM = 0.01
_ALIGNMENT = 16


class _Encoded(NamedTuple):
    """A tensor map, with the descriptor that it was made from."""

    tensor_map: object
    descriptor: object


def attach(compiler):
    """The watch sits on the C function under each launcher, since our layer calls that directly."""
    load = compiler.CompiledKernel._init_handles

    def load_and_watch(kernel):
        if kernel.module is not None:
            return
        nvidia = _nvidia_driver()
        wrap = nvidia.wrap_handle_tensordesc

        def watch_and_wrap(launcher, *rest):
            return wrap(_WatchedLauncher(kernel, launcher), *rest)

        with mock.patch.object(nvidia, "wrap_handle_tensordesc", watch_and_wrap):
            load(kernel)

    compiler.CompiledKernel._init_handles = load_and_watch
    compiler.knobs.compilation.listener = _log_build


@functools.cache
def _nvidia_driver():
    """Triton's module, made to keep each descriptor beside its tensor map."""
    nvidia = importlib.import_module("triton.backends.nvidia.driver")
    encode = nvidia.make_tensordesc_arg

    @functools.wraps(encode)
    def encode_and_keep(descriptor, layout, *rest):
        first, *sizes = encode(descriptor, layout, *rest)
        return [_Encoded(first, descriptor), *sizes]

    nvidia.make_tensordesc_arg = encode_and_keep
    return nvidia


def _log_build(*, src, metadata, cache_hit, **_):
    if not cache_hit:
        kind = "build in a GPU's process" if _has_context() else "build"
        driver.log(kind, f"{src.name} {metadata['hash'][:12]}")


def _has_context():
    """Importing SGLang initializes torch's CUDA side, which alone takes nothing from a GPU."""
    return torch.cuda.is_initialized() and any(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))


class _WatchedLauncher:
    def __init__(self, kernel, launcher):
        self._name, self._hash, self._source = kernel.name, kernel.hash, kernel.src
        self._launcher = launcher

    def __call__(self, *given):
        is_nested = isinstance(given[-2], bytes)  # after Triton 3.6, the kernel's arguments come as one sequence
        flat = given[-1] if is_nested else given
        plain = [value.tensor_map if isinstance(value, _Encoded) else value for value in flat]
        self._launcher(*([*given[:-1], plain] if is_nested else plain))
        grid, stream = given[:3], given[3]
        signature, device = self._source.signature, torch.cuda.current_device()
        arguments = _with_descriptors(flat)[-len(signature) :]
        places = []
        for index, ((name, kind), value) in enumerate(zip(signature.items(), arguments, strict=True)):
            if not self._was_compiled_for(index, kind, value):
                driver.fault(f"{self._name} was not compiled for its {name}")
            elif address := _address(kind, value):  # an empty tensor has none
                places.append(Place(address, device))
        duration_us = (_LEAST_US + math.prod(grid) * _US_PER_PROGRAM) * (1 + luck(self._hash, grid) / 2)
        enqueue_on(stream, None, places, duration_us)

    def _was_compiled_for(self, index, kind, value):
        if kind == "constexpr":
            return self._source.constants[index,] == value
        if value is None or not _has_type(kind, value):
            return False
        if ["tt.divisibility", _ALIGNMENT] in self._source.attrs.get((index,), []):
            number = _address(kind, value) if kind.startswith("*") else value
            return number % _ALIGNMENT == 0
        return True


def _with_descriptors(values):
    """With each descriptor in place of its tensor map, sizes and strides."""
    result, rest = [], list(values)
    while rest:
        value = rest.pop(0)
        if isinstance(value, _Encoded):
            value = value.descriptor
            del rest[: 2 * len(value.shape)]
        result.append(value)
    return result


def _has_type(kind, value):
    if kind.startswith("tensordesc"):
        return kind.startswith(f"tensordesc<{_type_name(value.base.dtype)}{list(value.block_shape)}")
    if kind.startswith("*"):
        # A bare address has no type to check.
        return isinstance(value, int) or kind.lstrip("*k") == _type_name(value.dtype)
    return kind != "i32" or -(2**31) <= value < 2**31


def _type_name(dtype):
    return type_canonicalisation_dict[canonicalize_dtype(dtype)]


def _address(kind, value):
    """Where a pointer or a descriptor points. None for any other argument."""
    if kind.startswith("tensordesc"):
        return value.base.data_ptr()
    if kind.startswith("*"):
        return value if isinstance(value, int) else value.data_ptr()
    return None
