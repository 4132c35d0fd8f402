"""What stops vLLM before memory matters, other than the MoE layer itself."""

from collections.abc import Iterator

from moe_autotune.core.device import Device, Family
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.server.deployment import Deployment
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.kv_cache import has_fp8_cache
from moe_autotune.server.model import Model
from moe_autotune.server.refusals import length_refusal, split_refusal

_WIDEST_FLASHINFER_HEAD = 256


def find_refusals(deployment: Deployment, model: Model, device: Device) -> list[Refusal]:
    assert isinstance(deployment, VllmDeployment)
    found = [
        split_refusal(deployment, model),
        length_refusal(deployment, model, "--max-model-len", "VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
        _context_parallel_refusal(deployment, model),
        deployment.allocator_refusal,
        *_attention_refusals(deployment, model, device),
        *_batch_refusals(deployment, model),
    ]
    return list(filter(None, found))


def _attention_refusals(deployment: VllmDeployment, model: Model, device: Device) -> Iterator[Refusal]:
    attentions = model.body.attentions
    if deployment.kv_cache_dtype in ("bf16", "fp16"):
        yield Refusal(f"vLLM has no --kv-cache-dtype {deployment.kv_cache_dtype}.", "Write bfloat16 or float16.")
    if any(each.has_top_k for each in attentions) and not device.has_tma:
        yield Refusal("vLLM has no kernel for this model's sparse attention before Hopper.", "Use a later GPU.")
        return
    # On Ampere these run on Triton's attention kernel, which has no FP8 there.
    is_unusual = any(each.is_latent or each.head_values > 2 * _WIDEST_FLASHINFER_HEAD for each in attentions)
    needs_triton = is_unusual or model.body.has_attention_sinks
    if needs_triton and device.family is Family.AMPERE and has_fp8_cache(deployment, model):
        who = "The checkpoint" if deployment.kv_cache_dtype == "auto" else "--kv-cache-dtype"
        yield Refusal(
            f"{who} asks for an FP8 KV cache, which this model's attention kernel lacks on Ampere.",
            "Give --kv-cache-dtype bfloat16.",
        )


def _context_parallel_refusal(deployment: VllmDeployment, model: Model) -> Refusal | None:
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


def _batch_refusals(deployment: VllmDeployment, model: Model) -> Iterator[Refusal]:
    limit = deployment.max_num_batched_tokens
    if limit is None:
        return
    if limit < (deployment.max_num_seqs or 0):
        yield Refusal(f"--max-num-batched-tokens {limit} is below --max-num-seqs.", "Lower that too.")
    if not deployment.enable_chunked_prefill and limit < (deployment.max_model_len or model.max_model_len or 0):
        yield Refusal(f"--max-num-batched-tokens {limit} is below the context length.", "Add --enable-chunked-prefill.")
