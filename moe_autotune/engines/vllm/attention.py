"""Whether one of vLLM's attention backends takes the model: that which --attention-backend names, or else any."""

from collections.abc import Iterator

from moe_autotune.core.device import Device
from moe_autotune.core.errors import suggestion
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.rules import Features, decide, nearest_arch, refused_aspect, yes_or_no
from moe_autotune.server.body import Attention
from moe_autotune.server.families import Quirks
from moe_autotune.server.kernel import AUTO, Refusal
from moe_autotune.server.kv_cache import has_fp8_cache
from moe_autotune.server.model import Model

# The values that were asked about, the most usual first. Nothing is refused for another.
HEAD_SIZES = (128, 64, 80, 96, 192, 256, 512, 576)
BLOCK_TOKENS = (1, 8, 16, 32, 64, 128, 256)

_OLDEST_WITH_FP8 = 89
_REFUSING_TRITON_MLA = (0, 26, 0)  # it refuses an FP8 cache on Ampere as it is built, and not when it is asked
_MINDING_TEXT_ONLY = (0, 27, 0)  # older ones ask a backend for images even where the server takes none
_OBJECTIONS = {
    "gpu": "does not run on this GPU",
    "kind": "does not have this model's {kind} attention",
    "head": "does not take heads of {head} on this GPU",
    "cache": "does not take a KV cache of {cache} on this GPU",
    "sinks": "has no attention sinks on this GPU",
    "dtype": "does not run in {dtype}",
    "block": "does not take --block-size {block}",
    "dcp": "has no decode context parallelism",
    "invariant": "is not batch-invariant",
    "images": "cannot let an image's tokens see each other on this GPU",
    "head's cache": "does not take a KV cache of {cache} with heads of {head} on this GPU",
    "head's block": "does not take --block-size {block} with a KV cache of {cache} and heads of {head}",
    "images' cache": "does not take a KV cache of {cache} for this model's images on this GPU",
}
_WIDE_CACHE = "Give --kv-cache-dtype bfloat16."
_FIXES = {
    **dict.fromkeys(("cache", "head's cache"), _WIDE_CACHE),
    **dict.fromkeys(("block", "head's block"), "Remove --block-size."),
    "dcp": "Remove -dcp.",
    "invariant": "Unset VLLM_BATCH_INVARIANT.",
}


def attention_refusal(deployment: VllmDeployment, model: Model, device: Device) -> Refusal | None:
    rules, named = deployment.rules, deployment.attention_backend or AUTO
    if named not in (AUTO, *rules["attention backends"]):
        hint = suggestion(named.upper(), [name.upper() for name in rules["attention backends"]])
        return Refusal(f"vLLM has no --attention-backend {named.upper()[:60]}.", hint or "Remove the flag.")
    # DeepSeek-V4.1 has kernels of its own for Ampere.
    if model.body.is_sparse and not device.has_tma and not model.family.startswith("deepseek_v41"):
        return Refusal("vLLM has no kernel for this model's sparse attention before Hopper.", "Use a later GPU.")
    has_own_backend = model.architecture in rules["attention of their own"] or model.family.startswith("deepseek_v4")
    if model.body.cache_gap or has_own_backend:
        return None
    layers = _layers(deployment, model, device)
    if named == AUTO and model.family.startswith("gemma4") and device.arch < _OLDEST_WITH_FP8:
        # vLLM gives both its sizes of head one backend, which is Triton's where there is no FlashAttention 4.
        return next(filter(None, (_triton_refusal(deployment, "triton_attn", layer) for layer in layers)), None)
    return next(filter(None, (_layer_refusal(deployment, named, layer) for layer in layers)), None)


def _layers(deployment: VllmDeployment, model: Model, device: Device) -> Iterator[Features]:
    cache = deployment.kv_cache_dtype
    if cache == AUTO and has_fp8_cache(deployment, model):
        cache = "fp8"
    features = {
        "arch": nearest_arch(device),
        "sinks": yes_or_no(model.body.has_attention_sinks),
        "dtype": "bf16" if model.precision.quantized else model.precision.value,
        "dcp": yes_or_no(deployment.decode_context_parallel_size > 1),
        "invariant": yes_or_no(deployment.enable_deterministic_inference),
    }
    if cache in deployment.rules["attention caches"]:
        features["cache"] = cache
    if deployment.block_size in BLOCK_TOKENS and not model.body.states:  # beside states, vLLM picks a size itself
        features["block"] = str(deployment.block_size)
    is_text_only = deployment.language_model_only and deployment.release.rules >= _MINDING_TEXT_ONLY
    has_images = Quirks(model.family).sees_whole_images and model.body.tower_parameters and not is_text_only
    # Left to itself, vLLM finds a backend for them, or pairs two.
    needs_images = has_images and deployment.names_attention_backend
    for kind, head, has_window in sorted({(*_shape(each), bool(each.window)) for each in model.body.attentions}):
        if head in HEAD_SIZES:
            yield {**features, "kind": kind, "head": str(head), "images": yes_or_no(needs_images and has_window)}


def _shape(attention: Attention) -> tuple[str, int]:
    if attention.is_latent:
        return "sparse" if attention.has_top_k else "latent", attention.head_values
    return "plain", attention.head_values // 2


def _layer_refusal(deployment: VllmDeployment, named: str, layer: Features) -> Refusal | None:
    rules = deployment.rules
    backends = decide(rules["attention order"], layer).split() if named == AUTO else [named]
    # Some releases learn only later if their pick has DCP. For sparse attention, we do not know the pick.
    picks_blindly = named == AUTO and not rules["attention picked for dcp"] and layer["kind"] != "sparse"
    aspects = {}
    for backend in backends:
        refusals = rules.get(f"attention {backend}", {})  # one that vLLM never picks by itself was not asked
        aspects[backend] = refused_aspect(refusals, layer)
        if aspects[backend] is None:
            return _triton_refusal(deployment, backend, layer)
        if picks_blindly and not refused_aspect(refusals, {**layer, "dcp": "no"}):
            cause = f"This release picks the attention backend {backend.upper()}, which {_OBJECTIONS['dcp']}."
            return Refusal(cause, "Remove -dcp, or give another --attention-backend.")
    if named != AUTO:
        objection = _OBJECTIONS[str(aspects[named])].format(**layer)
        return Refusal(f"vLLM refuses --attention-backend {named.upper()}: it {objection}.", "Remove the flag.")
    furthest = max(map(str, aspects.values()), key=list(_OBJECTIONS).index)
    cause = f"None of vLLM's attention backends takes this model: the nearest {_OBJECTIONS[furthest].format(**layer)}."
    return Refusal(cause, _FIXES.get(furthest, ""))


def _triton_refusal(deployment: VllmDeployment, backend: str, layer: Features) -> Refusal | None:
    """Triton cannot compile FP8 before Ada, which these backends find out only after they have been picked."""
    refusing = ("triton_attn", "triton_mla") if deployment.release.rules >= _REFUSING_TRITON_MLA else ("triton_attn",)
    if backend not in refusing or int(layer["arch"]) >= _OLDEST_WITH_FP8:
        return None
    if layer.get("cache") not in ("fp8", "fp8_e4m3"):
        return None
    who = "The checkpoint" if deployment.kv_cache_dtype == AUTO else "--kv-cache-dtype"
    cause = f"{who} asks for an FP8 KV cache, which this model's attention kernel lacks on Ampere."
    return Refusal(cause, _WIDE_CACHE)
