"""Has vLLM pick the experts class of one layer, by the calls that building the layer makes."""

import contextlib
import dataclasses
import functools
import importlib
import typing
from types import SimpleNamespace

import torch

from moe_autotune.engines.vllm.layer_facts import EXPERT_COUNTS, HIDDEN_MULTIPLES, INT4_GROUPS, SHARD_MULTIPLES
from tests.releases.asking_vllm import checkpoints, machine

REFUSALS = (ValueError, NotImplementedError, AssertionError)
_FUSED_MOE = "vllm.model_executor.layers.fused_moe"
_LAYER_NAME = "model.layers.1.mlp.experts"
_TP_RANKS = 16  # so many that the whole expert has whole FP8 blocks
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_VARIABLES = {
    ("deep_gemm", "on"): {"VLLM_USE_DEEP_GEMM": "1"},
    ("deep_gemm", "off"): {"VLLM_USE_DEEP_GEMM": "0"},
    ("int4_switch", "yes"): {"VLLM_USE_FLASHINFER_MOE_INT4": "1"},
    ("invariant", "yes"): {"VLLM_BATCH_INVARIANT": "1"},
}
MODELLED_VARIABLES = {"VLLM_MOE_USE_DEEP_GEMM", *(name for values in _VARIABLES.values() for name in values)}
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2_no_mul", "swigluoai", "swigluoai_uninterleave", "situ")
_SWITCHES = ("sp", "eplb", "lora", "clamp", "bias", "invariant", "int4_switch", "mxfp8_input", "qwen3_5")
_NOT_FOR_NVIDIA = ("mori", "passthrough", "auto", "naive", "pplx", "moonep")
_CONFIG_FEATURES = (
    *("kernel", "layout", "sp", "eplb", "lora", "activation", "clamp", "router", "bias", "dtype"),
    *("shard", "hidden", "experts"),
)


@functools.cache
def module(name):
    return importlib.import_module(f"{_FUSED_MOE}.{name}")


@functools.cache
def server():
    """The server's config, which the selection code looks up for itself."""
    import vllm.config.vllm

    vllm.config.vllm._current_vllm_config = checkpoints.server_config()
    return vllm.config.vllm._current_vllm_config


@functools.cache
def domain():
    """The features of `engines.vllm.layer_facts`."""
    from vllm.config.parallel import All2AllBackend

    exchanges = sorted(name for name in typing.get_args(All2AllBackend) if not name.startswith(_NOT_FOR_NVIDIA))
    activations = {each.value for each in module("activation").MoEActivation}
    return {
        "arch": machine.ARCHS,
        "layout": ("tp", "one", "dp", "pcp", "ep", "pcp_ep", *exchanges),
        "activation": [name for name in _ACTIVATIONS if name in activations],
        "router": ("softmax", "sigmoid", "grouped_sigmoid", "sqrtsoftplus", "llama4", "other"),
        "dtype": ("bf16", "fp16", "fp32"),
        "deep_gemm": ("unset", "on", "off"),
        **dict.fromkeys(_SWITCHES, ("no", "yes")),
        "group": tuple(map(str, INT4_GROUPS)),
        "shard": tuple(map(str, SHARD_MULTIPLES)),
        "hidden": tuple(map(str, HIDDEN_MULTIPLES)),
        "experts": tuple(map(str, EXPERT_COUNTS)),
    }


def made(cls, **values):
    """Fields come and go between releases."""
    names = {field.name for field in dataclasses.fields(cls) if field.init}
    return cls(**{name: value for name, value in values.items() if name in names})


def _parallel_config(layout, has_sp, has_eplb):
    has_ep = layout not in ("one", "tp", "dp", "pcp")
    sends = has_ep and layout not in ("ep", "pcp_ep")
    return made(
        module("config").FusedMoEParallelConfig,
        **dict.fromkeys(("tp_rank", "pcp_rank", "dp_rank", "ep_rank"), 0),
        tp_size=1 if has_ep or layout == "one" else _TP_RANKS,
        ep_size=4 if has_ep else 1,
        dp_size=2 if sends or layout == "dp" else 1,
        pcp_size=2 if layout.startswith("pcp") else 1,
        sp_size=2 if has_sp and sends else 1,
        use_ep=has_ep,
        all2all_backend=layout if sends else "allgather_reducescatter",
        enable_eplb=has_eplb,
    )


def _routing(router, top_k):
    kinds, find = module("config").RoutingMethodType, module("config").get_routing_method_type
    if router in ("llama4", "other"):
        return kinds.Llama4 if router == "llama4" else kinds.Custom
    groups = 8 if router == "grouped_sigmoid" else None
    return find(router.removeprefix("grouped_"), top_k, True, groups, router != "softmax")


def layer_config(question):
    """vLLM's `FusedMoEConfig`. It is shared, so copy it before anything may change it."""
    return _layer_config(*(question[name] for name in _CONFIG_FEATURES))


