import dataclasses
import json

import pytest

from moe_autotune.cache.store import store_results
from moe_autotune.core.environment import Environment, describe_device
from moe_autotune.core.problem import Problem
from moe_autotune.core.versions import installed_versions
from moe_autotune.export.provenance import PROVENANCE_NAME
from tests.support import B200, H100, made_up_cache, run_cli

MIXTRAL = Problem(num_experts=8, top_k=2, hidden_size=4096, intermediate_size=14336)
DEPLOYMENT = ("mixtral-8x7b", "--gpu", "H100", "--max-num-batched-tokens", 64)


def store(folder, backend="vllm_triton", device=H100, versions=None, **changes):
    problem = dataclasses.replace(MIXTRAL, **{"num_local_experts": 0, **changes})
    results = made_up_cache(problem, device, backend).backends
    return store_results(folder, problem, Environment(device, installed_versions() | (versions or {})), results)[0]


def exported(folder, engine="vllm"):
    assert run_cli("export", folder, "--engine", engine, "-o", folder / "out").exit_code == 0
    return folder / "out"


def verify(*args):
    """The reasons by kind, after checking that text, JSON and exit status agree."""
    result, text = run_cli("verify", *args, "--json"), run_cli("verify", *args)
    answer = json.loads(result.stdout)
    assert result.exit_code == text.exit_code == int(not answer["ok"]) == int(bool(answer["failures"]))
    assert all(line in text.stdout for failure in answer["failures"] for line in failure["reason"].splitlines())
    return {failure["kind"]: failure["reason"] for failure in answer["failures"]}


@pytest.fixture(params=["cache", "export"])
def results(request, tmp_path):
    """The folder to verify, once its caches are stored."""
    return lambda: exported(tmp_path) if request.param == "export" else tmp_path


@pytest.mark.parametrize("backend", ["vllm_triton", "flashinfer_cutlass"])
def test_results_pass_for_the_deployment_that_they_were_tuned_for(tmp_path, results, backend):
    store(tmp_path, backend)
    assert verify(results(), *DEPLOYMENT) == verify(results()) == {}


def test_backends_are_named_as_for_tune(tmp_path):
    cache, job = store(tmp_path), tmp_path / "job.yaml"
    assert verify(cache, *DEPLOYMENT, "--backend", "vLLM-triton") == {}
    assert run_cli("export", cache, "--engine=vllm", "--backend=vLLM-triton", "-o", tmp_path / "out").exit_code == 0
    job.write_text("backends: [vllm_triton, flashinfer_cutlass]")
    assert "no flashinfer_cutlass results" in verify(cache, *DEPLOYMENT, "--config", job)["backend"]


def test_what_was_not_checked_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    text = run_cli("verify", store(tmp_path)).stdout
    assert "No GPU is visible" in text
    assert "No model was given" in text
    assert "Without --moe-backend" in run_cli("verify", exported(tmp_path), *DEPLOYMENT).stdout


def test_another_library_version_is_stale(tmp_path, results):
    """A configuration that gained on Triton 3.1 lost on 3.2 (SGLang pull request 5716)."""
    store(tmp_path, versions={"triton": "3.1.0"})
    assert "triton: tuned for 3.1.0" in verify(results(), "--gpu", "H100")["stale"]
    store(tmp_path)
    assert verify(results(), *DEPLOYMENT) == {}


def test_another_gpu_is_stale(tmp_path, results):
    store(tmp_path, device=B200)
    assert "device: tuned for NVIDIA B200" in verify(results(), *DEPLOYMENT)["stale"]
    assert verify(results(), "--gpu", "b200") == {}


def test_a_cpu_cache_is_checked_against_this_cpu(tmp_path):
    here = describe_device("cpu")
    assert verify(store(tmp_path, "cpu", here)) == {}
    assert list(verify(tmp_path, *DEPLOYMENT)) == ["stale"]
    assert list(verify(store(tmp_path, "cpu", dataclasses.replace(here, name="Z80")))) == ["stale"]


def test_another_shape_is_named_field_by_field(tmp_path, results):
    store(tmp_path)
    failures = verify(results(), *DEPLOYMENT, "-tp", 2)
    assert list(failures) == ["shape"]
    assert "intermediate_size: tuned for 14336, but here it is 7168" in failures["shape"]


def test_a_table_that_the_engine_would_load_for_another_shape_collides(tmp_path):
    store(tmp_path, hidden_size=2048)
    failures = verify(exported(tmp_path), *DEPLOYMENT)
    assert list(failures) == ["shape", "collision"]
    assert "would load E=8,N=14336" in failures["collision"]


