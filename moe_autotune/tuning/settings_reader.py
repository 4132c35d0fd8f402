"""Tuning settings, as flags or a sweep's file give them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_autotune.core.values import parse_choice, parse_count, parse_duration, parse_switch, parse_text
from moe_autotune.measure.routing_reader import read_routing
from moe_autotune.tuning.settings import EFFORTS, DenyRule, Settings

_LONGEST_TRIAL_S = 86_400.0  # the system cannot wait much longer on a socket


def read_settings(given: Mapping[str, Any], base_dir: Path) -> Settings:
    """From any of `effort`, `time_budget`, `trial_timeout`, `routing`, `seed`, `deny` and `allow_varying`."""
    values: dict[str, Any] = {}
    if "effort" in given:
        values["effort"] = parse_choice(given["effort"], "effort", EFFORTS)
    if "time_budget" in given:
        values["time_budget_s"] = parse_duration(given["time_budget"], "The time budget")
    if "trial_timeout" in given:
        values["trial_limit_s"] = min(parse_duration(given["trial_timeout"], "The trial timeout"), _LONGEST_TRIAL_S)
    if "routing" in given:
        values["routing"] = read_routing(given["routing"], base_dir)
    if "seed" in given:
        values["seed"] = parse_count(given["seed"], "seed", least=0, most=2**32 - 1)
    if "allow_varying" in given:
        values["allows_varying"] = parse_switch(given["allow_varying"], "allow_varying")
    rules = given.get("deny", ())
    rules = rules if isinstance(rules, list | tuple) else [rules]
    return Settings(**values, deny=tuple(DenyRule.parse(parse_text(rule, "deny")) for rule in rules))
