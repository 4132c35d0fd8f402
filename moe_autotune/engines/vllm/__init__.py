"""vLLM."""

from moe_autotune.backends.flashinfer_cutlass.call_forms import Caller
from moe_autotune.engines.engine import CutlassUse, Engine, Tables, TimedLayer
from moe_autotune.engines.vllm.bench import BENCH
from moe_autotune.engines.vllm.blocks import size_request
from moe_autotune.engines.vllm.context_parallel import context_parallel_risks
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.experts import KERNEL_NAMES
from moe_autotune.engines.vllm.flags import FLAGS, KERNEL_FLAG, count_nodes
from moe_autotune.engines.vllm.kernels import cutlass_refusal, find_kernel
from moe_autotune.engines.vllm.log import LOG
from moe_autotune.engines.vllm.memory import cache_bytes, find_overheads
from moe_autotune.engines.vllm.refusals import find_refusals
from moe_autotune.engines.vllm.releases import RELEASES
from moe_autotune.engines.vllm.surroundings import complete_setup, defers_finalize
from moe_autotune.engines.vllm.weights import loaded_stage
from moe_autotune.server.change import Change

ENGINE = Engine(
    name=VllmDeployment.engine,
    title="vLLM",
    deployment=VllmDeployment,
    releases=RELEASES,
    flags=FLAGS,
    kernel_flag=KERNEL_FLAG,
    kernel_names=KERNEL_NAMES,
    find_kernel=find_kernel,
    find_refusals=find_refusals,
    find_risks=context_parallel_risks,
    count_nodes=count_nodes,
    loaded_stage=loaded_stage,
    find_overheads=find_overheads,
    cache_bytes=cache_bytes,
    size_request=size_request,
    defers_finalize=defers_finalize,
    overwrites_shared_input=lambda deployment, model, kernel: False,
    marlin_adds_atomically=lambda problem, device: False,
    complete_setup=complete_setup,
    no_autotune_flag="--no-enable-flashinfer-autotune",
    tuner_files="autotune_configs*.json",
    rank_files="autotune_configs_dp*_rank*.json",
    triton_backend="vllm_triton",
    tables=Tables(
        folder_variable="VLLM_TUNED_CONFIG_FOLDER",
        bundled_folder="model_executor/layers/fused_moe/configs",
        hides_bundled=False,
        by_triton_version=False,
    ),
    layer=TimedLayer(
        builder=f"{__name__}.layer:VllmLayer",
        libraries=("vllm", "openai_triton_kernels"),
        kernels=KERNEL_NAMES,
        splitting_kernels=("triton",),
    ),
    cutlass=CutlassUse(
        caller=Caller(pads_least=False, knows_tanh_gelu=False, always_quantizes_input=True),
        refusal=cutlass_refusal,
        keeps_default_cap=True,
        may_set_alltoall=False,
        keeps_second_output=True,
        fused_finalize_variable=None,
        store_variable="VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR",
        store_folder=None,
        # Left alone, vLLM gives gpt-oss the kernel for bf16 input, which Blackwell does not have.
        mxfp4_change=Change(
            settings={"moe_input_quantization": "mxfp8"},
            flags={"quantization_config": ("--quantization-config.moe.activation", "mxfp8")},
        ),
    ),
    bench=BENCH,
    log=LOG,
    plugins_variable="VLLM_PLUGINS",
    lists_plugin=lambda listed, plugin: plugin in listed.split(","),  # a space counts as part of a name
    has_cutlass_plugin=True,
    fills_memory_first=False,
    sizes_packed_caches=True,
)
