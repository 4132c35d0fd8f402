"""Our runners against the installed vLLM and SGLang."""

import dataclasses
import itertools
import sys

import pytest
import torch

from moe_autotune.backends import make_runner, make_space
from moe_autotune.core.device import Device
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.core.tactic import Tactic
from moe_autotune.engines.triton.space import config_of
from tests.engines import cpu_engines
from tests.support import H100

BACKENDS = ("vllm_triton", "sglang_triton")
L40S = Device(name="NVIDIA L40S", arch=89, sm_count=142)
H200 = dataclasses.replace(H100, name="NVIDIA H200")
TILE = config_of(16, 64, 64, 16, 8, 2)  # no engine's default
DOWN_TILE = {f"down_{name}": v for name, v in config_of(16, 128, 128, 1, 4, 4).items() if name != "BLOCK_SIZE_M"}


def small(**changes):
    return Problem(**{"num_experts": 4, "top_k": 2, "hidden_size": 128, "intermediate_size": 128, **changes})


CASES = {
    "bf16": (small(), H100, 5),
    "fp16, ragged": (small(precision="fp16", hidden_size=80, intermediate_size=48, top_k=3), H100, 20),
    "one token of many experts": (small(num_experts=16), H100, 1),
    "top 1": (small(top_k=1), H100, 3),
    "uneven EP": (small(num_experts=8, ep_size=3, num_local_experts=2), H100, 7),
    "fp8": (small(precision="fp8"), H100, 5),
    "fp8 per channel, EP": (small(precision="fp8", per_channel=True, ep_size=2), H100, 5),
    "fp8 block": (small(precision="fp8_block", hidden_size=256), L40S, 5),
    "fp8 in split blocks of 64": (small(precision="fp8_block", intermediate_size=320, tp_size=2), L40S, 5),
    "fp8 in split blocks of 32": (small(precision="fp8_block", intermediate_size=96, tp_size=8), L40S, 5),
    "gpt-oss": (small(activation=Activation(alpha=1.702, beta=1, limit=2), has_bias=True), H100, 5),
    "clamped, EP": (small(activation=Activation(limit=10), ep_size=2), H100, 5),
    "geglu": (small(activation=Activation("geglu")), H100, 2),
    "geglu_tanh": (small(activation=Activation("geglu_tanh")), H100, 2),
    "relu2": (small(activation=Activation("relu2", gated=False)), H100, 2),
}


# Older releases of SGLang do not split blocks.
@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=() if "split" in name else pytest.mark.every_release) for name in CASES]
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_engines_kernel_runs_our_tactic_and_gives_the_references_result(engine_process, backend, case):
    problem, device, tokens = CASES[case]
    assert make_space(backend, problem, device).unsupported() is None
    tile = {**TILE, "BLOCK_SIZE_K": 32} if "32" in case else TILE
    result = engine_process(cpu_engines.run_layer, backend, problem, device, Tactic(backend, tile), tokens)
    assert result["mismatch"] is None
    assert [{name: launch[name] for name in TILE} for launch in result["launched"]] == [tile, tile]
    assert result["compiled"] == result["launched"]  # or compiling ahead would build kernels that are never used


@pytest.mark.every_release
@pytest.mark.parametrize(("backend", "precision"), [("vllm_triton", "fp8_block"), ("sglang_triton", "bf16")])
def test_the_later_stages_offer_only_what_this_release_runs(engine_process, backend, precision):
    problem = small(precision=precision)
    for stage in engine_process(cpu_engines.later_stages, backend, problem, H100, 5):
        tactic = Tactic(backend, {**TILE, **stage[0]})
        result = engine_process(cpu_engines.run_layer, backend, problem, H100, tactic, 5)
        assert result["mismatch"] is None
        assert result["launched"][1]["BLOCK_SIZE_N"] == tactic.params.get("down_BLOCK_SIZE_N", TILE["BLOCK_SIZE_N"])


@pytest.mark.parametrize("precision", ["bf16", "fp8_block"])
@pytest.mark.parametrize(("up_tma", "down_tma"), [(True, False), (False, True)])
def test_sglangs_second_gemm_takes_its_own_tile_and_tma(engine_process, precision, up_tma, down_tma):
    tactic = Tactic("sglang_triton", {**TILE, **DOWN_TILE, "USE_TMA": up_tma, "down_USE_TMA": down_tma})
    problem = small(precision=precision, intermediate_size=256, ep_size=2)
    result = engine_process(cpu_engines.run_layer, "sglang_triton", problem, H100, tactic, 5)
    up, down = result["launched"]
    assert result["mismatch"] is None
    assert (up["BLOCK_SIZE_N"], down["BLOCK_SIZE_N"], down["num_stages"]) == (64, 128, 4)
    assert [launch["args"][3] is not None for launch in (up, down)] == [up_tma, down_tma]  # the weights' descriptor
    assert result["compiled"] == result["launched"]


