"""The settings that a user gave, gathered from flags, server lines and files into one mapping."""

import difflib
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from moe_autotune.core.environment import ALLOCATOR_VARIABLES
from moe_autotune.core.errors import InputError, suggestion
from moe_autotune.core.values import builtin, key_name, parse_mapping, parse_switch, parse_text, printable, shown
from moe_autotune.core.variables import CACHE_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.engine import Engine
from moe_autotune.planning.launch import Launch
from moe_autotune.readers.allocator import parse_allocator
from moe_autotune.readers.files.sources import Source, open_config, open_in_place_of_model
from moe_autotune.readers.launch.command_line import (
    JOB_FILE,
    SERVE_COMMAND,
    GivenCommand,
    plain_typography,
    read_words,
    split_line,
)
from moe_autotune.readers.launch.privacy import VERIFIED_VARIABLES, is_kept_variable
from moe_autotune.readers.log.settings import log_settings
from moe_autotune.readers.serve_flags import EngineReading
from moe_autotune.readers.settings import GROUPS, find_any_setting, find_setting, refuse_typo, setting_key
from moe_autotune.server.pieces import parse_bound
from moe_autotune.server.release import Release

MAX_NESTING = 6  # files and lines that name one another
MAX_KEYS = 1000
_RELEASE_KEYS = ("engine_version", "logged_version", "container_image")
_FOR_A_SHELL = re.compile(r"[$~`;&|\n]")


@dataclass(frozen=True)
class Origin:
    """Where settings were written."""

    base_dir: Path  # what their paths are relative to
    where: str = ""  # as in " in job.yaml"
    depth: int = 0
    outer: tuple["UserValues", ...] = ()  # what is read so far of the settings round these, the strongest first

    def inner(self, source: Source | None = None) -> "Origin":
        if self.depth >= MAX_NESTING:
            raise InputError(
                f"Configs name one another in a circle, or over {MAX_NESTING} deep{self.where}. Merge them."
            )
        if source is None:
            return replace(self, depth=self.depth + 1)
        base_dir = source.path.parent if source.path else self.base_dir
        return replace(self, base_dir=base_dir, where=f" in {source.name}", depth=self.depth + 1)


@dataclass(frozen=True)
class Value:
    """One setting's parsed value."""

    value: Any
    name: str  # for messages: the spelling, and the file that it is in
    spelling: str
    base_dir: Path
    as_given: Any = field(default=None, repr=False)


@dataclass
class UserValues:
    """Settings by their keys, and the names of those that mean nothing to us."""

    values: dict[str, Value] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)  # those that may steer an engine
    all_variables: dict[str, str] = field(default_factory=dict)  # under their names as typed
    launch: Launch | None = None
    beside_launch: dict[str, Value] = field(default_factory=dict)  # the settings that overrule the serve command
    reading: EngineReading | None = None  # of that command
    substituted: set[str] = field(default_factory=set)  # the variables that a script or manifest filled in
    log: tuple[Source, dict[str, Value]] | None = None  # a server's log, and the settings that it gave

    @property
    def essence(self) -> object:
        """What two serve commands share if they start the same deployment, as a leader and its workers do."""
        return self.among(self.values), self.variables

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key].value if key in self.values else default

    def among(self, keys: Iterable[str]) -> dict[str, Any]:
        """The values of those settings that are given."""
        return {key: self.get(key) for key in keys if key in self.values}

    def add(self, key: str, new: Value) -> None:
        """Take a value from the same place as the others, where it may come under a second spelling."""
        if key == "ep":
            key = "enable_expert_parallel" if isinstance(new.value, bool) else "ep_size"
        earlier = self.values.get(key)
        if earlier and isinstance(earlier.value, Mapping) and isinstance(new.value, Mapping):
            new = replace(new, value={**earlier.value, **new.value})
        elif earlier and earlier.value != new.value:
            raise InputError(f"{earlier.spelling} and {new.name} are one setting, with two values. Keep one.")
        self.values[key] = new

    def overrule(self, other: "UserValues") -> None:
        self.values |= other.values
        self.ignored += other.ignored
        self.variables |= other.variables
        self.all_variables |= other.all_variables
        self.substituted |= other.substituted
        self.log = other.log or self.log
        if other.launch:
            self.launch = other.launch
            self.beside_launch = other.beside_launch
            self.reading = other.reading


