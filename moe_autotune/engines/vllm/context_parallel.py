"""What vLLM refuses under prefill and decode context parallelism (PCP and DCP)."""

from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.model import Model


def context_parallel_refusal(deployment: VllmDeployment, model: Model) -> Refusal | None:
    """Without latent attention, DCP can only take the place of copies of the KV heads."""
    has_both = deployment.prefill_context_parallel_size > 1 and deployment.data_parallel_size > 1
    if has_both and (0, 26) <= deployment.release.rules < (0, 30):
        return Refusal("This release does not combine -pcp with -dp.", "Remove one of them.")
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
