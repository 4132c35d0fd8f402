"""A YAML loader that leaves counts to us. YAML's own rules read `04000` as 2048, `16.000` as 16 and `1:20` as 80."""

import re
from typing import Any

import yaml

from moe_autotune.core.values import UnclearNumber

_TAG = "tag:yaml.org,2002:"
_UNCLEAR_TAG = "tag:moe-autotune:unclear-number"
_FIRST_GROUPS = re.compile(r"[1-9]\d{0,2}(,\d{3})*")
# `[64,128]` is a list of two, because nobody means 64,128.
_POWERS_OF_TWO = ("128", "256", "512")


class Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Builds a number only if it prints as it was typed. Any other stays text, for the parser of its setting."""

    def construct_sequence(self, node: yaml.Node, deep: bool = False) -> list[Any]:
        if isinstance(node, yaml.SequenceNode) and node.flow_style:
            node.value = _rejoined_items(node.value)
        return super().construct_sequence(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if node.flow_style:
            node.value = _rejoined_pairs(node.value)
        super().flatten_mapping(node)


def _number(loader: Loader, node: yaml.ScalarNode) -> int | float | str:
    text = loader.construct_scalar(node)
    if re.fullmatch("0x[0-9a-fA-F]{1,16}", text):
        return int(text, 16)
    for kind in (int, float):
        try:
            number = kind(text)
        except ValueError:
            continue
        return number if str(number) == text else text
    return text


def _rejoined_items(items: list[yaml.Node]) -> list[yaml.Node]:
    """`[2, 1,024]` has three items for YAML. The last two become one, which is refused if it is read as a count."""
    is_compact = all(map(_is_tight, items, items[1:]))
    result = items[:1]
    for item in items[1:]:
        is_own_item = is_compact and item.value in _POWERS_OF_TWO
        if _continues(result[-1], item) and not is_own_item:
            result[-1] = _joined(result[-1], item, _UNCLEAR_TAG)
        else:
            result.append(item)
    return result


def _rejoined_pairs(pairs: list[tuple[yaml.Node, yaml.Node]]) -> list[tuple[yaml.Node, yaml.Node]]:
    """`{tokens: 32,768}` has a second key for YAML, 768, with no value."""
    result = pairs[:1]
    for key, value in pairs[1:]:
        last_key, last_value = result[-1]
        if value.value == "" and _continues(last_value, key):
            result[-1] = last_key, _joined(last_value, key, _TAG + "str")
        else:
            result.append((key, value))
    return result


def _continues(left: yaml.Node, right: yaml.Node) -> bool:
    """Whether the comma between them may separate thousands."""
    if not all(isinstance(node, yaml.ScalarNode) and not node.style for node in (left, right)):
        return False
    are_groups = _FIRST_GROUPS.fullmatch(left.value) and re.fullmatch(r"\d{3}", right.value)
    return bool(are_groups) and _is_tight(left, right)


def _is_tight(left: yaml.Node, right: yaml.Node) -> bool:
    """Whether only a comma stands between them."""
    return right.start_mark.index == left.end_mark.index + 1


def _joined(left: yaml.Node, right: yaml.Node, tag: str) -> yaml.ScalarNode:
    return yaml.ScalarNode(tag, f"{left.value},{right.value}", left.start_mark, right.end_mark)


Loader.add_constructor(_TAG + "int", _number)
Loader.add_constructor(_TAG + "float", _number)
Loader.add_constructor(_TAG + "timestamp", Loader.construct_scalar)
Loader.add_constructor(_UNCLEAR_TAG, lambda loader, node: UnclearNumber(node.value))
