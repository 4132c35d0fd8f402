"""The engines' own layers, through our runner: their selection, their loaders and their Triton paths, on a CPU."""

import importlib.util
import itertools
import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from moe_autotune.advice.lineup import obstacle_to_advice, plan_lineup
from moe_autotune.backends import make_space
from moe_autotune.core.buckets import MAX_TOKENS
from moe_autotune.core.device import Family
from moe_autotune.core.formats.int4.codec import unpack_nibbles
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.layer.setup import ServerSetup
from moe_autotune.engines.layer.space import LAYER_BACKENDS, layer_backend
from moe_autotune.readers.job import read_job
from moe_autotune.server.checkpoint import Checkpoint
from moe_autotune.server.kernel import Kernel
from moe_autotune.tuning import asking
from moe_autotune.tuning.asking import Asked
from moe_autotune.tuning.layer_setup import server_setup
from moe_autotune.tuning.tasks import plan_tasks
from moe_autotune.workers.cluster import preset_cluster
from tests.engines import cpu_layers
from tests.support import B200, H100, TINY, run_cli

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ENGINES)), reason="needs tests/requirements-engines.txt"
)

SIZES = {"num_experts": 4, "top_k": 2, "hidden_size": 128, "intermediate_size": 128}
GPT_OSS = {"has_bias": True, "activation": cpu_layers.GPT_OSS}
GPUS = ("A100", "L40S", "H100", "B200", "RTX-PRO-6000")
# A precision, and how its checkpoint differs from the usual one.
FORMS = [
    *((precision, {}) for precision in ("bf16", "fp16", "fp8", "fp8_block", "nvfp4", "mxfp4", "int4")),
    ("fp8", {"method": "fp8", "dynamic_inputs": True}),
    ("fp8", {"method": "modelopt"}),
    ("fp8_block", {"method": "compressed_tensors"}),
    ("nvfp4", {"method": "compressed_tensors"}),
    ("nvfp4", {"method": "modelopt", "weights_only": True}),
    ("mxfp4", {"method": "mxfp4"}),  # taken to be gpt-oss
    ("int4", {"method": "awq", "group_size": 128, "has_zero_points": True}),
    ("int4", {"method": "gptq", "group_size": 64}),
]


def layer(engine, kernel, device=H100, setup=None, **changes):
    problem = Problem(**{**SIZES, **changes})
    return LAYER_BACKENDS[layer_backend(engine, kernel)](problem, device, setup)


def job_of(engine, gpu, precision, checkpoint, **flags):
    job = read_job({**SIZES, "engine": engine, "gpu": gpu, "precision": precision, **flags}, Path())
    model = replace(job.model, checkpoint=Checkpoint(**checkpoint))
    if checkpoint.get("method") == "mxfp4":
        model = replace(model, family="gpt_oss", architecture="GptOssForCausalLM", **GPT_OSS)
    return replace(job, model=model)


def baseline(*arguments, **flags):
    """The kernel that the plan names, and the layer that a tune would time first. None if the engine refuses."""
    job = job_of(*arguments, **flags)
    kernel, cluster = job.kernel(job.gpu), preset_cluster(job.gpu)
    if not isinstance(kernel, Kernel):
        return None
    assert obstacle_to_advice(job, cluster) is None
    return kernel, plan_lineup(plan_tasks(job, cluster), Asked(job)).first_tasks[0].space


@pytest.mark.parametrize("engine", ENGINES)
def test_the_default_kernel_is_timed_for_each_gpu_family_and_precision(engine):
    assert set(ENGINES[engine].kernel_names) <= set(ENGINES[engine].layer.kernels)
    served = set()
    for gpu, (precision, checkpoint) in itertools.product(GPUS, FORMS):
        if found := baseline(engine, gpu, precision, checkpoint):
            kernel, space = found
            assert (space.engine, space.kernel, space.setup.engine_picks) == (engine, kernel.name, True)
            served.add((space.device.family, precision))
    families = {family for family in Family if family.value >= Family.AMPERE.value}
    missing = set(itertools.product(families, (precision for precision, _ in FORMS))) - served
    assert missing <= {(Family.AMPERE, "fp8"), (Family.AMPERE, "fp8_block")}  # which SGLang refuses


