"""The C function under Triton's launcher. The Python round it takes several times as long as the launch itself."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import triton
from moe_autotune.kernels.triton.binaries import Binary
from triton import knobs
from triton.backends.nvidia import driver as nvidia
from triton.tools.tensor_descriptor import TensorDescriptor

_KNOWN_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")  # none of this is public, so others go through the Python


def is_plain(binary: Binary) -> bool:
    """Whether the Python does nothing for this binary but rearrange arguments. This loads the binary."""
    launcher = binary.run
    if not triton.__version__.startswith(_KNOWN_RELEASES) or type(launcher) is not nvidia.CudaLauncher:
        return False
    is_instrumented = bool(getattr(binary.metadata, "instrumentation_mode", ""))
    return not (is_instrumented or launcher.global_scratch_size or launcher.profile_scratch_size)


def is_watched() -> bool:
    """Whether a profiler, such as Triton's Proton, wants to hear of each launch."""
    hooks = knobs.runtime.launch_enter_hook
    return bool(getattr(hooks, "calls", hooks))


class NativeLauncher:
    def __init__(self, binary: Binary) -> None:
        self._binary = binary
        self.function = binary.run.launch
        self.descriptor_layouts = getattr(binary.metadata, "tensordesc_meta", None) or []
        if self.descriptor_layouts:  # then it is wrapped in a function that encodes them
            self.function = inspect.getclosurevars(self.function).nonlocals["launcher"]

    def arguments(self, grid: Sequence[int], stream: object, kernel_args: Sequence[object]) -> tuple[Any, ...]:
        """What `function` takes, as Triton itself arranges it. Descriptors must be expanded already."""
        recorded = []
        launcher = copy.copy(self._binary.run)
        launcher.launch = lambda *arguments: recorded.append(arguments)
        no_profiler = (None, None, None)
        launcher(*grid, stream, self._binary.function, self._binary.packed_metadata, *no_profiler, *kernel_args)
        return recorded[0]


def tensor_map(descriptor: TensorDescriptor, layout: object) -> object:
    """The descriptor as the driver encodes it. The thread must have a CUDA context."""
    unused = () if triton.__version__.startswith(("3.6.", "3.7.")) else (None,)
    return nvidia.make_tensordesc_arg(descriptor, layout, *unused)[0]
