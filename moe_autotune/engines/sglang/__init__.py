"""SGLang 1.0."""

from moe_autotune.backends.flashinfer_cutlass.call_forms import Caller
from moe_autotune.backends.flashinfer_cutlass.padding import sglang_refusal
from moe_autotune.engines.engine import CutlassUse, Engine, Flags, Tables
from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.engines.sglang.kernels import KERNEL_NAMES, find_kernel
from moe_autotune.engines.sglang.memory import cache_bytes, size_request
from moe_autotune.engines.sglang.refusals import find_refusals
from moe_autotune.engines.sglang.surroundings import defers_finalize, marlin_adds_atomically, overwrites_shared_input

_KERNEL_FLAG = "--moe-runner-backend"
_NO_GRAPHS = "--disable-decode-cuda-graph --disable-prefill-cuda-graph"

ENGINE = Engine(
    name=SglangDeployment.engine,
    title="SGLang",
    deployment=SglangDeployment,
    flags=Flags(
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
            "moe_backend": _KERNEL_FLAG,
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
            "--moe-backend": _KERNEL_FLAG,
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
            "--kernel-config": _KERNEL_FLAG,
        },
        takes_underscores=False,
        unsized=("enable-prefill-cp", "dwdp-size"),
    ),
    kernel_flag=_KERNEL_FLAG,
    kernel_names=KERNEL_NAMES,
    find_kernel=find_kernel,
    find_refusals=find_refusals,
    cache_bytes=cache_bytes,
    size_request=size_request,
    defers_finalize=defers_finalize,
    overwrites_shared_input=overwrites_shared_input,
    marlin_adds_atomically=marlin_adds_atomically,
    no_autotune_flag="--disable-flashinfer-autotune",
    triton_backend="sglang_triton",
    tables=Tables(
        folder_variable="SGLANG_MOE_CONFIG_DIR",
        bundled_folder="srt/layers/moe/moe_runner/triton_utils/configs",
        hides_bundled=True,
        by_triton_version=True,
        has_down_table=True,
    ),
    cutlass=CutlassUse(
        caller=Caller(pads_fully=False, knows_tanh_gelu=False),
        refusal=sglang_refusal,
        keeps_default_cap=False,
        may_set_alltoall=True,
        keeps_second_output=False,
        fused_finalize_variable="SGLANG_FLASHINFER_MOE_FUSED_FINALIZE",
        store_variable=None,
        store_folder="~/.cache/sglang/flashinfer/autotune (or the same folder under SGLANG_CACHE_DIR)",
    ),
    has_cutlass_plugin=False,
    fills_memory_first=True,
    expandable_segments_caveat="not with Mooncake over EFA, or the weight cache's daemon",
)
