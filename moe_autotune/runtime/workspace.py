"""A layer's workspace: making one, taking turns in it, and leaving its bytes out of a pickle."""

import threading
import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor

from moe_autotune.core.errors import InputError

_ALIGNMENT_BYTES = 256
_locks: dict[int, threading.Lock] = {}  # by the address of the memory, which all views of a workspace share


def new_workspace(size_bytes: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or it could be written only in inference mode
        return torch.empty(size_bytes, dtype=torch.uint8, device=device)


def checked_workspace(workspace: Tensor, size_bytes: int, device: torch.device) -> Tensor:
    if (
        isinstance(workspace, Tensor)
        and (workspace.dtype, workspace.device, workspace.stride()) == (torch.uint8, device, (1,))
        and workspace.storage_offset() % _ALIGNMENT_BYTES == 0
        and len(workspace) >= size_bytes
    ):
        return workspace
    raise InputError(
        f"workspace must be a flat, {_ALIGNMENT_BYTES}-byte aligned uint8 tensor of at least {size_bytes:,} bytes on "
        f"{device}. Pass the `workspace` of a layer with the same cache, or leave it out."
    )


def workspace_lock(workspace: Tensor) -> threading.Lock:
    """Without it, two threads would interleave their steps in one workspace, whichever layers they call."""
    address = workspace.untyped_storage().data_ptr()
    if lock := _locks.get(address):
        return lock
    if not address and len(workspace):
        raise InputError("The workspace's memory has been freed. Make the layer again.")
    return _locks.setdefault(address, threading.Lock()) if address else threading.Lock()


class PickledWorkspace:
    """Takes a workspace's place in a pickle or a copy, and comes back as an empty one of that size."""

    # One for each workspace while a pickle is made, so that layers which share one still do afterwards.
    _alive: ClassVar["weakref.WeakValueDictionary[int, PickledWorkspace]"] = weakref.WeakValueDictionary()

    def __init__(self, workspace: Tensor) -> None:
        self._workspace = workspace

    @classmethod
    def of(cls, workspace: Tensor) -> "PickledWorkspace":
        return cls._alive.setdefault(id(workspace), cls(workspace))

    def __reduce__(self) -> tuple[Any, ...]:
        return new_workspace, (len(self._workspace), self._workspace.device)
