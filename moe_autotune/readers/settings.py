"""The settings of a job, as flags or as YAML keys: ours, those that the engines share, and each engine's own."""

import difflib
import re
from collections.abc import Iterable
from functools import partial

from moe_autotune.backends import BACKENDS, backend_choices
from moe_autotune.core.errors import InputError
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import MAX_EXPERTS, MAX_WIDTH
from moe_autotune.core.setting import Parser, Setting, is_given, one_of, parse_few, parse_ranks
from moe_autotune.core.values import (
    flag_name,
    key_name,
    parse_bytes,
    parse_choice,
    parse_count,
    parse_fraction,
    parse_mapping,
    parse_number,
    parse_switch,
    parse_text,
    parse_word,
)
from moe_autotune.engines.catalog import DEFAULT_ENGINE, ENGINES
from moe_autotune.readers.models.activations import ACTIVATIONS, parse_activation
from moe_autotune.readers.models.moe_layers import MAX_LAYERS
from moe_autotune.readers.models.quantization import DTYPES

FIT_LENGTH = -1  # as a context's length: the longest that the KV cache holds


def _as_given(value: object, name: str) -> object:
    return value


def _count_or(words: dict[str, int | None]) -> Parser:
    def parse(value: object, name: str) -> int | None:
        word = "-1" if value in (-1, "-1") else key_name(value) if isinstance(value, str) else ""
        try:
            return words[word] if word in words else parse_count(value, name)
        except InputError as error:
            raise InputError(f"{str(error).removesuffix('.')}, or {next(iter(words))}.") from None

    return parse


def _version(value: object, name: str) -> str:
    if isinstance(value, list) and len(value) != 1:
        raise InputError(f"{name} takes one version. Only `moe-autotune plan` takes the flag twice, to compare two.")
    value = value[0] if isinstance(value, list) else value
    if isinstance(value, float):
        raise InputError(f"{name} was read as the number {value}. Write all three parts of the version, as in 0.30.0.")
    return parse_text(value, name).strip()


def _precision(value: object, name: str) -> Precision:
    return DTYPES.get(parse_word(value, name)) or Precision(parse_choice(value, name, Precision))


def parse_backends(value: object, name: str) -> tuple[str, ...]:
    """Backends' names in any spelling, from a list or with commas between them."""
    items = value if isinstance(value, list | tuple) else [value]
    words = [word for item in items for word in parse_text(item, name).split(",")]
    return tuple(dict.fromkeys(parse_choice(word, name, backend_choices(word)) for word in words))


def _words(value: object, name: str) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else parse_text(value, name).split()
    return tuple(parse_word(item, name) for item in items)


def _switch_or_ranks(value: object, name: str) -> bool | int:
    is_switch = isinstance(value, bool) or (isinstance(value, str) and value.strip().isalpha())
    return parse_switch(value, name) if is_switch else parse_ranks(value, name)


_experts = partial(parse_count, most=MAX_EXPERTS)
_width = partial(parse_count, most=MAX_WIDTH)
_DRAFT_MODEL_ALIASES = ("spec_model", "speculative_draft_model_path", "speculative_draft_model")