@pytest.mark.parametrize("precision", ["bf16", "fp8", "fp8_block"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_workspace_figure_bounds_what_the_engine_allocates_closely(engine_process, backend, precision):
    problem, tokens = small(precision=precision, hidden_size=512, intermediate_size=256, top_k=4, ep_size=2), 4096
    tactic = Tactic(backend, config_of(256, 64, 64, 1, 4, 2))
    allocated = engine_process(cpu_engines.allocated_bytes, backend, problem, H100, tactic, tokens)
    assert allocated <= make_space(backend, problem, H100).workspace_bytes(tokens) <= 1.1 * allocated


@pytest.mark.every_release
@pytest.mark.parametrize("device", [H100, L40S], ids=["H100", "L40S"])
@pytest.mark.parametrize("precision", ["bf16", "fp8", "fp8_block"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_without_a_table_our_default_is_the_engines(engine_process, backend, precision, device):
    problem = small(num_experts=12, precision=precision)
    sizes = [size + step for size in (1, 4, 8, 12, 16, 32, 64, 96, 128, 512, 1547, 8192) for step in (0, 1)]
    space = make_space(backend, problem, device)
    assert engine_process(cpu_engines.look_up, backend, problem, device, {}, sizes) == list(map(space.default, sizes))


def test_sglang_still_fails_on_split_blocks_of_the_widths_that_we_refuse(engine_process):
    problem = small(precision="fp8_block", intermediate_size=192, tp_size=8)
    assert "between 128 and 256" in make_space("sglang_triton", problem, L40S).unsupported()
    assert "A_scale.shape[-1]" in engine_process(cpu_engines.failing_line, "sglang_triton", problem, L40S)


@pytest.mark.parametrize(("backend", "width"), [(BACKENDS[0], 192), (BACKENDS[0], 96), (BACKENDS[1], 64)])
def test_split_blocks_have_the_engines_default_and_name_and_every_leading_tile_is_right(engine_process, backend, width):
    problem, sizes = small(precision="fp8_block", intermediate_size=width, tp_size=8), [1, 5, 9, 17, 65]
    space = make_space(backend, problem, L40S)
    assert engine_process(cpu_engines.look_up, backend, problem, L40S, {}, sizes) == list(map(space.default, sizes))
    assert engine_process(cpu_engines.table_name, backend, problem, L40S) == space.table_name()
    for tactic in itertools.islice(space.listing(5), 3):
        result = engine_process(cpu_engines.run_layer, backend, problem, L40S, tactic, 5)
        assert result["mismatch"] is None and result["compiled"] == result["launched"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_baseline_is_the_engines_bundled_row(engine_process, backend):
    qwen3 = Problem(num_experts=128, top_k=8, hidden_size=2048, intermediate_size=768)
    (bundled,) = engine_process(cpu_engines.look_up, backend, qwen3, H200, {}, [4096])
    assert bundled != make_space(backend, qwen3, H200).default(4096)
    assert engine_process(cpu_engines.baseline, backend, qwen3, H200, 4096) == bundled


def test_a_failed_call_does_not_leave_vllms_override_in_force(engine_process):
    assert engine_process(cpu_engines.override_after_failure, small(), H100) is None


@pytest.mark.parametrize(
    ("backend", "module"),
    [("vllm_triton", "vllm.model_executor.layers.fused_moe.config"), ("sglang_triton", "sglang.srt.server_args")],
)
def test_a_release_that_we_cannot_drive_is_unavailable_in_one_line(monkeypatch, backend, module):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(UnavailableError, match=r"\w+ [\d.]+ differs from the releases that we know \(import of"):
        make_runner(make_space(backend, small(), H100), torch.device("cpu")).prepare()


@pytest.mark.parametrize("changes", [{}, {"precision": "fp8_block", "ep_size": 2}, {"top_k": 1}, {"top_k": 6}])
@pytest.mark.parametrize("backend", BACKENDS)
def test_launches_that_share_a_build_key_share_a_binary(engine_process, backend, changes):
    rows = [TILE, config_of(64, 64, 64, 16, 8, 2), {**TILE, "USE_TMA": False}]
    if backend == "sglang_triton":
        rows += [{**TILE, **DOWN_TILE, "down_USE_TMA": tma} for tma in (False, True)]
    tactics, sizes = (
        [Tactic(backend, row) for row in rows],
        (1, 2, 3, 4, 8, 9, 16, 17, 64, 65, 256, 257, 512, 513, 1024, 1025, 8192),
    )
    pairs = engine_process(cpu_engines.specialisations, backend, small(num_experts=64, **changes), H100, tactics, sizes)
    assert len(set(pairs)) == len({key for key, _ in pairs}) < len(pairs)
