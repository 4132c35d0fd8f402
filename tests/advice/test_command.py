"""The command to paste, held to real bash: the server must get what the user's own command gave it, and our changes."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from moe_autotune.advice.command import (
    stored_command,
    verify_arguments,
    whole_command,
    with_changed_command,
    with_plugin_list,
)
from moe_autotune.readers.job import read_job
from moe_autotune.readers.launch.command_line import read_words
from moe_autotune.server.change import Change

FOLDER, FLAGS = "VLLM_TUNED_CONFIG_FOLDER", ["--moe-backend", "triton"]
MODEL = "qwen3-30b-a3b"
RECORDER = f"""#!{sys.executable} -S
import json, os, sys
variables = {{name: value for name, value in os.environ.items() if name not in ("_", "SHLVL", "OLDPWD")}}
print(json.dumps({{"words": sys.argv, "variables": variables}}))
"""
SCRIPTS = {
    "expansions": f"""
        export PATH=$HOME/venv/bin:$PATH
        export HF_TOKEN_READ=hush-1 DB_PWD='hush-$2' OTEL_EXPORTER_OTLP_HEADERS="Authorization=Bearer hush-3"
        CUDA_VISIBLE_DEVICES=0,1 exec vllm serve {MODEL} --port $PORT --download-dir ~/models -tp "${{TP:-2}}" \\
            --api-key hush-4 --root-path="/$USER/a b" --x '{{"url": "https://a/?sig=hush-5"}}' 2>&1""",
    "a sourced file and a folder": f"""
        set -euo pipefail
        cd "$HOME/venv" || exit 1
        source bin/activate
        : ${{NAME:=hush-1}}
        HOST=$(echo somewhere)
        vllm serve {MODEL} --host $HOST --served-model-name "$NAME" --uds "$(echo a b)" """,
    "functions and arrays": f"""
        PATH=~/venv/bin:$PATH
        ARGS=(--port "$PORT" --chat-template ~/t)
        ARGS+=(--kv-transfer-config '{{"password": "hush-1"}}')
        start() {{ local model=$1; shift; vllm serve "$model" "${{ARGS[@]}}" "$@"; }}
        for tp in 2; do KEY=hush-2 start {MODEL} -tp $tp -sc '{{"num_speculative_tokens": 1, "x": "hush-3"}}'; done""",
    "set -a, and an earlier value": f"""
        set -a; {FOLDER}=/old; VLLM_ANYTHING=hush-1; set +a
        {FOLDER}=/older nohup env {FOLDER}=/oldest ~/venv/bin/vllm serve {MODEL}""",
}
DOCKER = f"""export HF_TOKEN=hush-1
    docker run --rm --gpus all -p $PORT:8000 -v ~/models:/models -e HF_TOKEN -e KEY=hush-2 -e {FOLDER}=/old \\
        --device /dev/hush-3 vllm/vllm-openai:v0.35 --model {MODEL}"""


@pytest.fixture
def bash(tmp_path):
    """Runs a line, and gives what the server, or Docker, then got."""
    (tmp_path / "venv/bin").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    (tmp_path / "venv/bin/activate").write_text(f"export PATH={tmp_path}/venv/bin:$PATH VIRTUAL_ENV=on")
    for name in ("venv/bin/vllm", "bin/docker"):
        (tmp_path / name).write_text(RECORDER)
        (tmp_path / name).chmod(0o755)

    def run(line, **more):
        shell = {"PATH": f"{tmp_path}/bin:{os.defpath}", "HOME": str(tmp_path), "PORT": "8123", "USER": "me", **more}
        done = subprocess.run(["bash", "-c", line], env=shell, cwd=tmp_path, capture_output=True, text=True)
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    return run


def from_script(folder, script, *beside):
    (folder / "serve.sh").write_text(script)
    return read_job({"model": "serve.sh", **read_words(beside)[0]}, folder)


def from_line(line):
    return read_job({"server_args": line}, Path())


def typed(line):
    settings, loose = read_words(shlex.split(line))
    return read_job({**settings, "model": loose[0]} if loose else settings, Path())


def advised(job):
    return with_changed_command(job, Change(variables={FOLDER: "/my tables"}) | job.engine.naming("triton"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_server_gets_all_that_the_script_gave_it(tmp_path, bash, name):
    own = bash(SCRIPTS[name])
    pasted = bash(whole_command(advised(from_script(tmp_path, SCRIPTS[name])).launch))
    assert pasted == {"words": [*own["words"], *FLAGS], "variables": {**own["variables"], FOLDER: "/my tables"}}


def test_and_all_that_a_quoted_line_gave_it(bash):
    line = f"cd venv && PATH=~/venv/bin:$PATH vllm serve {MODEL} --port $PORT --uds '$PORT' --root-path ~/c"
    own, pasted = bash(line), bash(whole_command(advised(from_line(line)).launch))
    assert pasted == {"words": [*own["words"], *FLAGS], "variables": {**own["variables"], FOLDER: "/my tables"}}


def test_typed_words_are_not_expanded_a_second_time(bash):
    line = f"A='$b c' env 'D=`e`' venv/bin/vllm serve {MODEL} --api-key 'pa$word' --f '*' --moe_backend=marlin"
    own, pasted = bash(line), bash(whole_command(advised(typed(line)).launch))
    assert pasted["words"] == [*own["words"][:-1], *FLAGS]
    assert pasted["variables"] == {**own["variables"], FOLDER: "/my tables"}


@pytest.mark.parametrize("is_script", [True, False])
def test_the_variable_and_its_folder_go_into_the_container(tmp_path, bash, is_script):
    own = bash(DOCKER)
    pasted = bash(whole_command(advised(from_script(tmp_path, DOCKER) if is_script else from_line(DOCKER)).launch))
    program, run, *rest = own["words"]
    del rest[rest.index(f"{FOLDER}=/old") - 1 : rest.index(f"{FOLDER}=/old") + 1]
    ours = ["-e", f"{FOLDER}=/my tables", "-v", "/my tables:/my tables"]
    assert pasted == {"words": [program, run, *ours, *rest, *FLAGS], "variables": own["variables"]}


@pytest.mark.parametrize("program", ["vllm serve", "python3 -u -m vllm.entrypoints.openai.api_server --model"])
def test_the_variable_comes_after_what_would_drop_it(program):
    job = typed(f"sudo -u me {program} {MODEL}")
    command = whole_command(with_changed_command(job, Change(variables={FOLDER: "/t"})).launch)
    assert command == f"sudo -u me env {FOLDER}=/t {program} {MODEL}"


@pytest.mark.parametrize("script", [*SCRIPTS.values(), DOCKER])
def test_what_is_stored_holds_no_value_that_we_do_not_read(tmp_path, script):
    job = advised(from_script(tmp_path, script))
    assert "hush-" in whole_command(job.launch)
    assert "hush-" not in stored_command(job.launch) + verify_arguments(job.launch) + repr(job)
    assert typed(verify_arguments(job.launch)).deployment == job.deployment


def test_a_stored_command_stops_until_it_is_given_those_values(bash):
    line = f"DB_PWD=hush-1 venv/bin/vllm serve {MODEL} --port $PORT --api-key=hush-2 -tp 2"
    job = advised(from_line(line))
    assert re.search(r"YOUR_\w+: parameter", bash(stored_command(job.launch)))
    assert (
        bash(stored_command(job.launch), YOUR_DB_PWD="hush-1", YOUR_API_KEY="hush-2")["words"]
        == (bash(whole_command(job.launch))["words"])
    )


def test_what_overruled_the_script_is_in_the_command(tmp_path, bash):
    script = f"GPUS=$(nproc); venv/bin/vllm serve {MODEL} -tp $GPUS --max-model-len 8192 -ep"
    beside = "GPUS=2", "--max-model-len", "4K", "--no-enable-expert-parallel", "VLLM_USE_DEEP_GEMM=0", "--deterministic"
    job = from_script(tmp_path, script, *beside)
    pasted = bash(whole_command(job.launch))
    assert pasted["words"][3:] == ["-tp", "2", "--max-model-len", "4096", "--no-enable-expert-parallel"]
    assert pasted["variables"]["VLLM_USE_DEEP_GEMM"] == "0"
    checked = typed(verify_arguments(job.launch))
    assert (checked.deployment, checked.problems()) == (job.deployment, job.problems())


def test_a_list_of_plugins_gains_ours():
    job = typed(f"VLLM_PLUGINS=other vllm serve {MODEL}")
    job = with_changed_command(job, with_plugin_list(job, Change(variables={"MOE_AUTOTUNE_FLASHINFER": "/t"})))
    assert "VLLM_PLUGINS=other,moe_autotune vllm" in whole_command(job.launch)
    assert "VLLM_PLUGINS=other " not in whole_command(job.launch)


@pytest.mark.parametrize(
    "script",
    [
        f"if nvidia-smi -L | grep -q H100; then export A=1; fi; vllm serve {MODEL}",
        f"docker run image bash -c 'pip install x && vllm serve {MODEL}'",
        f"read -r NAME; vllm serve {MODEL} --served-model-name $NAME",
        f"services:\n  server: {{image: vllm/vllm-openai, command: {MODEL}}}",
    ],
)
def test_no_command_is_given_where_no_one_line_would_do_the_same(tmp_path, script):
    job = advised(from_script(tmp_path, script))
    assert (whole_command(job.launch), stored_command(job.launch)) == (None, None)
    assert typed(verify_arguments(job.launch)).variables[FOLDER] == "/my tables"
