"""The manual's commands and snippets run, its screens are the real ones, and its links lead somewhere."""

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
from tests.readers.log.samples import sample
from tests.support import H100, made_up_cache, run_cli

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
README, DEPLOY, TUNING = ROOT / "README.md", DOCS / "deploy.md", DOCS / "tuning.md"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


SERVE = shlex.split(blocks(DEPLOY, "sh")[0])[0].removeprefix("SERVE=")


def words(line):
    return shlex.split(line.replace("$SERVE", SERVE), comments=True)


def commands(page, start):
    """The words of each shell command on the page that starts so."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [words(line) for line in lines if line.startswith(start)]


def prose(page):
    return " ".join(page.read_text().split())


def shows(example, screen):
    """Whether the screen says all that the example does, in order. Three dots stand for anything."""
    rest = "".join(screen.split())
    parts = ["".join(part.split()) for part in example.split("...")]
    for part in filter(None, parts):
        _, found, rest = rest.partition(part)
        if not found:
            return False
    return True


def planned(*arguments):
    return json.loads(run_cli("plan", *arguments, "--json").stdout)


@pytest.mark.parametrize("page", [README, DEPLOY, DOCS / "plan.md"], ids=lambda page: page.name)
def test_a_plan_that_is_shown_is_what_the_command_prints(page):
    (block,) = blocks(page, "console")
    command, _, example = block.replace("\\\n", "").partition("\n")
    screen = run_cli(*words(command)[2:]).stdout
    assert shows(example, screen), screen


@pytest.mark.parametrize("name", ["inputs.md", "plan.md", "plugin.md"])
def test_the_plans_run_on_the_pages_own_files(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for block in blocks(DOCS / name, "yaml"):
        Path(block.split()[1]).write_text(block)
    Path("server.log").write_text(sample("vllm_started"))
    plans = commands(DOCS / name, ("moe-autotune plan", "moe-autotune layouts"))
    assert plans
    for command in plans:
        assert "Verdict" in run_cli(*command[1:]).stdout, command


def test_the_readmes_make_targets_create_their_environments():
    test, demo = commands(README, "make")
    for command in (test, demo):
        assert "-m venv .venv" in subprocess.check_output([*command, "--dry-run", "--always-make"], cwd=ROOT, text=True)


def test_the_readmes_first_commands_lead_from_a_plan_to_advice(tmp_path):
    plan, tune, bench = commands(README, "moe-autotune")
    assert run_cli(*plan[1:]).exit_code == 0
    serve = shlex.join(tune[2:])
    advice = Machine({"marlin": 0.5}).tune(tmp_path, serve, tune_max_num_tokens=16).advice
    assert advice.command == f"{serve} --moe-backend marlin"
    assert advice.command in run_cli("bench", tmp_path, *bench[3:], "--dry-run", "--gpu=H100").stdout


def test_the_advice_that_is_shown_has_the_real_screens_words(tmp_path):
    (example,) = blocks(DEPLOY, "text")
    screen = str(Machine({"triton": 0.8}).tune(tmp_path, SERVE, tune_max_num_tokens=1024).advice)
    lines = example.replace("/srv/tuned", str(tmp_path)).splitlines()
    assert shows(" ... ".join(lines), screen), screen


def test_the_bounded_workspace_is_what_plan_says():
    page = DOCS / "plugin.md"
    (bounded,) = commands(page, "MOE_AUTOTUNE_WORKSPACE")
    plans = [planned(*command, "--gpu", "H200") for command in (bounded, bounded[1:])]
    after_gib, before_gib = (plan["memory"]["workspace_bytes"] / 2**30 for plan in plans)
    assert f"{after_gib:.1f} GiB in place of {before_gib:.1f}" in prose(page)


@pytest.mark.parametrize("option", ["max_split_size_mb:512", "expandable_segments:True"])
def test_the_room_under_an_allocator_option_is_what_plan_says(option):
    call = planned(f"PYTORCH_CUDA_ALLOC_CONF={option}", "glm-5.2-pcp4")["backends"]["flashinfer_cutlass"]["engine"]
    assert f"| `{option}` | {call['profile_run_enough_bytes'] / 2**30:.2f} GiB |" in prose(DOCS / "plan.md")


def test_the_recipe_for_one_kernel_runs_as_far_as_a_cpu_can(tmp_path):
    (tune,) = commands(TUNING, "moe-autotune tune $SERVE --backend")
    (export,) = commands(TUNING, "moe-autotune export")
    (problem,) = read_job({"server_args": SERVE}, tmp_path).problems()
    with contextlib.chdir(tmp_path):
        refusal = run_cli(*tune[1:], "--device", "cpu").stderr
        assert str(problem) in refusal and "vllm_triton: runs on cuda devices only" in refusal
        cache = made_up_cache(problem, H100, "vllm_triton")
        store_results(Path(tune[-1]), problem, cache.environment, cache.backends)
        assert "VLLM_TUNED_CONFIG_FOLDER" in run_cli(*export[1:]).stdout


def test_the_python_snippets_run_one_after_another(tmp_path):
    (show,) = commands(TUNING, "moe-autotune show")
    with contextlib.chdir(tmp_path):
        for snippet in blocks(DOCS / "python.md", "python"):
            exec(snippet, names := {})
        assert run_cli(*show[1:]).exit_code == 0 and Path("report.html").exists()
    assert names["out"].shape == torch.Size([100, 1024])


def test_the_sweep_file_reads(tmp_path):
    (tmp_path / "sweep.yaml").write_text(*blocks(DOCS / "reference.md", "yaml"))
    assert len(read_sweep(str(tmp_path / "sweep.yaml")).deployed) == 6


def test_the_reference_names_every_key_of_a_plan():
    plan = planned("glm-5.2-pcp4")
    backend = plan["backends"]["flashinfer_cutlass"]
    parts = [plan, backend, backend["engine"], plan["reasons"][0], plan["remedies"][0]]
    parts += [plan[name] for name in ("kernel", "memory", "gpu", "model", "shard", "tokens", "budget")]
    named = set(re.findall(r"`(\w+)[`.]", prose(DOCS / "reference.md")))
    assert {key for part in parts for key in part} <= named


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    package = ROOT / "moe_autotune"
    for name in re.findall(r"`(\w+/[\w/]+(?:\.py|/))[` ]", page.read_text()):
        assert (ROOT / name).exists() or (package / name).exists(), name
