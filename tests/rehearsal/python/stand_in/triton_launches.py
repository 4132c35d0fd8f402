"""Holds each Triton launch to what its binary was compiled for, as a GPU would by faulting or by being wrong."""

import math

import torch
from triton._utils import canonicalize_dtype, type_canonicalisation_dict

from stand_in import driver
from stand_in.work import Place, enqueue_on, luck

_LEAST_US = 2
_US_PER_PROGRAM = 0.01
_ALIGNMENT = 16


def attach(compiler):
    load = compiler.CompiledKernel._init_handles

    def load_and_watch(kernel):
        if kernel.module is None:
            load(kernel)
            kernel._run = _WatchedLauncher(kernel, kernel._run)

    compiler.CompiledKernel._init_handles = load_and_watch
    compiler.knobs.compilation.listener = _log_build


def _log_build(*, src, metadata, cache_hit, **_):
    if not cache_hit:
        kind = "build in a GPU's process" if torch.cuda.is_initialized() else "build"
        driver.log(kind, f"{src.name} {metadata['hash'][:12]}")


class _WatchedLauncher:
    def __init__(self, kernel, launcher):
        self._name, self._hash, self._source = kernel.name, kernel.hash, kernel.src
        self._launcher = launcher

    def __call__(self, *given):
        self._launcher(*given)
        grid, stream = given[:3], given[3]
        signature, device = self._source.signature, torch.cuda.current_device()
        arguments = given[len(given) - len(signature) :]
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
