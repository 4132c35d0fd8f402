"""Flags, or a whole line that starts a server, as the mapping of settings that a YAML file would give."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from moe_autotune.core.errors import InputError
from moe_autotune.core.setting import Setting
from moe_autotune.core.values import SWITCH_WORDS, key_name, printable, shown
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.value_kinds import decoded
from moe_autotune.planning.launch import Argument, Launch, Word
from moe_autotune.readers.files.documents import MAX_DEPTH
from moe_autotune.readers.launch.prefix import inherited_names, mounted_folders, reaching_variables
from moe_autotune.readers.settings import MODEL, OURS, find_abbreviated, find_any_setting, find_setting, setting_key

MAX_LINE_CHARACTERS = 2**16
SERVE_COMMAND = "serve command"  # the key under which `read_words` keeps a serve command, which is no setting
JOB_FILE = "config"  # and that of a --config before it, since the engine has such a flag too

_PROGRAM_MODULES = {
    engine.flags.program_module: name for name, engine in ENGINES.items() if engine.flags.program_module
}
_PROGRAM = re.compile(rf"(\S*/)?({'|'.join(ENGINES)}|python[\d.]*|uv|docker|podman|sudo|env|nohup)")
VARIABLE = re.compile(r"(?:--env=)?([A-Z_][A-Z0-9_]*)=(.*?);?", re.DOTALL)
_EP_PAIRS = ({"ep", "enable_expert_parallel"}, {"ep", "ep_size"})  # --ep stands for either
_SHELL_OPERATOR = re.compile(r"[|;&]+|[\d&]?>.*")
# Flags of the engines that take no value, so that a word after one can be the model.
_SWITCH_PREFIXES = ("enable_", "disable_", "enforce_", "trust_", "no_")
# Web pages and word processors turn `--` into a dash, and curl the quotes.
_TYPOGRAPHY = str.maketrans(
    {"\u2013": "--", "\u2014": "--", "\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"'}
)


class GivenCommand(NamedTuple):
    launch: Launch
    flags_beside: frozenset[str] = frozenset()  # those that came before it, as the settings name them


class Launcher(NamedTuple):
    engine: str
    program: tuple[str, ...]  # such as `vllm serve`
    end: int  # where the engine's own arguments begin


def split_line(line: object, name: str) -> list[str]:
    """The words of a line as a shell would split it, though nothing is expanded. A list is split item by item."""
    if isinstance(line, list) and all(isinstance(item, str | int | float) for item in line):
        line = " ".join(item if is_flag(item) else shlex.quote(item) for item in map(str, line))
    if not isinstance(line, str) or len(line) > MAX_LINE_CHARACTERS:
        raise InputError(
            f"{name} must be a line of flags, or a list of them, of up to {MAX_LINE_CHARACTERS:,} characters."
        )
    text = re.sub(r"(?m)(^|[^\S\n])#\s.*$|^#.*$", "", plain_typography(line))
    text = re.sub(r"\\(\s|$)", " ", text)
    lexer = shlex.shlex(text, posix=True, punctuation_chars=";&|")
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return list(_words_of(lexer, text))
    except ValueError:
        raise InputError(f"{name} has a quote that is never closed. Close it.") from None


def _words_of(lexer: shlex.shlex, text: str) -> Iterator[str]:
    """An operator in quotes is a plain value, which a `Word` tells its readers."""
    start = 0
    for word in lexer:
        end = lexer.instream.tell()  # type: ignore[attr-defined]
        is_quoted = _SHELL_OPERATOR.fullmatch(word) and text[start:end].lstrip().startswith(("'", '"'))
        yield Word(word, shlex.quote(word)) if is_quoted else word
        start = end


def plain_typography(text: str) -> str:
    return text.translate(_TYPOGRAPHY).replace("\xa0", " ")


def is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))


def read_words(words: Sequence[str], *, is_pasted: bool = False) -> tuple[dict[str, Any], list[str]]:
    """The settings, under their names as typed, and the words that belong to no flag.

    `is_pasted` says that none of the words is ours: they are an engine's, and perhaps a shell's before that.
    """
    settings: dict[str, Any] = {}
    if not (launcher := find_launcher(words)):
        return settings, _loose(_read_into(settings, words, abbreviates=is_pasted))
    settings["engine"] = launcher.engine
    start = 0 if is_pasted else _shell_start(words, launcher.end)
    ours = _read_into(settings, words[:start], abbreviates=True)
    for flag in [name for name in settings if setting_key(name) == "config"]:
        settings[JOB_FILE] = settings.pop(flag)
    flags_beside = frozenset(filter(is_flag, settings))
    prefix = words[start : launcher.end]
    # Of the shell's and Docker's words, only the variables are settings.
    reaching = reaching_variables([word.removesuffix(";") for word in prefix], {})
    variables = {name: value for name, value in reaching.items() if name.isupper()}
    if images := [word for word in prefix for engine in ENGINES.values() if engine.releases.version_in(word)]:
        settings["container_image"] = str(images[0])
    if variables:
        settings.setdefault("env", {}).update(variables)
    arguments = _read_into(settings, words[launcher.end :], abbreviates=False)  # that depends on the release
    launch = Launch(
        program=launcher.program,
        arguments=tuple(each for each in arguments if not _is_ours(each.words[0])),
        prefix=tuple(word for word in prefix if word != "exec" or word is not prefix[0]),
        setup=() if _is_one_command(prefix) else None,
        variables=variables,
        inherited=inherited_names(prefix),
        mounts=mounted_folders(prefix),
    )
    settings[SERVE_COMMAND] = GivenCommand(launch, flags_beside)
    return settings, _loose([*ours, *arguments])


def read_arguments(words: Sequence[str]) -> list[Argument]:
    """An engine's flags, each with its values."""
    return _read_into({}, words, abbreviates=True)


