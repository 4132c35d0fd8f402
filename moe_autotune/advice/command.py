"""A serve command, and the job that it describes, with an export's variables and flags put in."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path

from moe_autotune.planning.deployment import Deployment
from moe_autotune.planning.job import Job
from moe_autotune.readers.command_line import VARIABLE, is_flag
from moe_autotune.readers.job import read_job
from moe_autotune.readers.values import key_name

_ANY_MODEL = {"num_experts": 8, "top_k": 2, "hidden_size": 128, "intermediate_size": 128}


def changed_job(job: Job, environment: Mapping[str, str], flags: Sequence[str]) -> Job:
    """The readers say what the settings mean, so an exporter may give any that the planner knows."""
    plain = _deployment(job, {}, ())
    given = _deployment(job, environment, flags)
    names = [field.name for field in fields(given) if getattr(given, field.name) != getattr(plain, field.name)]
    return replace(
        job.deployed(**{name: getattr(given, name) for name in names}),
        variables={**job.variables, **environment},
        serve_words=changed_words(job.serve_words, environment, flags) if job.serve_words else (),
    )


def changed_words(words: Sequence[str], environment: Mapping[str, str], flags: Sequence[str]) -> tuple[str, ...]:
    """Earlier values of the same variables and flags go, and all else stays in its place."""
    count = _assignment_count(words)
    assignments = [word for word in words[:count] if word.partition("=")[0] not in environment]
    assignments += [f"{name}={value}" for name, value in environment.items()]
    replaced = {key_name(word) for word in flags if is_flag(word)}
    kept, is_dropping = [], False
    for word in words[count:]:
        if is_flag(word):
            is_dropping = key_name(word.partition("=")[0]) in replaced
        if not is_dropping:
            kept.append(word)
        elif "=" in word or not is_flag(word):  # its value: what follows may be the model
            is_dropping = False
    return (*assignments, *kept, *flags)


def shell_line(words: Sequence[str]) -> str:
    """Quoted for a POSIX shell. A variable's name must stay outside the quotes."""
    count = _assignment_count(words)
    assignments = [word.partition("=") for word in words[:count]]
    quoted = [f"{name}={shlex.quote(value)}" for name, _, value in assignments]
    return " ".join([*quoted, *map(shlex.quote, words[count:])])


def _assignment_count(words: Sequence[str]) -> int:
    others = (index for index, word in enumerate(words) if is_flag(word) or not VARIABLE.fullmatch(word))
    return next(others, len(words))


def _deployment(job: Job, environment: Mapping[str, str], flags: Sequence[str]) -> Deployment:
    settings: dict[str, object] = {**_ANY_MODEL, "engine": job.engine.name, "env": dict(environment)}
    if flags:
        settings["server_args"] = shlex.join(flags)
    return read_job(settings, Path()).deployment
