"""`verify` fails where the server would not load the export, and only there."""

import json
import shlex

import pytest

from tests.support import H100, TINY, TINY_FLAGS, TRITON_BACKENDS, made_up_cache, run_cli

TABLES = "VLLM_TUNED_CONFIG_FOLDER"
SERVE = "vllm serve --moe-backend triton"
IMAGE = "vllm/vllm-openai:v0.35 --moe-backend triton"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (TABLES, "VLLM_PLUGINS", "MOE_AUTOTUNE_CACHE"):
        monkeypatch.delenv(name, raising=False)


def export(tmp_path, backend=TRITON_BACKENDS["vllm"]):
    made_up_cache(TINY, H100, backend, 8192).save(tmp_path / "a.cache.json")
    assert run_cli("export", "a.cache.json", "--engine", "vllm", "-o", "out").exit_code == 0


def unread(line):
    """Why it fails, which must be for no other kind of reason."""
    result = run_cli("verify", "out", *TINY_FLAGS, "--gpu", "H100", "--json", *shlex.split(line))
    failures = json.loads(result.stdout)["failures"]
    assert result.exit_code == bool(failures) and {failure["kind"] for failure in failures} <= {"unread"}
    return " ".join(failure["reason"] for failure in failures)


def test_a_serve_command_needs_the_variable_and_the_flag(tmp_path):
    export(tmp_path)
    assert not unread(f"{TABLES}=out {SERVE}")
    assert f"gets no {TABLES}" in unread(SERVE)
    assert "Without --moe-backend triton" in unread(f"{TABLES}=out vllm serve --enforce-eager")


def test_the_shells_variable_counts_only_where_it_reaches_the_server(tmp_path, monkeypatch):
    export(tmp_path)
    monkeypatch.setenv(TABLES, str(tmp_path / "out"))
    assert not unread(SERVE) + unread(f"docker run -e {TABLES} {IMAGE}")
    for line in (f"sudo {SERVE}", f"docker run {IMAGE}", f"{TABLES}=out docker run {IMAGE}"):
        assert f"gets no {TABLES}" in unread(line)


def test_a_path_in_a_container_is_followed_through_its_mounts(tmp_path):
    export(tmp_path)
    (tmp_path / "other").mkdir()
    assert not unread(f"docker run -e {TABLES}=/in/out -v {tmp_path}:/in:ro {IMAGE}")
    assert "neither this export" in unread(f"docker run -e {TABLES}=/in/other -v {tmp_path}:/in {IMAGE}")


def test_a_manifest_may_name_a_folder_that_only_its_container_has(tmp_path):
    export(tmp_path)
    container = {"name": "server", "image": "vllm/vllm-openai", "args": ["--moe-backend", "triton"]}
    for variables, expected in (([{"name": TABLES, "value": "/mounted/tables"}], False), ([], True)):
        pod = {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{**container, "env": variables}]}}
        (tmp_path / "pod.yaml").write_text(json.dumps(pod))
        assert bool(unread("pod.yaml")) is expected


@pytest.mark.parametrize(
    ("listed", "is_loaded"), [("other", False), ("", False), ("a, moe_autotune", False), ("a,moe_autotune", True)]
)
def test_verify_and_plan_agree_on_a_list_of_plugins(tmp_path, listed, is_loaded):
    export(tmp_path, "flashinfer_cutlass")
    line = f"VLLM_PLUGINS='{listed}' MOE_AUTOTUNE_CACHE=out vllm serve --moe-backend flashinfer_cutlass"
    assert ("VLLM_PLUGINS does not list moe_autotune" not in unread(line)) is is_loaded
    plan = json.loads(run_cli("plan", *TINY_FLAGS, "--gpu", "H100", "--json", *shlex.split(line)).stdout)
    assert ("does not list" not in " ".join(plan["ignored"])) is is_loaded
