"""The features that vLLM does not combine with each other, or that a model lacks."""

from collections.abc import Iterator

from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.server.deployment import Limits
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.model import Model

_WITH_QWEN_STATES = ("qwen", "intern")  # families, by how they start


def feature_refusals(deployment: VllmDeployment, model: Model, limits: Limits) -> Iterator[Refusal]:
    method, tokens = deployment.speculative_method or "", deployment.num_speculative_tokens
    has_mtp = method.endswith("mtp") and deployment.loads_draft_layers
    has_long_drafts = tokens > 0 and limits.seqs * (1 + tokens) > limits.batch_tokens
    is_unchunked = deployment.enable_prefix_caching and not deployment.enable_chunked_prefill
    present = {
        "lora": deployment.enable_lora and "LoRA",
        "pipeline": deployment.pipeline_parallel_size > 1 and "pipeline parallelism",
        "eplb": deployment.enable_eplb and "EPLB",
        "elastic": deployment.enable_elastic_ep and "elastic EP",
        "ngram": method == "ngram" and "n-gram speculation",
        "mtp": has_mtp and "MTP",
        "unchunked": is_unchunked and "prefix caching without chunked prefill",
        "long drafts": has_long_drafts and "a batch limit below max_num_seqs x (1 + num_speculative_tokens)",
    }
    for_class = deployment.rules.get(f"features refused {model.architecture}")  # only the presets' were asked about
    for where, refused in (("", deployment.rules["features refused"]), (" for this model", for_class or ())):
        for names in refused:
            if all(present[name] for name in names):
                features = " with ".join(str(present[name]) for name in names)
                fix = "Change one of them." if len(names) > 1 else "Do without it."
                yield Refusal(f"This release does not take {features}{where}.", fix)
    # For another class, a key that we do not know may announce the layers.
    is_described = for_class is not None and ["mtp"] not in for_class and not model.body.weights_gap
    if has_mtp and is_described and not model.body.draft_layers:
        yield Refusal("This checkpoint has no layers for MTP.", "Remove the speculation, or name a draft model.")
    if (has_mtp or method == "ngram") and not tokens:
        yield Refusal(f"vLLM needs num_speculative_tokens for {method[:60]}.", "Give it in --speculative-config.")
    if deployment.enable_elastic_ep and not deployment.enable_eplb:
        yield Refusal("--enable-elastic-ep needs --enable-eplb.", "Add it.")
    if model.body.states:
        yield from _state_refusals(deployment, model)


def _state_refusals(deployment: VllmDeployment, model: Model) -> Iterator[Refusal]:
    if deployment.disable_hybrid_kv_cache_manager and model.body.attentions:
        yield Refusal("Recurrent layers need the hybrid KV cache manager.", "Remove --disable-hybrid-kv-cache-manager.")
    if not deployment.enable_deterministic_inference:
        return
    is_convolution = not any(state.recurrent_values for state in model.body.states)
    recurrent_kind = "qwen" if model.family.startswith(_WITH_QWEN_STATES) else "other"
    kind = "convolution" if is_convolution else recurrent_kind
    cause = "vLLM has no batch-invariant kernel for this model's recurrent layers"
    if kind not in deployment.rules["batch invariant states"]:
        yield Refusal(f"{cause}.", "Unset VLLM_BATCH_INVARIANT.")
    elif kind == "qwen" and deployment.num_speculative_tokens:
        yield Refusal(f"{cause} under speculation.", "Unset VLLM_BATCH_INVARIANT, or remove the speculation.")
