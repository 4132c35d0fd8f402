import pytest

from moe_autotune.errors import InputError
from moe_autotune.readers.gpus import find_live_gpu, read_gpu
from moe_autotune.units import MIB, format_bytes
from tests.support import B200, H100


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Put a stand-in on the path that answers for GPU 2 only."""

    def install(answer):
        (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\n[ "$1" = --id=2 ] && echo "{answer}"\n')
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    return install


@pytest.mark.parametrize("name", ["h100", "H100", "NVIDIA H100", "NVIDIA H100 80GB HBM3", "NVIDIA_H100_80GB_HBM3"])
def test_a_preset_by_its_name_or_the_drivers(tmp_path, name):
    assert read_gpu(name, tmp_path) == H100


def test_presets_hold_usable_memory(tmp_path):
    assert read_gpu("B200", tmp_path) == B200
    sizes = {
        name: format_bytes(read_gpu(name, tmp_path).memory_bytes) for name in ("A100", "L40S", "H200", "H20", "GB200")
    }
    assert list(sizes.values()) == ["79.25 GiB", "44.39 GiB", "139.80 GiB", "95.00 GiB", "184.31 GiB"]


def test_another_gpu_from_a_file(tmp_path):
    (tmp_path / "mine.yaml").write_text("Name: Mine\narch: 120\nsm-count: 188\nmemory: 95 GiB")
    assert read_gpu("mine.yaml", tmp_path).sm_count == 188
    (tmp_path / "mine.yaml").write_text("name: Mine\narch: 120\nsm_cout: 188\nmemory: 95 GiB")
    with pytest.raises(InputError, match="Did you mean sm_count"):
        read_gpu("mine.yaml", tmp_path)


def test_the_live_gpu_is_the_first_visible_one(nvidia_smi):
    nvidia_smi("NVIDIA H100 PCIe, 9.0, 60000, 21080")
    device, free_bytes = find_live_gpu()
    assert (device.arch, device.sm_count, device.memory_bytes, free_bytes) == (90, 114, 81080 * MIB, 60000 * MIB)


@pytest.mark.parametrize("answer", [None, "No devices were found", "NVIDIA GB10, 12.1, [N/A], [N/A]"])
def test_without_a_live_gpu_the_presets_are_offered(nvidia_smi, answer):
    if answer:
        nvidia_smi(answer)
    with pytest.raises(InputError, match=r"--gpu .*H100"):
        find_live_gpu()
