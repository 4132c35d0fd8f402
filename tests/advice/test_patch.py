"""A patch, applied by the real tools, gives the advised server and copies nothing that may be a secret."""

import json
import shutil
import subprocess

import pytest
import yaml

from moe_autotune.advice.patch.patcher import NoPatchError, Patcher
from moe_autotune.export.config_map import ConfigMap
from moe_autotune.readers.job import read_job
from moe_autotune.server.change import Change

TABLES, MODEL = "VLLM_TUNED_CONFIG_FOLDER", "qwen3-30b-a3b"
CONFIG_MAP = ConfigMap({"E=128,N=384,block_shape=[128,128].json": "0"})
SERVICE = "services:\n  chat:\n    image: vllm/vllm-openai  # hush\n"
POD = """apiVersion: v1
kind: Pod
metadata: {name: chat}
spec:
  containers:
  - name: server
    image: vllm/vllm-openai
"""
CONTAINER = {"name": "a", "image": "vllm/vllm-openai", "args": [MODEL, "--api-key", "hush"]}
FILES = {
    "one line": f"export HF_TOKEN=hush\nvllm serve {MODEL} --port 8000 -tp 2 > vllm.log 2>&1 &\necho hush",
    "continued": f"#!/bin/bash\nKEY=hush exec vllm serve {MODEL} \\\n    -tp 2 \\\n    --api-key hush  # hush\n",
    "array": f'ARGS=(\n  {MODEL}\n  --api-key hush\n)\nvllm serve "${{ARGS[@]}}"\n',
    "function": f'run() {{ "$@"; }}\nrun pip install hush\nrun vllm serve {MODEL} -tp 2\n',
    "earlier values": f"export {TABLES}=/old\nvllm serve {MODEL} --moe-backend=marlin \\\n  --api-key hush\n",
    "evaluated": f'LINE="vllm serve {MODEL}"\necho $LINE\neval $LINE\n',
    "sudo": f"sudo -u me \\\n  vllm serve {MODEL} -tp 2\n",
    "docker": f"docker run --rm -e KEY=hush \\\n  vllm/vllm-openai:latest {MODEL} \\\n  --api-key hush\n",
    "docker on a line": f"docker run --gpus all -p 8000:8000 vllm/vllm-openai --model {MODEL} -tp ${{TP:-2}}\n",
    "two ranks": f"if nvidia-smi; then\n  vllm serve {MODEL}\nelse\n  vllm serve {MODEL} --headless\nfi\n",
    "plain scalar": f"{SERVICE}    command: {MODEL} --api-key hush\n  db:\n    image: hush",
    "folded": f"{SERVICE}    command: >\n      {MODEL}\n      --api-key hush\n\n    # hush\n    environment:\n"
    "      KEY: hush\n    volumes:\n      - hush:/data\n",
    "flow": f"{SERVICE}    command: [{MODEL}, -tp, '2']\n    environment: [{TABLES}=/old]\n    volumes: []\n",
    "listed": f"{SERVICE}    environment:\n    - KEY=hush\n    command:\n    - {MODEL}\n    - --api-key=hush",
    "pod": f"{POD}    args:\n      - {MODEL}\n      - --api-key\n      - hush\n"
    "    env:\n      - {name: KEY, value: hush}\n",
    "pod with a shell": f"{POD}    command: [sh, -c]\n    args:\n    - |\n      vllm serve {MODEL} \\\n"
    "        --api-key hush\n  volumes:\n  - name: hush\n    emptyDir: {}\n"
    "---\napiVersion: v1\nkind: Secret\nstringData: {a: hush}\n",
    "json": json.dumps({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [CONTAINER]}}, indent=2),
}


def job_in(folder, name="file"):
    return read_job({"model": name}, folder)


def diff_for(folder, text, name="file", config_map=CONFIG_MAP):
    (folder / "file").write_bytes(text.encode())
    job, tables = job_in(folder, name), folder / "tuned/tables"
    file, change = job.launch.file, Change(variables={TABLES: str(tables)}) | job.engine.naming("triton")
    return Patcher(file).diff(change, tables, config_map if "apiVersion" in text else None)


