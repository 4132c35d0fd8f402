"""How one release of an engine spells a setting, or a flag that it lacks."""

from collections.abc import Iterator
from itertools import chain

from moe_autotune.core.values import flag_name
from moe_autotune.engines.engine import Engine
from moe_autotune.engines.parser import Parser
from moe_autotune.readers.settings import find_negated_switch, find_setting


def replacement(engine: Engine, parser: Parser, flag: str) -> tuple[str, ...]:
    """The words to write for it, all of whose flags the release has: the flag itself, if it has that. Else none."""
    for words in map(str.split, chain([flag], _candidates(engine, flag))):
        if all(parser.has(word.partition(".")[0]) for word in words if word.startswith("-")):
            return tuple(words)
    return ()


def _candidates(engine: Engine, flag: str) -> Iterator[str]:
    plain = flag_name(flag.lstrip("-").lower())
    setting = find_setting(flag)
    names = [flag_name(name) for name in (setting.key, *setting.aliases)] if setting else []
    for each in (plain, *names):
        yield from engine.flags.moved.get(each, ())
    yield plain
    yield from engine.releases.successors(plain)
    if setting:
        yield engine.flags.spelling(setting.key)
        yield from names
    elif negated := find_negated_switch(flag):
        yield f"--no-{negated.flag.removeprefix('--')}"
        yield from engine.flags.moved.get(f"--no-{negated.flag.removeprefix('--')}", ())
