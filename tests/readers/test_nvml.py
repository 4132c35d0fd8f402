"""The kinds of machine that the rehearsal's NVML does not have. It runs the real bindings for the usual kind."""

from types import SimpleNamespace

import pynvml
import pytest

from moe_autotune.core.errors import InputError
from moe_autotune.core.units import MIB
from moe_autotune.readers.gpus import find_live_gpu


def gpu(name, uuid, capability=None, **answers):
    memory = SimpleNamespace(free=6000 * MIB, used=2000 * MIB, total=8500 * MIB)
    known = {"Name": name, "UUID": uuid, "MemoryInfo": memory, "CudaComputeCapability": capability}
    return {**known, **answers}


DIVIDED = gpu("NVIDIA A100-SXM4-80GB", "GPU-dd", (8, 0), NumGpuCores=6912, MigMode=[1, 1], MaxMigDeviceCount=7)
SLICE = gpu(
    "NVIDIA A100-SXM4-80GB MIG 1g.10gb",
    "MIG-ee",
    Attributes=SimpleNamespace(multiprocessorCount=14),
    DeviceHandleFromMigDeviceHandle=DIVIDED,
)
GPUS = [
    gpu("NVIDIA A10G", "GPU-aa", (8, 6), NumGpuCores=10240),
    gpu("NVIDIA A30", "GPU-ab", (8, 0), NumGpuCores=3584, MigMode=[0, 0]),
    gpu("NVIDIA H100 PCIe", "GPU-cc", (9, 0)),
    DIVIDED,
    gpu("NVIDIA GB10", "GPU-ff", (12, 1), MemoryInfo=None),
]


def supported(answer):
    if answer is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return answer


def query(name):
    return lambda handle, **_: supported(handle.get(name))


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    functions = {f"nvmlDeviceGet{name}": query(name) for name in {*DIVIDED, *SLICE}}
    functions |= {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": GPUS.__len__,
        "nvmlDeviceGetHandleByIndex": GPUS.__getitem__,
        "nvmlDeviceGetHandleByUUID": lambda uuid: supported(SLICE if uuid == "MIG-ee" else None),
        "nvmlDeviceIsMigDeviceHandle": lambda handle: handle is SLICE,
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda _, index: supported(SLICE if index == 2 else None),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)


@pytest.mark.parametrize(
    ("visible", "arch", "sm_count"),
    [("0", 86, 80), ("1,0", 80, 56), ("GPU-ab", 80, 56), (" 2", 90, 114), ("3", 80, 14), ("MIG-ee", 80, 14)],
)
def test_the_live_gpu_is_the_first_visible_one(monkeypatch, visible, arch, sm_count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    device, free_bytes = find_live_gpu()
    assert (device.arch, device.sm_count) == (arch, sm_count)
    assert (device.memory_bytes, free_bytes) == (8000 * MIB, 6000 * MIB)


@pytest.mark.parametrize("visible", ["", "-1", "9", "GPU-a", "MIG-00", "4"])
def test_without_a_live_gpu_the_presets_are_offered(monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(InputError, match=r"--gpu .*H100"):
        find_live_gpu()
