"""SGLang's own flags and variables, and the words that start it."""

from moe_autotune.engines.engine import Flags
from moe_autotune.engines.sglang.parser import SglangParser
from moe_autotune.engines.sglang.settings import SETTINGS

KERNEL_FLAG = "--moe-runner-backend"
_NO_GRAPHS = "--disable-decode-cuda-graph --disable-prefill-cuda-graph"

FLAGS = Flags(
    settings=SETTINGS,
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
