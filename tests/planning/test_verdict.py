"""What the verdict counts beside the workspace, and the allocator options that it offers."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.core.units import GIB, MIB
from moe_autotune.planning.notes import find_notes
from moe_autotune.planning.plan import make_plan
from moe_autotune.planning.what_if.remedies import find_remedies
from moe_autotune.readers.job import read_job
from moe_autotune.report.plan_screen import plan_screen
from moe_autotune.server.allocator import Allocation, Allocator

CUTLASS = "flashinfer_cutlass"
VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
PCP4 = "glm-5.2-pcp4 --memory-budget 36GiB"  # room for its workspace once, but not twice
CONNECTOR = """--kv-transfer-config '{"kv_connector": "NixlConnector"}'"""
ALLOCATIONS = st.lists(st.builds(Allocation, st.integers(1, 2**35), st.integers(1, 6), st.booleans()), min_size=1)


def planned(line):
    job = read_job({"server_args": line}, Path())
    return make_plan(job, job.gpu)


def changes(line):
    return [remedy.change for remedy in find_remedies(planned(line))]


@pytest.mark.parametrize("options", ["", "expandable_segments:True", "max_split_size_mb:512"])
@pytest.mark.parametrize("plugin", ["", "MOE_AUTOTUNE_CACHE=DIR"])
def test_the_advised_limit_leaves_room_for_the_calls_input_and_output(options, plugin):
    line = f"{VARIABLE}={options} {plugin} glm-5.2-pcp4 --precision bf16 --memory-budget 30GiB --max-model-len 1M"
    limit = planned(line).call_with(CUTLASS).safe_max_num_batched_tokens
    engine = planned(f"{line} --max-num-batched-tokens {limit}").call_with(CUTLASS)
    input_bytes = output_bytes = 4 * limit * 6144 * 2
    assert engine.verdict == "fits"
    assert engine.profile_run_workspace_bytes + input_bytes + output_bytes <= engine.room_bytes


@pytest.mark.parametrize(
    ("flags", "bytes_per_value"),
    [
        ("--precision bf16", 2 + 2 + 2),  # the input, the output, and the second one that vLLM keeps room for
        ("--precision bf16 --engine sglang", 2 + 2),
        ("--precision fp8", 2 + 1 + 2 + 2),
        ("--precision nvfp4", 2 + 1 / 2 + 1 / 16 + 2 + 2),
        ("--precision nvfp4 -dp 2 -ep", 1 / 2 + 1 / 16 + 2 + 2),
    ],
)
def test_each_tensor_counts_in_its_own_format(flags, bytes_per_value):
    engine = planned(f"qwen3-30b-a3b --gpu B200 {flags}").call_with(CUTLASS)
    routing_bytes, score_bytes = 8 * 8, 4 * engine.space.problem.num_local_experts
    token_bytes = 2048 * bytes_per_value + routing_bytes + score_bytes
    assert engine.profile_run_tensor_bytes == engine.tokens.profile_run * token_bytes


def test_the_engines_tuner_runs_beside_the_calls_tensors():
    line = "qwen3-30b-a3b --gpu B200 --top-k 1 --max-num-batched-tokens 128K --tune-max-num-tokens 128K"
    engine = planned(line).call_with(CUTLASS)
    budget_bytes = engine.tuner_bytes + engine.profile_run_least_bytes + 40 * MIB
    tight = planned(f"{line} --expandable-segments --memory-budget {budget_bytes}").call_with(CUTLASS)
    assert tight.tuner_peak_bytes < budget_bytes and tight.verdict == "does_not_fit"


def test_the_screens_sum_adds_up():
    text = " ".join(plan_screen(planned(PCP4), [], []).split())
    sizes = re.findall(r"([\d.]+) ([GM])iB", text.partition("AT RISK")[2].partition("Kernel")[0])
    workspace, tensors, rounding, call, room, pinned, enough = (float(n) / (1024 if u == "M" else 1) for n, u in sizes)
    assert workspace + tensors + rounding == pytest.approx(call, abs=0.015)
    assert call < room < call + pinned == pytest.approx(enough, abs=0.015)


def test_the_plugins_remedy_names_the_budget_that_makes_its_pieces_small_enough():
    line = "glm-5.2-pcp4 --expandable-segments --memory-budget 6GiB"
    (effect,) = (each.effect for each in find_remedies(planned(line)) if "MOE_AUTOTUNE_CACHE" in each.change)
    budget = re.search(r"--memory-budget \w+", effect)[0]
    tuned = planned(f"glm-5.2-pcp4 {budget}").tuning.backends[CUTLASS].largest
    served = planned(f"MOE_AUTOTUNE_CACHE=DIR {line}")
    assert tuned.runtime_workspace_bytes == served.call_with(CUTLASS).profile_run_workspace_bytes < 2.5 * GIB
    assert budget in " ".join(find_notes(served, {}))


@pytest.mark.parametrize(("budget_gib", "size_mib"), [(36, 512), (30, 128), (29.4, 32)])
def test_the_largest_split_limit_that_is_enough_is_offered(budget_gib, size_mib):
    line, change = f"glm-5.2-pcp4 --memory-budget {budget_gib}GiB", f"{VARIABLE}=max_split_size_mb:{size_mib}"
    assert changes(line)[1] == change
    assert planned(f"{change} {line}").verdict == "fits"


def test_a_split_limit_above_the_workspace_changes_nothing():
    limited, default = (planned(f"{VARIABLE}={options} {PCP4}") for options in ("max_split_size_mb:30000", ""))
    assert limited.verdict == "at_risk"
    assert limited.call_with(CUTLASS).profile_run_enough_bytes == default.call_with(CUTLASS).profile_run_enough_bytes


def test_a_remedy_keeps_the_users_variable_and_its_other_options():
    own = "PYTORCH_ALLOC_CONF=max_split_size_mb:30000,garbage_collection_threshold:0.8"
    assert changes(f"{own} {PCP4}")[:2] == [f"{own},expandable_segments:True", own.replace("30000", "512")]


def test_options_that_are_not_modelled_are_named_and_cudas_allocator_gets_none_offered():
    line = f"{VARIABLE}=backend:cudaMallocAsync,roundup_power2_divisions:4 {PCP4}"
    assert "backend and roundup_power2_divisions" in " ".join(find_notes(planned(line), {}))
    assert changes(line) and VARIABLE not in " ".join(changes(line))


@pytest.mark.parametrize("connector", [CONNECTOR, "--kv-offloading-size 64"])
def test_a_kv_connector_rules_out_expandable_segments_unless_the_cumem_allocator_is_on(connector):
    line = f"{PCP4} {connector}"
    assert changes(line)[0] == f"{VARIABLE}=max_split_size_mb:512" and "expandable" not in " ".join(changes(line))
    for flag in ("--enable-sleep-mode", "--enable-cumem-allocator"):
        assert changes(f"{line} {flag}")[0] == f"{VARIABLE}=expandable_segments:True"


def test_a_server_that_vllm_refuses_for_its_allocator_does_not_fit():
    line = f"{VARIABLE}=expandable_segments:True {PCP4} {CONNECTOR}"
    assert "DOES NOT FIT" in plan_screen(planned(line), [], []) and "KV connector" in planned(line).refusals[0]
    assert changes(line)[:2] == ["--enable-cumem-allocator", f"{VARIABLE}=max_split_size_mb:512"]
    assert all(planned(f"{line} {change}").verdict == "fits" for change in changes(line))


def test_under_the_variable_that_vllm_does_not_check_the_hazard_is_a_note():
    plan = planned(f"PYTORCH_ALLOC_CONF=expandable_segments:True {PCP4} {CONNECTOR}")
    assert plan.verdict == "fits" and "KV connector" in " ".join(find_notes(plan, {}))


@given(ALLOCATIONS, st.integers(20, 2**15), st.integers(0, 2**15))
def test_a_lower_split_limit_never_needs_more_room_nor_any_allocator_less_than_the_tensors(allocations, low, more):
    workspace, *tensors = allocations
    allocators = [
        Allocator(True, None),
        *(Allocator(False, n * MIB) for n in (low, low + more)),
        Allocator(False, None),
    ]
    enough = [allocator.enough_bytes(workspace, tensors) for allocator in allocators]
    assert enough == sorted(enough)
    for allocator, enough_bytes in zip(allocators, enough, strict=True):
        least_bytes = allocator.least_bytes(workspace, tensors)
        assert sum(each.size_bytes for each in allocations) <= least_bytes <= enough_bytes
