"""What SGLang does to a serve command before argparse sees it, as `cli/serve.py` and its merger of configs have it."""

from collections.abc import Sequence

from moe_autotune.engines.parser import Config, Parser, Stop, split_config


class SglangParser(Parser):
    def prepared(self, words: Sequence[str], config: Config | None) -> tuple[list[str], list[Stop]]:
        words, stops = split_config(self._without_launcher_flags(words), config)
        if words and not words[0].startswith("-"):
            if not (self.is_serve and self.facts["takes a bare model"]):
                stops.append(Stop("--model-path", "The model needs --model-path before it."))
            words = ["--model-path", *words]
        entries = []
        for key, value in config.values.items() if config else ():
            if key.replace("-", "_") in self.facts["keys that a config may not have"] and self.has(f"--{key}"):
                stops.append(Stop(f"--{key}", f"{key} cannot be in a --config file. Give it as a flag."))
            else:
                entries += self.config_words(key, value)
        return [*entries, *words], stops

    def config_words(self, key: str, value: object) -> list[str]:
        flag = f"--{key}"
        if isinstance(value, bool) and self.rules.get(flag.replace("_", "-"), {}).get("nargs") == 0:
            return [flag] if value else []
        return super().config_words(key, value)

    def _without_launcher_flags(self, words: Sequence[str]) -> list[str]:
        """`sglang serve` has a few of its own, and so has the router that starts servers."""
        own = self.facts["flags of the command"] if self.is_serve else {}
        kept: list[str] = []
        values_left = 0
        for word in words:
            flag, equals, _ = word.partition("=")
            if flag in own:
                values_left = 0 if equals else own[flag].get("nargs", 1)
            elif "router" in self.module and flag.startswith("--router-"):
                values_left = len(words)
            elif values_left and not word.startswith("--"):
                values_left -= 1
            else:
                kept.append(word)
                values_left = 0
        return kept
