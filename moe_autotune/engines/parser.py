"""One release's parser of serve commands: a real `argparse` parser, built from the flags that its code gave."""

import argparse
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

from moe_autotune.core.values import printable
from moe_autotune.engines.releases import Facts, flag_rules
from moe_autotune.engines.value_kinds import json_object, takes, wanted

_PLAIN_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=\S*)?")
_UNSETTLED = re.compile(r"\$|\{\{|^<.*>$")  # a variable or a placeholder, whose value we cannot know


class Stop(NamedTuple):
    """What a parser stops on. It quotes no value, since one may be a secret."""

    flag: str
    problem: str = ""  # as sentences; empty if the release lacks the flag, or the key
    key: tuple[str, ...] = ()  # in the flag's JSON, after the keys that lead to it


class Config(NamedTuple):
    """The file that an engine's --config names."""

    name: str
    values: Mapping[str, Any]


class Given(NamedTuple):
    flag: str  # in full
    values: tuple[str, ...]


class _Argparse(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)


class _Record(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        words = [values] if isinstance(values, str) else values or []
        namespace.given.append(Given(self.option_strings[0], tuple(words)))


class Parser:
    """What the engines' parsers share. Each engine's own says what it does to a line before argparse sees it."""

    has_positional = False  # whether argparse itself takes a word with no flag before it, as the model

    def __init__(self, facts: Facts, program: Sequence[str] = ()) -> None:
        self.facts = facts
        self.rules = flag_rules(facts)
        self.is_serve = not program or program[-1] == "serve"  # and not a module that Python runs
        self.module = "" if self.is_serve else program[-1]

    def prepared(self, words: Sequence[str], config: Config | None) -> tuple[list[str], list[Stop]]:
        """The words that reach argparse, and what stops the engine before that."""
        raise NotImplementedError

    def config_words(self, key: str, value: object) -> list[str]:
        """What an entry of a --config file stands for. The engines differ on true and false."""
        if isinstance(value, list):
            return [f"--{key}", *map(str, value)] if value else []
        return [f"--{key}", json.dumps(value, default=str) if isinstance(value, bool | dict) else str(value)]

    def normalised(self, word: str) -> str:
        return word

    def overridden(self, flags: Sequence[str]) -> set[int]:
        """The positions of those of a line's flags that others wipe out, though they are not repeated after it."""
        return set()

    def has(self, flag: str) -> bool:
        """Whether it takes that very spelling."""
        return flag in self.rules and not self.rules[flag].get("removed")

    def keys(self, path: str) -> Sequence[str]:
        """Those that a flag's JSON may have, or with a path such as `--flag.key`, a part of it. Empty if unknown."""
        return self.facts.get(f"{path}.", ())

    def starting(self, flag: str) -> list[str]:
        """The flags of which it is the start."""
        start = self.normalised(flag)
        return [each for each in self.rules if each.startswith(start) and self.has(each)]

    def meant(self, word: str) -> Given | None:
        """The flag that a word stands for, however short, and any value that is attached to it."""
        try:
            given, _ = self._parse([self.normalised(word), "\0"])
        except argparse.ArgumentError:
            return None
        return Given(given[0].flag, tuple(each for each in given[0].values if each != "\0")) if given else None

    def stops(self, words: Sequence[str], config: Config | None = None) -> list[Stop]:
        """All that it would stop on, though the engine itself names only the first."""
        words, stops = self.prepared(words, config)
        takes_model = self.has_positional
        for group in _groups(words):
            flag = printable(group[0].partition("=")[0][:60]) if group[0].startswith("-") else ""
            try:
                given, left_over = self._parse(group)
            except argparse.ArgumentError as error:
                stops.append(self._misuse(flag, str(error)))
                continue
            stops += [stop for each in given for stop in self._value_stops(each)]
            strays = [word for word in left_over if word != "--" and not _UNSETTLED.search(word)]
            if group[0] in strays and flag and _is_one_flag(group[0]):
                stops.append(Stop(flag))
            elif len(strays) > takes_model:
                stops.append(self._stray(given, strays[takes_model]))
            elif strays or (left_over and not flag):
                takes_model = False
        return list(dict.fromkeys(stops))

    def variable_stops(self, variables: Mapping[str, str]) -> Iterator[Stop]:
        for name, value in variables.items():
            rule = self.facts.get(f"${name}", {})
            if not (takes(rule, value) or _UNSETTLED.search(value)):
                yield Stop(name, f"{name} must be {wanted(rule)}.")

    @cached_property
    def _argparse(self) -> _Argparse:
        parser = _Argparse(add_help=False)
        group = parser.add_argument_group()  # which skips a check of the help, at most of the cost of adding a flag
        for flag, rule in self.rules.items():
            group.add_argument(flag, action=_Record, nargs=rule.get("nargs"), default=argparse.SUPPRESS)
        return parser

    def _parse(self, words: Sequence[str]) -> tuple[list[Given], list[str]]:
        found, left_over = self._argparse.parse_known_args(words, argparse.Namespace(given=[]))
        return found.given, left_over

    def _misuse(self, flag: str, complaint: str) -> Stop:
        if "ambiguous option" in complaint:
            return Stop(flag)
        if "ignored explicit argument" in complaint:
            return self._needless_value(flag)
        return Stop(flag, f"{flag} needs a value.")

    def _stray(self, given: Sequence[Given], word: str) -> Stop:
        if word.startswith("-"):
            return Stop("", "Several flags are in one pair of quotes. Remove the quotes.")
        if not given:
            return Stop("", "A word that is not the model has no flag before it. Remove or quote it.")
        flag = given[-1].flag
        if self.rules[flag].get("nargs") == 0:
            return self._needless_value(flag)
        return Stop(flag, f"{flag} has a word too many after it. Remove or quote it.")

    def _needless_value(self, flag: str) -> Stop:
        negation = f"--no-{flag.removeprefix('--')}"
        return Stop(flag, f"{flag} takes no value. Write it alone, or {negation if self.has(negation) else 'omit it'}.")

    def _value_stops(self, given: Given) -> Iterator[Stop]:
        rule = self.rules[given.flag]
        if rule.get("removed"):
            yield Stop(given.flag)
        for value in (each for each in given.values if not _UNSETTLED.search(each)):
            if not takes(rule, value):
                yield Stop(given.flag, f"{given.flag} takes only {wanted(rule)}.")
            elif rule.get("kind") == "object" and value not in rule.get("words", ()):
                yield from self._key_stops(rule["name"], (), json_object(value))

    def _key_stops(self, flag: str, path: tuple[str, ...], content: object) -> Iterator[Stop]:
        keys = self.keys(".".join((flag, *path)))
        if not (keys and isinstance(content, dict)):
            return
        for key, inner in content.items():
            if key in keys:
                yield from self._key_stops(flag, (*path, key), inner)
            else:
                yield Stop(flag, key=(*path, key))


def _is_one_flag(word: str) -> bool:
    return " " not in word.partition("=")[0]


def _groups(words: Sequence[str]) -> list[list[str]]:
    """Each flag with the words up to the next, so that one mistake hides no other."""
    groups: list[list[str]] = []
    for word in words:
        if not groups or _PLAIN_FLAG.fullmatch(word) or (word.startswith("--") and _is_one_flag(word)):
            groups.append([])
        groups[-1].append(word)
    return groups


def split_config(words: Sequence[str], config: Config | None) -> tuple[list[str], list[Stop]]:
    """The words without `--config FILE`. Both engines look for that very word, and so miss `--config=FILE`."""
    if "--config" not in words:
        return list(words), []
    at = words.index("--config")
    rest = [*words[:at], *words[at + 2 :]]
    if "--config" in rest:
        return rest, [Stop("--config", "--config is given twice. Merge the files.")]
    if config and not config.name.endswith((".yaml", ".yml")):
        return rest, [Stop("--config", "--config takes only a file whose name ends in .yaml or .yml.")]
    return rest, []