def apply(folder, diff, *tool):
    subprocess.run(tool or ["git", "apply", "--unidiff-zero"], input=diff.encode(), cwd=folder, check=True)
    return (folder / "file").read_bytes().decode()


@pytest.mark.parametrize(
    ("name", "line_end"),
    [(name, end) for name in FILES for end in ("\n", "\r\n") if end == "\n" or "image" in FILES[name]],
)
def test_the_patched_file_starts_the_advised_server(tmp_path, name, line_end):
    text = "\ufeff" * (line_end != "\n") + FILES[name].replace("\n", line_end)
    diff = diff_for(tmp_path, text)
    before = job_in(tmp_path)
    assert "hush" not in diff and (tmp_path / "file").read_bytes().decode() == text

    patched = apply(tmp_path, diff)
    if shutil.which("patch"):
        (tmp_path / "file").write_bytes(text.encode())
        assert apply(tmp_path, diff, "patch", "--fuzz=0", "file") == patched
    after = job_in(tmp_path)
    assert after.deployment == before.deployed(moe_backend="triton").deployment
    assert patched.count("hush") == text.count("hush") and "\n" not in patched.replace(line_end, "")
    folder = after.variables[TABLES]
    if "apiVersion" in text:
        assert after.launch.config_maps[folder][:2] == (CONFIG_MAP.name, CONFIG_MAP.keys)
    else:
        assert str((after.launch.mounts or {folder: folder})[folder]) == str(tmp_path / "tuned/tables")


def test_a_compose_file_gains_three_settings_and_a_relative_path(tmp_path):
    patched = apply(tmp_path, diff_for(tmp_path, FILES["plain scalar"]))
    assert yaml.safe_load(patched)["services"]["chat"] == {
        "image": "vllm/vllm-openai",
        "command": f"{MODEL} --api-key hush --moe-backend triton",
        "environment": [f"{TABLES}=/moe-autotune"],
        "volumes": ["./tuned/tables:/moe-autotune:ro"],
    }


def test_no_other_command_or_server_changes(tmp_path):
    assert "run pip install hush\n" in (patched := apply(tmp_path, diff_for(tmp_path, FILES["function"])))
    assert patched.startswith('run() { "$@"; }\n')
    two = f"vllm serve {MODEL} -tp 2 &\nvllm serve {MODEL} -tp 4 &\n"
    assert apply(tmp_path, diff_for(tmp_path, two, "file#1")).endswith(f"triton &\nvllm serve {MODEL} -tp 4 &\n")


def test_new_results_take_the_place_of_the_last_ones(tmp_path):
    once, newer = apply(tmp_path, diff_for(tmp_path, FILES["pod"])), ConfigMap({"E=8,N=1.json": "1"})
    twice = apply(tmp_path, diff_for(tmp_path, once, config_map=newer))
    assert yaml.safe_load(twice)["spec"]["volumes"] == [newer.volume] and len(twice.split("\n")) == len(
        once.split("\n")
    )


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"vllm serve {MODEL} --api-key hush", "may be a secret"),
        (f"vllm serve {MODEL} --api-key=-abc", "may be a secret"),
        (f"KEY=HUSH vllm serve {MODEL}", "may be a secret"),
        (f"vllm serve {MODEL} --api-key SEVEN=", "may be a secret"),
        (f"vllm serve {MODEL}  # hush", "may be a secret"),
        (f"{SERVICE}    command: [{MODEL}, --api-key, hush]", "may be a secret"),
        (f"ssh node vllm serve {MODEL}", "how the folder would reach"),
        (f"x-all: &all {{environment: [A=1]}}\n{SERVICE}    <<: *all\n    command: {MODEL}", "no place for VLLM_"),
        (f"x-all: &all [a:/a]\n{SERVICE}    volumes: *all\n    command: {MODEL}", "no place for the mount"),
    ],
    ids=range(9),
)
def test_it_says_why_no_safe_patch_can_be_made(tmp_path, text, reason):
    with pytest.raises(NoPatchError, match=reason):
        diff_for(tmp_path, text)
