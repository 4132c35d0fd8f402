"""How a checkpoint stores each module outside its routed experts, by its quantization config's lists."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.readers.models import quantization
from moe_autotune.readers.models.body.keys import UnknownShapeError
from moe_autotune.readers.models.quantization import Quantization, matches
from moe_autotune.server.body import Storage
from moe_autotune.server.model import Model

_MOST_SECONDS = 0.5  # of processor time, for all of a model's modules; real lists take a tenth of that
_LAYER_NUMBER = re.compile(r"(?<=layers\.)\d+(?=[.*]|$)|(?<=layers\\\.)\d+(?=\\\.)")
_EXPERT_NUMBER = re.compile(r"experts\.\d+")

Rules = tuple[tuple[tuple[str, ...], Storage | None], ...]  # patterns, and how what they match is stored


class Storages:
    """Asks only the patterns that can concern a layer, since a list may name each of 20,000 modules."""

    def __init__(self, declared: Mapping[str, Any], model: Model) -> None:
        self._deadline = time.process_time() + _MOST_SECONDS
        self._answers: dict[object, Storage | None] = {}
        self._rules: dict[int, tuple[Rules, int]] = {}
        try:
            rules, self._default = _rules(declared)
        except InputError:  # a precision that only --precision could stand in for
            rules, self._default = [(quantization.ignored_modules(declared), None)], storage_of_model(model)
        self._by_layer = [(_by_layer_number(patterns), storage) for patterns, storage in rules]
        general = [pattern for numbered, _ in self._by_layer for pattern in numbered[""]]
        self._needs_numbers = any(re.search(r"layers.*\d", pattern) for pattern in general)
        self._ignored = _by_layer_number(quantization.ignored_modules(declared))

    def of_module(self, layer: int, names: Sequence[str], *, stem: str = "layers") -> Storage | None:
        """`names` are what families call the module within a layer."""
        rules, number = self._layer_rules(layer)
        key = (rules, number, stem, *names)
        if key not in self._answers:
            self._answers[key] = self._first_match(rules, _full_names(stem, number, names), self._default)
        return self._answers[key]

    def of_head(self) -> Storage | None:
        """Only a list that names the output head quantizes it."""
        rules = tuple((tuple(numbered[""]), storage) for numbered, storage in self._by_layer)
        return self._first_match(rules, ["lm_head", "language_model.lm_head"], None)

    def ignores(self, layer: int, names: Sequence[str], *, stem: str = "layers") -> bool:
        """Whether the ignore list has the module."""
        patterns, number = self._layer_patterns(self._ignored, layer)
        key = (patterns, number, stem, *names)
        if key not in self._answers:
            self._answers[key] = self._first_match(((patterns, None),), _full_names(stem, number, names), Storage(1))
        return self._answers[key] is None

    def _layer_rules(self, layer: int) -> tuple[Rules, int]:
        if layer not in self._rules:
            rules = tuple((self._layer_patterns(numbered, layer)[0], storage) for numbered, storage in self._by_layer)
            self._rules[layer] = rules, layer if self._needs_numbers else 0
        return self._rules[layer]

    def _layer_patterns(self, numbered: Mapping[str, list[str]], layer: int) -> tuple[tuple[str, ...], int]:
        """The patterns for a layer, and its number in them. That is 0 where it can be, so that layers share answers."""
        digits = str(layer)
        own = list(numbered.get(digits, ()))
        for start in (digits[:length] for length in range(1, len(digits))):
            own += [pattern for pattern in numbered.get(start, ()) if f"layers.{start}*" in pattern]
        number = layer if self._needs_numbers else 0
        renumbered = sorted({_LAYER_NUMBER.sub(str(number), pattern, count=1) for pattern in own})
        return (*numbered[""], *renumbered), number

    def _first_match(self, rules: Rules, names: Sequence[str], default: Storage | None) -> Storage | None:
        try:
            for patterns, storage in rules:
                if time.process_time() > self._deadline:
                    raise UnknownShapeError("its quantization config's lists take too long to match")
                if matches(patterns, names):
                    return storage
        except InputError:
            raise UnknownShapeError("its quantization config has a pattern that cannot be matched") from None
        return default


def storage_of_model(model: Model) -> Storage | None:
    """How the routed experts are stored."""
    if not model.precision.quantized:
        return None
    return Storage(model.expert_bytes_per_weight, model.precision.facts.block_scaled)


def _storage(found: Quantization) -> Storage:
    return Storage(found.checkpoint.bytes_per_weight(found.precision), found.precision.facts.block_scaled)


def _full_names(stem: str, number: int, names: Sequence[str]) -> list[str]:
    return [f"{prefix}{stem}.{number}.{name}" for prefix in quantization.PREFIXES for name in names]


def _by_layer_number(patterns: Iterable[str]) -> dict[str, list[str]]:
    """Under "" are the patterns that name no single layer."""
    numbered: dict[str, list[str]] = defaultdict(list, {"": []})
    for pattern in patterns:
        number = _LAYER_NUMBER.search(pattern)
        numbered[number[0] if number else ""].append(pattern)
    return numbered


def _rules(declared: Mapping[str, Any]) -> tuple[list[tuple[list[str], Storage | None]], Storage | None]:
    """The lists in the order that they count, and how a linear layer that is on none of them is stored."""
    method = str(declared.get("quant_method", "")).lower()
    ignored: tuple[list[str], Storage | None] = (quantization.ignored_modules(declared), None)
    if not declared or method == "mxfp4":  # which quantizes only the routed experts
        return [], None
    if method == "fp8" and "quant_algo" in declared:  # ModelOpt's lists then concern only the experts
        return [], _storage(quantization.by_method(declared))
    if isinstance(listed := declared.get("quantized_layers"), dict) and listed:
        return [ignored, *_listed_rules(listed)], None
    if "quant_algo" in declared:
        return [ignored], _modelopt_storage(declared["quant_algo"])
    if groups := quantization.config_groups(declared):
        rules = [(quantization.targets(group), _storage(quantization.compressed_tensors(group))) for group in groups]
        default = next((storage for targets, storage in rules if "Linear" in targets), None)
        return [ignored, *rules], default
    return [ignored], _storage(quantization.by_method(declared))


def _listed_rules(listed: Mapping[str, Any]) -> list[tuple[list[str], Storage | None]]:
    by_algorithm = defaultdict(list)
    for name, entry in listed.items():
        if isinstance(entry, dict) and not _EXPERT_NUMBER.search(name):
            by_algorithm[str(entry.get("quant_algo"))].append(name)
    return [(names, _modelopt_storage(algorithm)) for algorithm, names in by_algorithm.items()]


def _modelopt_storage(algorithm: object) -> Storage:
    if str(algorithm).upper() == "MXFP8":
        return Storage(1 + 1 / 32)
    return _storage(quantization.modelopt(algorithm, "quant_algo"))