def test_vllm_itself_picks_that_kernel_for_our_layer_and_loads_our_weights(engine_process):
    cases = [baseline("vllm", gpu, *form) for gpu, form in itertools.product(GPUS, FORMS)]
    cases += [baseline("vllm", gpu, *form, dp=2, ep=True) for gpu in ("H100", "B200") for form in FORMS[:7]]
    cases = list(filter(None, cases))
    chosen = engine_process(cpu_layers.chosen_classes, [space for _, space in cases])
    assert chosen == [kernel.experts_class for kernel, _ in cases]


@pytest.mark.every_release
def test_asked_for_each_kernel_vllm_says_what_our_rules_do(engine_process):
    """Else `tune` would overrule them, and a layer that is built unlike the server's would be to blame."""
    jobs = [job_of("vllm", gpu, *form) for gpu, form in itertools.product(("H100", "B200"), FORMS)]
    cut = {"tp": 2, "intermediate_size": 384}
    jobs += [job_of("vllm", "H100", "fp8_block", {}, **cut), job_of("vllm", "B200", "nvfp4", {}, dp=2, ep=True)]
    cases = list(itertools.product(jobs, ("auto", *ENGINES["vllm"].kernel_names)))
    answers = engine_process(cpu_layers.answers, [asking._question(job, value, job.gpu) for job, value in cases])
    differences = []
    for (job, value), answer in zip(cases, answers, strict=True):
        kernel = job.deployed(moe_backend=value).kernel(job.gpu)
        if answer.kernel != getattr(kernel, "name", ""):
            differences.append((job.gpu.name, str(job.model.precision), job.model.checkpoint.method, value, answer))
    assert differences == []


def test_a_kernel_that_vllm_refuses_or_would_not_pick_is_a_reason(engine_process):
    unexpected = ServerSetup(engine_picks=True, expected_class="TritonExperts")
    spaces = [layer("vllm", "flashinfer_trtllm"), layer("vllm", "triton", setup=unexpected)]
    refused, other = engine_process(cpu_layers.chosen_classes, spaces)
    assert refused.startswith("vLLM cannot build it here")
    assert "picks FlashInferCuteDSLSm90Experts by itself" in other


@pytest.mark.parametrize(
    ("engine", "changes", "expected_class"),
    [
        ("vllm", {"ep_size": 2, "activation": Activation("relu2", gated=False)}, "TritonExperts"),
        ("vllm", GPT_OSS, "TritonExperts"),
        pytest.param(
            "vllm", {"precision": "fp8_block", "tp_size": 2}, "TritonExperts", marks=pytest.mark.every_release
        ),
        ("vllm", {"precision": "fp8_block", "tp_size": 2, "intermediate_size": 192}, "TritonExperts"),
        ("vllm", {"precision": "fp8"}, "TritonExperts"),
        ("vllm", {"precision": "fp8", "per_channel": True}, "TritonExperts"),
        ("vllm", {"precision": "int4", "tp_size": 2}, "TritonWNA16Experts"),
        pytest.param("sglang", {"ep_size": 2}, "UnquantizedFusedMoEMethod/triton", marks=pytest.mark.every_release),
        ("sglang", {"precision": "fp8_block", "tp_size": 2}, "Fp8MoEMethod/triton"),
        ("sglang", {"precision": "fp8_block", "tp_size": 2, "intermediate_size": 64}, "Fp8MoEMethod/triton"),
    ],
)
def test_the_layer_computes_the_reference_from_our_routing(engine_process, engine, changes, expected_class):
    ran, wrong, _ = engine_process(cpu_layers.run_layer, layer(engine, "triton", **changes), 3)
    assert (ran, wrong) == (expected_class, None)


