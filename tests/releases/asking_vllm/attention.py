"""Asks vLLM's attention backends which layers they take, and its platform in what order it tries them."""

import contextlib
import functools
import inspect
import re
import typing
from pathlib import Path
from unittest import mock

import torch

from moe_autotune.engines.vllm.attention import BLOCK_TOKENS, HEAD_SIZES
from moe_autotune.engines.vllm.rules import refused_aspect
from tests.releases.asking_vllm import layers, machine, tables

_ASPECTS = {
    name: (name,) for name in ("kind", "head", "cache", "sinks", "dtype", "block", "dcp", "invariant", "images")
}
# A backend may take each of these alone, but run them together on an older kernel, which lacks one.
_TOGETHER = {
    "head's cache": ("head", "cache"),
    "head's block": ("head", "cache", "block"),
    "images' cache": ("images", "cache", "head"),
}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Backends look these up in the model's config. DeepSeek-V3.2's suit all of them, so none is refused for a guess.
_LATENT = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512}
_SPARSE = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}


@functools.cache
def domain():
    """The features of `engines.vllm.attention`."""
    from vllm.config.cache import CacheDType

    return {
        "arch": machine.ARCHS,
        "kind": ("plain", "latent", "sparse"),
        "head": tuple(map(str, HEAD_SIZES)),
        "cache": typing.get_args(CacheDType),
        "sinks": ("no", "yes"),
        "dtype": tuple(_DTYPES),
        "block": ("default", *map(str, BLOCK_TOKENS)),
        **dict.fromkeys(("dcp", "invariant", "images"), ("no", "yes")),
    }


def _is_picked_for_dcp():
    from vllm.v1.attention.selector import AttentionSelectorConfig

    return "use_dcp" in AttentionSelectorConfig._fields


def _selector_config(question):
    from vllm.v1.attention.selector import AttentionSelectorConfig

    dcp = {"use_dcp": question["dcp"] == "yes"} if _is_picked_for_dcp() else {}
    return AttentionSelectorConfig(
        head_size=int(question["head"]),
        dtype=_DTYPES[question["dtype"]],
        kv_cache_dtype=question["cache"],
        block_size=None if question["block"] == "default" else int(question["block"]),
        use_mla=question["kind"] != "plain",
        use_sparse=question["kind"] == "sparse",
        has_sink=question["sinks"] == "yes",
        use_batch_invariant=question["invariant"] == "yes",
        use_mm_prefix=question["images"] == "yes",
        **dcp,
    )


def accepts(name, question):
    """Whether the platform finds a backend, under `--attention-backend NAME` or with `auto` by itself."""
    from vllm.platforms import current_platform
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    _import_backends()
    machine.use_gpu(question["arch"])
    machine.use_variables({})
    whole = layers.server()
    shape = _LATENT | _SPARSE if question["kind"] == "sparse" else _LATENT
    # Gemma 4, which has the plain heads of 512 and the images, asks for FlashAttention 4 where there is one.
    has_images = question["images"] == "yes"
    is_gemma = question["kind"] == "plain" and (question["head"] == "512" or has_images)
    backend = None if name == "auto" else AttentionBackendEnum[name.upper()]
    settings = {"backend": backend, "flash_attn_version": 4 if is_gemma and 90 <= int(question["arch"]) < 120 else None}
    with (
        mock.patch.dict(vars(whole.attention_config), settings),
        mock.patch.dict(vars(whole.model_config.hf_text_config), shape),
        mock.patch.dict(vars(whole.model_config), is_mm_prefix_lm=has_images),
        contextlib.suppress(ValueError),
    ):
        path = current_platform.get_attn_backend_cls(backend, _selector_config(question))
        # The runner checks this once the backend is picked.
        return question["dcp"] == "no" or resolve_obj_by_qualname(path).get_impl_cls().can_return_lse_for_decode
    return False


@functools.cache
def _import_backends():
    """Some allocate a workspace on the GPU as they are imported."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    AttentionBackendEnum.TRITON_MLA.get_class()
    with mock.patch("torch.empty"), mock.patch("torch.zeros"):
        for name in ("CUTLASS_MLA", "FLASHINFER_MLA"):
            AttentionBackendEnum[name].get_class()


def _order(question):
    from vllm.platforms import cuda, current_platform

    machine.use_gpu(question["arch"])
    backends = cuda._get_backend_priorities(question["kind"] != "plain", current_platform.get_device_capability())
    return " ".join(backend.name.lower() for backend in backends)


def _with_own_attention():
    """The architectures whose code names a backend, and so may never ask the platform."""
    import vllm
    from vllm.model_executor.models.registry import _VLLM_MODELS

    root = Path(inspect.getfile(vllm)).parent

    @functools.cache
    def names_backend(module):
        is_package = module.startswith("vllm.models.")
        pattern = f"models/{module.split('.')[2]}/**/*.py" if is_package else f"model_executor/models/{module}.py"
        paths = [path for path in root.glob(pattern) if not {"amd", "xpu", "cpu"} & set(path.parts)]
        # Outside the packages, only an indexer's cache has a method of that name.
        sign = r"\battn_backend=[A-Z]" + ("|def get_attn_backend" if is_package else "")
        return any(re.search(sign, path.read_text()) for path in paths)

    generating = [name for name in _VLLM_MODELS if name.endswith(("ForCausalLM", "ForConditionalGeneration"))]
    return sorted(name for name in generating if names_backend(_VLLM_MODELS[name][0]))


def ask():
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    orders = [(question, _order(question)) for question in tables.each_of(domain(), ("arch", "kind"))]
    facts = {
        "attention backends": sorted(backend.name.lower() for backend in AttentionBackendEnum),
        "attention caches": domain()["cache"],
        "attention order": tables.Table(orders).decisions(),
        "attention of their own": _with_own_attention(),
        "attention picked for dcp": _is_picked_for_dcp(),
    }
    usual = {name: values[0] for name, values in domain().items()}
    shapes = [{}, {"kind": "latent", "head": "576"}, {"kind": "sparse", "head": "576"}]
    caches = [cache for cache in domain()["cache"] if cache in ("auto", "fp8", "turboquant_k8v4")]
    starts = [usual | shape | {"cache": cache, "dtype": "bf16"} for cache in caches for shape in shapes]
    for name in sorted({name for _, order in orders for name in order.split()}):
        contexts = tables.each_of(domain(), ["arch"])
        refusals = tables.refusals(functools.partial(accepts, name), contexts, starts, _ASPECTS, domain())
        facts[f"attention {name}"] = _with_combinations(name, usual, refusals)
    return facts


def _with_combinations(name, usual, refusals):
    for aspect, features in _TOGETHER.items():
        left = [
            each for each in tables.each_of(domain(), ("arch", *features)) if not refused_aspect(refusals, usual | each)
        ]
        if conditions := tables.Table([(each, accepts(name, usual | each)) for each in left]).conditions(False):
            refusals = refusals | {aspect: conditions}
    return refusals