def gather(settings: Mapping[str, Any], origin: Origin, passed: Container[str] = ()) -> UserValues:
    """A mapping's own keys overrule its `env` and `server_args`, which overrule the files that it names."""
    if len(settings) > MAX_KEYS:
        raise InputError(f"There are over {MAX_KEYS:,} settings{origin.where}, the limit. Is it the right file?")
    settings = dict(settings)
    reading = _take_command(settings, origin)
    engine_config = _as_config(settings.pop("--config"), origin) if reading and "--config" in settings else None
    sources = _take_sources(settings, origin)
    own = _parse(settings, origin, reading.passed if reading else passed)
    user = UserValues()
    origin = replace(origin, outer=(*origin.outer, own, user))
    if reading and engine_config:
        user.overrule(gather(reading.of_config(engine_config), origin.inner(engine_config), reading.passed))
    for source in sources:
        user.overrule(_from_source(source, own, origin))
    if line := own.values.pop("server_args", None):
        user.overrule(_from_line(line, origin))
    if variables := own.values.pop("env", None):
        user.overrule(_from_variables(variables))
    if reading:
        user.reading = reading
        user.launch, flags_beside = reading.command
        user.beside_launch = {key: each for key, each in own.values.items() if each.spelling in flags_beside}
    elif user.launch:
        user.beside_launch = {**user.beside_launch, **own.values}
    for group, keys in GROUPS.items():
        if found := own.values.pop(group, None):
            parts = _from_group(found, keys, origin)
            user.overrule(parts)
            _settle_with_parts(own, parts)
    user.overrule(own)
    user.ignored = [name for name in user.ignored if name not in user.substituted]
    return user


def find_release(engine: Engine, *layers: UserValues) -> Release:
    """Of a setting that several layers have, the first one's counts."""
    found = {key: each.get(key) for each in reversed(layers) for key in _RELEASE_KEYS if each.get(key)}
    given, logged, image = map(found.get, _RELEASE_KEYS)
    return engine.releases.find(given=given, logged=logged, image=image)


def _take_command(settings: dict[str, Any], origin: Origin) -> EngineReading | None:
    """Take out a serve command, and leave its settings as its release reads them."""
    if not isinstance(settings.get(SERVE_COMMAND), GivenCommand):
        return None
    command = settings.pop(SERVE_COMMAND)
    layers = [*origin.outer, _release_settings(settings, origin)]
    if JOB_FILE in settings:
        source = settings[JOB_FILE] = _as_config(settings[JOB_FILE], origin)
        layers += [_release_settings(each, origin.inner(source)) for each in source.mappings]
        command = command._replace(launch=replace(command.launch, setup=None))  # the line alone lacks the file's part
    engine = ENGINES[settings["engine"]]
    release = find_release(engine, *layers)
    reading = EngineReading(engine, release, engine.parser(release, command.launch.program), command)
    reading.correct(settings)
    return reading


def _release_settings(settings: Mapping[str, Any], origin: Origin) -> UserValues:
    return _parse({name: value for name, value in settings.items() if setting_key(name) in _RELEASE_KEYS}, origin)


def _as_config(value: object, origin: Origin, name: str = "--config") -> Source:
    if isinstance(value, Source):
        return value
    return open_config(parse_text(value, name + origin.where), origin.base_dir)


def _settle_with_parts(own: UserValues, parts: UserValues) -> None:
    """A flag overrules the same part of a group, but for two cases in vLLM's `create_engine_config`."""
    if "moe_backend" in parts.values and own.get("moe_backend") == "auto":
        del own.values["moe_backend"]
    flag, part = (each.values.get("enable_flashinfer_autotune") for each in (own, parts))
    if flag and part:
        raise InputError(f"vLLM stops if it gets both {flag.spelling} and {part.name}. Keep one.")


def _parse(settings: Mapping[str, Any], origin: Origin, passed: Container[str] = ()) -> UserValues:
    user = UserValues()
    for key, value in settings.items():
        key, value = printable(str(key)), builtin(value)
        name = key + origin.where
        if "." in key and find_setting(key.partition(".")[0]):
            key, _, inner = key.partition(".")
            value = {inner: value}
        if not (setting := find_any_setting(key)):
            if key not in passed:
                _check_unknown(key, value, origin)
            user.ignored.append(key)
        elif value is not None:
            parsed = setting.parse(value, name) if find_setting(key) else not parse_switch(value, name)
            user.add(setting.key, Value(parsed, name, key, origin.base_dir, value))
        elif origin.where:
            user.ignored.append(f"{key} (empty)")
    return user


def _check_unknown(key: str, value: object, origin: Origin) -> None:
    refuse_typo(key, origin.where)
    # The engines' own nested settings all have such names.
    if isinstance(value, dict) and not key_name(key).endswith(("config", "kwargs", "args", "overrides")):
        for inner in filter(find_setting, map(str, value)):
            raise InputError(f"{printable(inner)} is under {key}{origin.where}. Settings belong at the top level.")


def _take_sources(settings: dict[str, Any], origin: Origin) -> list[Source]:
    """Take out the config, and then the file that stands where a model is expected, if it holds more than a model."""
    sources = []
    keys = {name: setting.key for name in settings if (setting := find_setting(name))}
    for name in (name for name, key in keys.items() if key == "config" and settings[name] is not None):
        sources.append(_as_config(settings.pop(name), origin, name))
    for name in (name for name, key in keys.items() if key == "model"):
        source = settings[name]
        if isinstance(source, str | PathLike):
            source = open_in_place_of_model(str(source), origin.base_dir)
        if not isinstance(source, Source):
            continue
        if not source.has_settings or any(map(_is_of_a_job, source.settings)):
            sources.append(source)
            del settings[name]
        elif not source.path:
            settings[name] = source.settings
    return sources


