import os
import shlex
import shutil
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_autotune.core.errors import InputError
from moe_autotune.readers.job import read_job
from moe_autotune.readers.launch.search import Search
from moe_autotune.readers.user_values import Origin, gather

AS_BASH_READS_THEM = {
    "defaults": """#!/usr/bin/env bash
        # Don't edit: it's generated \u2014 by hand.
        set -euo pipefail
        MODEL="${MODEL:-Qwen/Qwen3-30B-A3B}"; TP=${1:-4}
        : "${PORT:=8000}"
        export VLLM_USE_DEEP_GEMM=0 VLLM_A="a  b"
        VLLM_NOT_EXPORTED=1
        echo "Running vllm serve $MODEL -tp 99"
        VLLM_B=2 exec vllm serve "$MODEL" \\
            --tensor-parallel-size "$TP" --port $PORT \\
            --max-model-len $((TP * 2 * 1024)) ${EXTRA:-} "$@" 2>&1 >/dev/null | cat""",
    "arrays": """
        EP=true NAME='my model'
        ARGS=(
          --served-model-name "$NAME"  # what clients ask for
          -cc '{"mode": 3}' --x "{\\"a\\": \\"$EP\\"}"
        )
        if [[ "$EP" == t* ]]; then ARGS+=(-ep); elif true; then ARGS+=(--no); else ARGS=(); fi
        [ -n "$UNSET" ] && ARGS+=(--never)
        [ -z "$DP" ] && DP=2 || DP=3
        FLAGS="-dp $DP"; FLAGS+=" --seed 1"
        vllm serve m "${ARGS[@]}" $FLAGS ${EP:+--enable-eplb} ${UNSET:+--never} &
        wait""",
    "functions": """
        usage() { cat <<-EOF
\tIt's for: vllm serve other -tp 1
\tEOF
        }
        function serve {
          local model=$1; shift
          vllm serve "$model" -tp $TP "$@"
        }
        while [[ $# -gt 0 ]]; do
          case $1 in --tp) TP=$2; shift 2;; -h|--help) usage;; esac
        done
        SIZE=big
        case "$SIZE" in small) TP=1;; (b*|huge) TP=8 ;; *) TP=2;; esac
        tweak() { local TP=3; [ $SIZE = big ] && return; export VLLM_D=1; }; tweak
        VLLM_C=3 serve m --max-num-seqs 4""",
    "inner shells": """
        export VLLM_A=1 TP=2; HIDDEN=8
        (export VLLM_SUBSHELL=1)
        CMD="vllm serve m -tp \\$TP -dp \\${HIDDEN:-1}"
        cd . && env VLLM_B=2 bash -ec "$CMD"' "$@"' name --seed 3""",
    "eval": """
        set -a; VLLM_A=1; set +a; VLLM_B=2; export VLLM_C=3; unset VLLM_C
        for flag in -ep --enable-eplb; do FLAGS="${FLAGS:-} $flag"; done
        eval "vllm serve m $FLAGS -cc '{\\"a\\": 1}'" """,
}
RECORDER = """#!/bin/sh
printf '%s\\0' vllm "$@" > "$RECORD.words"
env | grep ^VLLM_ > "$RECORD.variables"
"""


def read(folder, script, name="serve.sh", **more):
    (folder / "serve.sh").write_text(script)
    return gather({"model": name, **more}, Origin(folder))


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("name", AS_BASH_READS_THEM)
def test_the_words_and_variables_are_those_that_bash_gives_the_server(tmp_path, name):
    user = read(tmp_path, AS_BASH_READS_THEM[name])
    (tmp_path / "vllm").write_text(RECORDER)
    (tmp_path / "vllm").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "RECORD": str(tmp_path / "got")}
    subprocess.run(["bash", tmp_path / "serve.sh"], env=environment, check=True)
    words = [*user.launch.program, *(word for argument in user.launch.arguments for word in argument.words)]
    assert words == (tmp_path / "got.words").read_text().split("\0")[:-1]
    lines = (tmp_path / "got.variables").read_text().splitlines()
    assert user.variables == dict(line.split("=") for line in lines)


