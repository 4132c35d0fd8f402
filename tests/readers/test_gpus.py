import pytest

from moe_autotune.core.errors import InputError
from moe_autotune.core.units import format_bytes
from moe_autotune.readers.files.presets import list_presets
from moe_autotune.readers.gpus import read_gpu
from tests.support import B200, H100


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


@pytest.mark.parametrize(
    ("spellings", "arch", "sm_count", "memory"),
    [
        ("RTX PRO 6000|rtx_pro_6000|RTXPRO6000|NVIDIA RTX PRO 6000 Blackwell|RTX 6000 Pro", 120, 188, "94.97 GiB"),
        ("RTX 5090|5090|NVIDIA GeForce RTX 5090|rtx5090", 120, 170, "31.36 GiB"),
        ("RTX 4090|4090|GeForce_RTX_4090", 89, 128, "23.52 GiB"),
        ("GH200|GH200 96GB|NVIDIA GH200 480GB", 90, 132, "94.50 GiB"),
        ("H800|h800-80g", 90, 132, "79.18 GiB"),
        ("H20-3e|NVIDIA H20-3e|H20 141 GB", 90, 78, "139.80 GiB"),
        ("GB300|NVIDIA GB300|gb300 nvl72", 103, 152, "276.50 GiB"),
        ("GB10|DGX Spark|dgx_spark_gb10", 121, 48, "121.69 GiB"),
        ("RTX 3090|3090", 86, 82, "23.56 GiB"),
        ("A800|A800 80G", 80, 108, "79.25 GiB"),
        ("RTX PRO 5000|rtx_pro_5000 72gb", 120, 110, "71.12 GiB"),
        ("L20", 89, 92, "44.39 GiB"),
        ("L4|nvidia-l4", 89, 58, "22.03 GiB"),
        ("A10", 86, 72, "22.06 GiB"),
        ("A100 40 GB|a100-40g|NVIDIA A100-SXM4-40GB", 80, 108, "39.49 GiB"),
        ("A100|A100 80GB", 80, 108, "79.25 GiB"),
    ],
)
def test_the_spellings_that_people_use(tmp_path, spellings, arch, sm_count, memory):
    (gpu,) = {read_gpu(name, tmp_path) for name in spellings.split("|")}
    assert (gpu.arch, gpu.sm_count, format_bytes(gpu.memory_bytes)) == (arch, sm_count, memory)


@pytest.mark.parametrize("name", ["A10G", "L40", "RTX 6000", "RTX 4090 D", "GH200 144GB", "H200 NVL", "NVIDIA"])
def test_a_similar_name_is_another_gpu(tmp_path, name):
    with pytest.raises(InputError, match="Unknown GPU") as error:
        read_gpu(name, tmp_path)
    assert "Did you mean" not in str(error.value)


def test_no_preset_hides_another(tmp_path):
    for stem, path in list_presets("gpus").items():
        gpu = read_gpu(str(path), tmp_path)
        assert read_gpu(stem, tmp_path) == read_gpu(gpu.name, tmp_path) == gpu
