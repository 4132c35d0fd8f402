"""The folder to ship has what the server reads and no more, and `verify` takes it."""

import json
from pathlib import Path

from moe_autotune.export.provenance import PROVENANCE_NAME
from moe_autotune.export.stored import Stored
from moe_autotune.export.trimming import moved_change, write_trimmed
from moe_autotune.export.writer import export_caches
from moe_autotune.readers.job import read_job
from moe_autotune.server.change import Change
from tests.advice.machine import without_slow_parts
from tests.support import H100, made_up_cache, run_cli

SGLANG = "sglang serve --model-path qwen3-30b-a3b"
DRAFT = " --speculative-algorithm EAGLE3 --speculative-draft-model-path draft"


def trimmed(folder, line, backend):
    """The names of its files, and the export's change."""
    job = read_job({"server_args": line}, folder)
    made_up_cache(job.running(backend).problems(H100)[0], H100, backend, 2).save(folder / "a.cache.json")
    (export,) = export_caches([folder / "a.cache.json"], job.engine.name, folder / "all", backend=backend).exports
    write_trimmed(export, folder / "all", folder / "ship", job)
    files = [path for path in (folder / "ship").rglob("*") if path.is_file() and path.name != PROVENANCE_NAME]
    return sorted(path.name for path in files), moved_change(export.change, folder / "all", folder / "ship")


def failures(folder, line, change: Change):
    words = [*change.text.split()[: len(change.variables)], *line.split(), *change.flag_words]
    result = run_cli("verify", folder / "ship", "--gpu", "H100", "--allow-untuned-sizes", "--json", *words)
    return [failure["reason"] for failure in json.loads(result.stdout)["failures"]]


def test_sglangs_own_tables_come_along_only_for_a_draft_model(tmp_path):
    names, change = trimmed(tmp_path, SGLANG, "sglang_triton")
    assert {name.removesuffix("_down.json").removesuffix(".json") for name in names} == {
        "E=128,N=768,device_name=NVIDIA_H100_80GB_HBM3"
    }
    assert not failures(tmp_path, SGLANG, change)
    assert "hide the draft model's tables" in "".join(failures(tmp_path, SGLANG + DRAFT, change))


def test_the_plugin_needs_only_its_cache(tmp_path):
    with without_slow_parts():
        (name,), change = trimmed(tmp_path, "vllm serve qwen3-30b-a3b", "flashinfer_cutlass")
    assert name.endswith(".cache.json") and change.variables == {"MOE_AUTOTUNE_CACHE": str(tmp_path / "ship")}
    assert not failures(tmp_path, "vllm serve qwen3-30b-a3b", change)


def test_a_record_of_format_2_still_loads():
    stored = Stored.load(Path(__file__).parent / "trimmed_format_2")
    assert (stored.export.is_trimmed, stored.damage, len(stored.export.files)) == (True, (), 1)