@pytest.mark.parametrize(
    "script",
    [
        "$ VLLM_A=1 vllm serve m \\\n  --tensor-parallel-size 2",
        "docker pull vllm/vllm-openai:v1\nexport VLLM_A=1 VLLM_HOST_ONLY=1\n"
        "docker run --ulimit memlock=-1 -e VLLM_A vllm/vllm-openai:v1 --model m -tp 2",
        "docker run --env=VLLM_A=1 --entrypoint bash vllm/vllm-openai -c 'pip install x; vllm serve m -tp 2'",
        "#SBATCH --gpus=2\npkill -f 'vllm serve'\nexport VLLM_A=1\nsrun python -m vllm.entrypoints.openai.api_server "
        "--model m -tp 2 --port $(free_port) --host `hostname` --api-key $KEY",
        "ssh node 'VLLM_A=1 nohup vllm serve m -tp 2 > log &'",
        'DIR=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)\n. "$DIR/env.sh"\nsource venv/bin/activate\n'
        "vllm serve m -tp $TP",
        'export VLLM_A=1\nif [ "$RANK" = 0 ]; then vllm serve m -tp 2; else vllm serve m -tp 2 --headless; fi',
        "if [ -f env.sh ]; then . ./env.sh; fi\npython -m vllm.entrypoints.cli.main serve m -tp $TP",
        "if [ -d /data ]; then export VLLM_A=1 TP=2; else exit 1; fi\nvllm serve m -tp $TP",
        "PORT=\"$(python3 - <<'PY'\n# It's free\nPY\n)\"\nVLLM_A=1 vllm serve m -tp 2 --port $PORT",
    ],
    ids=["page", "docker", "docker shell", "slurm", "ssh", "sourced", "leader", "if sourced", "or exit", "here"],
)
def test_however_the_server_is_started(tmp_path, script):
    (tmp_path / "env.sh").write_text("export VLLM_A=1\nTP=2")
    user = read(tmp_path, script)
    assert (user.get("model"), user.get("tensor_parallel_size"), user.variables) == ("m", 2, {"VLLM_A": "1"})


def test_nothing_is_run(tmp_path):
    touch = f"touch {tmp_path}/ran"
    read(tmp_path, f"{touch}; A=$({touch}); eval '{touch}'; python -m sglang.launch_server --model m --x `{touch}`")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("TP=$(nproc)\nvllm serve m -tp $TP", "gives -tp.* as TP=VALUE"),
        ("TP=1; if nvidia-smi; then TP=2; fi; vllm serve m -tp $TP", "as TP=VALUE"),
        ("TP=1; f() { [ -f x ] && return; TP=2; }; f; vllm serve m -tp $TP", "as TP=VALUE"),
        ("TP=1; is_big() { grep -q H200 x; }; is_big && TP=2; vllm serve m -tp $TP", "as TP=VALUE"),
        ("vllm serve m -tp $(nproc)", "only running it"),
        ("MODEL=$1; vllm serve $MODEL", "as MODEL=VALUE"),
        ("vllm serve m --async-scheduling $EXTRA_ARGS", "EXTRA_ARGS may hold flags"),
        ('A=(); [ -f x ] && A+=(-ep); vllm serve m --async-scheduling "${A[@]}"', "A may hold flags"),
        ("vllm serve m -tp 2 &\n\nvllm serve m -tp 4", "by its line: .*serve.sh#1, .*serve.sh#3"),
        ("for n in 1 2; do vllm serve m -tp $n; done", "from one place"),
        ("echo vllm serve m\nvllm serve --help", "no serve command"),
        ("vllm serve m \\ \n -tp 2", "line 1, a space follows the backslash"),
        ("vllm serve m \\ # the size\n -tp 2", "a space follows the backslash"),
        ("vllm serve m \u2013tensor-parallel-size 2", "a web page's dash"),
        ("X='-tp 4'; vllm serve m \"$X\"", "'-tp ...' as one word"),
        ("vllm serve m -tp '${TP}'", "reaches the server unexpanded"),
        ("TP=1; source /etc/site.sh; vllm serve m -tp $TP -dp ${DP:-1}", "as TP=VALUE DP=VALUE"),
        ("if nvidia-smi; then export VLLM_USE_DEEP_GEMM=0; fi; vllm serve m", "as VLLM_USE_DEEP_GEMM=VALUE"),
        ("cp a.yaml c.yaml; vllm serve m --config c.yaml", "an earlier command may change c.yaml"),
        ("cd /nowhere; vllm serve m --config c.yaml", "which folder c.yaml is in"),
        ("cat flags | xargs vllm serve m --port 80", "may hold flags"),
        ("f() { local -n a=$1; a=2; }; f TP; vllm serve m -tp $TP", "stand for another variable"),
        ("for a in 1; do for b in 1; do break 2; done; done; vllm serve m", "`break 2`"),
        ("vllm serve m VLLM_A=1", "VLLM_A= comes after the program"),
        ("set -e; false; vllm serve m", "no serve command"),
        ("exit 0; vllm serve m", "no serve command"),
        ("\nvllm serve 'm", "line 2, a ' is never closed"),
        ("if true; then vllm serve m", "`fi` is missing"),
        ("f() { f; }; f", "calls itself"),
        ("A=aaaa;" + "A=$A$A;" * 60, "expands to over"),
        ("".join(f"f{n}() {{ f{n + 1}; f{n + 1}; }}\n" for n in range(40)) + "f0", "expands to over"),
        ("$(" * 10_000, "nested too deeply"),
        ("#" * 300_000, "limit of 256.0 KiB"),
    ],
    ids=lambda value: value[:30],
)
def test_what_a_script_leaves_open_is_asked_for(tmp_path, script, message):
    with pytest.raises(InputError, match=f"serve.sh.*{message}"):
        read(tmp_path, script)


