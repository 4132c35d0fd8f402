import json

import pytest

from tests.support import H100, run_cli

QWEN = ("tactics", "qwen3-30b-a3b", "--gpu", "H100")


@pytest.mark.parametrize(
    ("backend", "name"), [("triton", "up_block_m"), ("vllm_triton", "BLOCK_SIZE_M"), ("cpu", "gemm")]
)
def test_each_bucket_lists_distinct_tactics_in_the_backends_own_names(backend, name):
    result = run_cli(*QWEN, "--backend", backend, "--tune-max-num-tokens", 3, "--limit", 3, "--json")
    buckets = json.loads(result.stdout)["buckets"]
    assert [bucket["tokens"] for bucket in buckets] == [1, 2, 3]
    for tactics in (bucket["tactics"] for bucket in buckets):
        assert len(set(map(str, tactics))) == 3
        assert all(name in tactic["params"] and tactic["compiled"] is None for tactic in tactics)


def test_compiling_needs_no_gpu():
    args = *QWEN, "--tune-max-num-tokens", 1, "--limit", 1, "--compile"
    ((tactic,),) = (bucket["tactics"] for bucket in json.loads(run_cli(*args, "--json").stdout)["buckets"])
    assert 0 < tactic["compiled"]["shared_bytes"] <= H100.shared_bytes
    assert f"{tactic['compiled']['registers']} registers,   0 B spilled" in run_cli(*args).stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--limit", "0"], "--limit"),
        (["--precision", "int4"], "no int4 kernels"),
        (["--backend", "triton", "--backend", "cpu"], "one backend at a time"),
        (["--backend", "flashinfer_cutlass", "--compile"], "Leave out --compile"),
    ],
)
def test_refusals(flags, words):
    result = run_cli(*QWEN, *flags)
    assert result.exit_code == 2 and words in result.stderr
