"""Asks the installed vLLM's own selection code which experts class runs a layer, on a CPU.

Only its questions about the GPU and about installed libraries are answered for it. Importing vLLM changes a process
for good, so tests call this in one of its own.
"""

import contextlib
import importlib
import importlib.machinery
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from moe_autotune.server.model import Router

_FUSED_MOE = "vllm.model_executor.layers.fused_moe"
_EXPERTS_MODULES = (
    *("triton_moe", "fused_batched_moe", "flashinfer_cutlass_moe", "flashinfer_cutedsl_moe", "cutlass_moe"),
    *("flashinfer_cutedsl_sm90_moe", "flashinfer_cutedsl_batched_moe", "deep_gemm_moe", "batched_deep_gemm_moe"),
    *("trtllm_bf16_moe", "trtllm_fp8_moe", "trtllm_nvfp4_moe", "trtllm_mxfp4_moe", "trtllm_mxint4_moe"),
    *("trtllm_lora_moe", "marlin_moe", "gpt_oss_triton_kernels_moe", "fused_humming_moe"),
    *("triton_cutlass_moe", "triton_deep_gemm_moe", "nvfp4_emulation_moe", "ocp_mx_emulation_moe"),
    *("int4_emulation_moe", "rocm_aiter_moe", "xpu_moe", "cpu_moe", "rdna3_moe", "rdna3_int4_int8_moe"),
)
_ROUTERS = {
    Router.SOFTMAX: "RenormalizeNaive",
    Router.SIGMOID: "MiniMax2",
    Router.GROUPED_SIGMOID: "DeepSeekV3",
    Router.LLAMA4: "Llama4",
    Router.OTHER: "Custom",
}


def _module(name):
    return importlib.import_module(f"{_FUSED_MOE}.{name}")


@contextlib.contextmanager
def _gpu(arch):
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability, PlatformEnum

    importlib.import_module("vllm.model_executor.model_loader")  # on a GPU, this would load CUDA extensions
    for name in ("unquantized", "fp8", "nvfp4", "mxfp4", "int_wna16"):
        _module(f"oracle.{name}")
    experts = [_module(f"experts.{name}") for name in _EXPERTS_MODULES]
    sys.modules.setdefault("deep_ep", mock.MagicMock(__spec__=importlib.machinery.ModuleSpec("deep_ep", None)))
    for name in ("deepep_ll", "deepep_ht", "deepep_v2"):
        _module(f"prepare_finalize.{name}")
    kind = type(current_platform)
    answers = {
        "_enum": PlatformEnum.CUDA,
        "get_device_capability": classmethod(lambda cls, device_id=0: DeviceCapability(*divmod(arch, 10))),
        "supports_fp8": classmethod(lambda cls: arch >= 89),
    }
    by_gpu = {
        "is_deep_gemm_supported": arch >= 90,
        "cutlass_group_gemm_supported": 90 <= arch < 110,
        "is_flashinfer_mxint4_moe_available": False,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(kind, **answers))
        for module in experts:
            installed = [name for name in vars(module) if name.startswith(("has_flashinfer", "has_hum", "has_triton"))]
            for name, answer in {**dict.fromkeys(installed, True), **by_gpu}.items():
                if hasattr(module, name):
                    stack.enter_context(mock.patch.object(module, name, lambda answer=answer: answer))
        stack.enter_context(mock.patch.dict(sys.modules, _humming_types()))
        yield


def _humming_types():
    """Humming is not installed, and its classes take only the names of their GEMMs from it."""
    names = ("indexed", "grouped_contiguous", "grouped_masked")
    types = SimpleNamespace(**{name.upper(): SimpleNamespace(value=name) for name in names})
    return {"vllm.utils.humming": SimpleNamespace(GemmType=types)}


def _hidden_size(size, parallel):
    if parallel.use_deepep_ll_kernels:
        return _module("prepare_finalize.deepep_ll").DeepEPLLPrepareAndFinalize.maybe_roundup_layer_hidden_size(size)
    if parallel.use_deepep_ht_kernels:
        sender = _module("prepare_finalize.deepep_ht").DeepEPHTPrepareAndFinalize
    elif parallel.use_deepep_v2_kernels:
        sender = _module("prepare_finalize.deepep_v2").DeepEPV2PrepareAndFinalize
    else:
        return size
    return sender.maybe_roundup_layer_hidden_size(size, torch.bfloat16)


