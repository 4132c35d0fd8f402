"""The candidates for vLLM's and SGLang's kernels."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_autotune.backends import make_space
from moe_autotune.core.device import Device
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import GIB
from moe_autotune.engines.triton.space import config_of, down_config, up_config
from tests.support import B200, H100, run_cli

A100, L40S = Device(name="NVIDIA A100", arch=80), Device(name="NVIDIA L40S", arch=89)
BACKENDS = ("vllm_triton", "sglang_triton")
QWEN3 = {"num_experts": 128, "top_k": 8, "hidden_size": 2048, "intermediate_size": 768}

spaces = st.builds(
    make_space,
    st.sampled_from(BACKENDS),
    st.builds(
        Problem,
        num_experts=st.integers(8, 512),
        top_k=st.integers(1, 8),
        hidden_size=st.integers(1, 64).map(lambda n: 128 * n),
        intermediate_size=st.integers(1, 4096) | st.integers(1, 64).map(lambda n: 128 * n),
        precision=st.sampled_from(["bf16", "fp16", "fp8", "fp8_block"]),
        ep_size=st.integers(1, 8),
    ),
    st.sampled_from([A100, L40S, H100, B200]),
).filter(lambda space: not space.unsupported())
token_counts = st.integers(0, 17).flatmap(lambda power: st.integers(2**power, 2 ** (power + 1)))


@settings(max_examples=30)
@given(spaces, token_counts)
def test_every_problem_has_a_valid_default_and_distinct_candidates_that_fit(space, tokens):
    """A third of the 1,920 that vLLM's script times cannot fit in shared memory (SGLang pull request 29484)."""
    candidates = space.candidates(tokens)
    assert space.rejects(candidates.default, tokens) is None
    assert len({tuple(change.values()) for change in candidates.stages[0]}) == len(candidates.stages[0]) >= 64
    for change in candidates.stages[0]:
        assert space.shared_bytes(change) <= space.device.shared_bytes
        assert space.rejects(candidates.default.changed(change), tokens) is None


