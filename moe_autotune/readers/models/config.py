"""A model's routed experts from its `config.json`, by the spellings of its keys and not by its architecture."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.core.problem import MAX_EXPERTS, MAX_WIDTH
from moe_autotune.core.values import count_or_none, flag_name, key_name, parse_count, parse_number, printable
from moe_autotune.readers.models.activations import find_activation, has_expert_biases
from moe_autotune.readers.models.body import read_body
from moe_autotune.readers.models.body.feed_forward import SHARED_COUNT_KEYS, SHARED_WIDTH_KEYS
from moe_autotune.readers.models.moe_layers import find_moe_layers
from moe_autotune.readers.models.quantization import declaration, find_quantization
from moe_autotune.readers.models.routers import find_router
from moe_autotune.server.body import Body
from moe_autotune.server.checkpoint import Checkpoint
from moe_autotune.server.model import Model


@dataclass(frozen=True)
class _Dimension:
    field: str
    meaning: str
    keys: tuple[str, ...]  # must agree where several are given
    lookalike: str  # other keys that might mean the same, in a family that we have not seen
    fallbacks: tuple[str, ...] = ()  # the whole model's value, which serves if the experts have none of their own
    most: int = MAX_WIDTH


_EXPERTS = _Dimension(
    "num_experts",
    "the number of routed experts",
    ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts", "num_routed_experts", "n_experts"),
    r"experts$|expert_(count|num)$",
    most=MAX_EXPERTS,
)
_DIMENSIONS = (
    _EXPERTS,
    _Dimension(
        "top_k",
        "the experts per token (top-k)",
        (
            *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"),
            *("moe_topk", "moe_top_k", "moe_k", "num_selected_experts", "n_activated_experts"),
        ),
        r"top_?k$|per_tok|active_experts",
        most=MAX_EXPERTS,
    ),
    _Dimension(
        "hidden_size",
        "the experts' input width",
        ("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size"),
        r"(moe|expert).*(latent|input)_(size|dim)$",
        ("hidden_size", "d_model", "text_hidden_size", "dim", "n_embd"),
    ),
    _Dimension(
        "intermediate_size",
        "the experts' intermediate size",
        (
            *("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size"),
            *("moe_ffn_hidden_size", "expert_hidden_dim", "moe_inter_dim"),
        ),
        r"(moe|expert).*(inter|ffn?|hidden|mlp).*(size|dim|width)$|(moe|expert)s?_(size|dim|width)$",
        ("intermediate_size", "ffn_hidden_size", "d_ff", "ffn_dim", "hidden_dim"),
    ),
)
SHAPE_FIELDS = tuple(dimension.field for dimension in _DIMENSIONS)
_KNOWN_KEYS = frozenset(key for dimension in _DIMENSIONS for key in dimension.keys)
_LENGTH_KEYS = ("model_max_length", "max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
# Under these kinds of rope scaling, engines take the config's length to be the scaled one.
_SCALED_ALREADY = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
_OTHER_TOWERS = re.compile("vision|visual|audio|talker|speech|quantization|compression")


def resolve_model(
    name: str, document: Mapping[str, Any], sibling: Mapping[str, Any], given: Mapping[str, Any]
) -> Model:
    """The model in a config, beside its `hf_quant_config.json`. `given` holds `Model` fields that overrule both."""
    config = _language_model(document)
    fields = dict(given)
    sources = {field: flag_name(field) for field in given}
    notes = []
    _read_shape(config, fields, sources)
    layers, sources["num_moe_layers"] = _layers(config, given)
    fields["num_moe_layers"] = len(layers)
    if sources["num_moe_layers"] == "assumed":
        notes.append("No layer count is given, so one MoE layer is assumed. Give --num-moe-layers.")
    if "activation" not in given:
        fields["activation"], sources["activation"], activation_notes = find_activation(config)
        notes += activation_notes
    if "precision" not in given:
        found = find_quantization(config, sibling, layers)
        fields["precision"], sources["precision"] = found.precision, found.source
        fields.setdefault("per_channel", found.per_channel)
        fields["checkpoint"] = found.checkpoint
        notes += found.notes
    else:
        fields["checkpoint"] = Checkpoint(config=declaration(config, sibling))
    if config.get("zero_expert_num"):
        notes.append("Some tokens go to zero-compute experts, so the routed experts see fewer rows than planned.")
    architectures = document.get("architectures") or config.get("architectures")
    model = Model(
        **fields,
        name=printable(name),
        has_bias=has_expert_biases(config),
        architecture=printable(str(architectures[0])) if isinstance(architectures, list) and architectures else "",
        family=printable(str(config.get("model_type", ""))),
        router=find_router(config),
        num_shared_experts=_shared_experts(config, fields["intermediate_size"]),
        max_model_len=_context_length(config),
        sources=sources,
        notes=tuple(notes),
    )
    if given.keys() & {*SHAPE_FIELDS, "num_moe_layers"}:
        gap = "flags have changed the model's shape" if document else Body().weights_gap
        return replace(model, body=Body(weights_gap=gap, cache_gap=gap))
    return replace(model, body=read_body(document, config, model, layers))


def _read_shape(config: Mapping[str, Any], fields: dict[str, Any], sources: dict[str, str]) -> None:
    """Adds each dimension that no flag gave, and the key that gives it."""
    if _EXPERTS.field not in fields:
        _require_experts(config)
    for dimension in _DIMENSIONS:
        if dimension.field not in fields:
            fields[dimension.field], sources[dimension.field] = _read(dimension, config)
    if fields["top_k"] > fields["num_experts"]:
        raise InputError(
            f"top-k ({sources['top_k']}) is {fields['top_k']}, but there are only {fields['num_experts']} experts "
            f"({sources['num_experts']}). Mend the config, or give --top-k or --num-experts."
        )


def _layers(config: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[list[int], str]:
    if "num_moe_layers" in given:
        return list(range(given["num_moe_layers"])), flag_name("num_moe_layers")
    layers, source = find_moe_layers(config) or ([0], "assumed")
    if not layers:
        raise InputError(f"No layer has experts, by {source}. If some do, give --num-moe-layers.")
    return layers, source


def _language_model(document: Mapping[str, Any]) -> dict[str, Any]:
    """The shallowest section that counts experts, over the keys of the sections around it. Nulls are dropped."""

    def tidied(section: Mapping[str, Any]) -> dict[str, Any]:
        return {key_name(key): value for key, value in section.items() if value is not None}

    if len(document) > 10_000:
        raise InputError("It has over 10,000 keys. Is it the right file?")
    top = tidied(document)
    pending = [(top, top)]
    for section, merged in pending:
        # Some composite configs repeat a few of the language model's keys at the top.
        if any(key in section for key in _EXPERTS.keys) and "text_config" not in section:
            return merged
        for key, value in section.items():
            nested = isinstance(value, dict) and key.endswith(("config", "moe")) and not _OTHER_TOWERS.search(key)
            if nested and len(pending) < 64:
                pending.append((tidied(value), merged | tidied(value)))
    return top | tidied(top["text_config"]) if isinstance(top.get("text_config"), dict) else top


def _require_experts(config: Mapping[str, Any]) -> None:
    counts = [count_or_none(config[key]) for key in _EXPERTS.keys if key in config]
    switched_off = any(config.get(key) is False for key in ("enable_moe_block", "is_moe", "use_moe"))
    if switched_off or (all(count in (0, 1) for count in counts) and (counts or not _lookalikes(_EXPERTS, config))):
        raise InputError(
            "It has no routed experts, so there is no MoE layer to plan. "
            "If it has some under another key, give --num-experts and --top-k."
        )


def _read(dimension: _Dimension, config: Mapping[str, Any]) -> tuple[int, str]:
    """A dimension's value and its key. Anything in doubt is refused, with the flag that settles it."""
    fix = f"Give {flag_name(dimension.field)}."
    keys = [key for key in dimension.keys if key in config]
    if not keys and (doubtful := _lookalikes(dimension, config)):
        raise InputError(f"No known key gives {dimension.meaning}, though {' or '.join(doubtful)} might. {fix}")
    keys = keys or [key for key in dimension.fallbacks if key in config][:1]
    if not keys:
        raise InputError(
            f"No key gives {dimension.meaning}, such as {(*dimension.fallbacks, *dimension.keys)[0]}. {fix}"
        )
    found = {}
    for key in keys:
        is_list = isinstance(config[key], list) and config[key]  # with a value for each layer or modality
        for item in config[key][:4096] if is_list else [config[key]]:
            found[key, parse_count(item, key, most=dimension.most)] = True
    if len({value for _, value in found}) > 1:
        readings = " and ".join(f"{key} has {value}" for key, value in list(found)[:4])
        raise InputError(f"It is ambiguous about {dimension.meaning}: {readings}. {fix}")
    key, value = next(iter(found))
    return value, key


