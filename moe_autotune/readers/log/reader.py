"""What a log says of its server's last start."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any, TextIO

from moe_autotune.core.errors import InputError
from moe_autotune.core.values import flag_name, printable
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.engine import Engine
from moe_autotune.engines.log_format import Facts, Line
from moe_autotune.engines.releases import is_flag_fact
from moe_autotune.readers.launch.privacy import HIDDEN, storable_value
from moe_autotune.readers.log.arguments import read_arguments
from moe_autotune.readers.log.failures import Failures, failure_keywords
from moe_autotune.readers.log.messages import messages
from moe_autotune.readers.log.quoting import quotable, secrets_in
from moe_autotune.readers.log.starts import Start, last_starts, require_within_limit
from moe_autotune.readers.log.tuned import TUNING_LINES, find_tuning, loaded_variables
from moe_autotune.readers.settings import BOTH_ENGINES, PARTS_READ, UNREAD_CONTENT, find_setting
from moe_autotune.server.start_log import Failure, Outcome, Phase, StartLog

_MOST_WRAPPED_LINES = 1000
_MOST_WARNINGS = 5
_LEAST_SHARE_OF_FLAGS = 0.85  # the rest are retired spellings, and flags that set a part of another


def read_log(stream: TextIO, name: str, choice: str = "") -> StartLog:
    """`choice` names a container, where the log mixes several. Raises `InputError` if it is no engine's log."""
    keywords: dict[str | None, list[str]] = {key: _keywords([engine]) for key, engine in ENGINES.items()}
    keywords[None] = _keywords(ENGINES.values())
    *earlier, last = last_starts(stream, name, choice, keywords)
    log = _read_start(last, name)
    # A server that keeps crashing is mostly caught in the middle of its next try.
    if log.outcome is Outcome.UNFINISHED and earlier and earlier[0].engine:
        before = _read_start(earlier[0], name)
        if before.outcome is Outcome.FAILED and before.settings == log.settings:
            return before
    return log


def read_log_text(text: str) -> StartLog:
    return read_log(io.StringIO(text, newline=None), "The log")


def read_log_bytes(stream: io.BufferedReader, name: str, choice: str = "", size_bytes: int = 0) -> StartLog:
    """Logs are cut in the middle of characters, so bytes that are no text are no fault. A pipe has no size."""
    require_within_limit(size_bytes, name)
    encoding = json.detect_encoding(stream.peek(4)[:4])
    return read_log(io.TextIOWrapper(stream, encoding, errors="replace"), name, choice)


def _keywords(engines: Iterable[Engine]) -> list[str]:
    words = [line.words for line in TUNING_LINES]
    for engine in engines:
        words += [line.words for line in engine.log.lines] + failure_keywords(engine)
    return list(dict.fromkeys(words))


def _read_start(start: Start, name: str) -> StartLog:
    lines = start.lines()
    engine = start.engine or _engine_of(start.head + "\n".join(lines), name)
    arguments, is_whole = _opening_arguments(start, engine)
    secrets = set(secrets_in(arguments))
    facts, failure, phase = _follow(start, lines, engine, secrets)
    summary = {} if is_whole else _summary(lines, engine)
    given = {key: value for key, value in engine.log.given(arguments, summary, facts).items() if value is not None}
    figures = engine.log.figures(facts, given)
    settings, unread = _settings(given, engine)
    tables = [*facts.texts("table"), *facts.texts("missing_table")]
    gpu_name = re.search(r"device_name=([\w-]+)", " ".join(tables))
    missing_tables = dict.fromkeys(printable(PurePosixPath(path).name) for path in facts.texts("missing_table"))
    warnings = dict.fromkeys(quotable(text, secrets) for text in facts.texts("plugin_warning"))
    return StartLog(
        **vars(figures),
        engine=engine.name,
        version=facts.first("version"),
        likely_version=_version_with(arguments, engine) if is_whole and engine.log.lists_defaults else None,
        settings=settings,
        unread=unread,
        has_all_settings=is_whole,
        failure=failure,
        phase=failure.phase if failure and phase is not Phase.SERVING else phase,
        gpu_name=gpu_name[1].replace("_", " ") if gpu_name else None,
        gpu_bytes=min(facts.sizes_bytes("gpu_gib"), default=None),
        has_dummy_weights=given.get("load_format") == "dummy",
        tuning=find_tuning(facts, engine, figures.kernel),
        loaded=loaded_variables(facts, engine),
        missing_tables=tuple(missing_tables),
        plugin_warnings=tuple(warnings)[:_MOST_WARNINGS],
    )


