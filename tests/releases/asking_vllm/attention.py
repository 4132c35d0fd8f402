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

_ASPECTS = {name: (name,) for name in ("kind", "head", "cache", "sinks", "dtype", "block")}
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
    }


def _selector_config(question):
    from vllm.v1.attention.selector import AttentionSelectorConfig

    return AttentionSelectorConfig(
        head_size=int(question["head"]),
        dtype=_DTYPES[question["dtype"]],
        kv_cache_dtype=question["cache"],
        block_size=None if question["block"] == "default" else int(question["block"]),
        use_mla=question["kind"] != "plain",
        use_sparse=question["kind"] == "sparse",
        has_sink=question["sinks"] == "yes",
    )


def accepts(name, question):
    """Whether the platform finds a backend, under `--attention-backend NAME` or with `auto` by itself."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    _import_backends()
    machine.use_gpu(question["arch"])
    machine.use_variables({})
    whole = layers.server()
    shape = _LATENT | _SPARSE if question["kind"] == "sparse" else _LATENT
    # Gemma 4, which has the plain heads of 512, asks for FlashAttention 4 where there is one.
    has_fa4 = question["kind"] == "plain" and question["head"] == "512" and 90 <= int(question["arch"]) < 120
    vars(whole.attention_config)["flash_attn_version"] = 4 if has_fa4 else None
    with mock.patch.dict(vars(whole.model_config.hf_text_config), shape), contextlib.suppress(ValueError):
        backend = None if name == "auto" else AttentionBackendEnum[name.upper()]
        return bool(current_platform.get_attn_backend_cls(backend, _selector_config(question)))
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
    }
    usual = {name: values[0] for name, values in domain().items()}
    shapes = [{}, {"kind": "latent", "head": "576"}, {"kind": "sparse", "head": "576"}]
    caches = [cache for cache in domain()["cache"] if cache in ("auto", "fp8", "turboquant_k8v4")]
    starts = [usual | shape | {"cache": cache, "dtype": "bf16"} for cache in caches for shape in shapes]
    for name in sorted({name for _, order in orders for name in order.split()}):
        contexts = tables.each_of(domain(), ["arch"])
        refusals = tables.refusals(functools.partial(accepts, name), contexts, starts, _ASPECTS, domain())
        facts[f"attention {name}"] = refusals | _refused_pairs(name, usual, refusals)
    return facts


def _refused_pairs(name, usual, refusals):
    """A size of head may run on an older kernel, which lacks some of the backend's caches."""
    pairs = tables.each_of(domain(), ("arch", "head", "cache"))
    answered = [(each, accepts(name, usual | each)) for each in pairs if not refused_aspect(refusals, usual | each)]
    conditions = tables.Table(answered).conditions(False)
    return {"head's cache": conditions} if conditions else {}