def _lookalikes(dimension: _Dimension, config: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} ({value})"
        for key, value in config.items()
        if type(value) is int and 1 < value <= dimension.most and key not in _KNOWN_KEYS
        if re.search(dimension.lookalike, key) and not re.search("share|index|group|vision|audio|dense|mtp", key)
    ][:4]


def _shared_experts(config: Mapping[str, Any], intermediate_size: int) -> int:
    """How many shared experts have a routed expert's shape, which SGLang needs to fuse them."""
    count = next((count_or_none(config[key], most=MAX_EXPERTS) for key in SHARED_COUNT_KEYS if key in config), None)
    width = next((count_or_none(config[key]) for key in SHARED_WIDTH_KEYS if key in config), None)
    if count is None:
        return int(width == intermediate_size)
    return count if width in (None, intermediate_size) else 0


def _context_length(config: Mapping[str, Any]) -> int | None:
    """The longest sequence that an engine would allow by default, if the config says."""
    key = next((key for key in _LENGTH_KEYS if key in config), None)
    if key is None:
        return None
    rope = config.get("rope_scaling", config.get("rope_parameters"))
    try:
        length = parse_count(config[key], key)
        if not isinstance(rope, dict) or not rope.get("factor"):
            return length
        if rope.get("rope_type", rope.get("type")) in _SCALED_ALREADY:
            return length
        return parse_count(int(length * parse_number(rope["factor"], "factor")), key)
    except InputError:
        return None  # a placeholder such as 1e30 is no reason to stop
