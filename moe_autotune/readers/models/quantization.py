"""The precision of a model's routed experts, from however its publisher declared it."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.values import count_or_none, key_name, shown
from moe_autotune.readers.models.allowance import Allowance
from moe_autotune.server.checkpoint import Checkpoint

DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), Precision.BF16),
    **dict.fromkeys(("float16", "fp16", "half"), Precision.FP16),
    **dict.fromkeys(("float32", "fp32", "float"), Precision.FP32),
}
_ONLINE_METHODS = {
    **dict.fromkeys(("fp8", "fp8_per_tensor", "fp8_per_channel", "w8a8_fp8", "modelopt_fp8"), Precision.FP8),
    **dict.fromkeys(("nvfp4", "modelopt_fp4"), Precision.NVFP4),
    "fp8_per_block": Precision.FP8_BLOCK,
    "mxfp4": Precision.MXFP4,
}
_IGNORE_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "exclude")
_PREFIXES = ("", "model.", "backbone.", "model.language_model.", "language_model.model.")
_CONTAINERS = ("mlp.", "block_sparse_moe.", "feed_forward.", "mixer.", "ffn.", "moe.", "")
_SHARED_EXPERTS = [f"{container}shared_expert{plural}.down_proj" for container in _CONTAINERS for plural in ("", "s")]


@dataclass(frozen=True)
class Quantization:
    """A precision, and the key that gave it."""

    precision: Precision
    source: str
    per_channel: bool = False
    notes: tuple[str, ...] = ()
    checkpoint: Checkpoint = field(default_factory=Checkpoint)


def find_quantization(config: Mapping[str, Any], sibling: Mapping[str, Any], layers: Sequence[int]) -> Quantization:
    """`sibling` is the `hf_quant_config.json` beside the config, if any, and `layers` are the MoE layers."""
    declared = declaration(config, sibling)
    ignored, middle_layer = ignored_modules(declared), layers[len(layers) // 2]
    skipped = [matches(ignored, _expert_names(config, layer)) for layer in (layers[0], middle_layer, layers[-1])]
    found = None if all(skipped) else _declared(config, declared, _expert_names(config, middle_layer))
    # vLLM looks for the cache's dtype beside the config only if the config itself declares nothing.
    has_fp8_cache = _asks_for_fp8_cache(declaration(config, {}) or declared)
    if found is None:
        found = _unquantized(config, ("The quantization config leaves the routed experts out.",) if declared else ())
        return replace(found, checkpoint=Checkpoint(has_fp8_cache=has_fp8_cache, config=declared))
    if any(skipped):
        note = f"Some layers' experts are left unquantized. The plan is for the {found.precision} ones."
        found = replace(found, notes=(*found.notes, note))
    is_modelopt = "quant_algo" in declared and "quant_method" not in declared
    checkpoint = replace(
        found.checkpoint,
        method="modelopt" if is_modelopt else key_name(declared.get("quant_method", "")),
        is_mixed="quantized_layers" in declared,
        quantizes_shared_experts=not matches(ignored, full_names(f"layers.{middle_layer}", _SHARED_EXPERTS)),
        has_fp8_cache=has_fp8_cache,
        config=declared,
    )
    return replace(found, checkpoint=checkpoint)


def _asks_for_fp8_cache(declared: Mapping[str, Any]) -> bool:
    scheme = _section(declared.get("kv_cache_scheme"))
    return key_name(declared.get("kv_cache_quant_algo")) == "fp8" or str(scheme.get("num_bits")) == "8"


def declaration(config: Mapping[str, Any], sibling: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **_section(sibling.get("quantization", sibling)),
        **_section(config.get("compression_config")),
        **_section(_section(config.get("quantization_config")).get("quantization")),
        **_section(config.get("quantization_config")),
    }


def ignored_modules(declared: Mapping[str, Any]) -> list[str]:
    """The patterns of the modules that are left unquantized."""
    patterns = [pattern for key in _IGNORE_KEYS for pattern in _strings(declared.get(key))]
    skipped_by_gptq = [f"re:{rule[2:]}" for rule in _section(declared.get("dynamic")) if rule.startswith("-:")]
    return patterns + skipped_by_gptq


def config_groups(declared: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Compressed-tensors' schemes, each with its `targets`."""
    return [_section(group) for group in _section(declared.get("config_groups")).values()]