OURS = (
    Setting("model", _as_given, "MODEL", "A preset, config.json, folder or hub id.", ("model_name", "model_path")),
    Setting("config", parse_text, "FILE", "A job preset, our job YAML, or vLLM's --config or evaluation YAML."),
    Setting("gpu", parse_text, "NAME", "A preset such as H100 or B200, or a YAML file."),
    Setting("engine", one_of(ENGINES), "|".join(ENGINES), f"Whose flags these are. Default: {DEFAULT_ENGINE.name}."),
    Setting("engine_version", _version, "VERSION", "Its release. Default: a log's, the image's, or the installed one."),
    Setting("logged_version", parse_text, "VERSION"),  # from the reader of logs
    Setting("container_image", parse_text, "IMAGE"),  # from the readers of Docker's lines and of manifests
    Setting("tune_max_num_tokens", _count_or({"auto": None}), "N|auto", "The bucket cap. Default: 8192."),
    Setting("memory_budget", parse_bytes, "SIZE", "Memory per GPU that is free for MoE scratch, such as 14GiB."),
    Setting("expandable_segments", parse_switch, "", "The server's allocator has expandable_segments:True."),
    Setting("backend", parse_backends, "NAME", f"Repeatable: {', '.join(BACKENDS)}. Default: all.", ("backends",)),
    Setting("deterministic", parse_switch, "", "Use only tactics whose output is the same on every run."),
    Setting("server_args", _as_given, "LINE"),
    Setting("env", _as_given, "NAME=VALUE"),
)
MODEL = (
    Setting("precision", _precision, "NAME", f"One of {', '.join(Precision)}."),
    Setting("per_channel", parse_switch, "", "FP8 scales are per channel and per token, not per tensor."),
    Setting("num_experts", _experts, "N", "Routed experts."),
    Setting("top_k", _experts, "N", "Experts per token."),
    Setting("hidden_size", _width, "N", "The experts' input width."),
    Setting("intermediate_size", _width, "N", "The experts' own width, before sharding."),
    Setting("num_moe_layers", partial(parse_count, most=MAX_LAYERS), "N", "Layers that have routed experts."),
    Setting("activation", parse_activation, "NAME", f"One of {', '.join(ACTIVATIONS)}."),
)
BOTH_ENGINES = (
    Setting("tensor_parallel_size", parse_ranks, "N", "TP ranks.", ("tp", "tp_size")),
    Setting("data_parallel_size", parse_ranks, "N", "DP ranks.", ("dp", "dp_size")),
    Setting("pipeline_parallel_size", parse_ranks, "N", "Pipeline stages.", ("pp", "pp_size")),
    Setting(
        "max_num_batched_tokens",
        _count_or({"-1": -1}),  # what that means is for the engine's deployment to say
        "N",
        "The batch limit. Default: the engine's, for the GPU.",
        ("chunked_prefill_size",),
    ),
    Setting("max_num_seqs", parse_count, "N", "Sequences in a batch.", ("max_running_requests",)),
    Setting(
        "max_model_len", _count_or({"auto": FIT_LENGTH, "-1": FIT_LENGTH}), "N", "The context.", ("context_length",)
    ),
    Setting(
        "gpu_memory_utilization",
        parse_fraction,
        "SHARE",
        "The engine's share of the GPU.",
        ("mem_fraction_static", "device_memory_utilization"),
    ),
    Setting("kv_cache_dtype", parse_word, "NAME", "fp8 halves the KV cache. Default: the checkpoint's."),
    Setting("moe_backend", parse_word, "NAME", "The MoE kernel, if not the default.", ("moe_runner_backend",)),
    Setting("attention_backend", parse_word, "NAME", "The attention kernel, if not the default."),
    Setting("language_model_only", parse_switch, "", "Load no vision or audio tower."),
    Setting("enforce_eager", parse_switch, "", "Capture no CUDA graphs.", ("disable_cuda_graph",)),
    Setting("cpu_offload_gb", parse_number, "GIB"),
    Setting("mamba_ssm_cache_dtype", parse_word, "NAME", aliases=("mamba_ssm_dtype",)),
    Setting("speculative_method", parse_word, "NAME", aliases=("spec_method", "speculative_algorithm")),
    Setting("speculative_model", parse_text, "MODEL", aliases=_DRAFT_MODEL_ALIASES),
    Setting("num_redundant_experts", parse_few, "N", "EPLB's extra experts.", ("ep_num_redundant_experts",)),
    Setting("enable_eplb", parse_switch, "", "Balance the experts' load."),
    Setting("nnodes", parse_ranks, "N"),
    Setting("enable_lora", parse_switch),
    Setting("lora_target_modules", _words, "NAME..."),
    Setting("ep", _switch_or_ranks, "[N]"),  # stands for enable_expert_parallel or for ep_size
    Setting("enable_flashinfer_autotune", parse_switch),
    Setting("disable_flashinfer_autotune", parse_switch),
    Setting("dtype", one_of(("auto", *DTYPES)), "NAME"),
    Setting("quantization", parse_word, "NAME", aliases=("q",)),
    Setting("revision", parse_text, "NAME"),
    Setting("hf_config_path", parse_text, "MODEL"),
    Setting("hf_overrides", parse_mapping, "JSON", aliases=("json_model_override_args",)),
)
_FLAGS = [engine.flags for engine in ENGINES.values()]
_OWN_SETTINGS = [setting for flags in _FLAGS for setting in flags.settings]

