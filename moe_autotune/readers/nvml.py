"""A GPU of this machine, as NVIDIA's management library describes it. Asking opens no CUDA context."""

from typing import Any

from moe_autotune.core.device import Device
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.requirements import require
from moe_autotune.core.values import printable, shown

# By compute capability, from the CUDA programming guide's table of throughputs. All others have 128.
_FP32_CORES_PER_SM = {60: 64, 70: 64, 72: 64, 75: 64, 80: 64}


def query_gpu(entry: str) -> tuple[Device, int]:
    """The GPU that an entry of CUDA_VISIBLE_DEVICES names, and its free bytes. `sm_count` is 0 if it is unknown."""
    try:
        import pynvml  # here, because a plan for a preset should not wait for it
    except ImportError:
        raise UnavailableError("the package nvidia-ml-py is not installed") from None
    require("nvidia-ml-py")
    try:
        pynvml.nvmlInit()
        try:
            return _describe(pynvml, _find(pynvml, entry))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise UnavailableError(f'NVML says "{error}"') from None


def _find(nvml: Any, entry: str) -> Any:
    """The handle for an index, a MIG slice's UUID, or a GPU's UUID or its start."""
    if entry.startswith("MIG-"):
        return nvml.nvmlDeviceGetHandleByUUID(entry)
    indices = range(nvml.nvmlDeviceGetCount())
    if entry.startswith("GPU-"):
        handles = map(nvml.nvmlDeviceGetHandleByIndex, indices)
        found = [handle for handle in handles if nvml.nvmlDeviceGetUUID(handle).startswith(entry)]
    else:
        found = [nvml.nvmlDeviceGetHandleByIndex(index) for index in indices if str(index) == entry]
    if not indices:
        raise UnavailableError("NVML finds none")
    if len(found) != 1:
        raise UnavailableError(f"CUDA_VISIBLE_DEVICES starts with {shown(entry)}, which names none")
    return _first_slice(nvml, found[0]) or found[0]


def _first_slice(nvml: Any, gpu: Any) -> Any:
    """What CUDA gives a process on a GPU that MIG has divided; None for a whole GPU."""
    mode, _ = _optional(nvml, nvml.nvmlDeviceGetMigMode, gpu) or (None, None)
    if mode != nvml.NVML_DEVICE_MIG_ENABLE:
        return None
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        if handle := _optional(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, index):
            return handle
    raise UnavailableError("the first visible one has MIG on, and no slice that this process can use")


def _describe(nvml: Any, handle: Any) -> tuple[Device, int]:
    is_slice = _optional(nvml, nvml.nvmlDeviceIsMigDeviceHandle, handle)
    whole = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if is_slice else handle
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(whole)
    arch = 10 * major + minor
    memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
    device = Device(
        name=printable(nvml.nvmlDeviceGetName(handle)),
        arch=arch,
        sm_count=_slice_sm_count(nvml, handle) if is_slice else _sm_count(nvml, handle, arch),
        memory_bytes=memory.free + memory.used,  # the driver's own reserve is in neither
    )
    return device, memory.free


def _slice_sm_count(nvml: Any, handle: Any) -> int:
    attributes = _optional(nvml, nvml.nvmlDeviceGetAttributes, handle)
    return attributes.multiprocessorCount if attributes else 0


def _sm_count(nvml: Any, handle: Any, arch: int) -> int:
    """Of a whole GPU, NVML counts only the cores."""
    cores = _optional(nvml, nvml.nvmlDeviceGetNumGpuCores, handle) or 0
    sm_count, left_over = divmod(cores, _FP32_CORES_PER_SM.get(arch, 128))
    return 0 if left_over else sm_count


def _optional(nvml: Any, query: Any, *arguments: Any) -> Any:
    """The answer to a query that not every GPU and driver has, or None."""
    try:
        return query(*arguments)
    except nvml.NVMLError:
        return None
