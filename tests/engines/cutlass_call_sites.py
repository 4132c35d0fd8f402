"""vLLM's and SGLang's own calls to `cutlass_fused_moe`, on the stand-in."""

import ast
import functools
import importlib
import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from moe_autotune.backends.flashinfer_cutlass.packing import QUANT_SCALES, pack_weights, swizzle_scales
from moe_autotune.core.formats.kernel_rounding import DEFAULT_ROUNDING, WEIGHT_ONLY
from moe_autotune.core.formats.rounding import to_e4m3
from moe_autotune.core.units import round_up
from moe_autotune.engines.plugin import piece_check
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from tests.flashinfer_stand_in import AutoTuner, gpu_for, numerics, standing_in

VLLM_SEAM = "vllm.model_executor.layers.fused_moe.experts.flashinfer_cutlass_moe"


@dataclass
class Served:
    """What an engine's calls led to."""

    calls: list = field(default_factory=list)  # (tokens, ids) for each that reached the kernel
    workspaces: set = field(default_factory=set)  # (address, bytes), or None where FlashInfer allocated
    profiled: list = field(default_factory=list)
    outputs: list = field(default_factory=list)  # as bytes
    mismatches: list = field(default_factory=list)
    warnings: list = field(default_factory=list)


def in_engine(function, *arguments):
    """Call one of these in a process of its own. The Triton tests' one would not do: vLLM there believes in CUDA."""
    return _pool().submit(function, *arguments).result()


@functools.cache
def _pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def serve_with_vllm(problem, sizes, environment, warm_up=None, device=None):
    """Load vLLM's plugins, then run the last rank's `FlashInferExperts` on a batch of each size.

    `warm_up` is "store" or a rank's file: as at start-up, vLLM then loads it and tunes what is missing.
    """
    import vllm.plugins

    seam, served = importlib.import_module(VLLM_SEAM), Served()
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: served.warnings.append(record.getMessage())
    with (
        standing_in(device or gpu_for(problem.precision)) as module,
        mock.patch.dict(os.environ, {"VLLM_PLUGINS": "moe_autotune", **environment}),
        mock.patch.object(vllm.plugins, "plugins_loaded", False),
        mock.patch.object(seam, "flashinfer_cutlass_fused_moe", seam.flashinfer_cutlass_fused_moe),
        mock.patch("vllm.utils.flashinfer.has_flashinfer", lambda: True),  # it looks for nvcc
        mock.patch.object(logging.getLogger("vllm.moe_autotune"), "handlers", [handler]),
        mock.patch.object(piece_check, "_trial", functools.partial(_unrecorded, module, piece_check._trial)),
    ):
        vllm.plugins.load_general_plugins()
        is_mixed = problem.precision == "mxfp4" and module.device.arch == 90
        layer = _vllm_layer(seam, problem, is_mixed)
        if warm_up:
            _vllm_warm_up(warm_up, lambda: layer(synthetic_batch(problem, 8)))
        return _serve(problem, sizes, layer, module, served, WEIGHT_ONLY if is_mixed else DEFAULT_ROUNDING)


def _unrecorded(module, trial, run_small):
    """The plugin's check of its pieces runs, and a fault would be among the warnings."""
    with mock.patch.object(module, "calls", []):
        return trial(run_small)


def serve_with_sglang(problem, sizes, environment, store, cap=8192):
    """Tune into the store as SGLang does at start-up, then run the last rank's CUTLASS runner on each size."""
    from flashinfer import autotune_v2

    site = importlib.import_module("sglang.srt.layers.moe.moe_runner.flashinfer_cutlass")
    with (
        standing_in(gpu_for(problem.precision), computes=False) as module,
        mock.patch.dict(os.environ, environment),
        mock.patch.multiple(
            site,
            is_flashinfer_available=lambda: True,
            is_sm120=lambda: False,
            scaled_fp8_quant=lambda hidden, scale: (to_e4m3(hidden.float() / scale), scale),
            get_disagg=lambda: SimpleNamespace(disaggregation_mode="null"),
            max_prefill_buffer_tokens=lambda: cap,
            deployment_attn_dp_size=lambda: 1,
        ),
    ):
        layer = _sglang_layer(site, problem)
        with autotune_v2(mode="tune", cache_root=store):
            layer(synthetic_batch(problem, 8))
        module.computes = True
        return _serve(problem, sizes, layer, module, Served())


