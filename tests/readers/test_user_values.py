import shlex
from pathlib import Path

from moe_autotune.readers.launch.command_line import read_words
from moe_autotune.readers.launch.edits import serve_words
from moe_autotune.readers.user_values import Origin, gather


def from_line(line):
    return gather({"server_args": line}, Origin(Path()))


def test_the_variables_that_steer_an_engine_are_kept():
    kept = {
        "VLLM_TUNED_CONFIG_FOLDER": "/my tables",
        "MOE_AUTOTUNE_WORKSPACE": "auto",
        "VLLM_USE_DEEP_GEMM": "0",
        "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "256",
        "SGLANG_FP4_PER_TOKEN": "1",
    }
    others = {"VLLM_API_KEY": "x", "HF_TOKEN": "x", "VLLM_HOST_IP": "x", "VLLM_S3": "s3://me:x@b", "EDITOR": "vi"}
    variables = shlex.join(f"{name}={value}" for name, value in (kept | others).items())
    user = from_line(f"{variables} vllm serve glm-5.2")
    assert user.variables == kept
    assert "VLLM_TUNED_CONFIG_FOLDER" not in user.ignored and "EDITOR" in user.ignored


def test_a_flag_overrules_one_variable_of_a_file(tmp_path):
    (tmp_path / "job.yaml").write_text("model: x\nenv: {VLLM_BATCH_INVARIANT: true, VLLM_PLUGINS: a}")
    user = gather({"model": "job.yaml", "env": {"VLLM_PLUGINS": ""}}, Origin(tmp_path))
    assert user.variables == {"VLLM_BATCH_INVARIANT": "1", "VLLM_PLUGINS": ""}
    assert user.launch is None


def test_our_own_flags_are_no_part_of_the_serve_command():
    settings, _ = read_words(shlex.split("--gpu H100 A=1 vllm serve m --memory-budget 1GiB -tp 2 --top-k=2"))
    assert serve_words(gather(settings, Origin(Path())).launch) == ("vllm", "serve", "m", "-tp", "2")


def test_vllms_lora_modules_is_no_slip_for_a_flag_that_we_read():
    assert from_line("vllm serve m --lora-modules a=b c=d").ignored == ["--lora-modules"]
