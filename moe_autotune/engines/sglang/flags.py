"""SGLang's own flags and variables, and the words that start it."""

from collections.abc import Mapping
from functools import partial

from moe_autotune.core.setting import Setting, is_given, one_of, parse_ranks
from moe_autotune.core.values import parse_count, parse_number, parse_switch, parse_text, parse_word
from moe_autotune.engines.engine import Flags
from moe_autotune.engines.sglang.deployment import A2A_BACKENDS, SglangDeployment
from moe_autotune.engines.sglang.parser import SglangParser

KERNEL_FLAG = "--moe-runner-backend"
_NO_GRAPHS = "--disable-decode-cuda-graph --disable-prefill-cuda-graph"


def count_nodes(deployment: SglangDeployment, flags: Mapping[str, str]) -> int | None:
    """Over how many nodes it spreads its ranks."""
    is_open = "nnodes" in flags and not flags["nnodes"].isdecimal() and deployment.nnodes == 1
    return None if is_open or "use_ray" in flags else deployment.nnodes


def _largest(value: object, name: str) -> int:
    sizes = value if isinstance(value, list | tuple) else parse_text(value, name).split()
    return max(parse_count(size, name) for size in sizes or [""])


# Some aliases are those of older releases.
_SETTINGS = (
    Setting("ep_size", parse_ranks, "N", "EP ranks, among those of --tp-size.", ("expert_parallel_size",)),
    Setting("moe_dp_size", parse_ranks, "N", "Copies of the MoE layer.", ("moe_data_parallel_size",)),
    Setting("attn_dp_size", parse_ranks, "N", "Attention's DP ranks.", ("attention_data_parallel_size",)),
    Setting("enable_dp_attention", parse_switch, "", "Take --dp-size as --attn-dp-size, as before SGLang 1.0."),
    Setting("moe_a2a_backend", one_of(A2A_BACKENDS), "NAME", "How tokens travel between EP ranks."),
    Setting("disable_shared_experts_fusion", parse_switch, "", "The shared expert runs apart."),
    Setting("enforce_shared_experts_fusion", parse_switch, "", "The shared expert runs in the MoE kernel."),
    Setting("enable_two_batch_overlap", parse_switch),
    Setting("enable_single_batch_overlap", parse_switch),
    Setting("enable_deterministic_inference", parse_switch),
    Setting("max_prefill_tokens", parse_count, "N"),
    Setting("attn_cp_size", parse_ranks, "N", aliases=("attention_context_parallel_size",)),
    Setting("moe_dense_tp_size", parse_ranks, "N"),
    Setting("enable_dp_lm_head", parse_switch),
    Setting("disaggregation_mode", one_of(("null", "prefill", "decode")), "NAME"),
    Setting("prefill_attention_backend", parse_word, "NAME"),
    Setting("decode_attention_backend", parse_word, "NAME"),
    Setting("enable_multimodal", parse_switch),
    Setting("disable_multimodal", parse_switch),
    Setting("speculative_num_draft_tokens", parse_count, "N"),
    Setting("speculative_num_steps", partial(parse_count, least=0), "N"),
    Setting("speculative_eagle_topk", parse_count, "N"),
    Setting("speculative_ngram_max_bfs_breadth", parse_count, "N"),
    Setting("speculative_dflash_block_size", parse_count, "N"),
    Setting("speculative_dspark_block_size", parse_count, "N"),
    Setting("speculative_adaptive", parse_switch),
    Setting("lora_paths", is_given, "PATH..."),
    Setting("lora_backend", parse_word, "NAME"),
    # The cache's pools
    Setting("page_size", parse_count, "N"),
    Setting("max_total_tokens", parse_count, "N"),
    Setting("disable_radix_cache", parse_switch),
    Setting("disaggregation_decode_enable_radix_cache", parse_switch),
    Setting("disaggregation_decode_extra_slots", partial(parse_count, least=0), "N"),
    Setting("enable_pd_role_switch", parse_switch),
    Setting("enable_unified_memory", parse_switch),
    Setting("disable_overlap_schedule", parse_switch),
    Setting("mamba_track_interval", parse_count, "N"),
    Setting("mamba_radix_cache_strategy", parse_word, "NAME", aliases=("mamba_scheduler_strategy",)),
    Setting("linear_attn_backend", parse_word, "NAME"),
    Setting("linear_attn_decode_backend", parse_word, "NAME"),
    Setting("linear_attn_verify_backend", parse_word, "NAME"),
    Setting("enable_linear_replayssm", parse_switch),
    Setting("enable_linear_replayssm_spec", parse_switch, aliases=("enable_gdn_replayssm_spec",)),
    Setting("max_mamba_cache_size", parse_count, "N"),
    Setting("mamba_full_memory_ratio", parse_number, "RATIO"),
    Setting("swa_full_tokens_ratio", parse_number, "RATIO"),
    Setting("disable_hybrid_swa_memory", parse_switch),
    # CUDA graphs
    Setting("cuda_graph_max_bs_decode", parse_count, "N", aliases=("cuda_graph_max_bs",)),
    Setting("cuda_graph_bs_decode", _largest, "N...", aliases=("cuda_graph_bs",)),
    Setting("cuda_graph_max_bs_prefill", parse_count, "N", aliases=("piecewise_cuda_graph_max_tokens",)),
    Setting("cuda_graph_backend_decode", parse_word, "NAME"),
    Setting("cuda_graph_backend_prefill", parse_word, "NAME"),
    Setting("disable_decode_cuda_graph", parse_switch),
    Setting("disable_prefill_cuda_graph", parse_switch, aliases=("disable_piecewise_cuda_graph",)),
)
FLAGS = Flags(
    settings=_SETTINGS,
    variable_prefixes=("SGLANG", "SGL"),
    verified_variables=("SGLANG_MOE_CONFIG_DIR", "SGLANG_CACHE_DIR", "SGLANG_PLUGINS"),
    server_module=r"sglang(_router)?\.launch_server",
    idle=(
        *("decode_context_parallel_size", "uses_plugin"),
        *("kv_transfer_config", "kv_offloading_size", "enable_cumem_allocator", "enable_sleep_mode"),
        "enable_prefix_caching",
    ),
    implied={
        "overlaps_batches": ("enable_two_batch_overlap", "enable_single_batch_overlap"),
        "replays_states": ("enable_linear_replayssm", "enable_linear_replayssm_spec"),
    },
    variables={
        "allows_long_context": ("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN",),
        "speculates_across_stages": ("SGLANG_ENABLE_PP_SPEC",),
    },
    spellings={
        "max_model_len": "--context-length",
        "max_num_seqs": "--max-running-requests",
        "gpu_memory_utilization": "--mem-fraction-static",
        "moe_backend": KERNEL_FLAG,
    },
    counterparts={"enable_expert_parallel": "Use --ep-size N", "all2all_backend": "Use --moe-a2a-backend"},
    parser=SglangParser,
    moved={
        "--enforce-eager": ("--disable-cuda-graph", _NO_GRAPHS),
        "--attn-dp-size": ("--enable-dp-attention --dp-size",),
        "--cuda-graph-max-bs-decode": ("--cuda-graph-max-bs",),
        "--disable-decode-cuda-graph": ("--disable-cuda-graph",),
        "--disable-prefill-cuda-graph": ("--disable-piecewise-cuda-graph",),
        "--enable-ep-moe": ("--ep-size N",),
        "--enable-deepep-moe": ("--moe-a2a-backend deepep",),
        "--enable-flashinfer-mla": ("--attention-backend flashinfer",),
        "--monokernel-backend": ("--enable-amd-monokernel for amd, or --enable-nvidia-megakernel for msa",),
        # These are vLLM's.
        "--ep": ("--ep-size",),
        "--no-enable-prefix-caching": ("--disable-radix-cache",),
        "--no-enable-flashinfer-autotune": ("--disable-flashinfer-autotune",),
        "--speculative-config": ("--speculative-algorithm",),
        "--eplb-config": ("--ep-num-redundant-experts",),
        "--kernel-config": (KERNEL_FLAG,),
    },
    companions={"--enable-dp-attention": ("--dp-size",)},
    unsized=("enable-prefill-cp", "dwdp-size"),
)
