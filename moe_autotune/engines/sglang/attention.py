"""SGLang's attention backends: the page and the cache's dtype that they lead to, and what they cannot take."""

from collections.abc import Iterator

from moe_autotune.core.device import Device, Family
from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.engines.sglang.rules import USUAL_CLASS, asked_arch
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.model import Model

_USUAL_PAGE = 64
_PAGES = {"trtllm_mha": (16, 32, 64, 128), "trtllm_mla": (32, 64), "cutedsl_mla": (32, 64), "flashmla": (64,)}
_FOR_LATENT = ("trtllm_mla", "cutedsl_mla", "cutlass_mla", "flashmla")
_NOT_FOR_LATENT = ("trtllm_mha", "hpc_ops")
_NOT_FOR_NVIDIA = ("aiter", "wave", "ascend", "intel_amx", "intel_xpu", "mlu")
_SPARSE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3")
_OTHER_DTYPE = "Give bf16 or fp8_e4m3."


def page_tokens(deployment: SglangDeployment, model: Model, device: Device) -> int:
    """A backend replaces a --page-size that it cannot take."""
    default = deployment.rules.of_class("pages", model, device) or 1
    if model.body.is_sparse or _has_own_backend(model):
        return max(default, _USUAL_PAGE)
    backends = {*_named_backends(deployment).values(), _paged_default(deployment, model, device)}
    is_blackwell = device.family is Family.BLACKWELL
    if "fa4" in backends and is_blackwell and not model.body.is_latent and deployment.rules.has("pages_for_fa4"):
        return 128
    is_qwen_hybrid = model.architecture.startswith("Qwen") and bool(model.body.states)
    ignores_flag = is_blackwell and is_qwen_hybrid and not deployment.attention_backend
    given = None if ignores_flag else deployment.page_size
    if backend := next((name for name in _PAGES if name in backends), None):
        return given if given and given in _PAGES[backend] else _USUAL_PAGE
    return given or 1


def cache_dtype(deployment: SglangDeployment, model: Model, device: Device) -> str:
    """Sparse attention settles `auto` by the GPU, whatever the checkpoint asks for."""
    if deployment.kv_cache_dtype != "auto" or not model.body.is_sparse:
        return deployment.kv_cache_dtype
    return "fp8_e4m3" if device.has_fp4 and not model.body.has_attention_sinks else "bf16"


def attention_refusals(deployment: SglangDeployment, model: Model, device: Device) -> Iterator[Refusal]:
    if model.body.is_sparse and not device.has_tma:
        yield Refusal(
            "SGLang's default kernels for this model's sparse attention need Hopper or later.", "Use a later GPU."
        )
    if refusal := _dtype_refusal(deployment, model, device):
        yield refusal
    if _has_own_backend(model):
        return
    for flag, backend in _named_backends(deployment).items():
        if objection := _objection(flag, backend, deployment, model, device):
            yield Refusal(f"SGLang's {backend[:40]} attention {objection}.", f"Remove {flag}.")


def _objection(flag: str, backend: str, deployment: SglangDeployment, model: Model, device: Device) -> str | None:
    rules, is_latent = deployment.rules, model.body.is_latent
    if backend in _NOT_FOR_NVIDIA:
        return "is not for NVIDIA GPUs"
    if model.body.attentions and backend in (_NOT_FOR_LATENT if is_latent else _FOR_LATENT):
        return "takes no latent attention" if is_latent else "takes only latent attention"
    if flag == "--attention-backend" and backend in (rules.get(f"refused_attention {model.architecture}") or ()):
        return f"is not taken for {model.architecture}"
    falls_back = deployment.kv_cache_dtype == "fp8_e5m2"  # to Triton
    lacks_fa3 = backend == "fa3" and not falls_back and (device.has_fp4 or (is_latent and not device.has_tma))
    only_decodes = flag == "--decode-attention-backend" and backend == "trtllm_mha" and device.has_tma
    if lacks_fa3 or (backend in rules[f"refused_attention sm{asked_arch(device)}"] and not only_decodes):
        return f"does not run this model on sm_{device.arch}"
    return None


def _dtype_refusal(deployment: SglangDeployment, model: Model, device: Device) -> Refusal | None:
    rules, dtype = deployment.rules, deployment.kv_cache_dtype
    if dtype not in rules.choices("--kv-cache-dtype"):
        return Refusal(f"SGLang has no --kv-cache-dtype {dtype[:40]}.", _OTHER_DTYPE)
    if model.body.is_sparse or _has_own_backend(model):
        refusal = Refusal(f"Sparse attention has no --kv-cache-dtype {dtype}.", _OTHER_DTYPE)
        return None if dtype in _SPARSE_DTYPES else refusal
    backends = (deployment.attention_backend, _paged_default(deployment, model, device))
    is_narrower = "trtllm_mla" in backends and device.family is Family.BLACKWELL
    refused = rules[f"refused_caches {'latent' if is_narrower else 'plain'} sm{asked_arch(device)}"]
    # Which backends take SGLang's own four-bit caches is not described here.
    if dtype in refused and not dtype.startswith("fp4_"):
        return Refusal(f"SGLang takes no --kv-cache-dtype {dtype} for this model on sm_{device.arch}.", _OTHER_DTYPE)
    return None


def _paged_default(deployment: SglangDeployment, model: Model, device: Device) -> str | None:
    """The backend that it picks, if that is one of TRT-LLM's."""
    rules = deployment.rules
    if deployment.attention_backend or device.family is not Family.BLACKWELL:
        return None
    is_paged = (rules.of_class("pages", model, device) or 1) > 1
    if model.body.is_latent:
        return "trtllm_mla" if is_paged and rules.asked_class(model) != USUAL_CLASS else None
    # Qwen's hybrids have pages of one token for their prefix cache, and for a draft that might branch.
    is_freed = not deployment.has_radix_cache or deployment.mamba_radix_cache_strategy.startswith("extra_buffer")
    if deployment.speculative_method:
        is_paged_block = deployment.speculative_method == "dflash" and rules.has("pages_for_dflash")
        is_freed = deployment.speculative_eagle_topk == 1 or is_paged_block
    return "trtllm_mha" if is_paged or (is_freed and model.architecture.startswith("Qwen")) else None


def _named_backends(deployment: SglangDeployment) -> dict[str, str]:
    named = {
        "--attention-backend": deployment.attention_backend,
        "--prefill-attention-backend": deployment.prefill_attention_backend,
        "--decode-attention-backend": deployment.decode_attention_backend,
    }
    return {flag: backend for flag, backend in named.items() if backend}


def _has_own_backend(model: Model) -> bool:
    """Whatever the flags name."""
    return model.architecture.startswith("DeepseekV4")
