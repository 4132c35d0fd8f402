"""vLLM 0.35."""

from moe_autotune.backends.flashinfer_cutlass.call_forms import Caller
from moe_autotune.backends.flashinfer_cutlass.padding import vllm_refusal
from moe_autotune.engines.engine import CutlassUse, Engine, Flags, Tables
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.kernels import KERNEL_NAMES, find_kernel
from moe_autotune.engines.vllm.memory import cache_bytes, size_request
from moe_autotune.engines.vllm.refusals import find_refusals
from moe_autotune.engines.vllm.surroundings import defers_finalize

ENGINE = Engine(
    name=VllmDeployment.engine,
    title="vLLM",
    deployment=VllmDeployment,
    flags=Flags(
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
        },
        rejected={
            "--tp-size": "--tensor-parallel-size",
            "--dp-size": "--data-parallel-size",
            "--pp-size": "--pipeline-parallel-size",
            "--model-path": "--model",
            "--context-length": "--max-model-len",
            "--chunked-prefill-size": "--max-num-batched-tokens",
            "--max-running-requests": "--max-num-seqs",
            "--mem-fraction-static": "--gpu-memory-utilization",
            "--moe-runner-backend": "--moe-backend",
            "--disable-cuda-graph": "--enforce-eager",
            "--json-model-override-args": "--hf-overrides",
            "--mamba-ssm-dtype": "--mamba-ssm-cache-dtype",
            "--tp": "--tensor-parallel-size",
            "--pcp": "--prefill-context-parallel-size",
            "--q": "--quantization",
            "--cc": "--compilation-config",
            **dict.fromkeys(("--dcp", "--dcp-size"), "--decode-context-parallel-size"),
            **dict.fromkeys(("--ep-size", "--expert-parallel-size"), "--enable-expert-parallel"),
            **dict.fromkeys(("--num-redundant-experts", "--ep-num-redundant-experts"), "--eplb-config"),
            **dict.fromkeys(("--speculative-algorithm", "--speculative-method"), "--spec-method"),
            **dict.fromkeys(("--speculative-draft-model-path", "--speculative-draft-model"), "--spec-model"),
            "--speculative-model": "--spec-model",
            "--num-speculative-tokens": "--spec-tokens",
            "--sc": "--speculative-config",
            # It takes these for the start of other flags: --dp 8 is --dp-sync-interval 8, on one rank.
            "--dp": "--data-parallel-size",
            "--pp": "--pipeline-parallel-size",
            "--ep": "--enable-expert-parallel",
        },
    ),
    kernel_flag="--moe-backend",
    kernel_names=KERNEL_NAMES,
    find_kernel=find_kernel,
    find_refusals=find_refusals,
    cache_bytes=cache_bytes,
    size_request=size_request,
    defers_finalize=defers_finalize,
    overwrites_shared_input=lambda deployment, model, kernel: False,
    marlin_adds_atomically=lambda problem, device: False,
    no_autotune_flag="--no-enable-flashinfer-autotune",
    triton_backend="vllm_triton",
    tables=Tables(
        folder_variable="VLLM_TUNED_CONFIG_FOLDER",
        bundled_folder="model_executor/layers/fused_moe/configs",
        hides_bundled=False,
        by_triton_version=False,
        has_down_table=False,
    ),
    cutlass=CutlassUse(
        caller=Caller(pads_least=False, knows_tanh_gelu=False, always_quantizes_input=True),
        refusal=vllm_refusal,
        keeps_default_cap=True,
        may_set_alltoall=False,
        keeps_second_output=True,
        fused_finalize_variable=None,
        store_variable="VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR",
        store_folder=None,
        # Left alone, vLLM gives gpt-oss the kernel for bf16 input, which Blackwell does not have.
        mxfp4_flags=("--quantization-config.moe.activation", "mxfp8"),
    ),
    has_cutlass_plugin=True,
    fills_memory_first=False,
)
