"""What vLLM does to a serve command before argparse sees it, as `utils/argparse_utils.py` has it."""

import json
import re
from collections.abc import Sequence
from typing import Any

from moe_autotune.engines.parser import Config, Parser, Stop, split_config
from moe_autotune.engines.value_kinds import decoded

_MAX_DEPTH = 32
_API_SERVER = re.compile(r"vllm\.entrypoints\.(openai\.api_server|launchers\.api_server(\.\w+)?)")


class VllmParser(Parser):
    has_positional = True

    def stops(self, words: Sequence[str], config: Config | None = None) -> list[Stop]:
        """Its other modules, such as the runner of batches, have parsers of their own."""
        return super().stops(words, config) if self.is_serve or _API_SERVER.fullmatch(self.module) else []

    def prepared(self, words: Sequence[str], config: Config | None) -> tuple[list[str], list[Stop]]:
        words = _model_first(words) if self.is_serve else list(words)
        words, stops = split_config(words, config)
        model = words[:1] if words and not words[0].startswith("-") else []
        entries = [word for item in config.values.items() for word in self.config_words(*item)] if config else []
        is_named_early = any(self.normalised(word).partition("=")[0] == "--served-model-name" for word in words)
        if self.is_serve and not model and ("--model" not in entries if config else is_named_early):
            stops.append(Stop("", "The model must come straight after `vllm serve`."))
        plain = [part for word in (*model, *entries, *words[len(model) :]) for part in self._without_level(word)]
        return _with_json_for_dots(plain), stops

    def config_words(self, key: str, value: object) -> list[str]:
        if value is False:
            # It looks for the negation among its parser's own flags, and those of `serve` belong to an inner parser.
            is_negated = not self.is_serve and self.facts["negates in a config"] and self.has(f"--no-{key}")
            return [f"--no-{key}"] if is_negated else []
        return [f"--{key}"] if value is True else super().config_words(key, value)

    def normalised(self, word: str) -> str:
        """With dashes for the underscores of a flag's name, but not for those of its keys or its value."""
        return re.sub(r"^--[^.=]*", lambda name: name[0].replace("_", "-"), word)

    def overridden(self, flags: Sequence[str]) -> set[int]:
        """Dotted keys make one JSON value for each spelling of their flag, and those go to the end of the line."""
        heads = [self.normalised(flag).partition(".")[0] for flag in flags]
        names = [self.rules.get(head, {}).get("name", head) for head in heads]
        dotted = [at for at, flag in enumerate(flags) if "." in flag]
        last_head = {names[at]: heads[at] for at in sorted(dotted, key=lambda at: heads.index(heads[at]))}
        kept = {at for at in dotted if heads[at] == last_head[names[at]]}
        return {at for at, name in enumerate(names) if name in last_head} - kept

    def _without_level(self, word: str) -> list[str]:
        if level := re.fullmatch(r"-O=?(.*)", word):
            return ["--optimization-level", *filter(None, [level[1]])]
        return [self.normalised(word)]


def _model_first(words: Sequence[str]) -> list[str]:
    for at, word in enumerate(words):
        if word == "--model" and words[at + 1 :]:
            return [words[at + 1], *words[:at], *words[at + 2 :]]
        if word.startswith("--model="):
            return [word.removeprefix("--model="), *words[:at], *words[at + 1 :]]
    return list(words)


def _with_json_for_dots(words: Sequence[str]) -> list[str]:
    """`--flag.key value` becomes `--flag '{"key": value}'`."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    pending = list(reversed(words))
    while pending:
        word = pending.pop()
        name, equals, text = word.partition("=")
        if not (name.startswith("-") and "." in name):
            plain.append(word)
        elif not (equals or pending):
            plain.append(name.partition(".")[0])  # which then lacks its value
        else:
            flag, *path, key = name.removesuffix("+").split(".", _MAX_DEPTH)
            inner = objects.setdefault(flag, {})
            for step in path:
                if not isinstance(inner.get(step), dict):
                    inner[step] = {}
                inner = inner[step]
            inner[key] = decoded(text if equals else pending.pop())
    return [*plain, *(word for flag, content in objects.items() for word in (flag, json.dumps(content)))]
