"""Adding to a YAML or JSON text in its own style, with all else left as it is."""

import json
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import yaml

Place = Sequence[str | int]  # a document's index, and the keys that lead on from there


class YamlText:
    def __init__(self, text: str) -> None:
        self.text = text
        documents = yaml.compose_all(text, yaml.SafeLoader)  # the C loader's marks do not count characters
        self._documents = [each for each in documents if not each.tag.endswith(":null")]
        self._uses = Counter(id(node) for document in self._documents for node in _below(document))

    def node(self, place: Place) -> yaml.Node | None:
        """None if it is not there, or if an alias shares it."""
        node: Any = self._documents[int(place[0])]
        for key in place[1:]:
            node = dict(_children(node)).get(key) if node else None
        return node if node and self._uses[id(node)] == 1 else None

    def span(self, place: Place) -> tuple[int, int] | None:
        node = self.node(place)
        return (node.start_mark.index, self._end(node)) if node else None

    def with_item(self, place: Place, item: Any, replaces: Callable[[str], bool]) -> Iterator[str]:
        """In the list at that place, which may be missing. `replaces` is asked of each scalar of an earlier item."""
        node = self.node(place)
        if not isinstance(node, yaml.SequenceNode):
            yield from self.with_entry(place, [item]) if node is None else ()
            return
        for earlier in node.value:
            if any(isinstance(each.value, str) and replaces(each.value) for each in _below(earlier)):
                yield from self._replaced(earlier, item, is_flow=bool(node.flow_style))
                return
        yield self._first_in(node, json.dumps(item)) if node.flow_style else self._last_in(node, [item])

    def with_entry(self, place: Place, value: Any) -> Iterator[str]:
        """Under the place's last key."""
        parent, key = self.node(place[:-1]), place[-1]
        if not isinstance(parent, yaml.MappingNode):
            return
        if earlier := dict(_children(parent)).get(key):
            yield from self._replaced(earlier, value, is_flow=True) if isinstance(earlier, yaml.ScalarNode) else ()
        elif parent.flow_style:
            yield self._first_in(parent, f"{json.dumps(key)}: {json.dumps(value)}")
        else:
            yield self._last_in(parent, {key: value})

    def _replaced(self, node: yaml.Node, value: Any, *, is_flow: bool) -> Iterator[str]:
        is_block = isinstance(value, dict) and not is_flow
        new = _block(value, node.start_mark.column).strip() if is_block else json.dumps(value)
        if self._uses[id(node)] == 1:
            yield self.text[: node.start_mark.index] + new + self.text[self._end(node) :]

    def _first_in(self, node: yaml.Node, addition: str) -> str:
        position = node.start_mark.index + 1
        rest, _, later = self.text[position:].partition("\n")
        gap = "" if rest.strip() else "\n" + later[: len(later) - len(later.lstrip(" "))]
        comma = (", " if rest.strip() else ",") if node.value else ""
        return self.text[:position] + gap + addition + comma + self.text[position:]

    def _last_in(self, node: yaml.Node, addition: Any) -> str:
        """Before whatever follows the block, but for the comments and blank lines that lead to that."""
        first = node.value[0][0] if isinstance(node, yaml.MappingNode) else None
        start = first.start_mark if first else node.value[0].start_mark
        column = start.column if first else self.text.rfind("-", 0, start.index) - self._line_start(start.index)
        lines = _block(addition, column)
        if (position := self.text.find("\n", self._end(node)) + 1) == 0:  # a last line without its break would change
            position = self._line_start(node.value[-1][0].start_mark.index if first else start.index)
        return self.text[:position] + lines + self.text[position:]

    def _end(self, node: Any) -> int:
        """After its last character. A block's own mark lies at whatever comes next."""
        if isinstance(node, yaml.ScalarNode) or node.flow_style:
            return len(self.text[: node.end_mark.index].rstrip())
        parts = [each for item in node.value for each in (item if isinstance(item, tuple) else [item])]
        return max(map(self._end, parts))  # an alias has the marks of its anchor

    def _line_start(self, position: int) -> int:
        return self.text.rfind("\n", 0, position) + 1


def _block(value: Any, column: int) -> str:
    return textwrap.indent(yaml.safe_dump(value, sort_keys=False, width=4096), " " * column)


def _children(node: Any) -> list[tuple[Any, yaml.Node]]:
    if isinstance(node, yaml.MappingNode):
        return [(key.value, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)]
    return list(enumerate(node.value)) if isinstance(node, yaml.SequenceNode) else []


def _below(node: yaml.Node) -> Iterator[yaml.Node]:
    yield node
    for _, child in _children(node):
        yield from _below(child)
