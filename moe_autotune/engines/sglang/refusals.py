"""What stops SGLang before memory matters, other than the MoE layer itself (its `srt/arg_groups/*_hook.py`)."""

from collections.abc import Iterator
from dataclasses import replace

from moe_autotune.core.device import Device
from moe_autotune.engines.sglang.attention import attention_refusals, page_tokens
from moe_autotune.engines.sglang.deployment import UNCHUNKED, SglangDeployment
from moe_autotune.engines.sglang.speculation import speculation_refusals, speculation_risks
from moe_autotune.engines.sglang.states import state_refusals, state_risks
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.model import Model
from moe_autotune.server.refusals import length_refusal, split_refusal

# How the names of model classes begin. These cut attention by --tp-size, while the cache is cut by attention's own TP.
_WITHOUT_DP_ATTENTION = (
    *("Mixtral", "GraniteMoe", "Olmoe", "Dbrx", "Grok1", "HunYuanMoEV1", "Ernie4_5_Moe", "Gemma4", "Lfm2Moe", "Afmoe"),
)
_WITH_LANGUAGE_MODEL_ONLY = (
    *("DeepseekV4ForCausalLM", "Gemma4ForCond", "MuseGlimmerForCond", "Cosmos3", "HYV4FlashForCond", "KimiK3ForCond"),
    *("KimiK31ForCond", "MiniMaxM3SparseForCond", "Step5ForCond"),
)