def read_flags(words: Sequence[str]) -> dict[str, Any]:
    """The settings that flags give, which are written in full."""
    settings: dict[str, Any] = {}
    _read_into(settings, words, abbreviates=False)
    return settings


def _read_into(settings: dict[str, Any], words: Sequence[str], *, abbreviates: bool) -> list[Argument]:
    """Add what the words set, and return them in groups. One that belongs to no flag has the key of a model."""
    pending, arguments = list(reversed(words)), []
    while pending and not _is_operator(pending[-1]):
        start = len(words) - len(pending)
        word, key = pending.pop(), ""
        if _is_line(word):
            settings["server_args"] = f"{settings.get('server_args', '')} {word}"
        elif variable := VARIABLE.fullmatch(word):
            settings.setdefault("env", {})[variable[1]] = variable[2]
        elif is_flag(word):
            key = _read_flag(word, pending, settings, abbreviates=abbreviates)
        elif word != "--":
            key = "model"
        arguments.append(Argument(tuple(words[start : len(words) - len(pending)]), key))
    return arguments


def _loose(arguments: Sequence[Argument]) -> list[str]:
    return [str(each.words[0]) for each in arguments if each.key and not is_flag(each.words[0])]


def _is_one_command(prefix: Sequence[str]) -> bool:
    """And one that starts with a program, which an image's name alone does not."""
    has_program = len(prefix) > 1 and not is_flag(prefix[0])
    return has_program and not any(word.endswith(";") or _is_operator(word) for word in prefix)


def _shell_start(words: Sequence[str], launcher_end: int) -> int:
    """Where our own words end, and those of a pasted line begin."""
    programs = (index for index in range(launcher_end) if _is_program(words, index))
    start = next(programs, launcher_end - 1)
    while start and VARIABLE.fullmatch(words[start - 1]) and not _takes_value("".join(words[:start][-2:-1])):
        start -= 1
    return start


def _is_program(words: Sequence[str], index: int) -> bool:
    """Not the `vllm` of `--engine vllm`."""
    return bool(_PROGRAM.fullmatch(words[index])) and not (index and _takes_value(words[index - 1]))


def _takes_value(word: str) -> bool:
    setting = find_setting(word) if is_flag(word) else None
    return setting is not None and setting.metavar not in ("", "[N]")


def command_span(words: Sequence[str]) -> range:
    """Where the words stand that start a server, from its variables to its program. Empty if there are none."""
    ends = (index + 1 for index in range(len(words)) if find_launcher(words[max(index - 1, 0) : index + 1]))
    end = max(ends, default=0)
    return range(_shell_start(words, end), end) if end else range(0)


def _is_ours(word: str) -> bool:
    """Whether a word among the engine's is for us alone."""
    if not is_flag(word):
        return bool(VARIABLE.fullmatch(word))
    setting = find_setting(word.partition("=")[0])
    return setting in (*OURS, *MODEL) and setting is not None and setting.key not in ("model", "config")


def _is_operator(word: str) -> bool:
    """A script's own operators are gone by now, so what is left of it was quoted."""
    return not isinstance(word, Word) and bool(_SHELL_OPERATOR.fullmatch(word))


