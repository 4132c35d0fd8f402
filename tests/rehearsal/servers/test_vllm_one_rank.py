"""GLM-5.2 at full size, with the command of https://github.com/vllm-project/vllm/issues/51071."""

import json
import shlex
import sys

import pytest

from moe_autotune.core.units import GIB
from tests.rehearsal.launches import read_launches
from tests.rehearsal.one_rank import play_one_rank
from tests.rehearsal.scenario import run

pytestmark = [pytest.mark.rehearsal, pytest.mark.usefixtures("stand_in_log")]

SERVE = shlex.split(
    "vllm serve nvidia/GLM-5.2-NVFP4 -pcp 4 -ep --max-num-batched-tokens 32768 --max-model-len 4096 "
    "--moe-backend flashinfer_cutlass --enforce-eager"
)
PUBLISHED_PEAK_GIB = 26.8  # in vLLM's own test of this command


def play(command, folder):
    """The rank's record, and the most tokens that CUTLASS was given at once."""
    record = play_one_rank(command, folder, REHEARSE_GPU="B200", REHEARSE_LAUNCHES=folder / "launches")
    calls = [launch for launch in read_launches(folder / "launches") if launch.name == "cutlass_fused_moe"]
    return record, max(call.settings["tokens"] for call in calls)


def planned_verdict(command):
    done = run(sys.executable, "-m", "moe_autotune", "plan", "--gpu=B200", "--json", *command)
    return json.loads(done.stdout)["verdict"]


def test_the_workspace_of_four_ranks_tokens_leaves_no_kv_cache(tmp_path):
    record, most_tokens = play(SERVE, tmp_path)
    assert (record["kernels"], most_tokens) == (["FlashInferExperts"], 4 * 32768)
    assert record["peak_bytes"] / GIB == pytest.approx(PUBLISHED_PEAK_GIB, abs=0.05)
    assert "No available memory for the cache blocks" in record["error"]
    assert planned_verdict(SERVE) == "does_not_fit"


def test_it_starts_and_answers_with_the_workspace_bounded(tmp_path):
    command = ["MOE_AUTOTUNE_WORKSPACE=auto", *SERVE]
    record, most_tokens = play(command, tmp_path)
    assert record["error"] is None
    assert most_tokens == 512 * 256 // 8
    assert record["kv_cache_bytes"] > 25 * GIB
    assert planned_verdict(command) == "fits"
