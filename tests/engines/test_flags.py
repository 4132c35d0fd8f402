"""Holds what we say of a serve command's flags to the engines' own argument parsers."""

import re
from pathlib import Path

import pytest

from moe_autotune.core.errors import InputError
from moe_autotune.planning.job import ENGINES
from moe_autotune.readers import settings
from moe_autotune.readers.job import read_job
from tests.engines import parsers

pytestmark = pytest.mark.parametrize("engine", ENGINES)


def is_approved(engine, flag, setting):
    value = {"": "", "JSON": "{}", "SHARE": "0.5"}.get(setting.metavar, "1")
    try:
        job = read_job({"server_args": f"{engine} serve qwen3-30b-a3b {flag} {value}"}, Path())
    except InputError:
        return False
    return job.flag_refusal is None


def lacking(engine, engine_process, asked):
    """The flags that the parser stops on, or takes for the start of another setting's."""
    unknown, real = engine_process(parsers.unknown_flags, engine, asked), engine_process(parsers.flags, engine)

    def is_mistaken(flag):
        meant = [each for each in real if each.startswith(flag)]
        return flag not in real and settings.find_setting(meant[0]) != settings.find_setting(flag)

    return [flag for flag in asked if flag in unknown or is_mistaken(flag)]


def test_the_parser_lacks_what_we_refuse_and_takes_what_we_offer(engine, engine_process):
    rejected = ENGINES[engine].flags.rejected
    offered = re.findall(r"--[\w-]+", " ".join(rejected.values()))
    assert lacking(engine, engine_process, [*rejected, *offered]) == list(rejected)


def test_no_spelling_that_we_read_is_approved_for_an_engine_that_lacks_it(engine, engine_process):
    every = (*settings.BOTH_ENGINES, *(each for engine in ENGINES.values() for each in engine.flags.settings))
    by_flag = {"--" + name.replace("_", "-"): each for each in every for name in (each.key, *each.aliases)}
    unknown = lacking(engine, engine_process, list(by_flag))
    assert unknown
    assert [flag for flag in unknown if is_approved(engine, flag, by_flag[flag])] == []


def test_no_flag_of_the_parser_is_taken_for_a_typo(engine, engine_process):
    flags = engine_process(parsers.flags, engine)
    assert len(flags) > 200
    for flag in flags:
        if not (settings.find_setting(flag) or settings.find_negated_switch(flag)):
            settings.refuse_typo(flag)
