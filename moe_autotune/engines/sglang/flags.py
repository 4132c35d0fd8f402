"""SGLang's own flags and variables, and the words that start it."""

from moe_autotune.core.setting import Setting, is_given, one_of, parse_ranks
from moe_autotune.core.values import parse_count, parse_switch, parse_word
from moe_autotune.engines.engine import Flags
from moe_autotune.engines.sglang.deployment import A2A_BACKENDS
from moe_autotune.engines.sglang.parser import SglangParser

KERNEL_FLAG = "--moe-runner-backend"
_NO_GRAPHS = "--disable-decode-cuda-graph --disable-prefill-cuda-graph"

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
    Setting("page_size", parse_count, "N"),
    Setting("max_mamba_cache_size", parse_count, "N"),
    Setting("disaggregation_mode", one_of(("null", "prefill", "decode")), "NAME"),
    Setting("cuda_graph_max_bs_decode", parse_count, "N"),
    Setting("disable_decode_cuda_graph", parse_switch),
    Setting("disable_prefill_cuda_graph", parse_switch),
    Setting("lora_paths", is_given, "PATH..."),
    Setting("lora_backend", parse_word, "NAME"),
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
    implied={"overlaps_batches": ("enable_two_batch_overlap", "enable_single_batch_overlap")},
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
