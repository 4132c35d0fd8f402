"""The launches of one batch size, listed once, so that a call has only addresses left to fill in."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from moe_autotune.kernels.triton.call import Launch
from moe_autotune.kernels.triton.native_launcher import NativeLauncher, tensor_map
from triton.tools.tensor_descriptor import TensorDescriptor

_REMEMBERED_ADDRESSES = 128  # for each descriptor: as many as a large model has layers


class _Pointer(NamedTuple):
    """As much of a tensor as a descriptor needs. It keeps no memory alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class LaunchList:
    """A call lays all that the launches take in one list, and each launch picks its arguments from it in one step.

    The list holds the stream, the call's arguments, the workspace's buffers, the constants and the tensor maps.
    """

    def __init__(
        self, launches: Sequence[Launch], launchers: Sequence[NativeLauncher], placeholders: Sequence[object]
    ) -> None:
        """`placeholders` are the objects in `launches` that a call replaces. Other tensors lie in the workspace."""
        stream = object()
        pairs = list(zip(launches, launchers, strict=True))
        calls = [launcher.arguments(launch.grid, stream, _expanded(launch.args)) for launch, launcher in pairs]
        descriptors = [arg for launch in launches for arg in launch.args if isinstance(arg, TensorDescriptor)]
        layouts = [layout for launcher in launchers for layout in launcher.descriptor_layouts]
        # Later releases of Triton take the kernel's own arguments as one tuple.
        nested = [call[-1] for call, launch in zip(calls, launches, strict=True) if _is_nested(call, launch)]

        bases = [descriptor.base for descriptor in descriptors]
        taken = {id(value): value for values in (*calls, *nested, bases) for value in values}
        for value in (stream, *placeholders, *descriptors, *nested):
            taken.pop(id(value), None)
        buffers = [value for value in taken.values() if isinstance(value, torch.Tensor)]
        self._offsets_bytes = [buffer.storage_offset() * buffer.element_size() for buffer in buffers]
        self._constants = [value for value in taken.values() if not isinstance(value, torch.Tensor)]

        in_order = (stream, *placeholders, *buffers, *self._constants, *descriptors, *nested)
        places = {id(value): place for place, value in enumerate(in_order)}

        def picker(values: Sequence[object]) -> Callable[[list[Any]], tuple[Any, ...]]:
            return itemgetter(*(places[id(value)] for value in values))

        self._tensor_maps = [
            (_tensor_maps(descriptor, layout), places[id(descriptor.base)])
            for descriptor, layout in zip(descriptors, layouts, strict=True)
        ]
        self._nested = [picker(values) for values in nested]
        self._launches = [(launcher.function, picker(call)) for launcher, call in zip(launchers, calls, strict=True)]

    def launch(self, stream: int, arguments: Sequence[int], workspace_address: int) -> None:
        """`arguments` has a number for each placeholder: for a tensor, its address."""
        values: list[Any] = [stream, *arguments]
        for offset_bytes in self._offsets_bytes:
            values.append(workspace_address + offset_bytes)
        values += self._constants
        for tensor_map_at, place in self._tensor_maps:
            values.append(tensor_map_at(values[place]))
        for pick in self._nested:
            values.append(pick(values))
        for function, pick in self._launches:
            function(*pick(values))


def _expanded(args: Sequence[Any]) -> list[Any]:
    """With each descriptor followed by its sizes and strides. It stands for its own tensor map."""
    result = []
    for arg in args:
        result += [arg, *arg.shape, *arg.strides] if isinstance(arg, TensorDescriptor) else [arg]
    return result


def _is_nested(call: Sequence[object], launch: Launch) -> bool:
    return call[-1] is not launch.args[-1]


def _tensor_maps(descriptor: TensorDescriptor, layout: object) -> Callable[[int], object]:
    """Gives the descriptor's tensor map at any address. A map holds only numbers, so it never goes out of date."""

    @functools.lru_cache(_REMEMBERED_ADDRESSES)
    def at(address: int) -> object:
        placed = dataclasses.replace(descriptor, base=_Pointer(address, descriptor.base.dtype))
        return tensor_map(placed, layout)

    return at
