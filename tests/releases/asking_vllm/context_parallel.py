"""Has vLLM settle commands with prefill context parallelism (PCP), and then has its runner check them."""

import contextlib
import copy
import functools
import importlib.util
import tempfile
from pathlib import Path
from unittest import mock

from tests.rehearsal.vllm_starts import write_config
from tests.releases.asking_vllm import checkpoints, layers, machine, tables

_PRESETS = {"plain": "qwen3-30b-a3b", "latent": "deepseek-v3", "sparse": "deepseek-v3.2"}
_MANAGER = "vllm.v1.worker.gpu.pcp_manager"
_GRAPHS = ("none", "piecewise", "full_decode_only", "full_and_piecewise", "full")
_NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
_ARGUMENTS = {
    "dcp": {"no": {}, "yes": {"decode_context_parallel_size": 2}},
    "dp": {"no": {}, "yes": {"data_parallel_size": 2}},
    "pp": {"no": {}, "yes": {"pipeline_parallel_size": 2}},
    "lora": {"no": {}, "yes": {"enable_lora": True}},
    "speculation": {
        "no": {},
        "mtp": {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
        "ngram": {"speculative_config": _NGRAM},
    },
    "graphs": {mode: {"compilation_config": {"cudagraph_mode": mode.upper()}} for mode in _GRAPHS},
}
_DOMAIN = {"kind": tuple(_PRESETS), **{name: tuple(values) for name, values in _ARGUMENTS.items()}}
_USUAL = {name: values[0] for name, values in _DOMAIN.items()}


@functools.cache
def _folder(kind):
    folder = tempfile.TemporaryDirectory()
    write_config(
        {"preset": _PRESETS[kind], "changes": {"index_topk": 2048} if kind == "sparse" else {}}, Path(folder.name)
    )
    return folder


def _settled(question):
    arguments = {"model": _folder(question["kind"]).name, "prefill_context_parallel_size": 2}
    for name, by_value in _ARGUMENTS.items():
        arguments |= copy.deepcopy(by_value[question[name]])  # vLLM writes into them
    return checkpoints.server_config(**arguments)


def _runner_takes(config, has_media=False):
    from vllm.v1.attention import backend

    if importlib.util.find_spec(_MANAGER) and getattr(config, "use_v2_model_runner", True):
        with contextlib.suppress(*layers.REFUSALS):
            importlib.import_module(_MANAGER).PCPManager.validate_config(config, has_media)
            return True
        return False
    # The older runner asks only the attention kernel.
    return (backend.MLAAttentionImpl if config.model_config.use_mla else backend.AttentionImpl).supports_pcp


def _accepts(question):
    with contextlib.suppress(*layers.REFUSALS):
        return _runner_takes(_settled(question))
    return False


def _classes_with_media():
    from vllm.config import ModelConfig
    from vllm.model_executor.models.registry import _VLLM_MODELS

    config = _settled(_USUAL | {"kind": "latent"})
    with mock.patch.object(type(config), "use_v2_model_runner", True, create=True):
        for name in sorted(_VLLM_MODELS):
            with mock.patch.object(ModelConfig, "architecture", name):
                if _runner_takes(config, has_media=True):
                    yield name


def ask():
    machine.use_gpu(100)
    machine.use_variables({})
    aspects = {name: (name,) for name in _ARGUMENTS if name != "dcp"}
    # vLLM gives up Triton where it finds no GPU, and with it the runner that has PCP.
    with mock.patch("vllm.config.vllm.HAS_TRITON", True, create=True):
        refusals = tables.refusals(_accepts, tables.each_of(_DOMAIN, ("kind", "dcp")), [_USUAL], aspects, _DOMAIN)
        with_media = list(_classes_with_media())
    return {"context parallel refuses": {"kind": refusals.pop("gpu"), **refusals}, "context parallel media": with_media}
