"""A model's other weights and its caches, from the keys of its config. What cannot be sized is said so."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from moe_autotune.readers.models.body import feed_forward
from moe_autotune.readers.models.body.attention import Mixer, read_attention
from moe_autotune.readers.models.body.keys import Keys, UnknownShapeError
from moe_autotune.readers.models.body.layer_kinds import Kind, find_kinds, kind_named, listed_kinds
from moe_autotune.readers.models.body.recurrent import read_recurrent
from moe_autotune.readers.models.body.storage import Storages
from moe_autotune.readers.models.body.towers import tower_parameters, vision_shape
from moe_autotune.readers.models.moe_layers import COUNT_KEYS, MAX_LAYERS
from moe_autotune.readers.models.quantization import expert_modules
from moe_autotune.server.body import Body, Matrix, ModelLayer, Split
from moe_autotune.server.model import Model

# What families call each part of a layer.
_ATTENTION_MODULES = ("self_attn", "attn", "attention", "mixer")
_RECURRENT_MODULES = ("linear_attn", "self_attn", "mixer", "mamba", "conv")
_MLP_MODULES = ("mlp", "feed_forward", "mixer", "ffn")
_SHARED_MODULES = (
    *(f"{mlp}.{name}" for mlp in (*_MLP_MODULES, "block_sparse_moe") for name in ("shared_expert", "shared_experts")),
    "shared_mlp",
)
_DRAFT_COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
# Keys that announce weights, or a cache, of a kind that is not described here.
_ODD_WEIGHTS = re.compile(r"^(engram|ngram_|ple_|kv_channels|hidden_size_per_layer_input)")
_ODD_CACHE = re.compile(r"^(num_kv_shared_layers|use_cla$)")


def read_body(document: Mapping[str, Any], config: Mapping[str, Any], model: Model, moe_layers: Sequence[int]) -> Body:
    """`config` is the language model's part of `document`, and `model` holds its routed experts."""
    keys = Keys(config)
    try:
        body = _LayerReader(keys, model, moe_layers).body(document)
    except UnknownShapeError as error:
        heads, vocab_size = keys.size("num_attention_heads"), keys.size("vocab_size")
        return Body(attention_heads=heads, vocab_size=vocab_size, weights_gap=str(error), cache_gap=str(error))
    weights_gap = _odd_key(keys, _ODD_WEIGHTS)
    return replace(body, weights_gap=weights_gap, cache_gap=weights_gap or _odd_key(keys, _ODD_CACHE))


def _odd_key(keys: Keys, pattern: re.Pattern[str]) -> str | None:
    name = next((name for name in keys.config if pattern.match(name) and keys.is_on(name)), None)
    return name and f"its layers are of a kind that is not known (the config has {name})"