def _is_of_a_job(key: str) -> bool:
    setting = find_setting(key)
    return setting is not None and setting.key in ("model", "server_args", "config", "gpu")


def _from_source(source: Source, own: UserValues, origin: Origin) -> UserValues:
    origin = origin.inner(source)
    if source.log:
        user = gather(log_settings(source.log, origin.base_dir), origin)
        return replace(user, ignored=[*user.ignored, *source.log.unread], log=(source, dict(user.values)))
    if source.has_settings:
        return gather(source.settings, origin)
    # Here, because most plans need no reader of scripts.
    from moe_autotune.readers.launch.choice import command_settings, find_commands, several_servers
    from moe_autotune.readers.launch.search import Search

    env = own.values.get("env")
    variables = read_variables(env.value, env.name) if env else {}
    pinned = {name: _variable_text(value) for name, value in variables.items()}
    search = Search(origin.base_dir, pinned, own.get("engine"))
    commands = find_commands(source, search)
    user, *others = (gather(command_settings(command, source, own.values), origin) for command in commands)
    if any(other.essence != user.essence for other in others):
        raise several_servers(source, commands)
    if user.launch and user.launch.setup is not None:
        given = [("export", f"{name}={value}") for name, value in pinned.items() if name in search.usage.names]
        user.launch = replace(user.launch, setup=(*given, *user.launch.setup))
    user.substituted |= search.usage.names - set(user.variables)
    user.ignored += map(printable, search.findings.unread)
    return user


def _from_line(line: Value, origin: Origin) -> UserValues:
    name = "The server's line" + origin.where
    settings, loose = read_words(split_line(line.value, name), is_pasted=True)
    if variable := next((word for word in loose if word.startswith("$")), None):
        raise InputError(f"{name} has {shown(variable)}, and no variable is expanded. Write out its value.")
    if len(loose) > 1:
        raise InputError(f"{name} has {shown(loose[1])} after its model, with no flag before it. Remove or quote it.")
    if (command := settings.get(SERVE_COMMAND)) and isinstance(line.value, str) and _FOR_A_SHELL.search(line.value):
        from moe_autotune.readers.launch.choice import as_a_shell_runs

        settings[SERVE_COMMAND] = GivenCommand(as_a_shell_runs(plain_typography(line.value), command.launch))
    return gather({"model": loose[0], **settings} if loose else settings, origin.inner())


def _from_variables(variables: Value) -> UserValues:
    user = UserValues()
    values = read_variables(variables.value, variables.name)
    # PyTorch 2.11 reads only the first of its variables that is set, even to nothing.
    names = set(map(str.upper, values))
    allocator_variable = next((name for name in ALLOCATOR_VARIABLES if name in names), None)
    for typed, value in values.items():
        name, text = typed.upper(), _variable_text(value)
        user.all_variables[typed] = text
        if is_kept_variable(name, text):
            user.variables[name] = text
        found: dict[str, object] = {}
        if name == allocator_variable:
            found["expandable_segments"], found["allocator_options"] = parse_allocator(value, name)
        elif name == CACHE_VARIABLE:
            found["uses_plugin"] = bool(value)
        elif name == WORKSPACE_VARIABLE:
            found["workspace_bound"] = parse_bound(text)
        elif name not in VERIFIED_VARIABLES:
            user.ignored.append(printable(typed))
        user.values |= {key: Value(each, typed, typed, variables.base_dir) for key, each in found.items()}
    return user


def read_variables(content: object, name: str) -> dict[str, Any]:
    """The value of `env`, as a mapping."""
    if isinstance(content, list):  # as in Docker Compose
        content = dict(parse_text(item, name).partition("=")[::2] for item in content)
    return {key.strip(): value for key, value in parse_mapping(content, name).items()}


def _variable_text(value: object) -> str:
    """The engines read their switches as 0 and 1."""
    if isinstance(value, bool):
        return str(int(value))
    return "" if value is None else str(value)


def _from_group(group: Value, keys: Mapping[str, str], origin: Origin) -> UserValues:
    user = UserValues()
    for key, value in group.value.items():
        name = f"{group.spelling}.{printable(key)}"
        setting = find_setting(keys.get(key_name(key), ""))
        if setting and value is not None:
            user.add(setting.key, Value(setting.parse(value, name + origin.where), name, name, group.base_dir))
        elif difflib.get_close_matches(key_name(key), keys, cutoff=0.9) and value is not None:
            raise InputError(f"Unknown key {name}{origin.where}. {suggestion(key_name(key), keys)}")
        else:
            user.ignored.append(name)
    return user