def test_caches_that_need_one_table_collide(tmp_path):
    first = store(tmp_path)
    store(tmp_path, top_k=4)
    assert list(verify(tmp_path, "--gpu", "H100")) == list(verify(tmp_path, *DEPLOYMENT)) == ["collision"]
    assert verify(first, *DEPLOYMENT) == {}


def test_every_rank_of_an_uneven_split_must_be_covered(tmp_path, results):
    """Ranks that hit a cache once skipped a collective that the others waited on (vLLM pull request 54618)."""
    uneven = ("mixtral-8x7b", "--gpu", "H100", "-dp", 3, "-ep", "--max-num-batched-tokens", 16)
    store(tmp_path, ep_size=3)
    assert "EP ranks 2 to 2" in verify(results(), *uneven)["rank"]
    assert list(verify(results(), "--gpu", "H100")) == ["rank"]
    store(tmp_path, ep_size=3, num_local_experts=2)
    assert verify(results(), *uneven) == {}


def test_tokens_gathered_over_ranks_must_be_covered(tmp_path, results):
    """Tuning once ended at 8,192 while DP4 delivered 32,768 (vLLM pull request 47427)."""
    store(tmp_path, ep_size=4)
    assert verify(results(), *DEPLOYMENT, "-tp", 4, "-ep") == {}
    assert "Up to 256 tokens reach" in verify(results(), *DEPLOYMENT, "-dp", 4, "-ep")["size"]
    assert verify(results(), *DEPLOYMENT, "-dp", 4, "-ep", "--allow-untuned-sizes") == {}


def test_the_backend_that_the_engine_will_run_must_be_there(tmp_path, results):
    store(tmp_path)
    assert verify(results(), *DEPLOYMENT, "--moe-backend", "triton") == {}
    assert "no flashinfer_cutlass" in verify(results(), *DEPLOYMENT, "--moe-backend", "flashinfer_cutlass")["backend"]
    assert list(verify(results(), "--backend", "triton")) == ["backend"]


def test_an_export_is_for_one_engine_and_the_backends_that_read_it(tmp_path):
    store(tmp_path, "sglang_triton")
    out, deployment = exported(tmp_path, "sglang"), ("mixtral-8x7b", "--gpu", "H100", "--chunked-prefill-size", 64)
    assert verify(out, *deployment, "--moe-runner-backend", "triton") == {}
    assert "nothing reads the export" in verify(out, *deployment, "--moe-runner-backend", "deep_gemm")["backend"]
    assert "is for sglang" in verify(out, *DEPLOYMENT, "--engine", "vllm")["backend"]


def test_results_for_other_models_engines_and_devices_do_not_matter_to_a_deployment(tmp_path):
    store(tmp_path)
    store(tmp_path, "sglang_triton", versions={"sglang": "0.1"})
    store(tmp_path, "triton", B200, hidden_size=2048)
    store(tmp_path, "cpu", describe_device("cpu"))
    assert verify(tmp_path, *DEPLOYMENT) == {}


def test_an_exports_files_may_be_moved_and_resaved_but_not_changed_or_lost(tmp_path):
    store(tmp_path)
    store(tmp_path, "flashinfer_cutlass")
    out = exported(tmp_path).rename(tmp_path / "moved")
    (table,) = out.glob("E=*")
    rows = json.loads(table.read_text())
    table.write_bytes(json.dumps(rows, indent=1).replace("\n", "\r\n").encode())
    assert verify(out / PROVENANCE_NAME, *DEPLOYMENT) == {}
    table.write_text(json.dumps({**rows, "1": rows["64"]}))
    assert "has changed" in verify(out, *DEPLOYMENT)["damaged"]
    table.unlink()
    assert table.name in verify(out, *DEPLOYMENT)["damaged"]
    table.write_text(json.dumps(rows))
    (out / "flashinfer_autotune.json").write_text("{}")
    assert "has lost or changed" in verify(out, *DEPLOYMENT)["damaged"]


def test_a_table_with_a_byte_order_mark_fails_because_the_engines_raise_on_it(tmp_path):
    store(tmp_path)
    (table,) = (out := exported(tmp_path)).glob("E=*")
    table.write_text(table.read_text(), encoding="utf-8-sig")
    assert table.name in verify(out, *DEPLOYMENT)["damaged"]


def test_a_damaged_cache_fails_beside_others_and_is_bad_input_alone(tmp_path):
    store(tmp_path)
    (torn := tmp_path / "torn.cache.json").write_text('{"format": ')
    assert "torn.cache.json" in verify(tmp_path, *DEPLOYMENT)["damaged"]
    for path in (torn, tmp_path / "absent", tmp_path / ("x" * 300)):
        result = run_cli("verify", path)
        assert (result.exit_code, result.stderr[:6]) == (2, "Error:")


