"""vLLM's own flags and variables, and the words that start it."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from moe_autotune.core.setting import Setting, is_given, one_of, parse_few, parse_ranks
from moe_autotune.core.units import ceil_div
from moe_autotune.core.values import parse_bytes, parse_count, parse_mapping, parse_switch, parse_word
from moe_autotune.engines.engine import Flags
from moe_autotune.engines.vllm.parallel import ALL2ALL_BACKENDS
from moe_autotune.engines.vllm.parser import VllmParser
from moe_autotune.engines.vllm.rules import rules_of
from moe_autotune.server.deployment import Deployment
from moe_autotune.server.release import Release

KERNEL_FLAG = "--moe-backend"
_ONE_RANK_OF_DP = ("dpn", "data_parallel_rank", "dpe", "data_parallel_external_lb")
_ONE_MACHINE = {"distributed_executor_backend": ("mp", "uni"), "data_parallel_backend": ("mp",), "dpb": ("mp",)}


def count_nodes(deployment: Deployment, flags: Mapping[str, str]) -> int | None:
    """Over how many nodes it spreads its ranks, as `ParallelConfig` and `EngineArgs` decide it."""
    if any(flags[name] not in values for name, values in _ONE_MACHINE.items() if name in flags):
        return None  # Ray, or a launcher, places the ranks
    replicas = deployment.data_parallel_size
    nodes = flags.get("nnodes", flags.get("n", "1"))
    is_external = bool(flags.keys() & _ONE_RANK_OF_DP)
    local = "1" if is_external else str(replicas)
    local = flags.get("data_parallel_size_local", flags.get("dpl", local))
    if not all(each.isdecimal() and len(each) < 9 and int(each) for each in (nodes, local)):
        return None
    return int(nodes) * replicas if is_external else max(int(nodes), ceil_div(replicas, int(local)))


def _cudagraph_mode(value: object, name: str) -> Mapping[str, Any]:
    """Of the compilation config, only this bears on memory. The flag also takes a bare level."""
    is_level = isinstance(value, int) or (isinstance(value, str) and value.strip().isdigit())
    mode = None if is_level else parse_mapping(value, name).get("cudagraph_mode")
    return {"cudagraph_mode": parse_word(mode, f"cudagraph_mode in {name}")} if isinstance(mode, str) else {}


def _derived(given: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if given.get("optimization_level") == 0:
        fields["cudagraph_mode"] = "none"
        fields["enable_flashinfer_autotune"] = given.get("enable_flashinfer_autotune", False)
    elif given.get("optimization_level") == 1:
        fields["cudagraph_mode"] = "piecewise"
    fields |= given.get("compilation_config", {})
    experts = given.get("quantization_config", {}).get("moe")
    if isinstance(experts, Mapping) and experts.get("activation"):
        fields["moe_input_quantization"] = parse_word(experts["activation"], "--quantization-config.moe.activation")
    return fields


def _from_variable_names(names: Iterable[str], release: Release) -> dict[str, Any]:
    rules = rules_of(release)
    return {"steering_variables": tuple(sorted(name for name in names if f"variable {name}" in rules))}


_SETTINGS = (
    Setting("enable_expert_parallel", parse_switch, "", "Spread whole experts over TP x DP x PCP ranks (-ep)."),
    Setting("prefill_context_parallel_size", parse_ranks, "N", "PCP ranks.", ("pcp",)),
    Setting("decode_context_parallel_size", parse_ranks, "N", "DCP ranks.", ("dcp", "dcp_size")),
    Setting("eplb_config", parse_mapping, "JSON", "Read for num_redundant_experts."),
    Setting("all2all_backend", one_of(ALL2ALL_BACKENDS), "NAME", "How tokens travel between EP ranks."),
    Setting("enable_chunked_prefill", parse_switch),
    Setting("performance_mode", one_of(("balanced", "interactivity", "throughput")), "NAME"),
    Setting("optimization_level", partial(parse_count, least=0, most=3), "N"),
    Setting("num_speculative_tokens", parse_few, "N", aliases=("spec_tokens",)),
    Setting("speculative_config", parse_mapping, "JSON", aliases=("sc",)),
    Setting("kernel_config", parse_mapping, "JSON"),
    Setting("kv_transfer_config", is_given, "JSON"),
    Setting("kv_offloading_size", is_given, "GIB"),
    Setting("enable_sleep_mode", parse_switch),
    Setting("enable_cumem_allocator", parse_switch),
    Setting("kv_cache_memory_bytes", parse_bytes, "SIZE", "The KV cache's size on each GPU.", ("kv_cache_memory",)),
    Setting("enable_extensible_kv_cache", parse_switch),
    Setting("enable_elastic_ep", parse_switch),
    Setting("enable_prefix_caching", parse_switch),
    Setting("disable_hybrid_kv_cache_manager", parse_switch),
    Setting("block_size", parse_count, "N"),
    Setting("mm_encoder_tp_mode", one_of(("weights", "data")), "NAME"),
    Setting("compilation_config", _cudagraph_mode, "JSON", aliases=("cc",)),
    Setting("enable_dbo", parse_switch),
    Setting("ubatch_size", parse_few, "N"),
    Setting("dbo_schedule", parse_word, "NAME"),
    Setting("attention_config", parse_mapping, "JSON", aliases=("ac",)),
    Setting("allow_deprecated_quantization", parse_switch),
    Setting("quantization_config", parse_mapping, "JSON"),
)
FLAGS = Flags(
    settings=_SETTINGS,
    groups={
        "eplb_config": {"num_redundant_experts": "num_redundant_experts"},
        "speculative_config": {
            "num_speculative_tokens": "num_speculative_tokens",
            "method": "speculative_method",
            "model": "speculative_model",
        },
        "attention_config": {"backend": "attention_backend"},
        "kernel_config": {"moe_backend": "moe_backend", "enable_flashinfer_autotune": "enable_flashinfer_autotune"},
    },
    parts_read={"compilation_config": ("cudagraph_mode",), "quantization_config": ("moe",)},
    derived=_derived,
    from_variable_names=_from_variable_names,
    pairs_switches=True,
    variable_prefixes=("VLLM",),
    verified_variables=(
        "VLLM_TUNED_CONFIG_FOLDER",
        "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR",
        "VLLM_BATCH_INVARIANT",
        "VLLM_PLUGINS",
    ),
    image=r"(\S*/)?vllm/vllm-openai\S*|\S*vllm-openai[:@]\S+",
    program_module="vllm.entrypoints.cli.main",
    server_module=r"vllm\.entrypoints\.[\w.]+",
    idle=("nnodes", "lora_target_modules"),
    implied={
        "has_kv_connector": ("kv_transfer_config", "kv_offloading_size"),
        "enable_cumem_allocator": ("enable_cumem_allocator", "enable_sleep_mode"),
    },
    variables={
        "allows_long_context": ("VLLM_ALLOW_LONG_MAX_MODEL_LEN",),
        "use_deep_gemm": ("VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM"),
        "use_flashinfer_int4": ("VLLM_USE_FLASHINFER_MOE_INT4",),
        "enable_deterministic_inference": ("VLLM_BATCH_INVARIANT",),
    },
    parser=VllmParser,
    moved={
        "--ep": ("--enable-expert-parallel",),
        "--ep-size": ("--enable-expert-parallel",),
        "--num-redundant-experts": ("--eplb-config.num_redundant_experts",),
        "--num-speculative-tokens": ("--spec-tokens", "--speculative-config.num_speculative_tokens"),
        "--speculative-method": ("--spec-method", "--speculative-config.method"),
        "--speculative-model": ("--spec-model", "--speculative-config.model"),
        # These went before our oldest release, and live on in guides.
        "--cuda-graph-sizes": ("--cudagraph-capture-sizes",),
        "--guided-decoding-backend": ("--structured-outputs-config.backend",),
        "--disable-mm-preprocessor-cache": ("--mm-processor-cache-gb 0",),
        "--disable-log-requests": ("--no-enable-log-requests",),
        "--task": ("--runner",),
        # The keys of JSON flags, each with the key that took its place.
        "--attention-config.use_fp4_indexer_cache": ("indexer_kv_dtype mxfp4",),
        "--attention-config.use_cudnn_prefill": ("mla_prefill_backend",),
        "--attention-config.use_trtllm_ragged_deepseek_prefill": ("mla_prefill_backend TRTLLM_RAGGED",),
        "--attention-config.disable_flashinfer_prefill": ("mla_prefill_backend FLASH_ATTN",),
        "--compilation-config.level": ("mode",),
        "--pooler-config.logit_bias": ("logit_mean",),
        "--pooler-config.logit_scale": ("logit_sigma (1 / logit_scale)",),
    },
)