def targets(group: Mapping[str, Any]) -> list[str]:
    return _strings(group.get("targets", "Linear"))


def online_quantization(method: str, name: str) -> Quantization:
    """What an engine's `--quantization` makes of an unquantized checkpoint."""
    if method not in _ONLINE_METHODS:
        raise _unknown(name, method)
    per_channel = method in ("fp8_per_channel", "w8a8_fp8")
    checkpoint = Checkpoint(method="online", dynamic_inputs=True)
    return Quantization(_ONLINE_METHODS[method], name, per_channel, checkpoint=checkpoint)


def _unquantized(config: Mapping[str, Any], notes: tuple[str, ...]) -> Quantization:
    key = next((key for key in ("dtype", "torch_dtype") if key in config), None)
    if key is None:
        return Quantization(Precision.BF16, "assumed", notes=(*notes, "No dtype is given, so bf16 is assumed."))
    precision = DTYPES.get(key_name(config[key]).removeprefix("torch."))
    if precision is None:
        raise _unknown(key, config[key])
    return Quantization(precision, key, notes=notes)


def _declared(config: Mapping[str, Any], declared: Mapping[str, Any], names: list[str]) -> Quantization | None:
    """From the most particular signal to the most general: DeepSeek-V4's NVFP4 release has three that differ."""
    if "moe_quant_algo" in declared:
        return modelopt(declared["moe_quant_algo"], "moe_quant_algo")
    if listed := _section(declared.get("quantized_layers")):
        return _listed_experts(listed)
    if "quant_algo" in declared:
        return modelopt(declared["quant_algo"], "quant_algo")
    if key_name(config.get("expert_dtype")) in ("fp4", "mxfp4"):
        return Quantization(Precision.MXFP4, "expert_dtype")
    if groups := config_groups(declared):
        targeted = (group for group in groups if matches(targets(group), names))
        general = (group for group in groups if {"Linear", "FusedMoE"} & set(targets(group)))
        group = next(targeted, None) or next(general, None)
        return compressed_tensors(group) if group else None
    return by_method(declared) if declared else None


def _listed_experts(listed: Mapping[str, Any]) -> Quantization | None:
    algorithms = Counter(
        str(entry.get("quant_algo")) for name, entry in listed.items() if ".experts" in name and isinstance(entry, dict)
    )
    if not algorithms:
        return None
    found = modelopt(algorithms.most_common(1)[0][0], "quantized_layers")
    note = f"The experts have {len(algorithms)} precisions; the plan is for the commonest. --precision picks another."
    return replace(found, notes=(*found.notes, note)) if len(algorithms) > 1 else found


def modelopt(algorithm: object, key: str) -> Quantization:
    name = key_name(algorithm)
    for pattern, precision in (
        ("nvfp4", Precision.NVFP4),
        ("mxfp4", Precision.MXFP4),
        ("^fp8_(pb|block)", Precision.FP8_BLOCK),
        ("^fp8", Precision.FP8),
        ("int4|^w4a(16|8)", Precision.INT4),
    ):
        if re.search(pattern, name):
            per_channel = precision is Precision.FP8 and "per_channel" in name
            return Quantization(precision, key, per_channel, checkpoint=Checkpoint(weights_only="w4a16" in name))
    raise _unknown(key, algorithm)


def compressed_tensors(group: Mapping[str, Any]) -> Quantization:
    weights, inputs = _section(group.get("weights")), _section(group.get("input_activations"))
    checkpoint = Checkpoint(
        weights_only=not inputs,
        dynamic_inputs=inputs.get("dynamic") is True,
        group_size=_group_size(weights.get("group_size")),
        has_zero_points=weights.get("symmetric") is False,
    )
    return replace(_compressed_weights(weights), checkpoint=checkpoint)


def _compressed_weights(weights: Mapping[str, Any]) -> Quantization:
    key, strategy = "config_groups", weights.get("strategy")
    kind = (key_name(weights.get("type", "int")), str(weights.get("num_bits")))
    if kind == ("int", "4"):
        return Quantization(Precision.INT4, key)
    if kind == ("float", "4") and str(weights.get("group_size")) in ("16", "32"):
        return Quantization(Precision.NVFP4 if str(weights["group_size"]) == "16" else Precision.MXFP4, key)
    if kind == ("float", "8") and strategy == "block":
        return _block_fp8(weights.get("block_structure"), "block_structure")
    if kind == ("float", "8") and strategy in (None, "tensor", "channel"):
        return Quantization(Precision.FP8, key, per_channel=strategy == "channel")
    raise _unknown(key, f"{kind[0]}{kind[1]} by {strategy}")