@pytest.mark.parametrize(
    "step",
    ["TP=1; ((TP *= 4))", "TP=1; let TP=2*2", "TP=1; printf -v TP %d 4", 'eval "$(cat e)"', "export $(xargs < e)"],
)
def test_a_value_that_we_do_not_follow_is_asked_for(tmp_path, step):
    with pytest.raises(InputError, match="TP=VALUE"):
        read(tmp_path, f"{step}\nvllm serve m -tp ${{TP:-1}}")


def test_an_open_word_is_a_value_only_after_a_flag_that_takes_one(tmp_path):
    (tmp_path / "serve.sh").write_text("vllm serve mixtral-8x7b --port $(cat port) --async-scheduling $MORE")
    with pytest.raises(InputError, match="MORE may hold flags"):
        read_job({"model": "serve.sh"}, tmp_path)
    assert read_job({"model": "serve.sh", "env": {"MORE": "-tp 2"}}, tmp_path).deployment.num_gpus == 2


def test_windows_line_endings_are_named(tmp_path):
    (tmp_path / "values").write_bytes(b"TP=2\r\n")
    for script, name in [("vllm serve m -tp 2\r\n", "serve.sh"), (". values; vllm serve m -tp $TP", "values")]:
        with pytest.raises(InputError, match=f"CRLF.*{name}.*dos2unix"):
            read(tmp_path, script)


def test_a_file_is_looked_for_where_the_server_runs(tmp_path):
    (tmp_path / "prod").mkdir()
    (tmp_path / "c.yaml").write_text("tp: 1")
    (tmp_path / "prod/c.yaml").write_text("tp: 4")
    for script in ["cd prod; vllm serve m", "docker run -v ./prod:/in -w /in vllm/vllm-openai m"]:
        assert read(tmp_path, f"{script} --config c.yaml").get("tensor_parallel_size") == 4


def test_an_exit_for_want_of_an_argument_is_passed(tmp_path):
    script = '[ -z "$1" ] && exit 1\nMODEL=$1\nif [ -d /x ]; then TP=2; else exit; fi\nvllm serve $MODEL -tp $TP'
    assert read(tmp_path, script, env={"MODEL": "m"}).get("model") == "m"


def test_docker_gives_the_image_the_entry_point_and_a_file_of_variables(tmp_path):
    (tmp_path / "vars").write_text("# Ours\nVLLM_A=1\nVLLM_B=1\n")
    user = read(tmp_path, "docker run --env-file vars -e VLLM_B=2 --entrypoint vllm vllm/vllm-openai:v0.30.0 serve m")
    assert (user.get("model"), user.variables) == ("m", {"VLLM_A": "1", "VLLM_B": "2"})
    assert user.get("container_image") == "vllm/vllm-openai:v0.30.0"


def test_a_quoted_operator_does_not_end_the_command(tmp_path):
    assert read(tmp_path, "vllm serve m --response-role '>' -tp 4").get("tensor_parallel_size") == 4


def test_a_default_is_no_fact_after_a_file_that_we_cannot_read(tmp_path):
    script = "source /etc/site.sh\nvllm serve m -tp ${TP:-2} --port ${PORT:-80}"
    with pytest.raises(InputError, match="TP=VALUE"):
        read(tmp_path, script)
    assert read(tmp_path, script, env={"TP": "4"}).get("tensor_parallel_size") == 4


def test_the_user_settles_it(tmp_path):
    script = "source /etc/site.sh\nTP=$(nproc)\nvllm serve $1 -tp $TP -dp $(nproc)\nvllm serve other"
    user = read(tmp_path, script, "serve.sh#3", **{"env": {"TP": "4"}, "--model": "m", "-dp": "2"})
    assert [user.get(key) for key in ("model", "tensor_parallel_size", "data_parallel_size")] == ["m", 4, 2]
    assert user.ignored == ["source /etc/site.sh"]


PIECES = [
    *"'\"`\\$(){};&|<>\n#=! ",
    "${A",
    ":-",
    "$((",
    "[[",
    "]]",
    "<<",
    "A=",
    "A=(",
    "vllm serve m ",
    "-tp ",
    "sh -c ",
]
KEYWORDS = ["if ", "then ", "fi", "for ", "in ", "do ", "done", "case ", "esac", "function ", "export ", "eval ", "[ "]


@settings(max_examples=300, derandomize=True)
@given(st.lists(st.sampled_from(PIECES + KEYWORDS), max_size=12))
def test_any_text_is_read_or_refused(tmp_path_factory, pieces):
    search = Search(tmp_path_factory.getbasetemp(), {}, None)
    with suppress(InputError):
        search.read_script("".join(pieces))
    assert all(command.words[:2] == ["vllm", "serve"] for command in search.findings.commands)


@settings(derandomize=True)
@given(st.lists(st.text("ab '\"\\$`;#(){}*\n", max_size=6), min_size=1, max_size=4))
def test_quoted_words_come_back_whole(tmp_path_factory, words):
    search = Search(tmp_path_factory.getbasetemp(), {}, None)
    search.read_script(shlex.join(["vllm", "serve", *words]))
    assert search.findings.commands[0].words[2:] == words
