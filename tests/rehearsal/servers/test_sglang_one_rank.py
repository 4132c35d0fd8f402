"""One rank of a full-size DeepSeek-V3 in SGLang, beside `plan`."""

import shlex

import pytest

from tests.rehearsal.launches import read_launches
from tests.rehearsal.one_rank import play_one_rank
from tests.rehearsal.scenario import command_record
from tests.rehearsal.sglang_server import only_models

pytestmark = [pytest.mark.rehearsal, pytest.mark.usefixtures("stand_in_log")]

SERVE = shlex.split(
    "sglang serve deepseek-ai/DeepSeek-V3 --tp-size 8 --attn-dp-size 8 --ep-size 8 "
    "--cuda-graph-max-bs-decode 1 --disable-prefill-cuda-graph"
)


def test_plan_foretells_the_kernel_the_weights_and_the_kv_cache(tmp_path):
    variables = {"REHEARSE_GPU": "H200", "REHEARSE_LAUNCHES": tmp_path / "launches", **only_models("deepseek_v2")}
    record = play_one_rank(SERVE, tmp_path, **variables)
    plan = command_record("plan", "--gpu=H200", *SERVE)

    assert (record["error"], plan["verdict"]) == (None, "fits")
    assert record["kernels"] == [plan["kernel"]["name"]] == ["triton"]
    names = {launch.name for launch in read_launches(tmp_path / "launches")}
    assert {"triton.fused_moe_kernel", "deep_gemm.fp8_gemm_nt"} <= names  # the second is for the dense layers
    assert plan["memory"]["weights_bytes"] == pytest.approx(record["weights_bytes"], rel=0.025)
    least_bytes, most_bytes = plan["memory"]["kv_cache_range_bytes"]
    assert least_bytes <= record["kv_cache_bytes"] <= most_bytes
    assert record["peak_bytes"] >= plan["memory"]["workspace_bytes"]
