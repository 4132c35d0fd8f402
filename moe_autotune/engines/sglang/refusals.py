"""What stops SGLang before memory matters, other than the MoE layer itself (its `srt/arg_groups/*_hook.py`)."""

from collections.abc import Iterator
from dataclasses import replace

from moe_autotune.core.device import Device, Family
from moe_autotune.engines.sglang.deployment import UNCHUNKED, SglangDeployment
from moe_autotune.engines.sglang.runners import DEEPSEEK_CLASSES
from moe_autotune.server.deployment import Deployment
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.model import Model
from moe_autotune.server.refusals import length_refusal, split_refusal

_CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2", "mxfp8", "nvfp4")
_SPARSE_CACHE_DTYPES = _CACHE_DTYPES[:4]
# How the names of model classes begin. These cut attention by --tp-size, while the cache is cut by attention's own TP.
_WITHOUT_DP_ATTENTION = (
    *("Mixtral", "GraniteMoe", "Olmoe", "Dbrx", "Grok1", "HunYuanMoEV1", "Ernie4_5_Moe", "Gemma4", "Lfm2Moe", "Afmoe"),
)
_WITH_LANGUAGE_MODEL_ONLY = (
    *("DeepseekV4ForCausalLM", "Gemma4ForCond", "MuseGlimmerForCond", "Cosmos3", "HYV4FlashForCond", "KimiK3ForCond"),
    *("KimiK31ForCond", "MiniMaxM3SparseForCond", "Step5ForCond"),
)
_PAGED_ON_BLACKWELL = (*DEEPSEEK_CLASSES, "GptOss", "Llama4")  # they run on TRT-LLM's attention there
_PAGE_TOKENS = 64