def _group_size(value: object) -> int:
    """-1 where a whole row shares a scale."""
    return count_or_none(value) or -1


def by_method(declared: Mapping[str, Any]) -> Quantization:
    method = key_name(declared.get("quant_method"))
    if method == "fp8" and "weight_block_size" in declared:
        return _block_fp8(declared["weight_block_size"], "weight_block_size")
    if method in ("fp8", "fbgemm_fp8"):
        checkpoint = Checkpoint(dynamic_inputs=declared.get("activation_scheme") != "static")
        return Quantization(Precision.FP8, "quant_method", method == "fbgemm_fp8", checkpoint=checkpoint)
    if method in ("mxfp4", "nvfp4"):
        return Quantization(Precision(method), "quant_method")
    bits = declared.get("bits", declared.get("w_bit"))
    if re.match("awq|gptq|auto_?round|moe_wna16", method) and str(bits) == "4":
        has_zero_points = declared.get("zero_point") is True or declared.get("sym") is False
        group_size = _group_size(declared.get("group_size", declared.get("q_group_size", 128)))
        checkpoint = Checkpoint(group_size=group_size, has_zero_points=has_zero_points)
        return Quantization(Precision.INT4, "quant_method", checkpoint=checkpoint)
    raise _unknown("quant_method", f"{method}, {bits} bits" if bits else declared.get("quant_method"))


def _block_fp8(block: object, key: str) -> Quantization:
    if re.findall(r"[1-9]\d*", str(block)) != [str(FP8_BLOCK)] * 2:
        raise _unknown(key, block)
    return Quantization(Precision.FP8_BLOCK, key)


def _unknown(key: str, value: object) -> InputError:
    return InputError(
        f"{key} is {shown(value)}, which is no precision that can be planned. "
        f"Give the nearest with --precision: {', '.join(Precision)}."
    )


def _section(value: object) -> dict[str, Any]:
    return {str(key): item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}


def _strings(value: object) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str) and item]


def expert_modules(config: Mapping[str, Any]) -> list[str]:
    """What families call the routed experts within a layer."""
    # Gemma's `mlp` is a dense block beside the experts, not their container.
    containers = _CONTAINERS[-2:] if config.get("enable_moe_block") else _CONTAINERS
    return [f"{container}experts{suffix}" for container in containers for suffix in ("", ".0.down_proj", ".0.w2")]


def _expert_names(config: Mapping[str, Any], layer: int) -> list[str]:
    return full_names(f"layers.{layer}", expert_modules(config))


def full_names(layer_name: str, modules: Sequence[str]) -> list[str]:
    """What checkpoints may call those modules of a layer."""
    return [f"{prefix}{layer_name}.{module}" for prefix in _PREFIXES for module in modules]


def matches(patterns: Sequence[str], names: Sequence[str]) -> bool:
    """ModelOpt's patterns are globs, compressed-tensors' are regular expressions after `re:`, and others are paths."""
    text = "".join(f".{name}.\n" for name in names)
    regexes = [pattern[3:] for pattern in patterns if pattern.startswith("re:")]
    for pattern in patterns:
        if "*" not in pattern:
            if f".{pattern}." in text:
                return True
        elif all(part in text for part in pattern.split("*")) and any(fnmatchcase(name, pattern) for name in names):
            return True
    allowance = Allowance()
    for regex in map(_compile, regexes):
        for name in names:
            if regex.match(name):
                return True
            if allowance.is_spent():
                raise _unreadable(regex.pattern)
    return False


def _compile(regex: str) -> re.Pattern[str]:
    """Refuses the forms that can take exponential time: a repeated group, or many open choices in a row."""
    choices = len(re.findall(r"(?<!\()\?|\((?=[^()]*\|)", regex))
    if re.search(r"\)[*+{]", regex) or sum(map(regex.count, "*+{")) > 4 or choices > 4 or len(regex) > 1000:
        raise _unreadable(regex)
    try:
        return re.compile(regex)
    except (re.error, RecursionError, OverflowError):
        raise _unreadable(regex) from None


def _unreadable(regex: str) -> InputError:
    return InputError(f"The module pattern {shown(regex)} is invalid or too slow to match. Give --precision instead.")
