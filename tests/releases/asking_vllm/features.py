"""Which features vLLM refuses together, for any model and for each class that one of our presets has."""

import copy
import functools
import itertools
import json
import sys
import tempfile
import typing
from pathlib import Path
from unittest import mock

import yaml

from tests.rehearsal.hub import PRESETS, engine_config
from tests.releases.asking_vllm import layers, machine
from tests.releases.asking_vllm.checkpoints import server_config

_EPLB = {"data_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True}
_ARGUMENTS = {
    "lora": {"enable_lora": True},
    "pipeline": {"pipeline_parallel_size": 2},
    "eplb": _EPLB,
    "elastic": _EPLB | {"enable_elastic_ep": True, "eplb_config": {"use_async": False}},  # or it needs NIXL
    "ngram": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}},
    "mtp": {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
    "unchunked": {"enable_chunked_prefill": False},
}
_FOR_ANY_MODEL = ("pipeline", "eplb", "elastic", "lora", "ngram")
# Their presets lack the config around the language model's, without which vLLM settles no command.
_FLATTENED = ("Gemma4ForConditionalGeneration", "KimiK25ForConditionalGeneration")
_KERNELS = "vllm.model_executor.layers.mamba.ops.ssd_combined"  # it cannot be imported without a GPU


def _settles(*names, **arguments):
    for name in names:
        arguments = copy.deepcopy(_ARGUMENTS[name]) | arguments  # vLLM writes into them
    try:
        server_config(**arguments)
    except layers.REFUSALS:
        return False
    return True


def _configs():
    """One for each class, with a draft layer: a checkpoint that has none is refused for that."""
    configs = {}
    for path in sorted(PRESETS.glob("*.yaml")):
        config = engine_config(yaml.safe_load(path.read_text())) | {"num_nextn_predict_layers": 1}
        config["model_type"] = config["model_type"].removesuffix("_text")
        if "index_head_dim" in config:
            config.setdefault("index_topk", 2048)
        configs.setdefault(config["architectures"][0], config)
    return configs


def _has_mtp(config):
    """Not by a whole command: 0.36 settles any, and fails as it loads the model a second time."""
    from transformers import PretrainedConfig
    from vllm.config import speculative

    given = PretrainedConfig()
    vars(given).update(copy.deepcopy(config))
    draft = speculative.SpeculativeConfig.hf_config_override(given)
    return draft.model_type in typing.get_args(speculative.MTPModelTypes)


def _lacks_lora(name):
    """Older releases find that out only as they load the model."""
    from vllm.model_executor.models import ModelRegistry, supports_lora

    return not supports_lora(ModelRegistry.models[name].load_model_cls())


def _refused_for_class(name, config, folder):
    refused = [] if _has_mtp(config) else [["mtp"]]
    if name in _FLATTENED:
        return refused
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    settles = functools.partial(_settles, model=str(folder), language_model_only=True)
    assert settles(), f"vLLM does not take our config for {name}"
    refused += [[each] for each in ("pipeline", "unchunked") if not settles(each)]
    if _lacks_lora(name):
        refused.append(["lora"])
    if _has_mtp(config) and settles("mtp") and settles("pipeline") and not settles("mtp", "pipeline"):
        refused.append(["mtp", "pipeline"])
    return refused


def _invariant_states():
    """The kinds of recurrent layer that run under VLLM_BATCH_INVARIANT. Qwen's have a backend of their own."""
    from vllm.model_executor.models import qwen3_next  # noqa: F401  It defines Qwen's backend.
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend
    from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionBackend
    from vllm.v1.attention.backends.short_conv_attn import ShortConvAttentionBackend

    qwen = [each for each in GDNAttentionBackend.__subclasses__() if each.__name__.startswith("QwenGDN")]
    backends = {
        "convolution": [ShortConvAttentionBackend],
        "qwen": [GDNAttentionBackend, *qwen],
        "other": [GDNAttentionBackend, Mamba2AttentionBackend],
    }
    return [kind for kind, classes in backends.items() if any(each.supports_batch_invariance() for each in classes)]


def ask():
    """By the names that `engines.vllm.features` gives."""
    machine.use_gpu(90)
    machine.use_variables({})
    sys.modules.setdefault(_KERNELS, mock.MagicMock())
    # vLLM gives up Triton where it finds no GPU, and with it the newer runner.
    with mock.patch("vllm.config.vllm.HAS_TRITON", True, create=True), tempfile.TemporaryDirectory() as scratch:
        assert all(map(_settles, _FOR_ANY_MODEL))
        pairs = [list(pair) for pair in itertools.combinations(_FOR_ANY_MODEL, 2) if not _settles(*pair)]
        if not _settles("lora", "ngram", max_num_seqs=64, max_num_batched_tokens=128):
            pairs.append(["lora", "long drafts"])
        facts = {"features refused": pairs, "batch invariant states": _invariant_states()}
        for name, config in _configs().items():
            facts[f"features refused {name}"] = _refused_for_class(name, config, Path(scratch, name))
    return facts
