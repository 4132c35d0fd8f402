"""The release as an input: where it comes from, what each tier gets, and the preview of an upgrade."""

import json
import re
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest

import moe_autotune
from moe_autotune.core.errors import InputError
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.releases import read_facts
from moe_autotune.readers.job import read_job
from tests.releases.missing import lacking
from tests.releases.storing import store
from tests.support import run_cli

VLLM, SGLANG = ENGINES["vllm"].releases, ENGINES["sglang"].releases
QWEN = "vllm serve qwen3-30b-a3b"
NEEDS_PIECES = "vllm serve deepseek-v3 -dp 8 -ep"


def planned(line, version, gpu="H200"):
    return moe_autotune.plan(line, gpu=gpu, engine_version=version).to_dict()


@pytest.mark.parametrize(
    ("releases", "given", "nearest", "is_known"),
    [
        (VLLM, "0.30", "0.30.0", True),
        (VLLM, "v0.30.0+cu130", "0.30.0", True),
        (VLLM, "0.30.1rc1.dev55+g1a2b3c", "0.30.0", False),
        (VLLM, "0.31.0rc2", "0.31.0", False),
        (VLLM, "0.11.0", "0.20.0", False),
        (SGLANG, "0.5.12.post1", "0.5.12.post1", True),
        (SGLANG, "0.5.12", "0.5.12", True),
        (SGLANG, "0.5.9", "0.5.10", False),
    ],
)
def test_a_version_gets_its_own_facts_or_the_nearest(releases, given, nearest, is_known):
    release = releases.named(given)
    assert (release.nearest, release.is_known) == (nearest, is_known)


@pytest.mark.parametrize("given", ["latest", "30", "0.30.0; rm", 0.3, ["0.30.0", "0.31.0"]])
def test_what_is_no_version_is_refused(given):
    with pytest.raises(InputError, match="version"):
        planned(QWEN, given)


@pytest.mark.parametrize(
    ("releases", "image", "version"),
    [
        (VLLM, "vllm/vllm-openai:v0.31.0-cu130", "0.31.0"),
        (VLLM, "mirror.example:5000/vllm/vllm-openai:v0.24.0@sha256:ab", "0.24.0"),
        (SGLANG, "lmsysorg/sglang:v0.5.12.post1-cu130-runtime", "0.5.12.post1"),
        (VLLM, "vllm/vllm-openai:latest", None),
        (VLLM, "vllm/vllm-openai:nightly-0a1b2c", None),
        (VLLM, "example/our-vllm:v0.24.0", None),
        (VLLM, "lmsysorg/sglang:v0.5.23", None),
    ],
)
def test_only_the_makers_tags_name_a_release(releases, image, version):
    release = releases.find(image=image)
    assert (release.version if release.source == "image" else None) == version


def test_the_release_is_the_flags_else_the_logs_else_the_images_else_the_installed_else_the_newest(monkeypatch):
    named = {"given": "0.21.0", "logged": "0.22.0", "image": "vllm/vllm-openai:v0.23.0"}
    for version, source in [("0.21.0", "flag"), ("0.22.0", "log"), ("0.23.0", "image")]:
        assert (VLLM.find(**named).version, VLLM.find(**named).source) == (version, source)
        named.pop(next(iter(named)))
    for installed, version, source in [("0.24.0", "0.24.0", "installed"), ("0.1.dev5", VLLM.versions[-1], "assumed")]:
        found = [type("Distribution", (), {"version": installed})]
        monkeypatch.setattr(metadata, "distributions", lambda name, found=found: found)
        assert (VLLM.find().version, VLLM.find().source) == (version, source)


def test_a_docker_line_names_its_release_and_the_verdict_says_so():
    result = moe_autotune.plan("docker run --gpus all vllm/vllm-openai:v0.31.0 qwen3-30b-a3b", gpu="H200")
    assert result.to_dict()["release"] == {"version": "0.31.0", "source": "image", "is_known": True}
    assert "vLLM 0.31.0 (from the image's tag)" in str(result).splitlines()[0]


def test_an_unknown_release_gets_no_certainty_but_for_weights():
    for line, known in [(QWEN, "fits"), (f"{QWEN} --moe-backend deep_gemm", "does_not_fit")]:
        assert planned(line, "0.36.0")["verdict"] == known
        record = planned(line, "9.0.0")
        assert (record["verdict"], record["reasons"][0]["kind"]) == ("at_risk", "release")
    too_large = planned("vllm serve deepseek-v3 -tp 2", "9.0.0")
    assert too_large["verdict"] == "does_not_fit"
    assert too_large["remedies"]


