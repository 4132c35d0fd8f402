"""Nothing that is exported from a stand-in GPU is picked up on a real one. Only the device's name sees to that."""

import importlib.util
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from moe_autotune.backends import make_runner
from moe_autotune.cache import TacticCache
from moe_autotune.core.environment import describe_device
from moe_autotune.export.flashinfer_export import FILE_NAME
from moe_autotune.readers.files.presets import list_presets
from moe_autotune.readers.gpus import read_gpu
from tests.rehearsal.scenario import NAME, output_of, small_problem
from tests.support import TRITON_BACKENDS, made_up_cache, run_cli

pytestmark = pytest.mark.rehearsal

STAND_INS = "H100", "A100", "L40S", "B200"
TABLE_MODULES = {
    "vllm": "vllm.model_executor.layers.fused_moe.fused_moe",
    "sglang": "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config",
}


def real_names():
    return [read_gpu(preset, None).name for preset in list_presets("gpus")]


def export(backend, engine, folder):
    """Export a cache of the live device, and give the variables that switch it on."""
    made_up_cache(small_problem(), describe_device("cuda"), backend).save(folder / "tuned.cache.json")
    done = run_cli("export", folder / "tuned.cache.json", "--engine", engine, "-o", folder / "export", "--json")
    assert done.exit_code == 0, done.stderr
    (exported,) = json.loads(done.stdout)["exports"]
    return exported["environment"]


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]


def is_sglangs_own(table):
    package = Path(importlib.util.find_spec("sglang").origin).parent
    bundled = package / "srt/layers/moe/moe_runner/triton_utils/configs" / table.parent.name / table.name
    return bundled.exists() and json.loads(bundled.read_text()) == json.loads(table.read_text())


def test_cuda_gives_the_name():
    assert [torch.cuda.get_device_name(index) for index in range(2)] == [NAME] * 2


@pytest.mark.parametrize("gpu", STAND_INS)
def test_nvml_gives_the_name_and_the_sm_count(gpu):
    code = "from moe_autotune.readers.gpus import *; gpu, _ = find_live_gpu(); print(gpu.name, gpu.sm_count)"
    printed = output_of("python", "-c", code, REHEARSE_GPU=gpu, CUDA_VISIBLE_DEVICES="GPU-02")
    sm_count = {"H100": 132, "A100": 108, "L40S": 142, "B200": 148}[gpu]
    assert printed.strip() == f"{NAME.replace('H100', gpu)} {sm_count}"


@pytest.mark.parametrize("engine", TRITON_BACKENDS)
def test_an_engine_finds_the_exported_table_under_no_other_name(tmp_path, engine):
    variables = export(TRITON_BACKENDS[engine], engine, tmp_path)
    for path in files_in(tmp_path / "export"):
        assert NAME.replace(" ", "_") in path.name or NAME in path.read_text() or is_sglangs_own(path)

    stand_ins = [NAME.replace("H100", gpu) for gpu in STAND_INS]
    names = [*stand_ins, *real_names()]
    printed = output_of(sys.executable, "-m", __name__, engine, tmp_path / "tuned.cache.json", *names, **variables)
    lookups = json.loads(printed.splitlines()[-1])
    assert [name for name in names if lookups[name]["found"]] == [NAME]
    # vLLM gives a whole family of GPUs one file name, so no stand-in may look like a member of it.
    assert all("Stand-in" in lookups[name]["file"] for name in stand_ins)


def look_up_tables(engine, cache_path, *names):
    """What the engine's own loader does on a GPU of each name."""
    cache = TacticCache.load(cache_path)
    make_runner(cache.space(cache.recommended), torch.device("cuda")).prepare()
    tables, problem = sys.modules[TABLE_MODULES[engine]], cache.problem
    shape = problem.num_experts, problem.intermediate_size, None
    lookups = {}
    for name in names:
        tables.get_moe_configs.cache_clear()
        if engine == "vllm":
            tables.get_device_name_as_file_name.cache_clear()
            renamed = mock.patch.object(type(tables.current_platform), "get_device_name", return_value=name)
        else:
            renamed = mock.patch.object(tables, "get_device_name", return_value=name)
        with renamed:
            lookups[name] = {"file": tables.get_config_file_name(*shape), "found": bool(tables.get_moe_configs(*shape))}
    return lookups


def test_flashinfer_loads_the_exported_tactics_under_no_other_name(tmp_path):
    from flashinfer.autotuner import AutoTuner

    export("flashinfer_cutlass", "vllm", tmp_path)
    for path in files_in(tmp_path / "export"):
        # A store's entries are reached only through the hash of its manifest.
        named = path.parents[1] / "manifest.json" if path.parent.name == "entries" else path
        assert NAME in named.read_text()

    def loads_on(name):
        with (
            mock.patch("torch.cuda.get_device_name", return_value=name),
            mock.patch.object(AutoTuner, "_instance", None),
        ):
            return AutoTuner.get().load_configs(tmp_path / "export" / FILE_NAME)

    assert list(filter(loads_on, [NAME, *real_names()])) == [NAME]


if __name__ == "__main__":
    print(json.dumps(look_up_tables(*sys.argv[1:])))
