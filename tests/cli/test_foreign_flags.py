import shlex

import click
import pytest
from click.testing import CliRunner

from moe_autotune.cli.foreign_flags import ENGINE_FLAGS
from moe_autotune.cli.job_options import JobCommand
from moe_autotune.cli.main import cli
from moe_autotune.readers.settings import find_setting
from tests.readers.test_job import engine_flags

CONTEXT = click.Context(cli)
COMMANDS = {name: cli.get_command(CONTEXT, name) for name in cli.list_commands(CONTEXT)}


def flags_of(command):
    return {flag for param in command.params if isinstance(param, click.Option) for flag in param.opts}


OUR_FLAGS = set().union(*map(flags_of, COMMANDS.values()))


def run(line):
    return CliRunner().invoke(cli, shlex.split(line))


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_refuses_the_flags_of_the_others(name):
    foreign = OUR_FLAGS - flags_of(COMMANDS[name])
    if isinstance(COMMANDS[name], JobCommand):
        foreign = {flag for flag in foreign if not find_setting(flag)}
    assert len(foreign) > 5
    for flag in foreign:
        result = run(f"{name} no-such-input {flag} 1")
        assert (result.exit_code, f"{flag} is a flag of" in result.output) == (2, True), result.output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan --gpu H200 vllm serve glm-5.2 --time_budget=1m", "--time-budget is a flag of `tune` and `bench`"),
        ("plan --gpu H200 'vllm serve glm-5.2 --fresh'", "--fresh is a flag of `tune` and `bench`"),
        ("plan --gpu H200 'vllm serve glm-5.2 --plot'", "outside the serve command"),
    ],
)
def test_not_even_in_a_serve_command(line, message):
    result = run(line)
    assert (result.exit_code, message in result.output) == (2, True), result.output


@pytest.mark.parametrize("line", ["vllm serve %s", "'vllm serve %s'"])
def test_the_engines_own_flags_pass_in_a_serve_command(line):
    result = run("plan --gpu H200 " + line % "qwen3-30b-a3b --seed 0 --device-ids=0")
    assert result.exit_code == 0, result.output


def test_we_know_which_of_our_flags_the_engines_have():
    theirs = {"--" + flag.lstrip("-").replace("_", "-") for flag in engine_flags()}
    shared = {flag for flag in OUR_FLAGS & theirs if not find_setting(flag)}
    assert shared == set(ENGINE_FLAGS)