@pytest.mark.parametrize("name", ["../outside.json", "/outside.json"])
def test_a_record_cannot_point_outside_its_folder(tmp_path, name):
    store(tmp_path)
    record = exported(tmp_path) / PROVENANCE_NAME
    record.write_text(json.dumps({**json.loads(record.read_text()), "files": {name: "0"}}))
    assert "outside the export" in run_cli("verify", record).stderr


QWEN3 = {"num_experts": 128, "top_k": 8, "hidden_size": 2048, "intermediate_size": 768}
SMALL_BATCHES = "--max-num-batched-tokens 32"


@pytest.mark.parametrize(
    ("backend", "changes", "line", "words"),
    [
        ("vllm_triton", {"ep_size": 2}, "-dp 2 -ep --all2all-backend deepep_low_latency", "its batched kernel"),
        ("flashinfer_cutlass", {}, "--enable-lora --moe-backend flashinfer_cutlass", "ignores --moe-backend"),
        (
            "flashinfer_cutlass",
            {"ep_size": 2},
            "-dp 2 -ep --all2all-backend deepep_v2 --moe-backend flashinfer_cutlass",
            "with deepep_v2",
        ),
        (
            "flashinfer_cutlass",
            {"ep_size": 4, "tp_size": 2, "intermediate_size": 384},
            "--engine sglang --tp 8 --ep 4 --moe-runner-backend flashinfer_cutlass",
            "--ep-size to be 1 or --tp-size",
        ),
    ],
)
def test_results_for_a_kernel_that_the_engine_will_not_run_fail(tmp_path, backend, changes, line, words):
    store(tmp_path, backend, **QWEN3 | changes)
    assert words in verify(tmp_path, *f"qwen3-30b-a3b --gpu H100 {SMALL_BATCHES} {line}".split())["backend"]


def test_a_command_that_the_engine_refuses_fails(tmp_path):
    store(tmp_path)
    assert "--max-model-len" in verify(tmp_path, *DEPLOYMENT, "--max-model-len", "1M")["refused"]


def test_deepep_pads_the_hidden_size_and_sends_only_local_tokens(tmp_path):
    line = f"qwen3-30b-a3b --hidden-size 2688 --gpu H100 {SMALL_BATCHES} -dp 2 -ep --moe-backend triton"
    store(tmp_path, **QWEN3 | {"ep_size": 2, "hidden_size": 2688})
    assert verify(tmp_path, *line.split()) == {}
    with_deepep = [*line.split(), "--all2all-backend", "deepep_high_throughput"]
    assert "2816" in verify(tmp_path, *with_deepep)["shape"]
    store(tmp_path / "deepep", **QWEN3 | {"ep_size": 2, "hidden_size": 2816, "only_local_tokens": True})
    assert verify(tmp_path / "deepep", *with_deepep) == {}


def test_sglangs_triton_results_are_for_the_layer_that_it_builds_for_that_kernel(tmp_path):
    shard = {"hidden_size": 7168, "intermediate_size": 256, "precision": "fp8_block", "tp_size": 8}
    line = ["deepseek-v3", "--gpu", "B200", "--engine", "sglang", "--tp", 8, "--page-size", 32, *SMALL_BATCHES.split()]
    store(tmp_path, "sglang_triton", B200, num_experts=257, top_k=9, **shard)
    assert verify(tmp_path, *line, "--moe-runner-backend", "triton") == {}
    assert "SGLang runs flashinfer_trtllm on this GPU" in run_cli("verify", tmp_path, *line).stdout


def test_an_export_that_would_hide_a_bundled_table_fails_and_none_is_made_without_them(tmp_path, monkeypatch):
    store(tmp_path, "sglang_triton")
    out = exported(tmp_path, "sglang")
    record = json.loads((out / PROVENANCE_NAME).read_text())
    copy = next(name for name in record["files"] if "A100" in name)
    del record["files"][copy]  # as if a later SGLang had brought it
    (out / copy).unlink()
    (out / PROVENANCE_NAME).write_text(json.dumps(record))
    assert "would hide 1 of" in verify(out)["damaged"]
    monkeypatch.setattr("moe_autotune.export.triton_tables._bundled_root", lambda engine: None)
    refusal = run_cli("export", tmp_path, "--engine", "sglang", "-o", tmp_path / "other")
    assert refusal.exit_code == 2 and "where SGLang is installed" in refusal.stderr
