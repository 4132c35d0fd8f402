"""What vLLM logs as it starts. A remark gives the releases of a form that only some have."""

import math
import re
from collections.abc import Mapping
from typing import Any

from moe_autotune.engines.log_format import COUNT, NUMBER, Arguments, Facts, KnownError, Line, LogFormat
from moe_autotune.server.change import Change, by_flag
from moe_autotune.server.start_log import Cause, Figures, Limit, Phase

_VERSION = r"(?P<version>\d+\.\d+[\w.+-]{0,60})"
_LINES = (
    Line("  version ", rf"\S  version {_VERSION}(?!\S)"),  # beside the logo
    Line("server version ", rf"vLLM (?:API )?server version {_VERSION}"),
    Line("LLM engine (v", rf"Initializing a V1 LLM engine \(v{_VERSION}\)", Phase.DEVICES),
    Line("is enabled with max_num_b", rf"max_num_batched_tokens=(?P<batch_tokens>{COUNT})"),
    Line("Starting to load model", begins=Phase.WEIGHTS),  # to 0.33
    Line("Loading model from scratch", begins=Phase.WEIGHTS),
    # Up to 0.34 the kernel's name comes before its format's. Later, a table gives its class.
    Line(" MoE backend", r"Using '?(?P<kernel>\w[\w ]{0,40}?)'? (?:W4A8 )?\w+ MoE backend"),
    Line(" MoE LoRA backend", r"Using '?(?P<kernel>\w[\w ]{0,40}?)'? \w+ MoE LoRA backend"),
    Line("  moe  ", r"  moe +\| +\d+ \| (?P<experts_class>\w{1,60})"),
    Line("Model loading took", rf"Model loading took (?P<weights>{NUMBER}) Gi?B", Phase.PROFILE_RUN),
    Line("Using configuration from", r"Using configuration from (?P<table>.+\.json) for MoE layer"),
    Line("Using default MoE config", r"Config file not found at (?P<missing_table>.+?\.json)"),
    Line("Available KV cache memory", rf"Available KV cache memory: (?P<available>{NUMBER}) GiB", Phase.KV_CACHE),
    Line("GiB, reserved ", rf"reserved (?P<available>{NUMBER}) GiB memory for KV Cache", Phase.KV_CACHE),
    # From 0.34 the first figure is an estimate, and the cache gets its size after the warm-up.
    Line("Memory after warmup", rf"KV cache blocks \((?P<final>{NUMBER}) GiB\) fit"),
    Line("Extended KV cache to", rf"Extended KV cache to \d+ blocks \((?P<extended>{NUMBER}) GiB\)"),
    Line(" KV cache size: ", rf"(?P<has_cache>KV cache size): (?P<tokens>{COUNT}) tokens", Phase.WARM_UP),
    Line("Free memory on device", rf"Free memory on device (?:\S+ )?\({NUMBER}/(?P<gpu_gib>{NUMBER}) GiB\)"),
    Line("Capturing CUDA graphs", begins=Phase.GRAPHS),
    Line("Graph capturing finished", begins=Phase.WARM_UP),
    Line("Starting vLLM ", r"Starting vLLM (?:API )?server (?:\d+ )?on", Phase.SERVING),
    Line("Application startup complete", begins=Phase.SERVING),
)
# Parts of the names of vLLM's backends and classes, with the value of --moe-backend for each. The first counts.
_KERNELS = {
    **{"trtllm": "flashinfer_trtllm", "cutedsl": "flashinfer_cutedsl", "b12x": "", "aiter": "", "unfused": ""},
    **{"flashinfercutlass": "flashinfer_cutlass", "flashinferexperts": "flashinfer_cutlass", "emulation": ""},
    **{"deepgemm": "deep_gemm", "cutlass": "cutlass", "marlin": "marlin", "humming": "humming", "triton": "triton"},
}
_IN_SUMMARY = (
    *("model", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("decode_context_parallel_size", "enforce_eager", "kv_cache_dtype", "kernel_config", "load_format"),
)


def _given(arguments: Arguments, summary: Arguments, facts: Facts) -> dict[str, Any]:
    given = {key: summary[key] for key in _IN_SUMMARY if key in summary}
    if summary:
        given["max_model_len"] = summary.get("max_seq_len")
        given["max_num_batched_tokens"] = next(iter(facts.counts("batch_tokens")), None)
        given["enable_expert_parallel"] = any("_EP" in name for name in facts.texts("process")) or None
    given |= arguments
    # `vllm serve MODEL` logs the tag, and the model too only if it is not vLLM's default.
    given["model"] = given.pop("model_tag", None) or given.get("model")
    return given


def _figures(facts: Facts, arguments: Arguments) -> Figures:
    caches = (facts.sizes_bytes(name) for name in ("extended", "final", "available", "left"))
    numbers = tuple(map(int, re.findall(r"\d+", facts.first("version") or "")[:2]))
    grows_later = numbers >= (0, 34) and arguments.get("enable_extensible_kv_cache", True)
    return Figures(
        kernel=_kernel(facts.first("kernel") or facts.first("experts_class")),
        weights_bytes=max(facts.sizes_bytes("weights"), default=None),
        kv_cache_bytes=next((min(sizes) for sizes in caches if sizes), None),
        kv_cache_tokens=min(facts.counts("tokens"), default=None),
        is_cache_estimate=bool(grows_later and not facts.first("final") and not facts.first("tokens")),
    )


def _kernel(logged: str | None) -> str | None:
    letters = re.sub("[ _]", "", logged or "").lower()
    return next((name for part, name in _KERNELS.items() if part in letters), None) or logged


def _longest(groups: Mapping[str, str]) -> Limit | None:
    return Limit("max_model_len", int(groups["longest"])) if groups["longest"] else None


def _free_share(groups: Mapping[str, str]) -> Limit | None:
    share = math.floor(100 * float(groups["free"]) / max(float(groups["total"]), 1)) / 100
    return Limit("gpu_memory_utilization", share) if share > 0 else None


_ERRORS = (
    KnownError(
        rf"max seq len \((?P<length>\d+)\), \((?P<needed>{NUMBER}) GiB KV cache is needed.{{0,80}}?"
        rf"\((?P<left>{NUMBER}) GiB\)(?:.{{0,100}}maximum model length is (?P<longest>\d{{1,9}}))?",
        Cause.KV_CACHE,
        "one request of {length} tokens needs {needed} GiB, and {left} GiB was left",
        _longest,
    ),
    KnownError(
        r"To serve at least one request with the model", Cause.KV_CACHE, "one request of the full length does not fit"
    ),
    KnownError(
        r"No available memory for the cache blocks|Cannot auto-fit max_model_len",
        Cause.KV_CACHE,
        "the weights and one batch left nothing for the cache",
    ),
    KnownError(
        r"max_num_seqs \((?P<seqs>\d+)\) exceeds available Mamba cache blocks \((?P<blocks>\d{1,9})\)",
        Cause.KV_CACHE,
        "each of its {seqs} sequences needs a block for its recurrent state, and the cache has {blocks}",
        lambda groups: Limit("max_num_seqs", int(groups["blocks"])),
    ),
    KnownError(
        rf"\((?P<free>{NUMBER})/(?P<total>{NUMBER}) GiB\) on startup is less than",
        Cause.REFUSED,
        "only {free} of {total} GiB was free, which is less than its share, so another process may hold the rest",
        _free_share,
        phase=Phase.DEVICES,
    ),
    KnownError(
        r"Error in memory profiling", Cause.OTHER, "another process freed memory on the GPU while vLLM measured it"
    ),
)

LOG = LogFormat(
    prefix=(
        r"\((?P<process>[A-Za-z][\w =]{0,60} pid=\d+)[^)]{0,40}\) ?"
        r"|\b(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]{5,10} [\d:.,]{8,15} \[?[\w./]{1,100}:\d+\] ?"
    ),
    stamp=r"(?:INFO|WARNING|ERROR) \d\d-\d\d \d\d:\d\d:\d\d |\((?:APIServer|EngineCore)\w* pid="
    r"|vllm(?: serve)?: error:",
    signs=r"\((?:APIServer|EngineCore|Worker|VllmWorker)[\w =]* pid=|/vllm/|\"vllm\.|vllm(?: serve)?: error:"
    r"|(?:INFO|WARNING|ERROR) \d\d-\d\d \d\d:\d\d:\d\d ",
    opening=Line("non-default args: ", r"non-default args: \{"),
    summary=Line(") with config: ", r"Initializing a V1 LLM engine \(v[^)]*\) with config: "),
    given=_given,
    lists_defaults=False,
    lines=_LINES,
    figures=_figures,
    bundled_tables=r"/model_executor/layers/fused_moe/configs/",
    fatal_words=(
        *("EngineCore failed to start", "WorkerProc failed to start", "WorkerProc hit an exception"),
        "EngineCore encountered a fatal error",
    ),
    fatal_frames=("run_engine_core", "worker_main", "worker_busy_loop", "run_server", "main"),
    frames={
        "determine_available_memory": Phase.PROFILE_RUN,
        "flashinfer_autotune": Phase.AUTOTUNE,
        "capture_model": Phase.GRAPHS,
        "compile_or_warm_up_model": Phase.WARM_UP,
        "load_model": Phase.WEIGHTS,
        "init_device": Phase.DEVICES,
        **dict.fromkeys(("initialize_from_config", "_initialize_kv_caches"), Phase.KV_CACHE),
        "create_engine_config": Phase.SETTINGS,
    },
    errors=_ERRORS,
    echoes=r"initialization failed|EngineDeadError|died unexpectedly|RuntimeError: cancelled",
    more_detail=Change(variables={"VLLM_LOGGING_LEVEL": "DEBUG"}),
    no_graphs=lambda deployment: by_flag("--enforce-eager", "enforce_eager", True),
)