def _serve(problem, sizes, layer, module, served, rounding=DEFAULT_ROUNDING):
    module.calls.clear()
    weights, first_expert = synthetic_weights(problem), problem.first_expert(problem.ep_size - 1)
    for tokens in sizes:
        batch = synthetic_batch(problem, tokens)
        out = layer(batch)
        served.outputs.append(out.view(torch.uint8).numpy().tobytes())
        if reason := mismatch(problem, out, reference_moe(problem, weights, batch, first_expert, rounding), rounding):
            served.mismatches.append(reason)
    for call in module.calls:
        served.calls.append((call.tokens, call.profile_ids))
        served.workspaces.add(None if call.workspace is None else (call.workspace.data_ptr(), len(call.workspace)))
    served.profiled = module.profiled
    return served


def _vllm_warm_up(source, dummy_run):
    """vLLM's own `flashinfer_autotune`, on a runner whose dummy run is that one layer."""
    from vllm.model_executor.warmup import kernel_warmup

    group = SimpleNamespace(world_size=1, rank_in_group=0)
    runner = SimpleNamespace(
        vllm_config=SimpleNamespace(attention_config=SimpleNamespace(hisparse_config=None)), get_model=lambda: None
    )
    with (
        mock.patch.multiple(
            "vllm.distributed.parallel_state", get_world_group=lambda: group, get_pp_group=lambda: group
        ),
        mock.patch.multiple(
            kernel_warmup,
            use_flashinfer_autotune_v2=lambda _: source == "store",
            resolve_rank_flashinfer_autotune_file=lambda _: source,
            _run_flashinfer_autotune_dummy_runs=lambda *_, **__: dummy_run(),
            _flashinfer_autotune_skip_ops=lambda _: None,
            _run_flashinfer_autotune_mm_encoder=lambda _: None,
            replayssm_autotune_warmup=lambda _: None,
            _autotune_kimi_k3_kda_qkvg=lambda _: None,
        ),
    ):
        kernel_warmup.flashinfer_autotune(runner)
    assert not AutoTuner.get().is_tuning_mode


def _packed_by_vllm_for_hopper(problem):
    """vLLM's own preparation of a gpt-oss checkpoint, whose gate and up rows alternate."""
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4

    gate_up, down = synthetic_weights(problem)
    alternating = torch.arange(problem.up_size).view(2, -1).T.flatten()
    tensors = []
    for name in ("weight", "scale", "bias"):
        tensors += [getattr(gate_up, name)[:, alternating], getattr(down, name)]
    backend = mxfp4.Mxfp4MoeBackend.FLASHINFER_CUTLASS_MXFP4_BF16
    converted = mxfp4.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(backend, None, *tensors)
    names = [f"{gemm}_{name}" for name in ("expert_weights", "blocks", "expert_biases") for gemm in ("fc1", "fc2")]
    return dict(zip(names, converted, strict=True))


def _vllm_layer(seam, problem, is_mixed):
    packed = _packed_by_vllm_for_hopper(problem) if is_mixed else pack_weights(problem, synthetic_weights(problem))
    parallel = SimpleNamespace(
        ep_size=problem.ep_size, ep_rank=problem.ep_size - 1, tp_size=problem.tp_size, tp_rank=0, dp_size=1
    )
    dtype = torch.float16 if problem.precision == "fp16" else torch.bfloat16
    config = mock.Mock(device="cpu", num_local_experts=problem.num_local_experts, in_dtype=dtype)
    config.moe_parallel_config = parallel
    experts = seam.FlashInferExperts(config, _vllm_quant_config(problem, packed, is_mixed))
    names = {"swiglu": "SILU", "geglu_tanh": "GELU_TANH", "relu2": "RELU2_NO_MUL"}
    activation = seam.MoEActivation["SWIGLUOAI" if problem.activation.beta else names[problem.activation.name]]
    w1, w2 = (packed[f"{gemm}_expert_weights"] for gemm in ("fc1", "fc2"))
    if w1.dtype == torch.int64:
        w1, w2 = w1.view(torch.uint8), w2.view(torch.uint8)

    def layer(batch):
        out = torch.full_like(batch.hidden, torch.nan)
        hidden, scales = (batch.hidden, None) if is_mixed else _vllm_input(problem, packed, batch.hidden)
        routing = (batch.topk_weights, batch.topk_ids.long(), activation, problem.num_experts, None)
        with torch.inference_mode():
            experts.apply(out, hidden, w1, w2, *routing, scales, None, None, None, None, False)
        return out

    return layer