def find_refusals(deployment: Deployment, model: Model, device: Device) -> list[Refusal]:
    assert isinstance(deployment, SglangDeployment)
    found = [
        _split_refusal(deployment, model),
        length_refusal(deployment, model, "--context-length", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"),
        *_layout_refusals(deployment),
        *_exchange_refusals(deployment, model),
        *_model_refusals(deployment, model, device),
        _speculation_refusal(deployment),
        _page_refusal(deployment, model, device),
    ]
    return list(filter(None, found))


def _split_refusal(deployment: SglangDeployment, model: Model) -> Refusal | None:
    refusal = split_refusal(deployment, model)
    if refusal and not split_refusal(replace(deployment, moe_dense_tp_size=1), model):
        return replace(refusal, fix=f"{refusal.fix} Or give --moe-dense-tp-size 1.")
    return refusal


def _layout_refusals(deployment: SglangDeployment) -> Iterator[Refusal]:
    tp, stages, nodes = deployment.tensor_parallel_size, deployment.pipeline_parallel_size, deployment.nnodes
    has_replicas = deployment.num_gpus > tp * stages
    if has_replicas and deployment.attn_dp_size > 1:
        yield Refusal("--dp-size makes replicas, which cannot have --attn-dp-size.", "Keep one of them.")
    if has_replicas and nodes > 1:
        yield Refusal(
            "--dp-size makes replicas, which cannot span nodes.", "Use --attn-dp-size, or a server on each node."
        )
    if tp * stages % nodes:
        yield Refusal(f"--nnodes {nodes} does not divide --tp-size x --pp-size, which is {tp * stages}.", "Change one.")
    if deployment.moe_dp_size > 1 and (deployment.attn_cp_size != deployment.moe_dp_size or stages > 1):
        yield Refusal("--moe-dp-size needs an equal --attn-cp-size, and no pipeline.", "Remove it.")
    if deployment.moe_dense_tp_size not in (None, 1, tp):
        yield Refusal(f"--moe-dense-tp-size must be 1 or --tp-size ({tp}).", "Change it.")


def _exchange_refusals(deployment: SglangDeployment, model: Model) -> Iterator[Refusal]:
    a2a, tp, attn_dp = deployment.moe_a2a_backend, deployment.tensor_parallel_size, deployment.seqs_ranks
    if deployment.enable_eplb and deployment.moe_ep_size == 1:
        yield Refusal("--enable-eplb needs expert parallelism.", "Give --ep-size.")
    if deployment.enable_two_batch_overlap and a2a == "none" and attn_dp == 1:
        yield Refusal("--enable-two-batch-overlap needs --moe-a2a-backend or --attn-dp-size.", "Give one.")
    if a2a in ("mori", "ascend_fuseep", "ascend_ops"):
        yield Refusal(f"--moe-a2a-backend {a2a} is not for NVIDIA GPUs.", "Choose another.")
    needs_dp = a2a in ("pplx", "flashinfer_nvlink_one_sided") and not model.architecture.startswith("MuseSpark")
    if (needs_dp and attn_dp == 1) or (a2a == "flashinfer_megamoe" and attn_dp < max(tp, 2)):
        yield Refusal(f"--moe-a2a-backend {a2a} needs DP attention.", "Set --attn-dp-size to --tp-size.")
    if a2a == "deepep_v2" and (deployment.overlaps_batches or deployment.enforce_shared_experts_fusion):
        yield Refusal("deepep_v2 takes neither batch overlap nor --enforce-shared-experts-fusion.", "Remove that.")


def _model_refusals(deployment: SglangDeployment, model: Model, device: Device) -> Iterator[Refusal]:
    name, dtype = model.architecture, deployment.kv_cache_dtype
    is_sparse = any(each.has_top_k for each in model.body.attentions)
    if is_sparse and not device.has_tma:
        yield Refusal(
            "SGLang's default kernels for this model's sparse attention need Hopper or later.", "Use a later GPU."
        )
    if is_sparse and dtype not in _SPARSE_CACHE_DTYPES:
        yield Refusal(f"Sparse attention has no --kv-cache-dtype {dtype[:40]}.", "Give bfloat16 or fp8_e4m3.")
    elif dtype not in _CACHE_DTYPES and not dtype.startswith("fp4_"):
        yield Refusal(f"SGLang has no --kv-cache-dtype {dtype[:40]} for NVIDIA GPUs.", "Give bfloat16 or fp8_e4m3.")
    if deployment.seqs_ranks > 1 and name.startswith(_WITHOUT_DP_ATTENTION):
        yield Refusal(f"SGLang's {name} has no DP attention.", "Remove --attn-dp-size.")
    if deployment.language_model_only and name and not name.startswith(_WITH_LANGUAGE_MODEL_ONLY):
        yield Refusal(f"SGLang has no --language-model-only for {name}.", "Remove it.")


def _speculation_refusal(deployment: SglangDeployment) -> Refusal | None:
    method, mode = deployment.speculative_method, deployment.disaggregation_mode
    if deployment.pipeline_parallel_size == 1 or method is None:
        return None
    is_eagle = method in ("eagle", "nextn")
    if deployment.speculates_across_stages:
        is_taken = is_eagle and mode == "null" and deployment.seqs_ranks == 1
    else:
        is_taken = mode == "prefill" and (is_eagle or method in ("dspark", "dflash"))
    if is_taken:
        return None
    return Refusal("SGLang does not run this speculation across pipeline stages.", "Use --pp-size 1.")


def _page_refusal(deployment: SglangDeployment, model: Model, device: Device) -> Refusal | None:
    limit = deployment.tokens(model, device).batch_limit
    if deployment.max_num_batched_tokens == UNCHUNKED or deployment.disaggregation_mode == "decode":
        return None
    is_paged = device.family is Family.BLACKWELL and model.architecture.startswith(_PAGED_ON_BLACKWELL)
    page = deployment.page_size or (_PAGE_TOKENS if is_paged else 1)
    if any(each.has_top_k for each in model.body.attentions):
        page = _PAGE_TOKENS  # whatever the flag
    if (chunk := limit // deployment.seqs_ranks) % page == 0:
        return None
    return Refusal(
        f"Each attention rank's prefill chunk of {chunk:,} tokens is no multiple of the cache's page of {page}.",
        f"Make --chunked-prefill-size a multiple of {page * deployment.seqs_ranks:,}.",
    )
