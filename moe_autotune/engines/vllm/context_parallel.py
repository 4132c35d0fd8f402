"""What vLLM refuses under prefill and decode context parallelism (PCP and DCP)."""

from moe_autotune.core.device import Device
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.rules import Features, refused_aspect, yes_or_no
from moe_autotune.server.body import Body
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.model import Model

# The families whose attention is that of the models which each release was asked about.
_ASKED_FAMILIES = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "kimi_k2", "glm4_moe_lite")
_MINDING_SPARSE_DCP = (0, 30, 0)
_OBSTACLES = {
    "dp": "-dp",
    "pp": "-pp",
    "lora": "LoRA",
    "speculation": "this speculative decoding",
    "graphs": "cudagraph_mode {graphs}",
}


def context_parallel_refusal(deployment: VllmDeployment, model: Model) -> Refusal | None:
    has_pcp = deployment.prefill_context_parallel_size > 1
    return (_prefill_refusal(deployment, model) if has_pcp else None) or _decode_refusal(deployment, model)


def context_parallel_risks(deployment: VllmDeployment, model: Model, device: Device) -> list[str]:
    risks = []
    # Each of a model's caches must take part, and many families bring caches of their own.
    if deployment.prefill_context_parallel_size > 1 and model.body.is_latent and model.family not in _ASKED_FAMILIES:
        risks.append("vLLM has PCP only for some families with latent attention, and we do not know if this is one.")
    picks_blindly = deployment.release.rules < _MINDING_SPARSE_DCP and not deployment.names_attention_backend
    if deployment.decode_context_parallel_size > 1 and model.body.is_sparse and picks_blindly:
        risks.append("This release may pick a backend for sparse attention that has no DCP.")
    return risks


def _prefill_refusal(deployment: VllmDeployment, model: Model) -> Refusal | None:
    refusals, features = deployment.rules["context parallel refuses"], _features(deployment, model)
    aspect = refused_aspect(refusals, features)
    if aspect == "kind":
        if refused_aspect(refusals, {}):
            return Refusal("No attention kernel of this release has PCP.", "Remove -pcp, or upgrade vLLM.")
        if features["kind"] == "plain":
            return Refusal("vLLM has PCP only for models with latent attention.", "Remove -pcp.")
        return Refusal("vLLM combines -pcp with -dcp only for models with sparse attention.", "Remove one of them.")
    if aspect:
        obstacle = _OBSTACLES[aspect].format(graphs=features["graphs"].upper())
        fix = "Add --enforce-eager, or remove -pcp." if aspect == "graphs" else "Remove one of them."
        return Refusal(f"This release does not combine -pcp with {obstacle}.", fix)
    if deployment.takes_media(model) and model.architecture not in deployment.rules["context parallel media"]:
        return Refusal("This release has no PCP for this model's images or audio.", "Add --language-model-only.")
    return None


def _features(deployment: VllmDeployment, model: Model) -> Features:
    features = {
        "dcp": yes_or_no(deployment.decode_context_parallel_size > 1),
        "dp": yes_or_no(deployment.data_parallel_size > 1),
        "pp": yes_or_no(deployment.pipeline_parallel_size > 1),
        "lora": yes_or_no(deployment.enable_lora),
        "graphs": deployment.cudagraph_mode if deployment.has_graphs else "none",
    }
    if model.body.attentions:
        features["kind"] = _kind(model.body)
    if deployment.has_draft:  # no other draft is taken where multi-token prediction is not
        features["speculation"] = "mtp"
    elif deployment.num_speculative_tokens:
        features["speculation"] = "ngram"
    return features


def _kind(body: Body) -> str:
    if any(each.has_top_k or each.compression for each in body.attentions):
        return "sparse"
    return "latent" if body.is_latent else "plain"


def _decode_refusal(deployment: VllmDeployment, model: Model) -> Refusal | None:
    """Without latent attention, DCP can only take the place of copies of the KV heads."""
    ranks = deployment.decode_context_parallel_size // deployment.prefill_context_parallel_size
    for attention in model.body.attentions if ranks > 1 else ():
        copies = deployment.tensor_parallel_size // attention.heads
        if attention.window:
            return Refusal("vLLM has no decode context parallelism for sliding windows.", "Remove -dcp.")
        if not attention.is_latent and (ranks > copies or model.body.attention_heads // attention.heads % ranks):
            return Refusal(
                f"With {attention.heads} KV heads, vLLM allows -dcp only up to TP / {attention.heads}, and only where "
                "it divides the query heads of each.",
                "Lower -dcp.",
            )
    return None
