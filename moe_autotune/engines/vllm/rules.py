"""Reads `releases/rules.json`, where each release's own code has said what it does by default and what it refuses.

A condition is clauses such as `arch=100,103 lora!=yes`, which must all hold of a case's features.
"""

import functools
from collections.abc import Mapping

from moe_autotune.core.device import Device
from moe_autotune.engines.releases import Facts
from moe_autotune.engines.vllm.releases import RELEASES
from moe_autotune.server.release import Release

ARCHS = (75, 80, 86, 89, 90, 100, 103, 120, 121)  # those that were asked about

Features = Mapping[str, str]  # no clause holds of a feature that is left out


@functools.cache
def rules_of(release: Release) -> Facts:
    return RELEASES.facts("rules", release)


def holds(condition: str, features: Features) -> bool:
    return all(
        name in features and (features[name] in values) != is_negated
        for name, is_negated, values in _clauses(condition)
    )


def decide(decisions: Mapping[str, str], features: Features) -> str:
    """The answer under the first condition that holds."""
    return next((answer for condition, answer in decisions.items() if holds(condition, features)), "")


def refused_aspect(refusals: Mapping[str, list[str]], features: Features) -> str | None:
    """The first aspect of the case under which one of the conditions holds."""
    return next((aspect for aspect, each in refusals.items() if any(holds(one, features) for one in each)), None)


def nearest_arch(device: Device) -> str:
    return str(max((arch for arch in ARCHS if arch <= device.arch), default=ARCHS[0]))


def yes_or_no(value: object) -> str:
    return "yes" if value else "no"


@functools.cache
def _clauses(condition: str) -> list[tuple[str, bool, list[str]]]:
    parts = (clause.partition("=") for clause in condition.split())
    return [(name.rstrip("!"), name.endswith("!"), values.split(",")) for name, _, values in parts]
