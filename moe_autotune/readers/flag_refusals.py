"""What a release's parser stops on in a serve command, and what to write instead."""

from collections.abc import Sequence
from dataclasses import replace

from moe_autotune.core.errors import suggestion
from moe_autotune.core.values import printable
from moe_autotune.engines.engine import Engine
from moe_autotune.engines.parser import Config, Parser, Stop
from moe_autotune.planning.launch import Launch
from moe_autotune.readers.launch.privacy import is_flag_name
from moe_autotune.readers.settings import setting_key
from moe_autotune.readers.spelling import replacement
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.release import Release

_MOST_STOPS = 8


def flag_refusals(engine: Engine, release: Release, launch: Launch, config: Config | None) -> dict[str, Refusal]:
    """What the release's parser stops on, by the key of the setting whose value is wrong, or else by the flag."""
    if not release.is_known:
        return {}
    parser = engine.parser(release, launch.program)
    words = [str(word) for argument in launch.arguments for word in argument.words]
    stops = [*parser.stops(words, config), *parser.variable_stops(launch.variables)]
    refusals: dict[str, Refusal] = {}
    for stop in stops[:_MOST_STOPS]:
        has_choices = stop.problem and parser.rules.get(stop.flag, {}).get("kind") == "word"
        subject = (has_choices and setting_key(stop.flag)) or stop.flag or stop.problem
        if stop.problem:
            refusal = Refusal(stop.problem)
        elif stop.key:
            refusal = _lacking_key(engine, release, parser, stop)
        else:
            refusal = _lacking_flag(engine, release, parser, stop.flag)
        refusals.setdefault(subject, _placed(refusal, stop, words, config, parser))
    return refusals


def _placed(refusal: Refusal, stop: Stop, words: Sequence[str], config: Config | None, parser: Parser) -> Refusal:
    """Says so, where the flag is a key of the config."""
    in_line = {parser.normalised(word).partition("=")[0] for word in words}
    in_config = {parser.normalised(f"--{key}") for key in config.values} if config else set()
    if config and stop.flag in in_config - in_line:
        return replace(refusal, cause=f"From {printable(config.name)}: {refusal.cause}")
    return refusal


def _lacking_flag(engine: Engine, release: Release, parser: Parser, flag: str) -> Refusal:
    """Which releases have it, and what to write in this one."""
    instead = replacement(engine, parser, flag)
    if not (instead or is_flag_name(flag)):  # it may hold a value, as in -pVALUE
        return Refusal(f"It does not take your flag that starts with {flag[:2]}.", "Mend or remove it.")
    cause = f"It does not take {flag}{_other_releases(engine, release, flag)}."
    longer = parser.starting(flag)
    hint = suggestion(flag, filter(parser.has, parser.rules))
    if instead:
        replaced = " and ".join((flag, *engine.flags.companions.get(flag, ())))
        fix = f"Replace {replaced} with {' '.join(instead)}."
    elif len(longer) > 1 and flag not in parser.rules:
        fix = f"Write it in full: it is the start of {' and of '.join(longer[:2])}."
    elif hint.endswith("?") and not engine.releases.having(flag):
        fix = hint
    else:
        fix = f"Remove {flag}."
    return Refusal(cause, fix)


def _lacking_key(engine: Engine, release: Release, parser: Parser, stop: Stop) -> Refusal:
    *outer, key = stop.key
    path = ".".join((stop.flag, *outer))
    dotted, keys = f"{path}.{key}", parser.keys(path)
    cause = f"{path} has no key {printable(key[:60])}{_other_releases(engine, release, dotted)}."
    for instead in engine.flags.moved.get(dotted, ()):
        if instead.split()[0] in keys:
            return Refusal(cause, f"Replace it with {instead}.")
    hint = suggestion(key.replace("-", "_"), keys)
    is_slip = hint.endswith("?") and not engine.releases.having(dotted)
    return Refusal(cause, hint if is_slip else "Remove it.")


def _other_releases(engine: Engine, release: Release, flag: str) -> str:
    versions, having = engine.releases.versions, engine.releases.having(flag)
    earlier = [version for version in having if versions.index(version) < versions.index(release.nearest)]
    if earlier:
        return f", which {earlier[-1]} was the last to have"
    return f", which came with {having[0]}" if having else ""