def test_the_plugin_is_neither_offered_nor_counted_on_a_release_that_it_does_not_serve():
    for version, is_served in [("0.29.0", False), ("0.30.0", True)]:
        plain = planned(NEEDS_PIECES, version)
        bounded = planned(f"MOE_AUTOTUNE_WORKSPACE=auto MOE_AUTOTUNE_CACHE=tuned {NEEDS_PIECES}", version)
        assert (bounded["memory"]["workspace_bytes"] < plain["memory"]["workspace_bytes"]) == is_served
        assert ("MOE_AUTOTUNE" in json.dumps([plain["remedies"], plain["notes"]])) == is_served


LINES = {
    "vllm": ["qwen3-30b-a3b --max-model-len 128K --moe-backend deep_gemm", "gpt-oss-120b -tp 2 -ep --enable-eplb"],
    "sglang": ["--model-path qwen3-30b-a3b --mem-fraction-static 0.99", "--model-path deepseek-v3 --tp-size 8"],
}


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_every_change_that_we_can_advise_passes_the_parser_of_every_release(engine):
    jobs = [read_job({"server_args": f"{engine.name} serve {line}"}, Path()) for line in LINES[engine.name]]
    settings = ("gpu_memory_utilization", "max_num_seqs", "max_model_len", "kv_cache_dtype", "moe_backend")
    wrong = set()
    for release in map(engine.releases.named, engine.releases.versions):
        parser, changes = engine.parser(release), []
        for job in jobs:
            deployment = replace(job.deployment, release=release)
            changes += [deployment.limited_to(1024), *deployment.repairs(), *deployment.kernel_switches().values()]
            changes += deployment.spread_over(16, job.model)
        if engine.releases.is_tunable(release):
            changes += filter(None, [deployment.unfusing, engine.cutlass.mxfp4_change])
        lines = {change.flag_words for change in changes} | {(engine.no_autotune_flag,)}
        stops = [stop.flag for words in lines for stop in parser.stops(words)]
        missing = [flag for flag in map(engine.flags.spelling, settings) if not parser.has(flag)]
        wrong |= {(release.version, flag) for flag in (*stops, *missing)}
    assert not wrong


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_no_plan_names_a_flag_that_its_release_lacks(engine):
    wrong = set()
    for index, version in enumerate(engine.releases.versions):
        line = LINES[engine.name][index % 2]
        record = planned(f"{engine.name} serve {line}", version, "H100")
        text = json.dumps([record[key] for key in ("reasons", "remedies", "notes")])
        parser = engine.parser(engine.releases.named(version))
        named = set(re.findall(r"(?<![\w-])--[a-z][\w-]+", text))
        wrong |= {(version, flag) for flag in named if engine.releases.having(flag) and not parser.has(flag)}
    assert not wrong


def test_an_upgrade_is_previewed():
    command = ["plan", "VLLM_USE_FLASHINFER_MOE_FP8=1", *QWEN.split(), "--calculate-kv-scales", "--gpu", "H100"]
    versions = ["--engine-version", "0.20.2", "--engine-version=0.36.0"]
    record = json.loads(run_cli(*command, *versions, "--json").stdout)
    before, after = record["upgrade"]["before"], record["upgrade"]["after"]
    assert (before["version"], after["version"], record["release"]["version"]) == ("0.20.2", "0.36.0", "0.36.0")
    assert (after["verdict"], after["kernel"]) == ("does_not_fit", "flashinfer_cutedsl")
    assert before["verdict"] != "does_not_fit"
    assert before["kv_cache_bytes"] == planned(QWEN, "0.20.2", "H100")["memory"]["kv_cache_bytes"]
    flag, variable = record["upgrade"]["broken_flags"]
    assert "--calculate-kv-scales" in flag
    assert variable == "It no longer reads VLLM_USE_FLASHINFER_MOE_FP8."
    screen = run_cli(*command, *versions)
    assert screen.exit_code == 1
    assert "From FITS to DOES NOT FIT." in screen.stdout
    assert "takes the flag twice" in run_cli("layouts", *command[1:], *versions).stderr


def test_stored_facts_read_back_whole_after_a_release_is_put_between_others(tmp_path):
    first = {"0.9.0": {"a": 1, "b": None}, "0.11.0": {"a": 1, "c": [2]}}
    store(tmp_path / "first.json", first)
    (tmp_path / "first.json").rename(path := tmp_path / "second.json")
    store(path, {"0.10.0": {"b": 3}})
    path = path.rename(tmp_path / "third.json")
    assert {version: read_facts(path, version) for version in first} == first
    assert read_facts(path, "0.10.0") == {"b": 3}


def test_only_releases_after_our_oldest_count_as_missing():
    assert lacking(["0.9.0", "0.10.0"], ["0.11.0", "0.10.0", "0.9.1", "0.8.0"]) == ["0.9.1", "0.11.0"]


@pytest.mark.parametrize("releases", [VLLM, SGLANG], ids=ENGINES)
def test_every_part_has_every_release(releases):
    for path in releases.folder.glob("*.json"):
        assert list(json.loads(path.read_text())) == releases.versions, path.name
