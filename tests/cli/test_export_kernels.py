"""Exporting our own kernels, which happens only by name and only where they won."""

import dataclasses
import json
from pathlib import Path

import pytest

from moe_autotune.cache.store import store_results
from moe_autotune.cache.wins import describe_wins, won_tactics
from moe_autotune.core.problem import Problem
from moe_autotune.planning.plan import make_plan
from moe_autotune.readers.job import read_job
from tests.engines.contests import contest
from tests.support import B200, H100, TRITON_BACKENDS, run_cli

PROBLEM = Problem(num_experts=8, top_k=2, hidden_size=256, intermediate_size=128)
SHAPE = ("--num-experts", 8, "--top-k", 2, "--hidden-size", 256, "--intermediate-size", 128)


def stored(folder, engine="vllm", **options):
    cache = contest(PROBLEM, H100, engine, **options)
    store_results(folder, PROBLEM, cache.environment, cache.backends)
    return folder


def export(source, out, *options, engine="vllm"):
    return run_cli("export", source, "--engine", engine, "-o", out, "--json", *options)


@pytest.mark.parametrize("engine", TRITON_BACKENDS)
def test_its_settings_pass_verify_until_they_or_the_files_change(tmp_path, engine):
    out = tmp_path / "out"
    result = export(stored(tmp_path, engine, lost=(4, 64)), out, "--backend", "triton", engine=engine)
    (exported,) = json.loads(result.stdout)["exports"]
    assert exported["environment"]["MOE_AUTOTUNE_KERNELS"] == str(out)
    assert len(exported["environment"]) == 2  # the other names the tables for the buckets that we lost
    assert all(Path(file).is_file() for file in exported["files"])
    assert any("batches of 1 to 2 and 5 to 32 tokens" in note for note in exported["notes"])

    def verify(*words):
        settings = [f"{name}={value}" for name, value in exported["environment"].items()]
        job = *SHAPE, "--engine", engine, "--gpu", "H100", "--allow-untuned-sizes", *exported["flags"]
        return run_cli("verify", out, *settings, *job, *words)

    assert verify().exit_code == verify("--backend", "triton").exit_code == 0
    exported["environment"]["MOE_AUTOTUNE_KERNELS"] = tmp_path
    assert "neither this export nor a copy" in verify().stdout
    next((out / "plugin_kernels").iterdir()).write_text("{}")
    assert "has changed since it was exported" in verify().stdout


def test_an_export_that_does_not_name_them_is_what_it_was_without_them(tmp_path):
    both = json.loads(export(stored(tmp_path / "both"), tmp_path / "a").stdout)
    export(tmp_path / "both", tmp_path / "b", "--backend", "vllm_triton")
    assert [each["backend"] for each in both["exports"]] == ["vllm_triton"]
    first, second = ({path.name: path.read_bytes() for path in (tmp_path / name).rglob("*.json")} for name in "ab")
    assert first == second


def test_they_share_a_folder_with_the_engines_tables_in_either_order(tmp_path):
    out = tmp_path / "out"
    for options in (["--backend", "triton"], [], ["--backend", "triton"]):
        assert export(stored(tmp_path / "tuned"), out, *options).exit_code == 0
        assert len(list(out.rglob("*.cache.json"))) == 1
        assert run_cli("verify", out, "--gpu", "H100").exit_code == 0


@pytest.mark.parametrize(
    ("options", "engine", "complaint"),
    [({"cap": 2, "lost": (1, 2)}, "vllm", "in no bucket"), ({}, "sglang", "--backend triton --backend sglang_triton")],
)
def test_without_a_win_over_that_engine_nothing_is_written(tmp_path, options, engine, complaint):
    result = export(stored(tmp_path, **options), tmp_path / "out", "--backend", "triton", engine=engine)
    assert (result.exit_code, complaint in result.stderr, (tmp_path / "out").exists()) == (2, True, False)


def changed(cache, backend, **changes):
    result = dataclasses.replace(cache.backends[backend], **changes)
    return dataclasses.replace(cache, backends={**cache.backends, backend: result})


@pytest.mark.parametrize(
    ("ours_us", "theirs_us", "spread_us", "wins"),
    [(900, 1000, 0, True), (990, 1000, 0, False), (900, 1000, 150, False), (19, 20, 0, False), (17, 20, 0, True)],
)
def test_a_win_must_be_clear(ours_us, theirs_us, spread_us, wins):
    cache = contest(PROBLEM, H100, "vllm", cap=1)
    for backend, latency_us in (("triton", ours_us), ("vllm_triton", theirs_us)):
        (winner,) = cache.backends[backend].winners
        winner = dataclasses.replace(winner, latency_us=latency_us, spread_us=spread_us / 2)
        cache = changed(cache, backend, winners=(winner,))
    assert bool(won_tactics(cache, "vllm_triton")) == wins


def test_only_timings_of_one_size_and_one_routing_are_compared():
    cache = contest(PROBLEM, H100, "vllm")
    shorter = changed(cache, "vllm_triton", winners=cache.backends["vllm_triton"].winners[:3])
    assert describe_wins(shorter, "vllm_triton") == "1 to 4 tokens"
    assert won_tactics(changed(cache, "triton", settings={"routing": "zipf:1.2"}), "vllm_triton") == {}


def test_they_are_tuned_for_the_layer_that_sglang_builds_for_its_triton_kernel():
    plan = run_cli("plan", "sglang", "serve", "--model-path", "deepseek-v3", "--tp-size", 8, "--gpu", "B200", "--json")
    assert json.loads(plan.stdout)["kernel"]["name"] == "flashinfer_trtllm"  # which leaves the shared expert outside
    job = read_job({"model": "deepseek-v3", "engine": "sglang", "tp": 8}, Path())
    backends = make_plan(job, B200).tuning.backends
    assert backends["triton"].space.problem.num_experts == backends["sglang_triton"].space.problem.num_experts == 257
