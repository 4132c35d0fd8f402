import dataclasses
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from moe_autotune.cache.store import store_results
from moe_autotune.core.environment import Environment
from moe_autotune.core.problem import Problem
from moe_autotune.core.versions import installed_versions
from moe_autotune.export.provenance import PROVENANCE_NAME, Provenance
from tests.flashinfer_stand_in.layers import cache_for
from tests.support import H100, made_up_cache, run_cli

PROBLEM = Problem(num_experts=8, top_k=2, hidden_size=256, intermediate_size=128)
TABLE = "E=8,N=128,device_name=NVIDIA_H100_80GB_HBM3.json"


def store(folder, *backends, group=1, versions=None, device=H100, **changes):
    """`group` marks the Triton tactics, to tell one cache's from another's."""
    problem, results = dataclasses.replace(PROBLEM, **changes), {}
    for backend in backends:
        mark = {"GROUP_SIZE_M": group} if backend.endswith("_triton") else {}
        results |= made_up_cache(problem, device, backend, choose=lambda s, n, m=mark: s.default(n).changed(m)).backends
    return store_results(folder, problem, Environment(device, installed_versions() | (versions or {})), results)[0]


def export(source, out, *options, engine="vllm"):
    return run_cli("export", source, "--engine", engine, "-o", out, *options)