def _layer_config(job, activation, all2all):
    config, deployment, model = _module("config"), job.deployment, job.model
    problem = job.problems()[0]
    is_sequence_parallel = deployment.is_sequence_parallel
    parallel = config.FusedMoEParallelConfig(
        **dict.fromkeys(("tp_rank", "pcp_rank", "dp_rank", "ep_rank"), 0),
        tp_size=problem.tp_size,
        ep_size=problem.ep_size,
        dp_size=deployment.data_parallel_size,
        pcp_size=deployment.prefill_context_parallel_size,
        sp_size=deployment.tensor_parallel_size if is_sequence_parallel else 1,
        use_ep=problem.ep_size > 1,
        all2all_backend=all2all,
        enable_eplb=deployment.enable_eplb,
    )
    return config.FusedMoEConfig(
        num_experts=problem.num_experts,
        num_logical_experts=model.num_experts,
        num_local_experts=problem.num_local_experts,
        experts_per_token=model.top_k,
        hidden_dim=_hidden_size(model.hidden_size, parallel),
        intermediate_size=model.intermediate_size,
        activation=_module("activation").MoEActivation(activation),
        device="cuda",
        routing_method=config.RoutingMethodType[_ROUTERS[model.router]],
        moe_parallel_config=parallel,
        in_dtype=torch.bfloat16,
        moe_backend=deployment.moe_backend,
        has_bias=model.has_bias,
        is_lora_enabled=deployment.enable_lora,
        swiglu_limit=model.activation.limit,
    )


def _select(form, config):
    """The class, the FP8 block and the padded sizes, by the calls that the form's quantization method makes."""
    from vllm.model_executor.layers.quantization.utils import quant_utils as keys

    sizes = config.hidden_dim, config.intermediate_size_per_partition
    if form == "bf16":
        oracle = _module("oracle.unquantized")
        backend, cls = oracle.select_unquantized_moe_backend(config)
        return cls, None, oracle.unquantized_round_up_hidden_size_and_intermediate_size(backend, *sizes)
    if form == "fp8_block":
        return _select_fp8_block(config, keys)
    if form.startswith("fp8"):
        weights = keys.kFp8StaticChannelSym if form == "fp8_channel" else keys.kFp8StaticTensorSym
        inputs = {"fp8_channel": keys.kFp8DynamicTokenSym, "fp8_dynamic": keys.kFp8DynamicTensorSym}.get(form, weights)
        allows_cutlass = form == "fp8_channel"
        return _module("oracle.fp8").select_fp8_moe_backend(config, weights, inputs, allows_cutlass)[1], None, None
    if form.startswith("nvfp4"):
        inputs = keys.kNvfp4Dynamic if form == "nvfp4" else None
        return _module("oracle.nvfp4").select_nvfp4_moe_backend(config, keys.kNvfp4Static, inputs)[1], None, None
    if form == "int4":
        oracle = _module("oracle.int_wna16")
        weights = oracle.WNA16WeightFormat(num_bits=4, group_size=32)
        return oracle.select_wna16_moe_backend(config, keys.kInt4Static32, weights, False, False, True)[1], None, None
    oracle = _module("oracle.mxfp4")
    select = oracle.select_mxfp4_moe_backend if form == "gpt_oss" else oracle.select_deepseek_v4_mxfp4_moe_backend
    backend, cls = select(config)
    return cls, None, oracle.mxfp4_round_up_hidden_size_and_intermediate_size(backend, *sizes)


def _select_fp8_block(config, keys):
    oracle, inputs = _module("oracle.fp8"), keys.kFp8Dynamic128Sym
    block, _ = oracle.resolve_fp8_moe_weight_block_shape(config, [128, 128], inputs, True)
    weights = keys.create_fp8_quant_key(static=True, group_shape=keys.GroupShape(*block))
    _, cls = oracle.select_fp8_moe_backend(config, weights, inputs)
    if config.intermediate_size_per_partition % block[0]:  # `validate_fp8_block_shape_moe`, which needs a TP group
        raise ValueError("The shard cuts a block.")
    return cls, block[0], (config.hidden_dim, config.intermediate_size_per_partition)


def select(arch, cases):
    """For each (form, job, vLLM's activation, all2all): None where vLLM refuses, or what `_select` gives."""
    import vllm.config

    whole = SimpleNamespace(
        model_config=None,
        parallel_config=SimpleNamespace(expert_placement_strategy="linear"),
        kernel_config=vllm.config.KernelConfig(),
    )
    results = []
    with _gpu(arch), mock.patch.object(vllm.config.vllm, "_current_vllm_config", whole):
        for form, job, activation, all2all in cases:
            try:
                cls, block, sizes = _select(form, _layer_config(job, activation, all2all))
            except (ValueError, NotImplementedError):
                results.append(None)
            else:
                # The emulations are for checking accuracy, and no way to serve.
                results.append(None if "Emulation" in cls.__name__ else (cls.__name__, block, sizes))
    return results