def find_refusals(deployment: SglangDeployment, model: Model, device: Device) -> list[Refusal]:
    found = [
        _split_refusal(deployment, model),
        length_refusal(deployment, model, "--context-length", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"),
        *_layout_refusals(deployment),
        *_exchange_refusals(deployment, model),
        *_model_refusals(deployment, model),
        *attention_refusals(deployment, model, device),
        *speculation_refusals(deployment, model, device),
        *state_refusals(deployment, model, device),
        _page_refusal(deployment, model, device),
        _role_switch_refusal(deployment),
    ]
    return list(filter(None, found))


def find_risks(deployment: SglangDeployment, model: Model, device: Device) -> list[str]:
    """What may stop it, where its rules are not all known."""
    risks = [*speculation_risks(deployment, model, device), *state_risks(deployment, model, device)]
    if deployment.enable_unified_memory:
        risks.append("The plan does not size the pool of --enable-unified-memory, or check which flags it rules out.")
    return risks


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
        fix = f"Use {_attention_dp_flag(deployment)}, or a server on each node."
        yield Refusal("--dp-size makes replicas, which cannot span nodes.", fix)
    if tp * stages % nodes:
        yield Refusal(f"--nnodes {nodes} does not divide --tp-size x --pp-size, which is {tp * stages}.", "Change one.")
    if deployment.moe_dp_size > 1 and (deployment.attn_cp_size != deployment.moe_dp_size or stages > 1):
        yield Refusal("--moe-dp-size needs an equal --attn-cp-size, and no pipeline.", "Remove it.")
    takes_whole = "whole_dense_tp" not in deployment.rules["refused"]
    if deployment.moe_dense_tp_size not in (None, 1, tp if takes_whole else 1):
        sizes = f"1 or --tp-size ({tp})" if takes_whole else "1"
        yield Refusal(f"--moe-dense-tp-size must be {sizes}.", "Change it.")


def _attention_dp_flag(deployment: SglangDeployment) -> str:
    return "--enable-dp-attention" if deployment.attn_dp_flag == "--dp-size" else "--attn-dp-size"


def _exchange_refusals(deployment: SglangDeployment, model: Model) -> Iterator[Refusal]:
    exchange, tp, attn_dp = deployment.exchange, deployment.tensor_parallel_size, deployment.seqs_ranks
    if deployment.enable_eplb and deployment.moe_ep_size == 1:
        yield Refusal("--enable-eplb needs expert parallelism.", "Give --ep-size.")
    if deployment.enable_two_batch_overlap:
        yield from _overlap_refusals(deployment, model)
    if exchange and exchange.startswith(("mori", "ascend")):
        yield Refusal(f"--moe-a2a-backend {exchange} is not for NVIDIA GPUs.", "Choose another.")
    needs_dp = exchange in ("pplx", "flashinfer_nvlink_one_sided") and not model.architecture.startswith("MuseSpark")
    if (needs_dp and attn_dp == 1) or (exchange == "flashinfer_megamoe" and attn_dp < max(tp, 2)):
        fix = f"Give {_attention_dp_flag(deployment)}, with as many DP ranks as --tp-size."
        yield Refusal(f"--moe-a2a-backend {deployment.moe_a2a_backend} needs DP attention.", fix)
    if exchange == "deepep_v2" and (deployment.overlaps_batches or deployment.enforce_shared_experts_fusion):
        yield Refusal("deepep_v2 takes neither batch overlap nor --enforce-shared-experts-fusion.", "Remove that.")


def _overlap_refusals(deployment: SglangDeployment, model: Model) -> Iterator[Refusal]:
    takes_attention_dp = "overlap_without_exchange" not in deployment.rules["refused"]
    if not deployment.exchange and not (takes_attention_dp and deployment.seqs_ranks > 1):
        other = f" or {_attention_dp_flag(deployment)}" if takes_attention_dp else ""
        yield Refusal(f"--enable-two-batch-overlap needs --moe-a2a-backend{other}.", "Give that, or remove it.")
    shares_indexers = any(each.has_top_k and not each.index_bytes for each in model.body.attentions)
    if shares_indexers and deployment.rules.has("overlap_checks_indexers"):
        yield Refusal("--enable-two-batch-overlap takes no model whose layers share an indexer.", "Remove it.")


def _model_refusals(deployment: SglangDeployment, model: Model) -> Iterator[Refusal]:
    name, method = model.architecture, model.checkpoint.method
    asked = (deployment.quantization or "").replace("compressed_tensors", "compressed-tensors")
    if asked in (deployment.rules.get(f"refused_methods {method}") or ()):
        yield Refusal(f"--quantization {asked} contradicts the checkpoint's own method, {method}.", "Remove the flag.")
    if deployment.seqs_ranks > 1 and name.startswith(_WITHOUT_DP_ATTENTION):
        yield Refusal(f"SGLang's {name} has no DP attention.", f"Remove {_attention_dp_flag(deployment)}.")
    drops_tower = name.startswith(_WITH_LANGUAGE_MODEL_ONLY) and deployment.rules.has_flag("--language-model-only")
    if deployment.language_model_only and name and not drops_tower:
        yield Refusal(f"SGLang has no --language-model-only for {name}.", "Remove it.")


def _role_switch_refusal(deployment: SglangDeployment) -> Refusal | None:
    switches = deployment.enable_pd_role_switch and deployment.disaggregation_mode != "null"
    is_divided = deployment.moe_ep_size > 1 or deployment.exchange or deployment.pipeline_parallel_size > 1
    if switches and (is_divided or deployment.speculative_method):
        return Refusal("--enable-pd-role-switch takes no expert parallelism, pipeline or speculation.", "Remove it.")
    return None


def _page_refusal(deployment: SglangDeployment, model: Model, device: Device) -> Refusal | None:
    limit = deployment.tokens(model, device).batch_limit
    if deployment.max_num_batched_tokens == UNCHUNKED or deployment.disaggregation_mode == "decode":
        return None
    page = page_tokens(deployment, model, device)
    if (chunk := limit // deployment.seqs_ranks) % page == 0:
        return None
    return Refusal(
        f"Each attention rank's prefill chunk of {chunk:,} tokens is no multiple of the cache's page of {page}.",
        f"Make --chunked-prefill-size a multiple of {page * deployment.seqs_ranks:,}.",
    )
