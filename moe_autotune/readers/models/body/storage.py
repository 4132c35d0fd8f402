"""How a checkpoint stores each module outside its routed experts, by its quantization config's lists."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.readers.models import quantization
from moe_autotune.readers.models.allowance import Allowance
from moe_autotune.readers.models.body.keys import UnknownShapeError
from moe_autotune.readers.models.quantization import Quantization
from moe_autotune.server.body import Storage
from moe_autotune.server.model import Model

_LAYER_NUMBER = re.compile(r"(?<=layers\.)\d+(?=[.*]|$)|(?<=layers\\\.)\d+(?=\\\.)")
_EXPERT_NUMBER = re.compile(r"experts\.\d+")

Rule = tuple[list[str], Storage | None]  # patterns, and how what they match is stored


class _ModuleList:
    """Asks only the patterns that can concern a layer, since a list may name each of 20,000 modules."""

    def __init__(self, patterns: Iterable[str], allowance: Allowance) -> None:
        self._allowance = allowance
        self._numbered: dict[str, list[str]] = defaultdict(list)
        for pattern in patterns:
            number = _LAYER_NUMBER.search(pattern)
            self._numbered[number[0] if number else ""].append(pattern)
        self._general = self._numbered[""]
        self._needs_numbers = any(re.search(r"layers.*\d", pattern) for pattern in self._general)
        self._own_patterns = functools.cache(self._find_own_patterns)
        self._answer = functools.cache(self._find_answer)

    def has_module(self, stem: str, layer: int, names: Sequence[str]) -> bool:
        number = layer if self._needs_numbers else 0  # so that layers share answers where they can
        return self._answer(self._own_patterns(layer, number), f"{stem}.{number}", *names)

    def has_head(self) -> bool:
        return self._matches(self._general, ["lm_head", "language_model.lm_head"])

    def _find_own_patterns(self, layer: int, number: int) -> frozenset[str]:
        """Those that name the layer, with that number in the place of its own."""
        digits = str(layer)
        own = list(self._numbered[digits])
        for length in range(1, len(digits)):
            start = digits[:length]
            own += [pattern for pattern in self._numbered[start] if f"layers.{start}*" in pattern]
        return frozenset(_LAYER_NUMBER.sub(str(number), pattern, count=1) for pattern in own)

    def _find_answer(self, own: frozenset[str], layer_name: str, *names: str) -> bool:
        return self._matches([*self._general, *sorted(own)], quantization.full_names(layer_name, names))

    def _matches(self, patterns: Sequence[str], names: Sequence[str]) -> bool:
        if self._allowance.is_spent():
            raise UnknownShapeError("its quantization config's lists take too long to match")
        try:
            return quantization.matches(patterns, names)
        except InputError:
            raise UnknownShapeError("its quantization config has a pattern that cannot be matched") from None


class Storages:
    """`stem` is what a checkpoint calls its list of layers, and `names` what families call a module within one."""

    def __init__(self, model: Model) -> None:
        allowance = Allowance()  # for all of the model's modules
        ignored = quantization.ignored_modules(model.checkpoint.config)
        try:
            rules, self._default = _rules(model.checkpoint.config, ignored)
        except InputError:  # a precision that only --precision could stand in for
            rules, self._default = [(ignored, None)], _storage_of_experts(model)
        self._rules = [(_ModuleList(patterns, allowance), storage) for patterns, storage in rules]
        self.ignored = _ModuleList(ignored, allowance)

    def of_module(self, stem: str, layer: int, names: Sequence[str]) -> Storage | None:
        listed = (storage for modules, storage in self._rules if modules.has_module(stem, layer, names))
        return next(listed, self._default)

    def of_head(self) -> Storage | None:
        """Only a list that names the output head quantizes it."""
        return next((storage for modules, storage in self._rules if modules.has_head()), None)


def _storage_of_experts(model: Model) -> Storage | None:
    if not model.precision.quantized:
        return None
    return Storage(model.expert_bytes_per_weight, model.precision.facts.block_scaled)


def _storage(found: Quantization) -> Storage:
    return Storage(found.checkpoint.bytes_per_weight(found.precision), found.precision.facts.block_scaled)


def _rules(declared: Mapping[str, Any], ignored_modules: list[str]) -> tuple[list[Rule], Storage | None]:
    """The lists in the order that they count, and how a linear layer that is on none of them is stored."""
    method = str(declared.get("quant_method", "")).lower()
    ignored: Rule = (ignored_modules, None)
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


def _listed_rules(listed: Mapping[str, Any]) -> list[Rule]:
    by_algorithm = defaultdict(list)
    for name, entry in listed.items():
        if isinstance(entry, dict) and not _EXPERT_NUMBER.search(name):
            by_algorithm[str(entry.get("quant_algo"))].append(name)
    return [(names, _modelopt_storage(algorithm)) for algorithm, names in by_algorithm.items()]


def _modelopt_storage(algorithm: object) -> Storage:
    if str(algorithm).upper() == "MXFP8":
        return Storage(1 + 1 / 32)
    return _storage(quantization.modelopt(algorithm, "quant_algo"))
