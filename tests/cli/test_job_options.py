import shlex

import click
import pytest

from moe_autotune.cli.job_options import JobCommand
from moe_autotune.core.errors import InputError


@click.command(cls=JobCommand)
@click.option("-o", "--output")
@click.option("--time-budget")
@click.option("--json", "as_json", is_flag=True)
def needing(job, output, time_budget, as_json):
    return job, (output, time_budget, as_json)


@click.command(cls=JobCommand, needs_job=False)
@click.argument("path")
def optional(job_for, path):
    return path, job_for and job_for("sglang")


def run(command, line):
    return command(shlex.split(line), standalone_mode=False)


@pytest.mark.parametrize(
    "line",
    [
        "glm-5.2 -tp 4 -ep --gpu B200 -o out --time-budget 1m --json",
        "--json -o=out --time_budget=1m --gpu=b200 --enable_expert_parallel --tensor_parallel_size=4 glm-5.2",
        "--gpu B200 -o out vllm serve glm-5.2 -tp 4 -ep --time-budget 1m --json",
        "--gpu B200 python -m vllm.entrypoints.openai.api_server --model glm-5.2 -tp 4 -ep "
        "-o out --time-budget 1m --json",
        "'A=b vllm serve glm-5.2 -tp 2 -ep -dph' -tp 4 --gpu B200 -o out --time-budget 1m --json",
        "glm-5.2 '-tp 4 -ep' --gpu B200 -o out --time-budget 1m --json",
        "glm-5.2 --server-args '-tp 4 -ep' --gpu B200 -o out --time-budget 1m --json",
    ],
)
def test_a_commands_own_options_mix_with_a_deployment(line):
    job, own = run(needing, line)
    assert own == ("out", "1m", True)
    assert (job.model.name, job.gpu.arch, job.problems()[0].ep_size) == ("glm-5.2", 100, 4)


def test_backends_add_up():
    job, _ = run(needing, "glm-5.2 --backend triton --backend flashinfer-cutlass,triton")
    assert job.backends == ("triton", "flashinfer_cutlass")


def test_ignored_flags_go_to_standard_error(capsys):
    run(needing, "glm-5.2 --port 8000")
    assert tuple(capsys.readouterr()) == ("", "Ignored: --port\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("glm-5.2 --time-budgte 1m", "Did you mean --time-budget"),
        ("glm-5.2 --max-num-batched 9", "Did you mean --max-num-batched-tokens"),
        ("glm-5.2 H100", "'H100' follows the model"),
        ("", "No model is given"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(InputError, match=message):
        run(needing, line)


def test_an_optional_job():
    assert run(optional, "folder") == ("folder", None)
    path, job = run(optional, "folder glm-5.2 --tp 8 --ep 4")
    assert (path, job.deployment.engine, job.problems()[0].tp_size) == ("folder", "sglang", 2)
    with pytest.raises(click.NoSuchOption):
        run(optional, "folder --frobnicate")


def test_help_lists_flags_and_presets(capsys):
    run(needing, "--help")
    text = capsys.readouterr().out
    assert all(word in text for word in ("--time-budget", "-tp, --tensor-parallel-size", "--ep-size", "glm-5.2-pcp4"))
