"""SGLang's own flags and variables, and the words that start it."""

from moe_autotune.core.setting import Setting, is_given, one_of, parse_ranks
from moe_autotune.core.values import parse_count, parse_switch, parse_word
from moe_autotune.engines.engine import Flags
from moe_autotune.engines.sglang.deployment import A2A_BACKENDS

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
    rejected={
        # Earlier releases took these. The first three are now the start of several flags.
        "--pp": "--pp-size",
        "--cuda-graph-max-bs": "--cuda-graph-max-bs-decode",
        "--cuda-graph-bs": "--cuda-graph-bs-decode",
        "--enable-dp-attention": "--attn-dp-size N, and remove --dp-size N",
        "--disable-cuda-graph": _NO_GRAPHS,
        "--enable-ep-moe": "--ep-size N",
        "--enable-deepep-moe": "--moe-a2a-backend deepep",
        "--enable-flashinfer-allreduce-fusion": "--flashinfer-allreduce-fusion-backend auto",
        "--disable-fast-image-processor": "--image-processor-backend pil",
        **dict.fromkeys(("--show-time-cost", "--disable-outlines-disk-cache"), ""),
        "--triton-attention-reduce-in-fp32": "",
        # These are vLLM's.
        **{f"-{kind}": f"--{kind}-size" for kind in ("tp", "dp", "pp", "ep")},
        "--max-model-len": "--context-length",
        "--max-num-seqs": "--max-running-requests",
        "--max-num-batched-tokens": "--chunked-prefill-size",
        "--gpu-memory-utilization": "--mem-fraction-static",
        "--moe-backend": KERNEL_FLAG,
        "--enforce-eager": _NO_GRAPHS,
        "--hf-overrides": "--json-model-override-args",
        "--device-memory-utilization": "--mem-fraction-static",
        "--mamba-ssm-cache-dtype": "--mamba-ssm-dtype",
        "--num-redundant-experts": "--ep-num-redundant-experts",
        "--dcp": "--dcp-size",
        **dict.fromkeys(("--q", "-q"), "--quantization"),
        **dict.fromkeys(("--speculative-method", "--spec-method"), "--speculative-algorithm"),
        **dict.fromkeys(("--speculative-model", "--spec-model"), "--speculative-draft-model-path"),
        **dict.fromkeys(("--no-enable-prefix-caching", "--disable-prefix-caching"), "--disable-radix-cache"),
        "--no-enable-flashinfer-autotune": "--disable-flashinfer-autotune",
        **dict.fromkeys(("--enable-prefix-caching", "--enable-flashinfer-autotune", "--enable-sleep-mode"), ""),
        **dict.fromkeys(("--kv-transfer-config", "--kv-offloading-size", "--enable-cumem-allocator"), ""),
        **dict.fromkeys(("--speculative-config", "--sc", "-sc"), "--speculative-algorithm"),
        "--eplb-config": "--ep-num-redundant-experts",
        "--kernel-config": KERNEL_FLAG,
    },
    takes_underscores=False,
    unsized=("enable-prefill-cp", "dwdp-size"),
)