UNREAD_CONTENT = tuple(setting.key for setting in _OWN_SETTINGS if setting.parse is is_given)
GROUPS = {key: parts for flags in _FLAGS for key, parts in flags.groups.items()}
PARTS_READ = {key: tuple(parts) for flags in _FLAGS for key, parts in {**flags.groups, **flags.parts_read}.items()}


def _by_name(settings: Iterable[Setting]) -> dict[str, Setting]:
    return {name: setting for setting in settings for name in (setting.key, *setting.aliases)}


_OUR_NAMES = _by_name((*OURS, *MODEL))
_ENGINE_NAMES = _by_name((*BOTH_ENGINES, *_OWN_SETTINGS))
_OPPOSITES = {
    opposite + setting.key.removeprefix(prefix): setting
    for flags in _FLAGS
    if flags.pairs_switches
    for setting in (*BOTH_ENGINES, *flags.settings)
    for prefix, opposite in (("enable_", "disable_"), ("disable_", "enable_"))
    if setting.key.startswith(prefix)
}
# Keys of evaluation files, which are no typos though they resemble a setting.
_LOOKALIKES = ("runner", "device", "max_tokens", "name", "image")
_SHORTEST_ABBREVIATION = 8


def find_setting(name: str) -> Setting | None:
    """The setting that a flag or key names, in any case and with dashes or underscores."""
    return _OUR_NAMES.get(key_name(name)) or _ENGINE_NAMES.get(key_name(name))


def find_negated_switch(name: str) -> Setting | None:
    """The switch that `--no-NAME` turns off, or `--disable-NAME` where an engine pairs its switches."""
    verb, _, rest = key_name(name).partition("_")
    setting = find_setting(rest) if verb == "no" else _OPPOSITES.get(key_name(name))
    return setting if setting and not setting.metavar else None


def find_any_setting(name: str) -> Setting | None:
    return find_setting(name) or find_negated_switch(name)


def setting_key(name: str) -> str:
    """Of the setting that a flag or key gives, whole or in part. Empty if it gives none."""
    setting = find_any_setting(re.split("[.=]", str(name))[0])
    return setting.key if setting else ""


def is_engine_flag(name: str) -> bool:
    """Whether some release of some engine has it."""
    return any(engine.releases.having(flag_name(key_name(name))) for engine in ENGINES.values())


def find_abbreviated(name: str) -> Setting | None:
    """The one engine setting that starts so, for flags that come with no serve command to say whose they are."""
    start = key_name(name)
    found = {setting for known, setting in _ENGINE_NAMES.items() if known.startswith(start)}
    # --enable-ep is as likely to stand for expert parallelism as for --enable-eplb.
    usable = len(start) >= _SHORTEST_ABBREVIATION and start != "enable_ep" and not is_engine_flag(name)
    return found.pop() if len(found) == 1 and usable else None


def refuse_typo(name: str, where: str = "", others: Iterable[str] = ()) -> None:
    """Refuse an unknown name that is nearly a setting, or one of `others`. Any other may be an engine's."""
    key = key_name(name)
    if key in _LOOKALIKES or is_engine_flag(name):
        return
    ours = [*_OUR_NAMES, *map(key_name, others)]
    close = (
        difflib.get_close_matches(key, [*ours, *_ENGINE_NAMES], n=1, cutoff=0.86)
        or difflib.get_close_matches(key, ours, n=1, cutoff=0.76)
        or [known for known in (*ours, *_ENGINE_NAMES) if _is_garbled(key, known)]
    )
    if close:
        kind, meant = ("flag", flag_name(close[0])) if name.startswith("-") else ("key", close[0])
        raise InputError(f"Unknown {kind} {name[:100]!r}{where}. Did you mean {meant}?")


def _is_garbled(key: str, known: str) -> bool:
    """Whether it has the same letters in another order, lacks some of the words, or ran into its value."""
    lacks_words = set(key.split("_")) < set(known.split("_"))
    return len(key) > 2 and (sorted(key) == sorted(known) or lacks_words or key.rstrip("_0123456789") == known)