def group_in(table):
    return json.loads(table.read_text())["1"]["GROUP_SIZE_M"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.json")}


@pytest.mark.parametrize(
    ("engine", "variable", "flag"),
    [
        ("vllm", "VLLM_TUNED_CONFIG_FOLDER", "--moe-backend"),
        ("sglang", "SGLANG_MOE_CONFIG_DIR", "--moe-runner-backend"),
    ],
)
def test_the_printed_settings_survive_a_shell(tmp_path, monkeypatch, engine, variable, flag):
    monkeypatch.chdir(tmp_path)
    name = "my tables; $(true) 'x'"
    result = export(store(tmp_path, f"{engine}_triton"), name, engine=engine.upper())
    (line,) = [line for line in result.stdout.splitlines() if line.startswith("  export ")]
    assert shlex.split(line) == ["export", f"{variable}={tmp_path / name}"]
    assert f"\n  {flag} triton\n" in result.stdout
    assert result.exit_code == 0


@pytest.mark.parametrize("engine", ["vllm", "sglang", "flashinfer"])
def test_our_own_kernels_tactics_are_never_exported(tmp_path, engine):
    result = export(store(tmp_path, "triton"), tmp_path / "out", engine=engine)
    assert (result.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert "moe-autotune tune` with --backend" in result.stderr


def test_one_engines_tactics_are_not_exported_to_the_other(tmp_path):
    cache = store(tmp_path, "vllm_triton")
    assert "--backend sglang_triton" in export(cache, tmp_path / "out", engine="sglang").stderr
    assert "sglang cannot load" in export(cache, tmp_path / "out", "--backend", "vllm_triton", engine="sglang").stderr


def test_both_of_an_engines_backends_are_exported_the_faster_first(tmp_path):
    cache = made_up_cache(PROBLEM, H100, "flashinfer_cutlass")
    (result,) = cache.backends.values()
    halved = tuple(dataclasses.replace(winner, latency_us=winner.latency_us / 2) for winner in result.winners)
    for winners, order in [(halved, 1), (tuple(dataclasses.replace(w, latency_us=900.0) for w in halved), -1)]:
        store(tmp_path, "vllm_triton", "triton")
        store_results(
            tmp_path, PROBLEM, cache.environment, {cache.recommended: dataclasses.replace(result, winners=winners)}
        )
        answer = json.loads(export(tmp_path, tmp_path / "out", "--json").stdout)
        flags = [["--moe-backend", "flashinfer_cutlass"], ["--moe-backend", "triton"]]
        assert [each["flags"] for each in answer["exports"]] == flags[::order]
        assert all(Path(file).is_file() for each in answer["exports"] for file in each["files"])
        assert order < 0 or "vllm_triton took 2.00 times as long" in answer["notes"][0]
    assert len(export(tmp_path, tmp_path / "out").stdout.splitlines()) < 30
    only = json.loads(export(tmp_path, tmp_path / "only", "--backend", "vllm_triton", "--json").stdout)
    assert [each["backend"] for each in only["exports"]] == ["vllm_triton"]


@pytest.mark.parametrize(
    "other", [{"hidden_size": 512}, {"top_k": 4}, {"num_experts": 16, "ep_size": 2}, {"precision": "fp16"}]
)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_two_problems_with_one_name_are_refused_together_or_in_turn(tmp_path, engine, other):
    first, second = store(tmp_path, f"{engine}_triton"), store(tmp_path, f"{engine}_triton", **other)
    result = export(tmp_path, tmp_path / "out", engine=engine)
    assert (result.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert f"collide: {engine} reads {TABLE} for both" in result.stderr
    assert export(first, tmp_path / "out", engine=engine).exit_code == 0
    before = contents(tmp_path / "out")
    assert "collide" in export(second, tmp_path / "out", engine=engine).stderr
    assert contents(tmp_path / "out") == before


def test_an_uneven_split_gets_a_table_for_every_rank_and_the_same_bytes_each_time(tmp_path):
    for count in (3, 2):
        store(tmp_path, "vllm_triton", ep_size=3, num_local_experts=count)
    export(tmp_path, tmp_path / "out")
    before = contents(tmp_path / "out")
    assert sorted(path.name[:3] for path in before) == ["E=2", "E=3", "moe"]
    export(tmp_path, tmp_path / "out")
    assert contents(tmp_path / "out") == before


def test_a_later_export_keeps_other_problems_and_replaces_its_own(tmp_path):
    out = tmp_path / "out"
    export(store(tmp_path, "sglang_triton", versions={"triton": "9.0.0"}), out, engine="sglang")
    export(store(tmp_path, "sglang_triton", intermediate_size=64), out, engine="sglang")
    result = export(store(tmp_path, "sglang_triton", group=7), out, engine="sglang")
    assert "Kept from an earlier export" in result.stdout
    assert [group_in(table) for table in out.rglob(TABLE)] == [7]
    assert len(Provenance.load(out).files) == len(list(out.rglob("E=*")))
    assert len(list(out.rglob("E=8,N=64,*"))) == 2
    assert "holds an export for sglang" in export(store(tmp_path, "vllm_triton"), out).stderr


def test_a_table_that_we_did_not_write_is_replaced_only_on_request(tmp_path):
    cache, table = store(tmp_path, "vllm_triton", group=7), tmp_path / TABLE
    table.write_text("tuned by hand")
    assert "--overwrite" in export(cache, tmp_path).stderr
    assert table.read_text() == "tuned by hand"
    assert export(cache, tmp_path, "--overwrite").exit_code == 0
    assert group_in(table) == 7


def test_of_several_tunings_the_one_for_this_installation_is_exported(tmp_path):
    old = store(tmp_path, "vllm_triton", group=2, versions={"triton": "3.1.0"})
    assert "stale in this installation (triton: tuned for 3.1.0" in export(tmp_path, tmp_path / "old").stdout
    store(tmp_path, "vllm_triton", group=3, versions={"triton": "3.2.0"})
    assert "Name the one file" in export(tmp_path, tmp_path / "out").stderr
    current = store(tmp_path, "vllm_triton", group=4)
    os.utime(current, (0, old.stat().st_mtime - 60))
    assert export(tmp_path, tmp_path / "out").exit_code == 0
    assert group_in(tmp_path / "out" / TABLE) == 4


def test_cutlass_results_that_the_engine_would_never_run_are_left_out(tmp_path):
    cache = store(tmp_path, "sglang_triton", "flashinfer_cutlass", has_bias=True)
    answer = json.loads(export(cache, tmp_path / "out", "--json", engine="sglang").stdout)
    assert [each["backend"] for each in answer["exports"]] == ["sglang_triton"]
    assert "left out" in answer["notes"][0]
    assert export(cache, tmp_path / "out", "--backend", "flashinfer_cutlass", engine="sglang").exit_code == 2


def test_merging_keeps_the_entries_of_other_operators(tmp_path):
    theirs = tmp_path / "autotune_configs_dp0_rank0.json"
    theirs.write_text(json.dumps({"('fp8_gemm',)": ["GemmRunner", 3]}))
    assert (
        "--merge-into is for" in export(store(tmp_path, "vllm_triton"), tmp_path / "out", "--merge-into", theirs).stderr
    )
    cache_for(PROBLEM).save(fused := tmp_path / "fused.cache.json")  # as vLLM's own call needs them
    assert export(fused, tmp_path / "out", "--merge-into", theirs).exit_code == 0
    assert {runner for runner, _ in json.loads(theirs.read_text()).values()} == {"GemmRunner", "MoERunner"}


def test_bad_paths_are_bad_input(tmp_path):
    cache = store(tmp_path, "vllm_triton")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / PROVENANCE_NAME).write_text("{")
    for source, out, words in [
        (tmp_path / "absent", tmp_path / "out", "does not exist"),
        (tmp_path / "broken", tmp_path / "out", "holds no"),
        (cache, cache, "Cannot write"),
        (cache, tmp_path / ("x" * 300), "Cannot write"),
        (cache, tmp_path / "broken", "Delete it and export again"),
    ]:
        result = export(source, out)
        assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


def test_tables_are_exported_and_verified_without_torch(tmp_path):
    store(tmp_path, "vllm_triton")
    script = (
        "import sys; from moe_autotune.cli.main import cli\n"
        "cli(['export', '.', '--engine', 'vllm', '-o', 'out'], standalone_mode=False)\n"
        "cli(['verify', 'out', '--gpu', 'H100'], standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "Verification passed."), done.stderr


def test_a_record_of_format_1_still_loads():
    provenance = Provenance.load(Path(__file__).parent / "export_format_1")
    assert (provenance.engine, list(provenance.files)) == ("vllm", [TABLE])
    assert [(cache.problem, cache.buckets) for cache in provenance.caches] == [(PROBLEM, (1, 2))]