def _vllm_quant_config(problem, packed, is_mixed):
    from vllm.model_executor.layers.fused_moe import config

    scales = {"w1_scale": packed.get("fc1_blocks"), "w2_scale": packed.get("fc2_blocks")}
    alphas = {"g1_alphas": packed.get("fc1_dequant"), "g2_alphas": packed.get("fc2_dequant")}
    if problem.precision == "fp8":
        return config.fp8_w8a8_moe_quant_config(
            *alphas.values(), a1_scale=packed["input_scale"], a2_gscale=packed["fc2_quant"], **alphas
        )
    if problem.precision == "fp8_block":
        return config.fp8_w8a8_moe_quant_config(**scales, block_shape=[128, 128])
    if problem.precision == "nvfp4":
        return config.nvfp4_moe_quant_config(
            **scales, **alphas, a1_gscale=packed["fc1_quant"], a2_gscale=packed["fc2_quant"]
        )
    if problem.precision == "mxfp4":
        constants = problem.activation
        make = config.mxfp4_w4a16_moe_quant_config if is_mixed else config.mxfp4_mxfp8_moe_quant_config
        return make(
            **scales,
            w1_bias=packed.get("fc1_expert_biases"),
            w2_bias=packed.get("fc2_expert_biases"),
            gemm1_alpha=constants.alpha,
            gemm1_beta=constants.beta,
            gemm1_clamp_limit=constants.limit,
        )
    return config.FUSED_MOE_UNQUANTIZED_CONFIG


def _vllm_input(problem, packed, hidden):
    """What vLLM's CUDA operators make of the hidden states before the call."""
    if problem.precision == "fp8":
        return to_e4m3(hidden.float() / packed["input_scale"]), packed["input_scale"]
    if problem.precision == "nvfp4":
        codes, scales = numerics.quantize_nvfp4(hidden, packed["fc1_quant"])
        swizzled = swizzle_scales(scales.view(torch.uint8)[None])[0].view(torch.float8_e4m3fn)
        return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), swizzled
    if problem.precision == "mxfp4":
        values, exponents = numerics.quantize_mxfp8(hidden)
        return values, swizzle_scales(exponents[None]).flatten()
    return hidden, None


def _padded_as_sglang_does(site, problem, packed):
    """Our FP8 matrices, cut back to the checkpoint's size and padded by SGLang's own function."""
    source = Path(site.__file__).parents[2] / "quantization/modelopt_quant.py"  # importing it needs torchvision
    name, scope = "_pad_modelopt_fp8_moe_weights", {"torch": torch, "round_up": round_up}
    function = next(node for node in ast.parse(source.read_text()).body if getattr(node, "name", None) == name)
    exec(ast.unparse(function), scope)
    size, w13, w2 = problem.intermediate_size, packed["fc1_expert_weights"], packed["fc2_expert_weights"]
    w13 = w13.unflatten(1, (-1, w2.shape[2]))[:, :, :size].flatten(1, 2)
    w13, w2 = scope[name](w13.contiguous(), w2[..., :size].contiguous(), problem.gated)
    return {**packed, "fc1_expert_weights": w13, "fc2_expert_weights": w2}


def _sglang_layer(site, problem):
    packed = pack_weights(problem, synthetic_weights(problem))
    if problem.precision == "fp8":
        packed = _padded_as_sglang_does(site, problem, packed)
    info = site.FlashInferCutlassMoeQuantInfo(
        quant_type={"fp8": "fp8", "nvfp4": "fp4"}.get(problem.precision, "bf16"),
        w13_weight=packed["fc1_expert_weights"],
        w2_weight=packed["fc2_expert_weights"],
        quant_scales=[packed[name] for name in QUANT_SCALES.get(problem.precision, ())],
    )
    config = SimpleNamespace(
        activation={"swiglu": "silu", "geglu_tanh": "gelu", "relu2": "relu2"}[problem.activation.name],
        is_gated=problem.gated,
        apply_router_weight_on_input=False,
        routed_scaling_factor=None,
        moe_ep_size=problem.ep_size,
        moe_ep_rank=problem.ep_size - 1,
        moe_tp_size=problem.tp_size,
        moe_tp_rank=0,
    )

    def layer(batch):
        dispatched = SimpleNamespace(hidden_states=batch.hidden, hidden_states_scale=None, topk_output=batch)
        out = torch.zeros_like(batch.hidden)
        return site._run_flashinfer_cutlass(
            dispatch_output=dispatched, quant_info=info, runner_config=config, output=out
        )

    return layer