@pytest.mark.parametrize(
    ("device", "precision", "most_sums"), [(H100, "bf16", 128), (H100, "fp8_block", 64), (B200, "bf16", 512)]
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_tiles_whose_sums_cannot_stay_in_registers_are_left_out(backend, device, precision, most_sums):
    configs = make_space(backend, Problem(**QWEN3, precision=precision), device).candidates(8192).stages[0]
    assert max(c["BLOCK_SIZE_M"] * c["BLOCK_SIZE_N"] // (32 * c["num_warps"]) for c in configs) == most_sums


@given(spaces, token_counts, token_counts)
def test_the_workspace_never_falls_as_tokens_grow(space, tokens, more):
    assert space.workspace_bytes(tokens) <= space.workspace_bytes(tokens + more)


def test_vllms_workspace_is_neither_chunked_nor_shrunk_by_expert_parallelism():
    shape = {"num_experts": 256, "top_k": 8, "hidden_size": 7168, "intermediate_size": 256}
    whole, split = (make_space("vllm_triton", Problem(**shape, ep_size=ep), H100) for ep in (1, 8))
    assert sum(whole.buffer_bytes(32768)) == 7 * GIB
    assert (
        whole.call_memory().workspace_bytes(32768)
        == split.call_memory().workspace_bytes(32768)
        == pytest.approx(7 * GIB, rel=1e-3)
    )


@given(
    st.sampled_from(BACKENDS),
    st.dictionaries(
        st.sampled_from(["BLOCK_SIZE_M", "num_stages", "down_num_warps", "down_BLOCK_SIZE_M", "SPLIT_K", ""]),
        st.sampled_from([0, -16, 10**30, True, "16"]),
        min_size=1,
    ),
)
def test_a_tactic_from_a_damaged_file_is_rejected_with_a_reason(backend, changes):
    space = make_space(backend, Problem(**QWEN3), H100)
    assert space.rejects(space.default(8).changed(changes), 8)


@pytest.mark.parametrize(
    ("engine", "folder"),
    [("vllm", "model_executor/layers/fused_moe/configs"), ("sglang", "srt/layers/moe/moe_runner/triton_utils/configs")],
)
def test_every_row_that_an_engine_bundles_for_hopper_can_be_the_baseline(engine, folder):
    tables = (Path(importlib.util.find_spec(engine).origin).parent / folder).rglob("E=*NVIDIA_H[12]00*.json")
    tables = [path for path in tables if re.search(r"(HBM3|H200|fp8_w8a8|128\]|True)\.json$", path.name)]
    tables = [path for path in tables if "dtype=int" not in path.name]
    assert len(tables) > 50
    for path in tables:
        precision = "fp8_block" if "block_shape" in path.name else "fp8" if "fp8" in path.name else "bf16"
        space = make_space(f"{engine}_triton", Problem(**QWEN3, precision=precision), H100)
        rows = [row for key, row in json.loads(path.read_text()).items() if key.isdigit()]
        assert [row for row in rows if space.rejects(space.tactic_from(row), 1)] == [], path.name


@pytest.mark.parametrize(
    ("device", "precision", "down_tma"),
    [(H100, "bf16", True), (B200, "fp8_block", True), (H100, "fp8", False), (A100, "bf16", False)],
)
def test_sglangs_second_gemm_is_searched_apart_and_with_tma_only_where_that_is_safe(device, precision, down_tma):
    listing = list(make_space("sglang_triton", Problem(**QWEN3, precision=precision), device).listing(512))
    pairs = [(up_config(tactic.params), down_config(tactic.params)) for tactic in listing]
    assert all(up["BLOCK_SIZE_M"] == down["BLOCK_SIZE_M"] for up, down in pairs)
    assert any(up["BLOCK_SIZE_N"] != down["BLOCK_SIZE_N"] for up, down in pairs)
    assert any(down.get("USE_TMA") for _, down in pairs) == down_tma


def test_vllm_takes_one_configuration_for_both_gemms():
    space = make_space("vllm_triton", Problem(**QWEN3), H100)
    down = {f"down_{name}": value for name, value in space.default(1).params.items() if name != "BLOCK_SIZE_M"}
    assert space.rejects(space.default(1).changed(down), 1)
    assert "shared memory" in space.rejects(Tactic(space.name, config_of(256, 256, 256, 1, 8, 5)), 1)


@pytest.mark.parametrize(
    ("changes", "device", "words"),
    [
        ({"precision": "nvfp4"}, B200, "not nvfp4"),
        ({"precision": "fp8"}, A100, "needs sm_89"),
        ({"precision": "fp8_block", "intermediate_size": 48}, H100, "multiple of 32"),
        ({"activation": Activation(alpha=2)}, H100, "has no swiglu"),
    ],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_what_an_engine_cannot_run_is_said(backend, changes, device, words):
    assert words in make_space(backend, Problem(**{**QWEN3, **changes}), device).unsupported()


def test_tactics_lists_vllms_parameter_names_with_the_leading_tiles_first():
    result = run_cli("tactics", "qwen3-30b-a3b", "--gpu", "H100", "--backend", "vllm_triton", "--limit", 9, "--json")
    for bucket in json.loads(result.stdout)["buckets"]:
        assert {tuple(tactic["params"]) for tactic in bucket["tactics"]} == {tuple(config_of(*range(6)))}
        assert len({tuple(tactic["params"].values())[:3] for tactic in bucket["tactics"]}) >= 8


@pytest.mark.parametrize("backend", BACKENDS)
def test_tactics_compiles_the_engines_kernel_without_a_gpu(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("SGLANG_CACHE_DIR", str(tmp_path))
    options = ("--gpu", "H100", "--backend", backend, "--tune-max-num-tokens", 1, "--limit", 1)
    result = run_cli("tactics", "qwen3-30b-a3b-fp8", *options, "--compile", "--json")
    ((tactic,),) = (bucket["tactics"] for bucket in json.loads(result.stdout)["buckets"])
    estimate = make_space(backend, Problem(**QWEN3, precision="fp8_block"), H100).shared_bytes(tactic["params"])
    assert estimate <= tactic["compiled"]["shared_bytes"] <= estimate + 2048
    assert tactic["compiled"]["spill_bytes"] == 0 < tactic["compiled"]["registers"]