@functools.cache
def _layer_config(kernel, layout, sp, eplb, lora, activation, clamp, router, bias, dtype, shard, hidden, experts):
    parallel = _parallel_config(layout, sp == "yes", eplb == "yes")
    activation = module("activation").MoEActivation(activation)
    width = 11 * int(shard)  # the features name the largest power of two that divides a size
    return made(
        module("config").FusedMoEConfig,
        num_experts=int(experts),
        num_logical_experts=int(experts),
        num_local_experts=int(experts) // parallel.ep_size,
        experts_per_token=4,
        hidden_dim=int(hidden) * (2048 // int(hidden) + 1),
        intermediate_size=width * parallel.tp_size,
        **({} if _derives_shard() else {"intermediate_size_per_partition": width}),
        activation=activation,
        is_act_and_mul=activation.is_gated,
        device="cuda",
        routing_method=_routing(router, 4),
        router_logits_dtype=torch.float32 if router.endswith(("sigmoid", "softplus")) else None,
        moe_parallel_config=parallel,
        in_dtype=_DTYPES[dtype],
        moe_backend=kernel,
        has_bias=bias == "yes",
        is_lora_enabled=lora == "yes",
        swiglu_limit=7.0 if clamp == "yes" else None,
    )


def _derives_shard():
    return "intermediate_size" in module("config").FusedMoEConfig.__dataclass_fields__


@functools.cache
def quantization(form, group):
    """vLLM's `QuantizationConfig`, or None for an unquantized checkpoint."""
    from vllm.model_executor.layers.quantization import get_quantization_config

    if (declared := checkpoints.forms(int(group))[form]) is None:
        return None
    machine.use_gpu(90)
    return get_quantization_config(checkpoints.settled_method(form, declared)).from_config(declared)


@functools.cache
def _mxfp8_input():
    with contextlib.suppress(ImportError):
        from vllm.config.quantization import QuantizationConfigArgs

        return QuantizationConfigArgs(moe={"activation": "mxfp8"})


def set_up_machine(question):
    machine.use_gpu(question["arch"])
    chosen = [values for (name, value), values in _VARIABLES.items() if question[name] == value]
    machine.use_variables({name: value for values in chosen for name, value in values.items()})


@functools.cache
def _layer_class():
    package = importlib.import_module(_FUSED_MOE)
    return getattr(package, "RoutedExperts", None) or package.FusedMoE


def _bare_layer(config):
    """The layer as far as its constructor has come when it picks a method."""
    layer = _layer_class().__new__(_layer_class())
    torch.nn.Module.__init__(layer)
    vars(layer).update(
        moe_config=config,
        moe_parallel_config=config.moe_parallel_config,
        layer_name=_LAYER_NAME,
        hidden_size=config.hidden_dim,
        intermediate_size_per_partition=config.intermediate_size_per_partition,
        params_dtype=config.in_dtype,
        activation=config.activation,
        apply_router_weight_on_input=False,
        ckpt_gate_proj_name="gate_proj",
        ckpt_up_proj_name="up_proj",
        ckpt_down_proj_name="down_proj",
    )
    return layer


def pick_method(question, shared=None):
    """The layer, with its `quant_method`. Call `set_up_machine` first."""
    quantized = quantization(question["form"], question["group"])
    machine.use_gpu(question["arch"])
    whole, shared = server(), shared or layer_config(question)
    config = object.__new__(type(shared))
    vars(config).update(vars(shared))
    family = "qwen3_5_moe_text" if question["qwen3_5"] == "yes" else checkpoints.model_type(question["form"])
    vars(whole.model_config.hf_text_config)["model_type"] = family
    vars(whole.model_config)["quantization_config"] = _mxfp8_input() if question["mxfp8_input"] == "yes" else None
    vars(whole.kernel_config)["moe_backend"] = question["kernel"]
    layer = _bare_layer(config)
    if quantized is None:
        layer.quant_method = module("unquantized_fused_moe_method").UnquantizedFusedMoEMethod(config)
    else:
        layer.quant_method = quantized.get_quant_method(layer, _LAYER_NAME)
    return layer


def class_names(layer):
    """Of its experts class, and that one's parents. A method of an older release that has one kernel stands for it."""
    method = layer.quant_method
    if not hasattr(method, "experts_cls") and getattr(method, "kernel_backend", None) == "Flashinfer":
        return ["TrtLlmMxint4ExpertsMonolithic"]  # the class that this branch of Marlin's method later became
    return [cls.__name__ for cls in (getattr(method, "experts_cls", None) or type(method)).__mro__]


def experts_class(layer):
    return class_names(layer)[0]


def pad(layer):
    """The hidden size and the shard's width, as the weights are allocated."""
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if parallel.all2all_backend in ("nixl_ep", "mooncake_ep"):  # their own padding needs their libraries
        parallel = dataclasses.replace(parallel, all2all_backend="deepep_low_latency")
    sizes = config.hidden_dim, config.intermediate_size_per_partition
    sizes = layer.quant_method.maybe_roundup_sizes(*sizes, config.in_dtype, parallel)
    config.hidden_dim, config.intermediate_size_per_partition = sizes
    return sizes


def create_weights(layer):
    """This is where vLLM refuses shards that cut a block or a group of scales."""
    from vllm.distributed import parallel_state

    config = layer.moe_config
    hidden_size, width = pad(layer)
    parallel_state._TP = SimpleNamespace(world_size=config.tp_size, rank_in_group=0)
    with torch.device("meta"):
        layer.quant_method.create_weights(
            layer=layer,
            num_experts=config.num_local_experts,
            hidden_size=hidden_size,
            intermediate_size_per_partition=width,
            intermediate_size_full=width * config.tp_size,
            params_dtype=config.in_dtype,
            weight_loader=None,
        )


def finish(layer, question):
    """The rest of the constructor, as far as it may refuse. Returns the aspect that it refuses, or None."""
    if layer.moe_config.moe_parallel_config.enable_eplb and not layer.quant_method.supports_eplb:
        return "eplb"
    if question["shard"] != "128" and question["form"].endswith(("block", "int4", "zero_points", "awq", "gptq")):
        try:
            create_weights(layer)
        except (*REFUSALS, RuntimeError, KeyError):  # some releases stop there without a check of their own
            return "shard"
    return None


def select(question, config):
    """The layer that vLLM builds, with nothing of its selection replaced. None if it refuses."""
    set_up_machine(question)
    try:
        layer = pick_method(question, config)
    except REFUSALS:
        return None
    return None if finish(layer, question) else layer