class _LayerReader:
    def __init__(self, keys: Keys, model: Model, moe_layers: Sequence[int]) -> None:
        self.keys, self.model, self.moe_layers = keys, model, set(moe_layers)
        self.storages = Storages(model)
        self.rotary_sizes: set[int] = set()
        self._alike: dict[object, ModelLayer] = {}

    def body(self, document: Mapping[str, Any]) -> Body:
        keys = self.keys
        count = keys.size(*COUNT_KEYS) or len(listed_kinds(keys)) or keys.required("num_hidden_layers")
        kinds = find_kinds(keys, min(count, MAX_LAYERS))
        # Where some layers are only an MLP, the others have none.
        is_single = Kind.NONE in kinds
        layers = [self._layer(kind, index, index in self.moe_layers, is_single) for index, kind in enumerate(kinds)]
        embedding = Matrix("embed_tokens", keys.required("vocab_size"), keys.hidden_size, Split.OUTPUTS)
        is_tied = keys.config.get("tie_word_embeddings", keys.quirks.ties_embeddings_by_default) is True
        return Body(
            hidden_size=keys.hidden_size,
            vocab_size=embedding.outputs,
            attention_heads=keys.heads,
            streams=keys.size("hc_mult") or 1,
            layers=tuple(layers),
            draft_layers=self._draft_layers(len(layers)),
            embedding=embedding,
            head=None if is_tied else replace(embedding, name="lm_head", storage=self.storages.of_head()),
            rotary_values=self._rotary_values(),
            tower_parameters=tower_parameters(document, keys.hidden_size),
            vision_shape=vision_shape(document),
            has_attention_sinks=keys.quirks.has_attention_sinks or keys.is_on("add_swa_attention_sink_bias"),
        )

    def _layer(self, kind: Kind, index: int, has_experts: bool, is_single: bool, stem: str = "layers") -> ModelLayer:
        keys, model = self.keys, self.model
        mixer = self._mixer(kind, index)
        mixer_modules = _RECURRENT_MODULES if kind is Kind.RECURRENT else _ATTENTION_MODULES
        parts: list[tuple[Sequence[str], Sequence[Matrix]]] = [(mixer_modules, mixer.matrices)]
        is_doubled = keys.quirks.doubles_blocks
        has_mlp = kind is Kind.NONE if is_single else True
        if has_mlp and (not has_experts or is_doubled or keys.is_on("enable_moe_block")):
            parts.append((_MLP_MODULES, feed_forward.dense_mlp(keys, model)))
        parts *= 1 + is_doubled
        if has_experts:
            parts.append((_SHARED_MODULES, feed_forward.shared_experts(keys, model)))
            parts.append((_MLP_MODULES, feed_forward.around_experts(keys, model)))
        matrices = tuple(self._stored(matrix, modules, index, stem) for modules, part in parts for matrix in part)
        caches = (mixer.cache,) * (1 + is_doubled) if mixer.cache else ()
        is_ignored = has_experts and self.storages.ignored.has_module(stem, index, expert_modules(keys.config))
        contents = (matrices, caches, has_experts, is_ignored and model.precision.quantized)
        return self._alike.setdefault(contents, ModelLayer(*contents))

    def _mixer(self, kind: Kind, index: int) -> Mixer:
        if kind is Kind.NONE:
            return Mixer((), None)
        mixer = read_recurrent(self.keys) if kind is Kind.RECURRENT else read_attention(self.keys, kind, index)
        self.rotary_sizes.add(mixer.rotary_size)
        return mixer

    def _stored(self, matrix: Matrix, modules: Sequence[str], index: int, stem: str) -> Matrix:
        if not matrix.may_quantize or not self.model.checkpoint.config:
            return matrix
        names = [f"{module}.{matrix.name}" for module in modules]
        return replace(matrix, storage=self.storages.of_module(stem, index, names))

    def _draft_layers(self, count: int) -> tuple[ModelLayer, ...]:
        keys = self.keys
        pattern = list(str(keys.config.get("mtp_hybrid_override_pattern", ""))) or keys.entries("mtp_layers_block_type")
        if not (keys.size(*_DRAFT_COUNT_KEYS) or keys.quirks.has_draft_layer):
            return ()
        # DeepSeek's heirs number theirs after the model's own layers, and the others keep them under `mtp`.
        follows_model = keys.size("num_nextn_predict_layers") and not pattern
        stem, first = ("layers", count) if follows_model else ("mtp.layers", 0)
        kinds = [kind_named(name) for name in pattern[:8]] or [Kind.FULL]
        is_single = Kind.NONE in kinds
        layers = [self._layer(kind, first, kind is Kind.NONE or not is_single, is_single, stem) for kind in kinds]
        joiner = Matrix("eh_proj", keys.hidden_size, 2 * keys.hidden_size, Split.COPIED, may_quantize=False)
        return (*layers, ModelLayer((joiner,), (), has_experts=False))

    def _rotary_values(self) -> int:
        """Engines build the table for the config's whole context, and for multimodal positions four times over."""
        if not self.keys.quirks.has_positions:
            return 0
        ropes = (self.keys.section(name) for name in ("rope_parameters", "rope_scaling"))
        is_multimodal = any(rope.is_on("mrope_section") for rope in ropes)
        return self.keys.size("max_position_embeddings") * sum(self.rotary_sizes) * (4 if is_multimodal else 1)
