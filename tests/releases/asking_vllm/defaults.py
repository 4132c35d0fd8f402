"""Has vLLM settle whole commands, to see its defaults, and what it refuses beside dual-batch overlap."""

import typing
from unittest import mock

from moe_autotune.core.units import GIB
from tests.releases.asking_vllm import layers, machine
from tests.releases.asking_vllm.checkpoints import server_config

_SENDING = {"data_parallel_size": 2, "enable_expert_parallel": True}
_BESIDE_OVERLAP = {
    "lora": {"enable_lora": True},
    "pipeline": {"pipeline_parallel_size": 2},
    "speculation": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}},
    "piecewise": {"compilation_config": {"cudagraph_mode": "PIECEWISE"}},
}
_MODEL_KINDS = {"multimodal": "is_multimodal_model", "hybrid": "is_hybrid"}


def _settled(**arguments):
    """None where vLLM refuses them."""
    try:
        return server_config(**arguments)
    except layers.REFUSALS:
        return None


def _batch_tiers(arch, name):
    """The least GiB of each tier, with its limits on tokens and sequences."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    tiers = {}
    for gib in range(400):
        machine.use_gpu(arch, name, gib * GIB)
        limits = tuple(each[UsageContext.OPENAI_API_SERVER] for each in EngineArgs.get_batch_defaults(1))
        tiers.setdefault(limits, gib)
    return [[gib, *limits] for limits, gib in tiers.items()]


def _graph_tokens(arch):
    """The largest graph with many sequences, and whether few sequences lower it."""
    machine.use_gpu(arch)
    configs = [server_config(max_num_seqs=seqs, max_num_batched_tokens=32768) for seqs in (1024, 8)]
    many, few = (config.compilation_config.max_cudagraph_capture_size for config in configs)
    return {"most": many, "follows_seqs": few < many}


def _exchanges():
    from vllm.config.parallel import All2AllBackend

    names = sorted(typing.get_args(All2AllBackend))
    parallel = server_config(tensor_parallel_size=2, **_SENDING).parallel_config

    def splits_sequences(name):
        with mock.patch.dict(vars(parallel), all2all_backend=name):
            return parallel.use_sequence_parallel_moe

    machine.use_gpu(100)
    on_blackwell = server_config(**_SENDING).parallel_config.all2all_backend
    machine.use_gpu(90)
    batched = server_config(all2all_backend="deepep_low_latency", **_SENDING)
    return {
        "exchange on Blackwell": on_blackwell,
        "exchanges with sequence parallelism": list(filter(splits_sequences, names)),
        "exchanges with overlap": [
            name for name in names if _settled(all2all_backend=name, enable_dbo=True, **_SENDING)
        ],
        "batched tokens": batched.scheduler_config.max_num_batched_tokens,
    }


def _overlap_obstacles(layout):
    """What vLLM takes in that layout, but not together with dual-batch overlap."""
    from vllm.config import ModelConfig

    found = [
        name
        for name, more in _BESIDE_OVERLAP.items()
        if not _settled(enable_dbo=True, **layout, **more) and _settled(**layout, **more)
    ]
    config = server_config(enable_dbo=True, **layout)
    for name, attribute in _MODEL_KINDS.items():
        with mock.patch.object(ModelConfig, attribute, True):
            # Before 0.34 such a model goes to an older runner, which has no such limits.
            if hasattr(config, "_validate_model_runner") and config._get_dbo_unsupported_features():
                found.append(name)
    return found


def ask():
    machine.use_gpu(90)
    cache, plain_tp = server_config().cache_config, {"tensor_parallel_size": 2}
    facts = {
        "block tokens": cache.block_size,
        "extensible cache": getattr(cache, "enable_extensible_kv_cache", False),
        "fixed cache share": cache.gpu_memory_utilization or cache.DEFAULT_GPU_MEMORY_UTILIZATION,
        "tuner by level": [
            server_config(optimization_level=level).kernel_config.enable_flashinfer_autotune for level in range(4)
        ],
        "float cache must match": not _settled(kv_cache_dtype="float16"),
        **_exchanges(),
        "overlap refuses": _overlap_obstacles({"all2all_backend": "deepep_high_throughput", **_SENDING}),
    }
    if _settled(enable_dbo=True, **plain_tp):
        facts["overlap of all-reduce refuses"] = _overlap_obstacles(plain_tp)
    return facts | {
        "graphs": _graph_tokens(90),
        "graphs on Blackwell": _graph_tokens(100),
        "batch tiers": _batch_tiers(90, "NVIDIA H100"),
        "batch tiers on A100": _batch_tiers(80, "NVIDIA A100"),
        "batch tiers on GB10": _batch_tiers(121, "NVIDIA GB10"),
    }
