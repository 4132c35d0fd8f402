"""A serve command with other variables and flags put in."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from moe_autotune.core.values import key_name
from moe_autotune.engines.engine import Engine
from moe_autotune.engines.parser import Parser
from moe_autotune.planning.launch import Argument, Launch
from moe_autotune.readers.launch.prefix import with_variables
from moe_autotune.readers.launch.privacy import is_read_variable, storable_words
from moe_autotune.readers.spelling import replacement


def edited(
    launch: Launch, assignments: Sequence[str], arguments: Sequence[Argument], folders: Sequence[str] = ()
) -> Launch:
    """Earlier values of the same variables and flags go, and all else stays in its place."""
    variables = dict(word.partition("=")[::2] for word in assignments)
    replaced = set(map(_subject, arguments))
    kept = [argument for argument in launch.arguments if _subject(argument) not in replaced]
    return replace(
        launch,
        prefix=with_variables(launch.prefix, assignments, folders) if launch.prefix else (),
        arguments=(*kept, *(argument for argument in arguments if argument.words)),
        variables={**launch.variables, **variables},
    )


def engine_argument(engine: Engine, parser: Parser, key: str, value: object) -> Argument:
    """A setting as that release's command line takes it. A switch that is off by its absence has no words."""
    flag = engine.flags.spelling(key)
    if value is False:
        return Argument(replacement(engine, parser, f"--no-{flag.removeprefix('--')}"), key)
    words = replacement(engine, parser, flag) or (flag,)
    if value is True:
        return Argument(words if parser.rules.get(words[-1], {}).get("nargs") == 0 else (flag,), key)
    if isinstance(value, list | tuple):
        return Argument((*words, *map(str, value)), key)
    text = json.dumps(value, default=str) if isinstance(value, Mapping) else str(value)
    return Argument((*words, text), key)


def serve_words(launch: Launch) -> tuple[str, ...]:
    """The variables that we read, then the engine's own part of the command without the values that we do not."""
    variables = [f"{name}={value}" for name, value in launch.variables.items() if is_read_variable(name, value)]
    return (*variables, *launch.program, *(str(word) for each in launch.arguments for word in storable_words(each)))


def _subject(argument: Argument) -> tuple[str, str]:
    """The setting, and the part of it after a dot."""
    flag, _, part = "".join(argument.words[:1]).partition("=")[0].partition(".")
    key = "ep" if argument.key in ("enable_expert_parallel", "ep_size") else argument.key  # -ep stands for either
    return key or key_name(flag), part if flag.startswith("-") else ""