def _is_line(word: str) -> bool:
    """Whether the word is several, in quotes."""
    words = re.sub(r"[;&|]", " ", word).split()
    return len(words) > 1 and ((is_flag(word) and "=" not in words[0]) or find_launcher(words) is not None)


def find_launcher(words: Sequence[str]) -> Launcher | None:
    """The words that start an engine, if there are any."""
    found = []  # an image's name may come before the command that it runs
    for index, word in enumerate(words):
        program = _PROGRAM_MODULES.get(word) or word.rpartition("/")[2]
        if engine := engine_of_image(word):
            found.append(Launcher(engine, (engine, "serve"), index + 1))
        elif program in ENGINES and "serve" in words[index + 1 : index + 2]:
            found.append(Launcher(program, (program, "serve"), index + 2))
        elif engine := _engine_of_module(program):
            found.append(Launcher(engine, ("python", "-m", word), index + 1))
    if len(found) > 1 and any(word.startswith("--") for word in words[found[-2].end : found[-1].end]):
        raise InputError("The line starts more than one server. Give one at a time.")
    return found[-1] if found else None


def _engine_of_module(word: str) -> str | None:
    return next((name for name, engine in ENGINES.items() if re.fullmatch(engine.flags.server_module, word)), None)


def engine_of_image(word: str) -> str | None:
    """The engine whose server is the entry point of that container image."""
    if not word or VARIABLE.fullmatch(word):
        return None
    return next((name for name, engine in ENGINES.items() if re.fullmatch(engine.flags.image, word)), None)


def _read_flag(word: str, pending: list[str], settings: dict[str, Any], *, abbreviates: bool) -> str:
    """Add one flag to the settings, taking its values from the end of `pending`. Returns its setting's key, if any."""
    if level := re.fullmatch(r"-O=?(\d?)", word):
        word = "--optimization-level" + (f"={level[1]}" if level[1] else "")
    spelling, has_value, attached = word.partition("=")
    flag, *path = printable(spelling).split(".", MAX_DEPTH)
    setting = find_any_setting(flag)
    if not setting and abbreviates and (setting := find_abbreviated(flag)):
        flag = setting.flag
    value = attached if has_value else _take_value(flag, setting, pending)
    value = str(value) if isinstance(value, str) else value  # without a `Word`'s spelling
    if setting and path:
        _set_nested(settings, [flag, *path], value)
    elif setting and setting.key in ("backend", "engine_version"):
        settings.setdefault(setting.flag, []).append(value)
    elif setting and setting.key == "env":
        name, _, content = str(value).partition("=")
        settings.setdefault("env", {})[name] = content
    else:
        # The last of a repeated flag wins, as in the engines.
        for earlier in list(settings):
            if setting and earlier.startswith("-") and _names(earlier, setting):
                del settings[earlier]
        settings[flag] = value
    return setting.key if setting else ""


def _names(flag: str, setting: Setting) -> bool:
    named = find_any_setting(flag)
    return named is not None and (named == setting or {named.key, setting.key} in _EP_PAIRS)


def _take_value(flag: str, setting: Setting | None, pending: list[str]) -> str | bool:
    def has_next() -> bool:
        return bool(pending) and not is_flag(pending[-1]) and not _is_operator(pending[-1])

    is_switch = not _takes_value(flag) if setting else key_name(flag).startswith(_SWITCH_PREFIXES)
    if is_switch:
        has_value = pending and (pending[-1].lower() in SWITCH_WORDS or pending[-1].isdigit())
        return pending.pop() if has_value else True
    if setting is None:
        if has_next() or (pending and " " in pending[-1].partition("=")[0]):  # to argparse, no flag has a space
            pending.pop()
        # Some take several values, but a later $VARIABLE may as well hold more flags.
        while has_next() and not pending[-1].startswith("$"):
            pending.pop()
        return True
    if not (has_next() or (pending and setting.key == "server_args")):
        raise InputError(f"{flag} needs a value, as in {flag} {setting.metavar}.")
    values = [pending.pop()]
    while setting.metavar.endswith("...") and has_next() and not pending[-1].startswith("$"):
        values.append(pending.pop())
    return " ".join(values)


def _set_nested(settings: dict[str, Any], path: list[str], value: object) -> None:
    """vLLM's `--eplb-config.num_redundant_experts 32`."""
    for key in path[:-1]:
        inner = decoded(settings.get(key, {}))
        if not isinstance(inner, dict):
            raise InputError(f"{key} is {shown(inner)}, so it has no part named {path[-1]}.")
        settings[key] = inner
        settings = inner
    settings[path[-1]] = decoded(value)