def _engine_of(text: str, name: str) -> Engine:
    """For a log that lacks the line of arguments."""
    counts = {}
    for key, engine in ENGINES.items():
        patterns = (engine.log.signs, *(known.pattern for known in engine.log.errors))
        counts[key] = sum(len(re.findall(pattern, text)) for pattern in patterns)
    if not any(counts.values()):
        titles = " or ".join(engine.title for engine in ENGINES.values())
        raise InputError(f"{name} has no line of {titles}.", "Give the server's own output, from its first line.")
    return ENGINES[max(counts, key=counts.__getitem__)]


def _follow(start: Start, lines: list[str], engine: Engine, secrets: set[str]) -> tuple[Facts, Failure | None, Phase]:
    facts, process = Facts(), ""
    phase = Phase.SETTINGS if start.engine else Phase.UNKNOWN
    failures = Failures(engine, facts, secrets, is_cut=start.engine is None)
    for message in messages(reversed(start.own(start.before.splitlines())), engine.log):
        for _, groups in _matches(message.text, engine.log.lines):
            facts.add({"version": groups.get("version")})
    for message in messages(lines, engine.log):
        process = process if message.process is None else message.process
        for kind, groups in _matches(message.text, (*engine.log.lines, *TUNING_LINES)):
            facts.add({**groups, "process": process}, process)
            if kind.begins and phase is not Phase.SERVING:
                phase = kind.begins
                failures.forget(keeps_fatal=phase is not Phase.SERVING)
        failures.take(message, process, phase)
    return facts, failures.first(), phase


def _matches(text: str, kinds: Iterable[Line]) -> Iterator[tuple[Line, Mapping[str, str | None]]]:
    for kind in kinds:
        position = text.find(kind.words)
        # What follows a quote may be a logged prompt.
        if position >= 0 and ": '" not in text[:position] and (match := re.search(kind.pattern, text)):
            yield kind, match.groupdict()


def _opening_arguments(start: Start, engine: Engine) -> tuple[dict[str, Any], bool]:
    """A terminal may have wrapped their line, and Docker splits long ones."""
    if start.engine is None:
        return {}, False
    first, *later = start.own(start.head.split("\n", _MOST_WRAPPED_LINES)[:_MOST_WRAPPED_LINES])
    text = "".join(message.text for message in messages([first], engine.log))
    arguments, is_whole = _arguments_after(engine.log.opening, text)
    if is_whole:
        return arguments, True
    for message in messages(later, engine.log):
        if message.process is not None or message.level:
            break
        text += message.text
    return _arguments_after(engine.log.opening, text)


def _summary(lines: list[str], engine: Engine) -> dict[str, Any]:
    if (kind := engine.log.summary) is None:
        return {}
    for message in messages((line for line in lines if kind.words in line), engine.log):
        if arguments := _arguments_after(kind, message.text)[0]:
            return arguments
    return {}


def _arguments_after(kind: Line, text: str) -> tuple[dict[str, Any], bool]:
    match = re.search(kind.pattern, text)
    return read_arguments(text[match.end() :]) if match else ({}, False)


def _version_with(names: Iterable[str], engine: Engine) -> str | None:
    """The oldest release that has the most of these arguments. None if it has many more, as for a log older still."""
    releases = engine.releases
    counts = Counter(version for name in names for version in releases.having(flag_name(name)))
    version = max(releases.versions, key=counts.__getitem__)
    num_flags = sum(map(is_flag_fact, releases.facts("flags", releases.named(version))))
    return version if counts[version] >= _LEAST_SHARE_OF_FLAGS * num_flags else None


def _settings(given: Mapping[str, Any], engine: Engine) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The values that we read, and the flags whose values we drop."""
    known = {setting.key for setting in (*BOTH_ENGINES, *engine.flags.settings)} - set(engine.flags.idle)
    settings, unread = {}, []
    for name, value in given.items():
        setting = find_setting(name)
        if name == "model" or (setting and setting.key in known):
            settings[name] = _read_part(setting.key if setting else name, value)
            continue
        flag = flag_name(printable(name))
        is_unsized = flag.lstrip("-").startswith(engine.flags.unsized) and (value is True or value != 1)
        if is_unsized or not engine.log.lists_defaults:
            unread.append(flag)
    return {name: value for name, value in settings.items() if value not in (HIDDEN, {})}, tuple(unread)


def _read_part(key: str, value: Any) -> Any:
    if key in UNREAD_CONTENT:
        return True
    if key in PARTS_READ and isinstance(value, Mapping):
        value = {name: part for name, part in value.items() if isinstance(name, str) and part is not None}
    return storable_value(key, value)
