import io
import json
import textwrap
import tracemalloc
from importlib import metadata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_autotune.core.errors import InputError
from moe_autotune.core.units import GIB, MIB
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.readers.log import starts
from moe_autotune.readers.log.arguments import read_arguments
from moe_autotune.readers.log.opening import is_log
from moe_autotune.readers.log.reader import read_log, read_log_bytes, read_log_text
from tests.readers.log.samples import crash, out_of_memory, sample, until

# Outcome, cause, phase, kernel, weights and cache in GiB, and tokens.
SAMPLES = {
    "vllm_started": ("started", None, "serving", "triton", 31.0, 3.0, 32768),
    "vllm_kv_cache": ("failed", "kv_cache", "kv_cache", "flashinfer_cutedsl", 56.88, 2.71, None),
    "vllm_workspace": ("failed", "workspace", "profile_run", "triton", 56.88, None, None),
    "vllm_refused": ("failed", "refused", "weights", None, None, None, None),
    "sglang_started": ("started", None, "serving", "triton", 29.15, 37.0, 404057),
    "sglang_kv_cache": ("failed", "kv_cache", "kv_cache", None, 56.89, None, None),
}


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def split_by_docker(line):
    parts = [line[start : start + 200] for start in range(0, len(line), 200)] if "args" in line else [line]
    return "\n".join(json.dumps({"log": part + "\n" * (part is parts[-1]), "stream": "stderr"}) for part in parts)


def wrapped(line):
    return "\n".join(textwrap.wrap(line, 150, drop_whitespace=False)) if "args" in line else line


def coloured(escape):
    return lambda text: text.replace("(APIS", f"{escape}[1;36m(APIS").replace(") INFO", f"){escape}[0;0m INFO")