def test_the_layer_reads_the_tables_that_a_server_would(engine_process, tmp_path):
    """vLLM applies the second GEMM's own table only to large layers, but reads it for any."""
    setup = ServerSetup(variables=(("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path)),))
    space = layer("vllm", "triton", setup=setup, precision="fp8_block")
    name = make_space("vllm_triton", space.problem, H100).table_name()
    row = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 2}
    (tmp_path / name).write_text(json.dumps({"1": {**row, "BLOCK_SIZE_N": 32}}))
    _, wrong, launched = engine_process(cpu_layers.run_layer, space, 2)
    assert (wrong, [launch["BLOCK_SIZE_N"] for launch in launched]) == (None, [32, 32])
    other = tmp_path / "damaged"
    other.mkdir()
    (other / name.replace(".json", "_down.json")).write_text("{")
    space = replace(space, setup=ServerSetup(variables=(("VLLM_TUNED_CONFIG_FOLDER", str(other)),)))
    with pytest.raises(json.JSONDecodeError):
        engine_process(cpu_layers.run_layer, space, 2)


def test_four_bit_weights_land_where_vllms_kernels_read_them(engine_process):
    """No CPU runs these kernels, so the loaded parameters are held to each format's layout."""

    def loaded(*args, **changes):
        return engine_process(cpu_layers.loaded_parameters, layer("vllm", *args, **changes))

    got, ours = loaded("cutlass", B200, ServerSetup(method="compressed_tensors"), precision="nvfp4", tp_size=2)
    assert np.array_equal(got["w13_weight_packed"], ours["gate_up_weight"])
    assert np.array_equal(got["w2_weight_scale"], ours["down_scale"])
    assert np.allclose(got["w13_weight_global_scale"] * ours["gate_up_global_scale"][:, None], 1)
    assert np.allclose(got["w2_input_global_scale"] * ours["down_input_scale"], 1)

    got, ours = loaded("flashinfer_trtllm", B200, precision="nvfp4", ep_size=2)
    assert np.array_equal(got["w2_weight_scale_2"], ours["down_global_scale"])
    assert got["w13_input_scale"].shape == (4, 2)  # those of the other rank's experts too
    assert (got["w13_input_scale"] == ours["gate_up_input_scale"]).all()

    got, ours = loaded("marlin", precision="mxfp4", intermediate_size=96, **GPT_OSS)
    assert got["w13_weight"].shape == (4, 256, 128)  # padded
    for name, own in (("w13_weight", "gate_up_weight"), ("w13_weight_scale", "gate_up_scale")):
        depth = ours[own].shape[2]
        assert np.array_equal(got[name][:, 0:192:2, :depth], ours[own][:, :96])
        assert np.array_equal(got[name][:, 1:192:2, :depth], ours[own][:, 96:])
    assert np.array_equal(got["w13_bias"][:, 1:192:2], ours["gate_up_bias"][:, 96:])
    assert not got["w13_weight"][:, 192:].any()

    got, ours = loaded("marlin", H100, ServerSetup(method="gptq"), precision="int4", tp_size=2)
    assert np.array_equal(got["w13_qweight"], ours["gate_up_weight"].transpose(0, 2, 1))
    got, ours = loaded("marlin", H100, ServerSetup(method="awq"), precision="int4", tp_size=2)
    by_input = unpack_nibbles(torch.tensor(got["w13_qweight"])).unflatten(2, (-1, 8))[..., [0, 4, 1, 5, 2, 6, 3, 7]]
    assert torch.equal(by_input.flatten(2).mT, unpack_nibbles(torch.tensor(ours["gate_up_weight"])))
    assert np.array_equal(got["w2_scales"], ours["down_scale"].transpose(0, 2, 1))


@pytest.mark.parametrize(("dp", "operator"), [(1, "moe"), (2, "routed_moe")])
def test_under_dp_trtllms_kernel_gets_routes_as_in_the_server(engine_process, dp, operator):
    """FlashInfer keeps the two calls' tactics under different keys."""
    _, space = baseline("vllm", "B200", "fp8_block", {}, dp=dp, ep=True, all2all_backend="allgather_reducescatter")
    assert engine_process(cpu_layers.block_fp8_operators, space) == [f"trtllm_fp8_block_scale_{operator}"]


@pytest.mark.parametrize("is_eager", [False, True])
def test_flashinfers_tuner_uses_graphs_where_the_servers_would(engine_process, is_eager):
    """The server times again an entry that was timed in another way."""
    _, space = baseline("vllm", "B200", "nvfp4", {}, moe_backend="flashinfer_cutedsl", enforce_eager=is_eager)
    size = engine_process(cpu_layers.layer_attribute, space, "experts.moe_config.max_capture_size")
    assert (size == 0) == is_eager


@pytest.mark.parametrize(
    ("line", "tokens"),
    [
        ("vllm serve qwen3-30b-a3b -dp 4 -ep --max-num-batched-tokens 5000", 8192),
        ("vllm serve qwen3-30b-a3b --no-enable-flashinfer-autotune", 0),
        ("sglang serve --model-path qwen3-30b-a3b", 4096),
        ("sglang serve --model-path qwen3-30b-a3b --max-running-requests 300", 512),
        ("sglang serve --model-path qwen3-30b-a3b --tp-size 2 --dp-size 2 --enable-dp-attention", 8192),
        ("sglang serve --model-path qwen3-30b-a3b --moe-runner-backend flashinfer_cutlass", MAX_TOKENS),
        ("SGLANG_FLASHINFER_AUTOTUNE_EXTEND=1 sglang serve --model-path qwen3-30b-a3b", MAX_TOKENS),
    ],
)
def test_the_baseline_is_tuned_as_far_as_the_server_tunes(line, tokens):
    job = read_job({"server_args": line}, Path())
    assert server_setup(job, B200).startup_tuned_tokens == tokens


def test_sglang_compiles_deep_gemm_only_for_the_sizes_that_are_timed(engine_process):
    assert not engine_process(cpu_layers.sglang_precompiles, layer("sglang", "triton"))


@pytest.mark.parametrize(
    ("setup", "form"),
    [
        ({"router": "grouped_sigmoid"}, "BYPASSED"),
        ({"router": "sigmoid"}, "STANDARD"),
        ({"family": "mixtral"}, "STANDARD"),
    ],
)
def test_sglang_routes_inside_trtllms_kernel_only_where_the_model_would(engine_process, setup, form):
    space = layer("sglang", "flashinfer_trtllm", B200, ServerSetup(**setup), precision="fp8_block")
    assert engine_process(cpu_layers.layer_attribute, space, "_router.topk_config.output_format.name") == form


@pytest.mark.parametrize("gpu", ["H100", "B200"])
@pytest.mark.parametrize("flag", ["auto", "marlin"])
def test_sglang_runs_the_int4_kernel_that_its_row_names(engine_process, gpu, flag):
    kernel, space = baseline("sglang", gpu, "int4", {"method": "compressed_tensors"}, moe_backend=flag)
    assert engine_process(cpu_layers.layer_attribute, space, "chosen_class") == kernel.name
    # With `auto` in the setup, this one leaves the choice to SGLang, which holds the plan to it.
    left = layer("sglang", "marlin", space.device, space.setup, precision="int4")
    assert engine_process(cpu_layers.layer_attribute, left, "chosen_class") == kernel.name


def test_what_only_a_gpu_calls_still_takes_our_arguments(engine_process):
    experts = "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts"
    tuner = "flashinfer.autotuner:AutoTuner"
    expected = {
        f"{experts}.forward_monolithic": ["self", "x", "router_logits"],
        f"{experts}.forward_monolithic_routed": ["self", "x", "topk_weights", "topk_ids"],
        f"{experts}.supports_precomputed_routing.fget": ["self"],
        "vllm.model_executor.layers.fused_moe.experts.fallback:FallbackExperts": ["experts", "fallback_experts"],
        f"{tuner}.choose_one": ["self", "custom_op", "runners", "tuning_config", "inputs"],
        f"{tuner}._profile_single_kernel": ["self", "runner", "inputs", "tactic"],
        f"{tuner}._get_cache_key": ["custom_op", "runner", "input_shapes", "tuning_config", "extras"],
    }
    found = engine_process(cpu_layers.parameters_of, list(expected))
    assert {name: found[name][: len(names)] for name, names in expected.items()} == expected


def test_the_layers_are_found_by_name_but_listed_nowhere():
    for name in LAYER_BACKENDS:
        space = pickle.loads(pickle.dumps(make_space(name, TINY, H100)))  # as a worker gets it
        assert space.name == name and space.depends_on[0] == name.partition("_")[0]
    plan = "plan", "qwen3-30b-a3b", "--gpu", "H100"
    for arguments in (plan, (*plan, "--json"), ("tune", "--help"), (*plan, "--backend", "fast")):
        result = run_cli(*arguments)
        assert "_layer_" not in result.stdout + result.stderr
    result = run_cli("tune", *plan[1:], "--backend", "vllm-layer-triton", "--dry-run", "--json")
    assert [task["backend"] for task in json.loads(result.stdout)["tasks"]] == ["vllm_layer_triton"]
