"""The README's commands and snippets run, and the manual's links lead somewhere."""

import contextlib
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

from moe_autotune.cache.store import store_results
from moe_autotune.readers.job import read_job
from moe_autotune.sweeps.sweep_file import read_sweep
from tests.advice.machine import Machine
from tests.support import H100, made_up_cache, run_cli

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(block):
    return [shlex.split(line, comments=True) for line in block.splitlines()]


def test_the_readmes_plan_is_what_the_command_prints():
    (block,) = blocks(README, "console")
    command, _, screen = block.partition("\n")
    assert run_cli(*shlex.split(command)[2:]).stdout.split() == screen.split()


def test_the_readmes_make_targets_create_their_environments():
    for command in commands(blocks(README, "sh")[1]):
        assert "-m venv .venv" in subprocess.check_output([*command, "--dry-run", "--always-make"], cwd=ROOT, text=True)


def test_the_readmes_first_commands_lead_from_a_plan_to_advice(tmp_path):
    _, plan, tune = (command[1:] for command in commands(blocks(README, "sh")[0]))
    assert run_cli(*plan).exit_code == 0
    serve = shlex.join(tune[1:])
    advice = Machine({"marlin": 0.5}).tune(tmp_path, serve, tune_max_num_tokens=16).advice
    assert advice.command == f"{serve} --moe-backend marlin"


def test_the_readmes_bounded_workspace_is_what_plan_says():
    (bounded,) = commands(blocks(README, "sh")[2])
    plans = [run_cli("plan", *words, "--gpu", "H200", "--json").stdout for words in (bounded, bounded[1:])]
    after_gib, before_gib = (json.loads(plan)["memory"]["workspace_bytes"] / 2**30 for plan in plans)
    assert f"{after_gib:.1f} GiB in place of {before_gib:.1f}" in README.read_text()


def test_the_manuals_recipe_for_one_kernel_runs_as_far_as_a_cpu_can(tmp_path):
    page = ROOT / "docs" / "deployment.md"
    recipe = next(block for block in blocks(page, "sh") if "--backend vllm_triton" in block)
    serve = shlex.split(blocks(page, "sh")[0])[0].removeprefix("SERVE=")
    tune, export, _ = (command[1:] for command in commands(recipe.replace("$SERVE", serve)))
    (problem,) = read_job({"server_args": serve}, tmp_path).problems()
    with contextlib.chdir(tmp_path):
        refusal = run_cli(*tune, "--device", "cpu").stderr
        assert str(problem) in refusal and "vllm_triton: runs on cuda devices only" in refusal
        cache = made_up_cache(problem, H100, "vllm_triton")
        store_results(Path(tune[-1]), problem, cache.environment, cache.backends)
        assert "VLLM_TUNED_CONFIG_FOLDER" in run_cli(*export).stdout


def test_the_main_job_and_every_snippet_that_uses_its_cache_run(tmp_path):
    tune, show = (command[1:] for command in commands(blocks(README, "sh")[3]))
    backend = "triton" if torch.cuda.is_available() else "cpu"
    with contextlib.chdir(tmp_path):
        assert run_cli(*tune, "--tune-max-num-tokens", 2, "--backend", backend, "--effort", "quick").exit_code == 0
        assert run_cli(*show).exit_code == 0 and Path("report.html").exists()
        outputs = []
        for snippet in blocks(README, "python") + blocks(ROOT / "docs" / "python-api.md", "python"):
            exec(snippet, names := {})
            outputs += [names["out"].shape] if "out" in names else []
    assert outputs == [(100, 1024)] * 2


def test_the_manuals_sweep_file_reads(tmp_path):
    (tmp_path / "sweep.yaml").write_text(*blocks(ROOT / "docs" / "sweeps.md", "yaml"))
    assert len(read_sweep(str(tmp_path / "sweep.yaml")).deployed) == 6


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
