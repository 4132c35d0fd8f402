"""The environment: the device, library versions and kernel source that a measurement depends on."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from moe_autotune.core.device import Device
from moe_autotune.core.requirements import require
from moe_autotune.core.versions import installed_versions

if TYPE_CHECKING:
    import torch

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


@dataclass(frozen=True)
class Environment:
    """Where something was measured. `versions` is as `installed_versions` gives it."""

    device: Device
    versions: Mapping[str, str]


def describe_device(device: "torch.device | str") -> Device:
    """The live device. All that measures or serves asks this first, so torch's release is checked here."""
    require("torch")
    import torch

    if torch.device(device).type == "cpu":
        model = _cpu_info("model name") or platform.processor() or platform.machine()
        features = _cpu_info("flags", "Features").split()
        capability = torch.backends.cpu.get_cpu_capability()  # which ATEN_CPU_CAPABILITY can lower
        has_bf16 = capability != "AVX2" and any(name in features for name in ("avx512_bf16", "amx_bf16", "bf16"))
        return Device(name=f"{model} ({capability})", has_bf16_arithmetic=has_bf16)
    gpu = torch.cuda.get_device_properties(device)
    return Device(
        name=gpu.name,
        arch=gpu.major * 10 + gpu.minor,
        sm_count=gpu.multi_processor_count,
        memory_bytes=gpu.total_memory,
    )


def current_environment(device: "torch.device | str") -> Environment:
    """This process's environment on that device. Imports torch."""
    return Environment(describe_device(device), installed_versions())


def _cpu_info(*names: str) -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith(names):
            return line.partition(":")[2].strip()
    return ""
