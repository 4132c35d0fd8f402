"""SGLang."""

from moe_autotune.backends.flashinfer_cutlass.call_forms import Caller
from moe_autotune.engines.engine import CutlassUse, Engine, Tables, TimedLayer
from moe_autotune.engines.sglang.bench import BENCH
from moe_autotune.engines.sglang.cutlass import cutlass_refusal
from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.engines.sglang.flags import FLAGS, KERNEL_FLAG, count_nodes
from moe_autotune.engines.sglang.kernels import KERNEL_NAMES, find_kernel
from moe_autotune.engines.sglang.log import LOG
from moe_autotune.engines.sglang.memory import cache_bytes, size_request
from moe_autotune.engines.sglang.overhead import find_overheads
from moe_autotune.engines.sglang.refusals import find_refusals, find_risks
from moe_autotune.engines.sglang.releases import RELEASES
from moe_autotune.engines.sglang.surroundings import (
    complete_setup,
    defers_finalize,
    marlin_adds_atomically,
    overwrites_shared_input,
    reserves_workspace,
)
from moe_autotune.engines.sglang.weights import loaded_stage

ENGINE = Engine(
    name=SglangDeployment.engine,
    title="SGLang",
    deployment=SglangDeployment,
    releases=RELEASES,
    flags=FLAGS,
    kernel_flag=KERNEL_FLAG,
    kernel_names=KERNEL_NAMES,
    find_kernel=find_kernel,
    find_refusals=find_refusals,
    find_risks=find_risks,
    count_nodes=count_nodes,
    loaded_stage=loaded_stage,
    find_overheads=find_overheads,
    cache_bytes=cache_bytes,
    size_request=size_request,
    defers_finalize=defers_finalize,
    overwrites_shared_input=overwrites_shared_input,
    reserves_workspace=reserves_workspace,
    marlin_adds_atomically=marlin_adds_atomically,
    complete_setup=complete_setup,
    no_autotune_flag="--disable-flashinfer-autotune",
    tuner_files="rank_tp*_pp*_dp*.json",
    rank_files="rank_tp*_pp*_dp*.json",
    triton_backend="sglang_triton",
    tables=Tables(
        folder_variable="SGLANG_MOE_CONFIG_DIR",
        bundled_folder="srt/layers/moe/moe_runner/triton_utils/configs",
        hides_bundled=True,
        by_triton_version=True,
    ),
    layer=TimedLayer(
        builder=f"{__name__}.layer:SglangLayer",
        libraries=("sglang", "sglang_kernel"),
        kernels=(
            *("triton", "flashinfer_cutlass", "flashinfer_trtllm", "flashinfer_trtllm_routed"),
            *("flashinfer_mxfp4", "deep_gemm", "marlin"),
        ),
        splitting_kernels=("triton", "deep_gemm"),
        # Its first call of DeepGEMM would compile for 16,384 batch sizes, which outlasts a trial's time limit.
        variables={"SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0"},
    ),
    cutlass=CutlassUse(
        caller=Caller(pads_fully=False, knows_tanh_gelu=False),
        refusal=cutlass_refusal,
        keeps_default_cap=False,
        may_set_alltoall=True,
        keeps_second_output=False,
        fused_finalize_variable="SGLANG_FLASHINFER_MOE_FUSED_FINALIZE",
        store_variable=None,
        store_folder="~/.cache/sglang/flashinfer/autotune (or the same folder under SGLANG_CACHE_DIR)",
    ),
    bench=BENCH,
    log=LOG,
    plugins_variable="SGLANG_PLUGINS",
    lists_plugin=lambda listed, plugin: not listed or plugin in map(str.strip, listed.split(",")),
    has_cutlass_plugin=False,
    fills_memory_first=True,
    expandable_segments_caveat="not with Mooncake over EFA, or the weight cache's daemon",
)
