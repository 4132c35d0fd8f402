"""What stops vLLM before memory matters, other than the MoE layer itself."""

from collections.abc import Iterator

from moe_autotune.core.device import Device
from moe_autotune.core.formats import Precision
from moe_autotune.engines.vllm.attention import attention_refusal
from moe_autotune.engines.vllm.context_parallel import context_parallel_refusal
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.features import feature_refusals
from moe_autotune.engines.vllm.forms import effect_of_quantization_flag
from moe_autotune.server.deployment import Limits
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.model import Model
from moe_autotune.server.refusals import length_refusal, split_refusal


def find_refusals(deployment: VllmDeployment, model: Model, device: Device) -> list[Refusal]:
    limits = deployment.limits(model, device)
    found = [
        split_refusal(deployment, model),
        length_refusal(deployment, model, "--max-model-len", "VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
        context_parallel_refusal(deployment, model),
        deployment.allocator_refusal,
        _quantization_refusal(deployment, model),
        _cache_dtype_refusal(deployment, model) or attention_refusal(deployment, model, device),
        _overlap_refusal(deployment, model),
        *_batch_refusals(deployment, limits),
        *feature_refusals(deployment, model, limits),
    ]
    return list(filter(None, found))


def _cache_dtype_refusal(deployment: VllmDeployment, model: Model) -> Refusal | None:
    cache = deployment.kv_cache_dtype
    if cache in ("bf16", "fp16"):
        return Refusal(f"vLLM has no --kv-cache-dtype {cache}.", "Write bfloat16 or float16.")
    # A quantized checkpoint's own dtype is not read.
    other = {Precision.BF16: "float16", Precision.FP16: "bfloat16"}.get(model.precision)
    if cache == other and deployment.rules["float cache must match"]:
        return Refusal(f"vLLM refuses --kv-cache-dtype {cache} for a {model.precision} model.", "Remove the flag.")
    return None


def _quantization_refusal(deployment: VllmDeployment, model: Model) -> Refusal | None:
    if effect_of_quantization_flag(deployment, model) != "refused":
        return None
    return Refusal(
        f"--quantization {str(deployment.quantization)[:60]} contradicts the checkpoint, whose method is "
        f"{model.checkpoint.method}.",
        "Remove the flag: vLLM reads the method from the checkpoint.",
    )


def _overlap_refusal(deployment: VllmDeployment, model: Model) -> Refusal | None:
    """Dual-batch overlap hides the exchange of one half of a batch behind the computing of the other."""
    if not deployment.splits_batches:
        return None
    rules, flag = deployment.rules, "--enable-dbo" if deployment.enable_dbo else "--ubatch-size"
    if deployment.dbo_schedule == "all_reduce_overlap" and not deployment.overlaps_all_reduce:
        return Refusal("--dbo-schedule all-reduce-overlap needs TP alone, without DP or EP.", "Remove the flag.")
    exchanges = rules["exchanges with overlap"]
    if not deployment.overlaps_all_reduce and deployment.all2all_backend not in exchanges:
        return Refusal(f"{flag} needs --all2all-backend {' or '.join(exchanges)}.", f"Give one, or remove {flag}.")
    present = {
        "lora": deployment.enable_lora and "LoRA",
        "pipeline": deployment.pipeline_parallel_size > 1 and "pipeline parallelism",
        "speculation": bool(deployment.num_speculative_tokens) and "speculative decoding",
        "piecewise": deployment.has_graphs and deployment.cudagraph_mode == "piecewise" and "piecewise CUDA graphs",
        "multimodal": model.body.tower_parameters > 0 and "a multimodal model",
        "hybrid": bool(model.body.states) and "recurrent layers",
    }
    refused = rules["overlap of all-reduce refuses" if deployment.overlaps_all_reduce else "overlap refuses"]
    # What stops the other cases stops PCP too, which the asked model cannot have.
    obstacles = [present[name] for name in refused if present[name]]
    if refused and deployment.prefill_context_parallel_size > 1:
        obstacles.append("PCP")
    return Refusal(f"vLLM does not combine {flag} with {obstacles[0]}.", f"Remove {flag}.") if obstacles else None


def _batch_refusals(deployment: VllmDeployment, limits: Limits) -> Iterator[Refusal]:
    limit = limits.batch_tokens
    is_given = deployment.max_num_batched_tokens is not None
    name = f"--max-num-batched-tokens {limit}" if is_given else f"The default batch limit of {limit:,} tokens"
    if limit < (deployment.max_num_seqs or 0):
        yield Refusal(f"{name} is below --max-num-seqs.", "Lower that too." if is_given else "Lower that.")
    if not deployment.enable_chunked_prefill and limit < (limits.length or 0):
        yield Refusal(f"{name} is below the context length.", "Add --enable-chunked-prefill.")
