"""A serve command's flags, read as its release reads them. Our own are read more leniently, in `settings`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.core.setting import Setting
from moe_autotune.core.values import printable
from moe_autotune.engines.engine import Engine
from moe_autotune.engines.parser import Config, Parser
from moe_autotune.engines.value_kinds import plain_count
from moe_autotune.planning.launch import Argument
from moe_autotune.readers.files.sources import Source
from moe_autotune.readers.launch.command_line import GivenCommand, is_flag, read_flags
from moe_autotune.readers.settings import find_any_setting, setting_key
from moe_autotune.readers.spelling import replacement
from moe_autotune.server.release import Release


@dataclass
class EngineReading:
    """Brings what `read_words` made of a serve command into line with what that release makes of it."""

    engine: Engine
    release: Release
    parser: Parser
    command: GivenCommand
    config: Config | None = None  # what the command's own --config names
    passed: set[str] = field(default_factory=set)  # names that are no settings of ours, and no typos either
    surprises: list[str] = field(default_factory=list)  # where it does not do what the user seems to mean

    def correct(self, settings: dict[str, Any]) -> None:
        """Each flag of the command that is abbreviated also gets the key of its setting."""
        typed = self.command.launch.arguments
        wiped = self.parser.overridden([_flag(each) for each in typed])
        meant = [Argument(()) if at in wiped else self._in_full(each) for at, each in enumerate(typed)]
        pairs = list(zip(typed, meant, strict=True))
        changed = [(old, new) for old, new in pairs if old != new]
        # Of a repeated flag the last wins, so each setting that a changed flag touches is read again from the start.
        stale_keys = {each.key for pair in changed for each in pair} - {""}
        stale_flags = {_flag(old).partition(".")[0] for old, _ in changed}
        overruling = self.command.flags_beside - set(map(_flag, typed))
        for name in set(filter(is_flag, settings)) - overruling:
            if name in stale_flags or setting_key(name) in stale_keys:
                del settings[name]
        again = [new for old, new in pairs if old != new or (_flag(new) and new.key in stale_keys)]
        settings |= read_flags([word for each in again for word in each.words])
        keyed = tuple(old._replace(key=new.key) if new.words else old for old, new in pairs)
        self.command = self.command._replace(launch=replace(self.command.launch, arguments=keyed))

    def of_config(self, source: Source) -> dict[str, Any]:
        """The settings in the engine's --config file."""
        self.config = Config(source.name, source.settings)
        settings = {}
        for key, value in self.config.values.items():
            if value is False and not self.parser.config_words(key, value):
                if self.parser.has(f"--no-{key.replace('_', '-')}") and find_any_setting(key):
                    self._surprise(f"ignores `{key}: false` in {source.name}. Give --no-{key} as a flag")
                continue
            if words := self._in_full(Argument((f"--{key}", str(value)))).words:
                name = words[0].removeprefix("--")
                settings[name] = value if words[-1] == str(value) else words[-1]
                if words[0] in self.passed:
                    self.passed.add(name)
        return settings

    def _in_full(self, argument: Argument) -> Argument:
        """With no abbreviation, and counts in digits. It has no words if it is not to be read."""
        if not (spelling := _flag(argument)):
            return argument
        flag, dot, path = spelling.partition(".")
        _, equals, attached = argument.words[0].partition("=")
        typed_values = (attached,) if equals else argument.words[1:]
        meant = self.parser.meant(flag)
        if meant and meant.flag == "--config" and argument.words[0] != "--config":
            self._surprise(f"ignores {flag}{equals and '=FILE'}. Write --config FILE")
            return Argument(())
        full, values = flag, typed_values
        if meant and meant.flag != self.parser.normalised(flag):
            full, values = meant.flag, (*meant.values, *values)
            self._check_abbreviation(flag, full)
        setting = find_any_setting(full)
        rule = self.parser.rules[meant.flag] if meant and setting and not dot else {}
        if values in (("",), ("None",)) and values[0] in rule.get("words", ()):  # the engine's default
            return Argument(())
        values = tuple(plain_count(rule, each) for each in values)
        if not setting and (meant or self.parser.starting(flag) or not self.release.is_known):
            self.passed.add(full)
        if setting and not (self.release.is_known or dot or _is_known_choice(setting, values)):
            self.surprises.append(f"The plan leaves out {printable(flag)}, whose value is new to us.")
            return Argument(())
        if (full, values) == (flag, typed_values):
            return argument
        return Argument((full + dot + path, *values), setting_key(full))

    def _check_abbreviation(self, flag: str, full: str) -> None:
        """A flag may be the start of an unrelated one: to vLLM, --pp is --pp-microbatch-min-tokens."""
        seeming, real = setting_key(flag), setting_key(full)
        if seeming and seeming != real and (seeming, real) != ("ep", "ep_size"):
            instead = " ".join(replacement(self.engine, self.parser, flag))
            self._surprise(f"takes {flag} for {full}" + (f". Write {instead}" if instead else ""))

    def _surprise(self, text: str) -> None:
        self.surprises.append(printable(f"{self.engine.title} {text}."))


def _flag(argument: Argument) -> str:
    """As typed, with any dotted keys. Empty for a model."""
    return argument.words[0].partition("=")[0] if argument.words and is_flag(argument.words[0]) else ""


def _is_known_choice(setting: Setting, values: Sequence[str]) -> bool:
    try:
        if setting.metavar == "NAME" and values:
            setting.parse(values[0], setting.flag)
    except InputError:
        return False
    return True
