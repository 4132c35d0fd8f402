from pathlib import Path

import pytest

from moe_autotune.readers.job import read_job
from moe_autotune.tuning.layer_setup import layer_space


@pytest.mark.parametrize("variable", ["VLLM_TUNED_CONFIG_FOLDER", "MOE_AUTOTUNE_KERNELS"])
def test_a_timing_holds_only_while_the_files_behind_it_are_the_same(tmp_path, variable):
    job = read_job({"server_args": f"{variable}={tmp_path} vllm serve qwen3-30b-a3b", "gpu": "H100"}, Path())

    def conditions_with(table):
        (tmp_path / "table.json").write_text(table)
        return layer_space(job, "triton", job.problems()[0], job.gpu).conditions()

    first = conditions_with('{"1": {"BLOCK_SIZE_M": 16}}')
    assert conditions_with('{"1": {"BLOCK_SIZE_M": 32}}') != first
    assert conditions_with('{"1": {"BLOCK_SIZE_M": 16}}') == first