FORMS = {
    "Compose": each_line(lambda line: f"chat-1  | {line}\nweb-1   | {crash('OSError: no').splitlines()[-1]}"),
    "kubectl": each_line(lambda line: f"[pod/chat-0/vllm] 2026-12-01T10:00:00.123456789Z {line}"),
    "containerd": each_line(lambda line: f"2026-12-01T10:00:00.1+01:00 stderr F {line}"),
    "systemd and grep": each_line(lambda line: f"12:Dec  1 10:00:00 host serve.sh[42]: {line}"),
    "Ray": each_line(lambda line: f"(RayWorkerWrapper pid=7, ip=10.0.0.1) {line} [repeated 7x across cluster]"),
    "a viewer's box": each_line(lambda line: f"\u2502 {line}      \u2502"),
    "Docker's JSON": each_line(split_by_docker),
    "hard wraps": each_line(wrapped),
    "progress bars": each_line(lambda line: f"Loading:  50%|#####     | 1/2\r{line}"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "curly quotes": lambda text: text.replace("'", "\u2019"),
    **{f"colour with {escape!r}": coloured(escape) for escape in ("\x1b", "^[", "")},
}


def essence(log):
    sizes = [size and round(size / GIB, 2) for size in (log.weights_bytes, log.kv_cache_bytes)]
    return log.outcome, log.cause, log.phase, log.kernel, *sizes, log.kv_cache_tokens


@pytest.mark.parametrize("name", SAMPLES)
def test_a_log_reads_the_same_however_it_was_collected(name):
    plain = read_log_text(sample(name))
    assert essence(plain) == SAMPLES[name]
    assert plain.version == ("0.36.0" if plain.engine == "vllm" else None) and plain.has_all_settings
    for form, written in FORMS.items():
        log = read_log_text(written(sample(name)))
        assert (essence(log), log.version, log.settings) == (SAMPLES[name], plain.version, plain.settings), form
    for encoding in ("utf-16", "utf-8-sig"):
        data = sample(name).encode(encoding)
        assert is_log("standard input", data)
        assert read_log_bytes(io.BufferedReader(io.BytesIO(data)), "log") == plain


def test_vllms_own_json_has_the_traceback_in_a_field():
    traceback = f'Traceback (most recent call last):\n  File "a.py", line 1, in load_model\n{out_of_memory()}'
    records = [
        {"levelname": "INFO", "processName": "MainProcess", "message": "non-default args: {'model': 'a/b'}"},
        {
            "levelname": "ERROR",
            "processName": "EngineCore",
            "message": "EngineCore failed to start.",
            "exc_info": traceback,
        },
    ]
    log = read_log_text("\n".join(map(json.dumps, records)))
    assert (log.settings, log.cause) == ({"model": "a/b"}, "weights")


@pytest.mark.parametrize(
    ("line", "kernel"),
    [
        (
            "Using FlashInfer CUTLASS Unquantized MoE backend out of potential backends: ['TRITON'].",
            "flashinfer_cutlass",
        ),
        ("Using DEEPGEMM Fp8 MoE backend out of potential backends: ['MARLIN', 'DEEPGEMM'].", "deep_gemm"),
        ("Using 'VLLM_CUTLASS' NvFp4 MoE backend out of potential backends: [].", "cutlass"),
        ("Using 'FLASHINFER_TRTLLM_MXFP4_BF16' Mxfp4 MoE backend.", "flashinfer_trtllm"),
        ("Using 'MARLIN' WNA16 MoE backend.", "marlin"),
        ("Using 'AITER_TRITON_MXFP4_BF16' Mxfp4 MoE backend.", "AITER_TRITON_MXFP4_BF16"),
        ("Using FLASH_ATTN attention backend out of potential backends: ['TRITON'].", None),
    ],
)
def test_older_vllms_name_the_kernel_in_a_sentence(line, kernel):
    assert read_log_text(until("non-default args") + line).kernel == kernel


@pytest.mark.parametrize(
    ("after", "error", "functions", "cause", "phase"),
    [
        ("from scratch", out_of_memory(), ["load_model"], "weights", "weights"),
        ("Available KV", out_of_memory(), ["initialize_from_config"], "kv_cache", "kv_cache"),
        ("KV cache size", out_of_memory(), ["compile_or_warm_up_model", "capture_model"], "workspace", "graphs"),
        ("loading took", out_of_memory(), ["determine_available_memory", "capture_model"], "workspace", "profile_run"),
        ("non-default", "RuntimeError: CUDA error: out of memory", ["init_device"], "other", "devices"),
        ("from scratch", "AssertionError", ["load_model", "initialize_model"], "refused", "weights"),
        ("from scratch", "KeyError: 'w2_weight'", ["load_model"], "other", "weights"),
        ("loading took", "triton.runtime.errors.OutOfResources: shared memory", [], "other", "profile_run"),
    ],
)
def test_the_frames_give_the_phase_and_the_cause(after, error, functions, cause, phase):
    failure = read_log_text(until(after) + crash(error, *functions)).failure
    assert (failure.cause, failure.phase, failure.line) == (cause, phase, error)


def test_the_first_cause_counts_and_not_what_follows_from_it():
    peer = crash("RuntimeError: Connection closed by peer", rank=1)
    first = crash("RuntimeError: an illegal memory access", "flashinfer_autotune", rank=2)
    later = crash(out_of_memory(), "capture_model", rank=3)
    mixed = "".join(map("".join, zip(*(each.splitlines(True) for each in (first, later)), strict=True)))
    failure = read_log_text(until("KV cache size") + peer + mixed).failure
    assert (failure.cause, failure.phase, failure.line) == ("other", "autotune", first.split("] ")[-1].strip())


def test_harmless_tracebacks_end_nothing():
    optional = 'Traceback (most recent call last):\n  File "/vllm/a.py", line 1, in _has_module\nImportError: no\n'
    for text in (optional + until("Available KV") + optional, until("not supported")):
        assert read_log_text(text).outcome == "unfinished"


def test_a_setting_that_pydantic_refuses_is_quoted_without_its_input():
    text = until("non-default") + (
        'Traceback (most recent call last):\n  File "/opt/bin/vllm", line 1, in <module>\n'
        '  File "a.py", line 1, in create_engine_config\n'
        "pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
        "  Value error, the length is too great [type=value_error, input_value=ArgsKwargs('swordfish')]\n"
    )
    failure = read_log_text(text).failure
    assert (failure.cause, failure.phase, failure.line) == (
        "refused",
        "settings",
        "ValueError: the length is too great",
    )


def test_a_crash_under_load_leaves_the_start_good():
    log = read_log_text(sample("vllm_started") + crash(out_of_memory(), "execute_model"))
    assert (log.outcome, log.cause, log.failure.phase) == ("started", None, "serving")


def test_a_logged_prompt_is_not_the_servers_word():
    prompt = (
        "INFO 12-01 10:01:00 [logger.py:1] Received request: prompt: 'non-default args: {} Model loading took 99 GiB'"
    )
    assert read_log_text(sample("vllm_started") + prompt) == read_log_text(sample("vllm_started"))
    prompt = "[2026-12-01 10:01:00] Receive: obj=Req(text='Mine hit an exception: OSError: out of memory')"
    assert read_log_text(sample("sglang_started") + prompt).failure is None


def test_the_last_start_counts_unless_it_is_the_next_try_of_a_crash_loop():
    failed, started = sample("vllm_kv_cache"), sample("vllm_started")
    assert read_log_text(failed + started) == read_log_text(started)
    assert read_log_text(started + failed) == read_log_text(failed)
    assert read_log_text(failed * 3 + until("Loading model", "vllm_kv_cache")) == read_log_text(failed)
    assert read_log_text(failed + until("Loading model")).outcome == "unfinished"


def test_of_several_servers_one_must_be_chosen():
    logs = {"chat-1": sample("vllm_started"), "code-1": sample("vllm_kv_cache")}
    text = "".join(f"{name}  | {line}" for name, log in logs.items() for line in log.splitlines(True))
    with pytest.raises(InputError, match="#chat-1, #code-1"):
        read_log_text(text)
    assert [read_log(io.StringIO(text), "log", name).outcome for name in ("chat", "code")] == ["started", "failed"]


@pytest.mark.parametrize(
    "arguments", ["'attn_dp_size': 8, 'dp_size': 1, 'enable_dp_attention': True", "dp_size=8, enable_dp_attention=True"]
)
def test_sglangs_chunk_is_given_back_as_it_was_before_dp_attention_divided_it(arguments):
    opening = (
        "ServerArgs(model_path='a/b', chunked_prefill_size=1024, "
        if "=" in arguments
        else "{'model_path': 'a/b', 'chunked_prefill_size': 1024, "
    )
    settings = read_log_text(f"[2026-12-01 10:00:00] server_args={opening}{arguments})").settings
    assert settings["chunked_prefill_size"] == 8192
    assert ("enable_dp_attention" in settings) == ("attn_dp_size" not in settings)


def test_sglangs_pools_and_weights_add_up_on_each_rank():
    lines = [
        "TP0] Load weight end. type=A, avail mem=9.00 GB, mem usage=60.00 GB.",
        "TP1] Load weight end. type=A, avail mem=9.00 GB, mem usage=61.00 GB.",
        "TP1] Load weight end. type=ANextN, avail mem=7.00 GB, mem usage=2.00 GB.",
        "TP1] Mamba Cache is allocated. max_mamba_cache_size: 9, conv_state size: 0.25GB, ssm_state size: 1.75GB ",
        "TP1] KV Cache is allocated. dtype: torch.bfloat16, #tokens: 99, KV size: 3.00 GB",
    ]
    log = read_log_text("".join(f"[2026-12-01 10:00:00 {line}\n" for line in lines))
    assert (log.engine, log.weights_bytes, log.kv_cache_bytes) == ("sglang", 63 * GIB, 5 * GIB)


@pytest.mark.parametrize(
    "error",
    [
        "ValueError: the key open-sesame is not supported",
        "OSError: cannot reach https://me:open-sesame@example.com/model",
        "OSError: bad token hf_Open1sesameOpen1sesame",
        "OSError: sent Authorization: Bearer sesame",
        "vllm: error: unrecognized arguments: --api-kye sesame --tokn=sesame",
    ],
)
def test_no_secret_is_kept(error):
    config = "'kv_transfer_config': KVTransferConfig(extra={'url': 'redis://sesame'}), 'max_num_seqs'"
    log = read_log_text(until("from scratch").replace("'max_num_seqs'", config) + crash(error))
    assert log.failure and log.settings["kv_transfer_config"] and "--api-key" in log.unread
    assert "sesame" not in repr(log)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**40), 2**40) | st.text("a'\"\\,:=(){}[]<>. \n", max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", min_size=1), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=30)
@given(st.dictionaries(st.text("abc_", min_size=1), VALUES, max_size=4), st.data())
def test_arguments_read_back_and_a_cut_line_gives_no_wrong_value(arguments, data):
    text = repr(arguments)[1:]
    assert read_arguments(text) == (arguments, True)
    found, is_whole = read_arguments(text[: data.draw(st.integers(0, len(text) - 1))])
    assert not is_whole and all(arguments[key] == value for key, value in found.items())


@pytest.mark.parametrize("shortened", ["...", "[1, 2, ..., 512]", "{'sizes': [1, \u2026]}", "Config(mode=0, ...)"])
def test_a_value_that_somebody_shortened_is_left_out_at_any_depth(shortened):
    assert read_arguments(f"'a': 1, 'b': {shortened}, 'c': 'x...'}}") == ({"a": 1, "c": "x..."}, False)


@pytest.mark.parametrize("noise", ["x", "NCCL INFO Channel 00 : 0 1 2 3\n", "ValueError: no\n"])
def test_a_long_log_is_read_in_bounded_memory(monkeypatch, noise):
    monkeypatch.setattr(starts, "_BLOCK", MIB // 16)
    monkeypatch.setattr(starts, "_HELD", MIB // 4)
    head = until("loading took")
    text = head + noise * (3 * MIB // len(noise)) + "\n" + sample("vllm_started").removeprefix(head)
    stream = io.BufferedReader(io.BytesIO(text.encode()))
    tracemalloc.start()
    log = read_log_bytes(stream, "log")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert log == read_log_text(sample("vllm_started")) and peak_bytes < 3 * MIB


def test_a_pipe_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr(starts, "MAX_LOG_BYTES", 1000)
    with pytest.raises(InputError, match="larger than the limit"):
        read_log_text(sample("vllm_started"))


@pytest.mark.parametrize(
    "text",
    [
        "# INFO 12-01 10:00:00 [a.py:1] non-default args: {}\nvllm serve a/b",
        "vllm serve a/b > out &\ngrep 'Traceback (most recent call last):' out",
        "apiVersion: v1\nstatus:\n  message: |\n    Traceback (most recent call last):",
    ],
)
def test_a_script_or_manifest_that_quotes_a_log_is_none(text):
    assert not is_log("standard input", text.encode())


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_the_words_that_we_look_for_are_in_the_pinned_engine(engine):
    # Those of older releases, of other libraries, and those that a format string divides.
    elsewhere = {"Starting to load model", "Application startup complete", "  version ", "  moe  ", " MoE LoRA backend"}
    elsewhere |= {"init_device_graphs", "init_piecewise_cuda_graphs", "init_memory_pool", "KV Cache is allocated"}
    elsewhere |= {"kernel_warmup", "Init torch distributed"}
    folders = ("worker", "core", "engine", "executor", "entrypoints", "config", "oracle", "mem_cache", "arg_groups")
    folders += ("managers", "distributed", "triton_utils", "model_runner", "fused_moe.py", "warmup", "/runner", "cli")
    files = [
        file for file in metadata.files(engine.name) if file.suffix == ".py" and any(x in str(file) for x in folders)
    ]
    source = b"".join(file.read_binary() for file in files)
    log = engine.log
    words = {log.opening.words, *(line.words for line in log.lines), *log.fatal_words, *log.fatal_frames, *log.frames}
    assert {each for each in words - elsewhere if each.encode() not in source} == set()
