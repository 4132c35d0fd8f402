"""GPUs: a preset, a file in the same form, or the live one. Needs no torch."""

import os
import re
from dataclasses import replace
from pathlib import Path

from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError, UnavailableError
from moe_autotune.core.values import key_name, parse_bytes, parse_count, parse_text, printable, shown
from moe_autotune.readers.files.documents import known_keys, load_yaml
from moe_autotune.readers.files.presets import list_presets, local_path
from moe_autotune.readers.nvml import query_gpu

_KEYS = ("name", "aliases", "arch", "sm_count", "memory", "host_memory")
_OPTIONAL_WORDS = re.compile("nvidia|geforce|blackwell|edition")


def read_gpu(name: str, base_dir: Path) -> Device:
    """A preset, by its own name, an alias or the driver's name, or a YAML file."""
    if name.lower().endswith((".yaml", ".yml")):
        return _device(local_path(name, base_dir))
    for stem, path in list_presets("gpus").items():
        values = load_yaml(path)
        spellings = [stem, values["name"], *values.get("aliases", ())]
        if _essence(name) in map(_essence, spellings):
            return _device(path)
    # No preset is suggested: the nearest name is often of another architecture, as the A10 is to the A100.
    raise InputError(
        f"Unknown GPU {shown(name)}. The presets are {', '.join(_preset_names())}. "
        "For another GPU, give a YAML file with its name, arch, sm_count and memory."
    )


def find_live_gpu() -> tuple[Device, int]:
    """The first visible GPU and its free bytes."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    first = visible.split(",")[0].strip()
    try:
        device, free_bytes = query_gpu(first)
    except UnavailableError as error:
        names = ", ".join(_preset_names())
        cause = str(error).removesuffix(".")
        raise InputError(f"There is no GPU to plan for: {cause}. Pass --gpu with one of {names}.") from None
    if not device.sm_count:
        device = replace(device, sm_count=_nearest_preset(device).sm_count)
    return device, free_bytes


def _essence(name: str) -> str:
    """What tells one GPU from another: `NVIDIA GeForce RTX-4090` is `rtx4090`, and `A100 40G` is `a10040gb`."""
    letters = re.sub("[^a-z0-9]", "", key_name(name))
    letters = _OPTIONAL_WORDS.sub("", letters)
    return re.sub(r"(?<=\d)g$", "gb", letters)


def _preset_names() -> list[str]:
    return [stem.upper() for stem in list_presets("gpus")]


def _nearest_preset(device: Device) -> Device:
    """It stands in where NVML does not count SMs. They move a workspace by under 1 MiB."""

    def distance(preset: Device) -> tuple[bool, int, int]:
        return preset.name != device.name, abs(preset.arch - device.arch), -preset.sm_count

    return min(map(_device, list_presets("gpus").values()), key=distance)


def _device(path: Path) -> Device:
    values = known_keys(load_yaml(path), _KEYS, path)
    name = parse_text(values.get("name"), f"name in {path}")
    return Device(
        name=printable(name),
        arch=parse_count(values.get("arch"), f"arch in {path}", least=50, most=999),
        sm_count=parse_count(values.get("sm_count"), f"sm_count in {path}", most=4096),
        memory_bytes=parse_bytes(values.get("memory"), f"memory in {path}"),
        host_bytes=parse_bytes(values["host_memory"], f"host_memory in {path}") if "host_memory" in values else 0,
    )
