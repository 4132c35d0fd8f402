import json
import logging

import pytest

import moe_autotune
from tests.support import TINY, TINY_FLAGS, run_cli

SIZES = {"num_experts": 16, "top_k": 4, "hidden_size": 64, "intermediate_size": 32}


@pytest.mark.parametrize(
    "call",
    [
        lambda: moe_autotune.plan("deepseek-v3", gpu="H200", dp=8, ep=True, max_num_batched_tokens="16k"),
        lambda: moe_autotune.plan("vllm serve deepseek-v3 -dp 8 -ep --max-num-batched-tokens 16k", gpu="H200"),
    ],
)
def test_plan_gives_what_the_command_prints(call):
    words = "plan", "deepseek-v3", "--gpu", "H200", "-dp", 8, "-ep", "--max-num-batched-tokens", "16k"
    result = call()
    assert result.to_dict() == json.loads(run_cli(*words, "--json").stdout)
    assert result.verdict == result.to_dict()["verdict"]
    assert str(result).split() == run_cli(*words).stdout.split()


def test_bad_keywords_are_input_errors(tmp_path):
    with pytest.raises(moe_autotune.InputError, match="memory"):
        moe_autotune.plan("deepseek-v3", gpu="H200", memory_buget="1GiB")
    with pytest.raises(moe_autotune.InputError, match="device"):
        moe_autotune.tune(**SIZES, device="tpu", output=tmp_path)


def test_tune_returns_its_caches_and_the_command_resumes_from_it(tmp_path, caplog, capsys):
    with caplog.at_level(logging.INFO, "moe_autotune"):
        (cache,) = moe_autotune.tune(**SIZES, output=tmp_path, device="cpu", tune_max_num_tokens=1, seed=0)
    assert (cache.problem, cache.buckets) == (TINY, (1,))
    assert "Tuning" in caplog.text and capsys.readouterr() == ("", "")
    again = run_cli("tune", *TINY_FLAGS, "-o", tmp_path, "--device", "cpu", "--tune-max-num-tokens", 1, "--json")
    assert json.loads(again.stdout)["trials_run"] == 0


@pytest.mark.parametrize(("where", "backend"), [(("--device", "cpu"), "cpu"), (("--gpu", "H100"), "triton")])
def test_a_dry_run_says_what_it_would_tune_and_writes_nothing(tmp_path, where, backend):
    result = run_cli(
        "tune", *TINY_FLAGS, *where, "--tune-max-num-tokens", 4, "-o", tmp_path / "x", "--dry-run", "--json"
    )
    first = json.loads(result.stdout)["tasks"][0]
    assert (first["backend"], first["buckets"]) == (backend, [1, 2, 4])
    assert not list(tmp_path.iterdir())
