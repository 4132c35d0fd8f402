"""GPUs: a preset, a file in the same form, or the live one. Needs no torch."""

import os
import subprocess
from pathlib import Path

from moe_autotune.device import Device
from moe_autotune.errors import InputError, suggestion
from moe_autotune.readers.documents import known_keys, load_yaml
from moe_autotune.readers.presets import find_preset, list_presets, local_path
from moe_autotune.readers.values import key_name, parse_bytes, parse_count, parse_text, printable, shown
from moe_autotune.units import MIB

_QUERY = ("--query-gpu=name,compute_cap,memory.free,memory.used", "--format=csv,noheader,nounits")


def read_gpu(name: str, base_dir: Path) -> Device:
    """A preset, by its own name or the driver's, or a YAML file."""
    if name.lower().endswith((".yaml", ".yml")):
        return _load_gpu(local_path(name, base_dir))
    if path := find_preset("gpus", name) or find_preset("gpus", key_name(name).removeprefix("nvidia_")):
        return _load_gpu(path)
    if gpu := next((gpu for gpu in _preset_gpus() if key_name(gpu.name) == key_name(name)), None):
        return gpu
    names = [stem.upper() for stem in list_presets("gpus")]
    hint = suggestion(name, names)
    listing = f" The presets are {', '.join(names)}." if hint.endswith("?") else ""
    raise InputError(f"Unknown GPU {shown(name)}. {hint}{listing} For another GPU, give a YAML file that describes it.")


def find_live_gpu() -> tuple[Device, int]:
    """The first visible GPU and its free bytes, from nvidia-smi."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    try:
        command = ["nvidia-smi", f"--id={first or -1}", *_QUERY]
        line = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
        name, capability, free, used = (field.strip() for field in line.rsplit(",", 3))
        # The driver's own reserve is in neither figure, so their sum is what a process can use.
        arch, free_bytes, memory_bytes = (
            int(capability.replace(".", "")),
            int(free) * MIB,
            (int(free) + int(used)) * MIB,
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        names = ", ".join(stem.upper() for stem in list_presets("gpus"))
        raise InputError(f"nvidia-smi found no GPU to plan for. Pass --gpu with one of {names}.") from None
    # nvidia-smi does not count SMs, so the nearest preset stands in. They move a workspace by under 1 MiB.
    nearest = min(_preset_gpus(), key=lambda gpu: (gpu.name != name, abs(gpu.arch - arch), -gpu.sm_count))
    return Device(name=printable(name), arch=arch, sm_count=nearest.sm_count, memory_bytes=memory_bytes), free_bytes


def _preset_gpus() -> list[Device]:
    return [_load_gpu(path) for path in list_presets("gpus").values()]


def _load_gpu(path: Path) -> Device:
    values = known_keys(load_yaml(path), ("name", "arch", "sm_count", "memory"), path)
    return Device(
        name=printable(parse_text(values.get("name"), f"name in {path}")),
        arch=parse_count(values.get("arch"), f"arch in {path}", least=50, most=999),
        sm_count=parse_count(values.get("sm_count"), f"sm_count in {path}", most=4096),
        memory_bytes=parse_bytes(values.get("memory"), f"memory in {path}"),
    )
