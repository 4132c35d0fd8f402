"""`verify` approves only what a server will read, and `export` leaves nothing astray."""

import dataclasses
import json
import shutil
from unittest import mock

import pytest

from moe_autotune import InputError
from moe_autotune.cache import selection
from moe_autotune.export import table_folder
from moe_autotune.export.provenance import Provenance
from tests.support import H100, TINY, TINY_FLAGS, TRITON_BACKENDS, made_up_cache, run_cli

SERVE = {
    "vllm": (*TINY_FLAGS, "--gpu", "H100", "--moe-backend", "triton"),
    "sglang": (*TINY_FLAGS, "--gpu", "H100", "--engine", "sglang", "--moe-runner-backend", "triton"),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("VLLM_TUNED_CONFIG_FOLDER", "SGLANG_MOE_CONFIG_DIR", "VLLM_BATCH_INVARIANT"):
        monkeypatch.delenv(name, raising=False)


def export(tmp_path, engine="vllm", device=H100, cap=8192):
    made_up_cache(TINY, device, TRITON_BACKENDS[engine], cap).save(tmp_path / "a.cache.json")
    return run_cli("export", "a.cache.json", "--engine", engine, "-o", "out/exported")


def verify(*words, engine="vllm"):
    result = run_cli("verify", "out/exported", *words, *SERVE[engine], "--json")
    record = json.loads(result.stdout)
    assert result.exit_code == (not record["ok"])
    return [failure["kind"] for failure in record["failures"]], " ".join(record["notes"])


def test_the_folders_variable_must_name_the_export_or_a_copy(tmp_path, monkeypatch):
    export(tmp_path)
    shutil.copytree("out/exported", "copy")
    kinds, notes = verify()
    assert kinds == [] and "nor this environment sets VLLM_TUNED_CONFIG_FOLDER" in notes
    for folder in ("out/exported", tmp_path / "out/exported/", "$PWD/copy"):
        kinds, notes = verify(f"VLLM_TUNED_CONFIG_FOLDER={folder}")
        assert kinds == [] and "VLLM_TUNED" not in notes
    assert verify("VLLM_TUNED_CONFIG_FOLDER=out")[0] == ["unread"]
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "elsewhere")
    assert verify()[0] == ["unread"]
    assert verify("VLLM_TUNED_CONFIG_FOLDER=copy")[0] == []
    next((tmp_path / "copy").glob("E=*")).unlink()
    assert verify("VLLM_TUNED_CONFIG_FOLDER=copy")[0] == ["unread"]


@pytest.mark.parametrize(
    ("engine", "word", "kinds"),
    [
        ("vllm", "VLLM_BATCH_INVARIANT=1", ["unread"]),
        ("vllm", "VLLM_BATCH_INVARIANT=0", []),
        ("sglang", "--enable-deterministic-inference", ["unread"]),
    ],
)
def test_modes_that_ignore_tables_fail(tmp_path, engine, word, kinds):
    export(tmp_path, engine)
    assert verify(word, engine=engine)[0] == kinds


def test_what_tune_makes_by_default_passes_by_default_however_many_tokens_can_arrive(tmp_path):
    export(tmp_path)
    many = ("--max-num-batched-tokens", 32768)
    kinds, notes = verify(*many)
    assert kinds == [] and "Up to 32,768 tokens" in notes
    assert verify(*many, "--tune-max-num-tokens", "auto")[0] == ["size"]
    export(tmp_path, cap=4096)
    assert verify(*many)[0] == ["size"]


@pytest.mark.parametrize("engine", TRITON_BACKENDS)
@pytest.mark.parametrize("name", ["x/../../../../../escaped", "/abs", "a\0b", "a\nb/c", "x" * 300])
def test_a_device_name_steers_no_path(tmp_path, engine, name):
    result = export(tmp_path, engine, dataclasses.replace(H100, name=name), cap=1)
    written = [path.parent for path in tmp_path.parent.rglob("*E=16*") if tmp_path in path.parents]
    assert (result.exit_code, written) in ((2, []), (0, [tmp_path / "out/exported"]))  # vLLM replaces a slash itself
    assert not list(tmp_path.rglob("escaped*"))


@pytest.mark.parametrize("full_at", ["second table", "record"])
def test_an_export_that_met_a_full_disk_runs_again_even_with_newer_results(tmp_path, full_at):
    write = table_folder.write_atomically

    def write_until_full(path, text):
        if path.name.endswith("_down.json"):
            raise InputError("No space left on device.")
        write(path, text)

    full = (
        mock.patch.object(Provenance, "save", side_effect=InputError("No space left on device."))
        if full_at == "record"
        else mock.patch.object(table_folder, "write_atomically", write_until_full)
    )
    with full:
        assert export(tmp_path, "sglang", cap=4).exit_code == 2
    assert export(tmp_path, "sglang").exit_code == 0
    assert verify(engine="sglang")[0] == []


@pytest.mark.parametrize("backend", ["vllm_triton", "flashinfer_cutlass"])
def test_verifys_work_grows_in_step_with_the_caches(tmp_path, backend):
    def comparisons(count):
        for index in range(count):
            problem = dataclasses.replace(TINY, hidden_size=128, intermediate_size=128 * (index + 1))
            made_up_cache(problem, H100, backend, 1).save(tmp_path / f"{index}.cache.json")
        with mock.patch.object(selection, "_differences", wraps=selection._differences) as compared:
            assert run_cli("verify", tmp_path, "--gpu", "H100").exit_code == 0
        return compared.call_count

    assert 10 * comparisons(3) >= comparisons(30) > 0
