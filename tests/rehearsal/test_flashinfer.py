"""`flashinfer_cutlass` from `tune` to `export`, `verify` and `TunedMoE`."""

import json

import pytest

from moe_autotune import TacticCache
from moe_autotune.core.formats.kernel_rounding import WEIGHT_ONLY
from tests.rehearsal.scenario import ONE_GPU, check_serving, command_record, failed_trials, job_flags, tune_arguments
from tests.support import run_cli

pytestmark = [pytest.mark.rehearsal, pytest.mark.usefixtures("stand_in_log")]

BACKEND = "flashinfer_cutlass"
CAP = 4


def tune_and_export(precision, folder, **variables):
    record = command_record(*tune_arguments(BACKEND, precision, CAP, folder / "tuned"), **variables)
    cache = TacticCache.load(record["cache"])
    result = cache.backends[BACKEND]
    assert result.buckets == (1, 2, 4)
    assert failed_trials(result) == []
    exported = run_cli("export", record["cache"], "--engine=vllm", "-o", folder / "export", "--json")
    (export,) = json.loads(exported.stdout)["exports"]
    job = *job_flags(precision), f"--max-num-batched-tokens={CAP}", *export["flags"]
    return cache, ("verify", folder / "export", *job)


@pytest.mark.parametrize(("precision", "variables"), [("bf16", {}), ("fp8_block", ONE_GPU)], ids=["bf16", "fp8_block"])
def test_tune_export_verify_and_serve(tmp_path, precision, variables):
    cache, verify = tune_and_export(precision, tmp_path, **variables)
    verified = run_cli(*verify)
    assert verified.exit_code == 0, verified.stdout
    check_serving(cache, "cuda:0")


def test_mxfp4_tunes_and_serves_with_bf16_inputs_on_an_h100(tmp_path):
    cache, verify = tune_and_export("mxfp4", tmp_path, **ONE_GPU)
    assert "mxfp8" not in verify
    assert max(winner.gain for winner in cache.backends[BACKEND].winners) > 1.1
    verified = run_cli(*verify)
    assert verified.exit_code == 0, verified.stdout
    check_serving(cache, "cuda:0", WEIGHT_ONLY)


def test_nvfp4_tunes_on_a_b200_and_its_export_is_stale_on_an_h100(tmp_path):
    b200 = {"REHEARSE_GPU": "B200", **ONE_GPU}
    cache, verify = tune_and_export("nvfp4", tmp_path, **b200)
    assert cache.environment.device.arch == 100
    assert max(winner.gain for winner in cache.backends[BACKEND].winners) > 1.1
    assert command_record(*verify, **b200)["ok"]
    assert run_cli(*verify).exit_code == 1
