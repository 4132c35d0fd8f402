"""What SGLang logs as it starts. Its GB are GiB. A remark gives the releases of a form that only some have."""

import math
from collections.abc import Mapping
from typing import Any

from moe_autotune.core.values import printable
from moe_autotune.engines.log_format import COUNT, NUMBER, Arguments, Facts, KnownError, Line, LogFormat
from moe_autotune.server.change import Change
from moe_autotune.server.deployment import Deployment
from moe_autotune.server.start_log import Cause, Figures, Limit, Phase

_POOL = rf"KV size: (?P<pool>{NUMBER}) GB|K size: (?P<keys>{NUMBER}) GB, V size: (?P<values>{NUMBER}) GB"
_STATES = rf"conv_state size: (?P<convolutions>{NUMBER}) ?GB, ssm_state size: (?P<states>{NUMBER}) ?GB"
_LINES = (
    Line("Init torch distributed", begins=Phase.DEVICES),  # to 0.5.20
    Line("Load weight begin", begins=Phase.WEIGHTS),
    # A draft model has a line of its own.
    Line("Load weight end", rf"mem usage=(?P<weights>{NUMBER}) GB", Phase.KV_CACHE),
    Line(" as MoE runner backend", r"Use (?P<kernel>\w{1,60}) as MoE runner backend"),
    Line("MoE kernel config from", r"MoE kernel config from (?P<table>.+?\.json)"),
    Line("Using default MoE kernel config", r"Config file not found at (?P<missing_table>.+?\.json)"),
    Line("KV Cache is allocated", rf"(?P<has_cache>#tokens): \d+, (?:{_POOL})"),
    Line("Mamba Cache is allocated", _STATES),
    Line("KV sizing: KV cache allocated", rf"KV size: (?P<late_pool>{NUMBER}) GB"),  # from 0.5.17, if asked for
    Line("Memory pool end", begins=Phase.WARM_UP),
    Line(" graph begin", begins=Phase.GRAPHS),
    Line(" graph end", begins=Phase.WARM_UP),
    Line("max_total_num_tokens=", rf"max_total_num_tokens=(?P<tokens>{COUNT}?), chunked_prefill_size"),
    Line("fired up and ready to roll", begins=Phase.SERVING),
)
_UNSET = (False, "", "auto", "{}")


def _given(arguments: Arguments, summary: Arguments, facts: Facts) -> dict[str, Any]:
    """SGLang logs its arguments once it has settled them."""
    given = {key: value for key, value in arguments.items() if value and value not in _UNSET}
    given["model"] = given.pop("model_path", None)
    ranks = given.get("dp_size") if given.get("enable_dp_attention") else 1
    if given.get("attn_dp_size", 1) != 1:  # from 1.0, where the switch is only reported
        ranks = given["attn_dp_size"]
        given.pop("enable_dp_attention", None)
    chunk = given.get("chunked_prefill_size")
    if isinstance(chunk, int) and isinstance(ranks, int) and chunk > 0:
        given["chunked_prefill_size"] = chunk * ranks  # it has been divided among them
    return given


def _figures(facts: Facts, arguments: Arguments) -> Figures:
    pools = ("late_pool",) if facts.first("late_pool") else ("pool", "keys", "values")
    has_pools = any(map(facts.first, pools))
    return Figures(
        kernel=facts.first("kernel") or _kernel(facts, arguments.get("moe_runner_backend")),
        weights_bytes=max(facts.totals_bytes("weights"), default=None),
        kv_cache_bytes=min(facts.totals_bytes(*pools, "convolutions", "states")) if has_pools else None,
        kv_cache_tokens=min(facts.counts("tokens"), default=None),
    )


def _kernel(facts: Facts, runner: object) -> str | None:
    """Where no line names it."""
    if isinstance(runner, str):
        return printable(runner)
    return "triton" if facts.first("table") or facts.first("missing_table") else None


def _least_share(groups: Mapping[str, str]) -> Limit:
    return Limit("gpu_memory_utilization", math.ceil(100 * float(groups["share"])) / 100, is_most=False)


def _no_graphs(deployment: Deployment) -> Change:
    is_split = deployment.release.rules >= (0, 5, 14)
    flags = ("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph") if is_split else ("--disable-cuda-graph",)
    return Change(flags={"enforce_eager": flags})


_NO_ROOM = "the weights left nothing of --mem-fraction-static for the cache"
_ERRORS = (
    # From 0.5.14.
    KnownError(
        rf"Loaded weights leave no GPU memory.* above (?P<share>{NUMBER})", Cause.KV_CACHE, _NO_ROOM, _least_share
    ),
    KnownError(r"Loaded weights leave no GPU memory|Not enough memory\. Please try to inc", Cause.KV_CACHE, _NO_ROOM),
    KnownError(
        r"hybrid \(mamba/linear-attention\) state cache|\) state cache is too small",
        Cause.KV_CACHE,
        "the cache has no room for the recurrent states of one request",
    ),
    KnownError(r"parallel topology is inconsistent", Cause.REFUSED, "its other parallel sizes do not divide --tp-size"),
    KnownError(r"memory capacity is unbalanced", Cause.OTHER, "another process holds memory on some of its GPUs"),
)

LOG = LogFormat(
    prefix=r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?(?P<process>(?: [A-Z_]+\d+){0,8})\] ?",
    stamp=r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[ .\]]|(?:sglang serve|launch_server\.py): error:",
    signs=r"/sglang/|server_args=(?:ServerArgs\(|\{)|(?:sglang serve|launch_server\.py): error:"
    r"|\d\d:\d\d [DTP]P\d+[ \]]",
    # A dictionary from 0.5.19.
    opening=Line("server_args=", r"server_args=(?:ServerArgs\(|\{)(?=.?model_path)"),
    given=_given,
    lists_defaults=True,
    lines=_LINES,
    figures=_figures,
    bundled_tables=r"/srt/layers/moe/",
    fatal_words=(" hit an exception", "Initialization failed. warmup error"),
    fatal_frames=("run_scheduler_process", "launch_server", "prepare_server_args", "run_server"),
    frames={
        "_flashinfer_autotune": Phase.AUTOTUNE,
        "kernel_warmup": Phase.WARM_UP,
        # The first two up to 0.5.13.
        **dict.fromkeys(("init_device_graphs", "init_piecewise_cuda_graphs", "init_cuda_graphs"), Phase.GRAPHS),
        "load_model": Phase.WEIGHTS,
        **dict.fromkeys(("init_memory_pool", "alloc_memory_pool"), Phase.KV_CACHE),
        "init_torch_distributed": Phase.DEVICES,
        **dict.fromkeys(("prepare_server_args", "check_server_args"), Phase.SETTINGS),
    },
    errors=_ERRORS,
    echoes=r"Received sigquit|scheduler (?:died|is dead)|Please see the error messages above|^EOFError",
    more_detail=Change(flags={"log_level": ("--log-level", "debug")}),
    no_graphs=_no_graphs,
)
