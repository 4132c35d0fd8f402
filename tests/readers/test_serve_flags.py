"""A serve command is judged, and read, as its release's parser would. Each expectation is that parser's own answer."""

import re
from pathlib import Path

import pytest

import moe_autotune
from moe_autotune.core.errors import InputError
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.readers import settings
from moe_autotune.readers.job import read_job
from moe_autotune.readers.launch.command_line import read_words
from moe_autotune.readers.spelling import replacement

START = {"0.": "vllm serve qwen3-30b-a3b", "0.5": "sglang serve --model-path qwen3-30b-a3b"}


def job_of(version, flags, folder=Path(), before="", **more):
    start = START["0.5" if version.startswith(("0.5.", "1.")) else "0."]
    return read_job({"server_args": f"{before} {start} {flags}", "engine_version": version, **more}, folder)


def stops(*arguments, **more):
    return " ".join(each.reason for each in job_of(*arguments, **more).flag_refusals.values())


@pytest.mark.parametrize(
    ("version", "flags", "said"),
    [
        ("0.36.0", "--dtype bf16", "--dtype takes only auto, bfloat16, float, float16, float32 or half."),
        ("0.36.0", "--enforce-eager true", "--enforce-eager takes no value. Write it alone, or --no-enforce-eager."),
        ("0.36.0", "--port 80a", "--port takes only a whole number."),
        ("0.36.0", "--max-num-seqs 1k", "--max-num-seqs takes only a whole number"),
        (
            "0.36.0",
            "--swap-space 4 --task generate",
            "Remove --swap-space. It does not take --task. Replace --task with",
        ),
        ("0.36.0", "--tp-size 2", "Replace --tp-size with --tensor-parallel-size."),
        ("0.36.0", "--eplb-config.window-size 8", "--eplb-config has no key window-size. Did you mean window_size?"),
        ("0.36.0", "-cc.pass_config.no_such_pass true", "--compilation-config.pass_config has no key no_such_pass."),
        ("0.36.0", "-ac.use_fp4_indexer_cache true", "0.29.0 was the last to have. Replace it with indexer_kv_dtype"),
        ("0.36.0", "-cc '{\"level\": 3}'", "--compilation-config has no key level. Replace it with mode."),
        ("0.36.0", "--kv-transfer-config.kv_rank 0", "0.31.0 was the last to have. Remove it."),  # and not kv_role
        ("1.0.1", "--monokernel-backend msa", "--enable-nvidia-megakernel for msa"),
        ("0.36.0", "--max-num 8", "Write it in full"),
        ("0.36.0", "'-tp 2 --enforce-eager'", "quotes"),
        ("0.30.0", "--no-enable-extensible-kv-cache", "which came with 0.3"),
        ("0.30.0", "--calculate-kv-scales", "was the last to have. Remove --calculate-kv-scales."),
        ("0.20.0", "--speculative-method mtp", "Replace --speculative-method with --speculative-config.method."),
        (
            "1.0.1",
            "--tp 2 --dp 2 --enable-dp-attention",
            "Replace --enable-dp-attention and --dp-size with --attn-dp-size N.",
        ),
        ("1.0.1", "--cuda-graph-max-bs 8", "Replace --cuda-graph-max-bs with --cuda-graph-max-bs-decode."),
        ("1.0.1", "--enforce-eager", "with --disable-decode-cuda-graph --disable-prefill-cuda-graph."),
        ("0.5.12", "--enforce-eager", "Replace --enforce-eager with --disable-cuda-graph."),
        ("0.5.12", "--tp_size 2", "Replace --tp_size with --tp-size."),
        ("0.5.12", "--max-model-len 4096", "Replace --max-model-len with --context-length."),
    ],
)
def test_a_parser_stops_and_we_say_what_to_write(version, flags, said):
    assert said in stops(version, flags)


@pytest.mark.parametrize(
    ("version", "flags", "plainly"),
    [
        ("0.36.0", "--tensor 2 --gpu-m 0.5", "-tp 2 --gpu-memory-utilization 0.5"),
        ("0.36.0", "--tensor 2 -tp 4", "-tp 4"),
        ("0.36.0", "-tp 4 --tensor=2", "-tp 2"),
        ("0.36.0", "-qfp8 --max_model 8K", "--quantization fp8 --max-model-len 8192"),
        ("0.36.0", '-cc.mode 3 -cc \'{"cudagraph_mode": "NONE"}\'', ""),
        ("0.36.0", "--port $PORT --response-role '>' -tp 2", "-tp 2"),
        ("0.36.0", "--gpu-memory-utilization None --kv-cache-memory-bytes=", ""),
        ("0.20.2", "--calculate-kv-scales", ""),
        ("1.0.1", "--context-l 1M", "--context-length 1000000"),
        ("0.5.23", "--tp 2 --dp 2 --enable-dp-attention", "--tp-size 2 --dp-size 2 --enable-dp-attention"),
    ],
)
def test_what_a_parser_takes_is_read_as_it_reads_it(version, flags, plainly):
    job, plain = job_of(version, flags), job_of(version, plainly)
    assert not job.flag_refusals
    assert (job.deployment, job.model) == (plain.deployment, plain.model)


def test_an_abbreviation_that_means_another_flag_is_planned_so_and_pointed_out():
    result = moe_autotune.plan("vllm serve qwen3-30b-a3b --pp 2", gpu="H200", engine_version="0.35.0")
    verdict = " ".join(str(result).partition("Kernel")[0].split())
    assert "start on 1 x" in verdict
    assert "takes --pp for --pp-microbatch-min-tokens. Write --pipeline-parallel-size." in verdict


def test_a_config_is_read_only_where_the_engine_reads_it(tmp_path):
    (tmp_path / "c.yaml").write_text("tensor_parallel: 2\nenable-prefix-caching: false\n")
    job = job_of("0.36.0", "--config c.yaml", tmp_path)
    assert job.deployment == job_of("0.36.0", "-tp 2").deployment
    assert "ignores `enable-prefix-caching: false`" in job.surprises[0]
    joined = job_of("0.36.0", "--config=c.yaml", tmp_path)
    assert (joined.deployment, joined.flag_refusals) == (job_of("0.36.0", "").deployment, {})
    assert joined.surprises == ("vLLM ignores --config=FILE. Write --config FILE.",)


@pytest.mark.parametrize(
    ("version", "name", "text", "said"),
    [
        ("0.36.0", "c.yaml", "tp: 2", "c.yaml: It does not take --tp. Replace --tp with --tensor-parallel-size."),
        ("0.36.0", "c.yaml", "max-model-len:", "--max-model-len takes only"),
        ("0.36.0", "c.txt", "max-num-seqs: 2", "ends in .yaml or .yml"),
        ("1.0.1", "c.yaml", "tp_size: 2", "Replace --tp_size with --tp-size."),
    ],
)
def test_a_configs_keys_are_judged_too(version, name, text, said, tmp_path):
    (tmp_path / name).write_text(text)
    assert said in stops(version, f"--config {name}", tmp_path)


def test_our_job_file_before_a_command_names_the_release_and_leaves_the_engine_its_config(tmp_path):
    (tmp_path / "job.yaml").write_text("gpu: H200\nengine_version: 0.30.0\nmax_model_len: 4096\n")
    (tmp_path / "c.yaml").write_text("max-num-seqs: 8\nmax-model-len: 2048\n")
    line = "--config job.yaml vllm serve --model qwen3-30b-a3b --config c.yaml --pp 2"
    given, _ = read_words(line.split())
    job = read_job(given, tmp_path)
    assert (job.gpu.name, job.deployment.max_num_seqs, job.deployment.max_model_len) == ("NVIDIA H200", 8, 4096)
    assert (list(job.flag_refusals), job.surprises) == (["--pp"], ())  # only later releases take it for another flag


def test_a_variable_that_the_engine_cannot_parse_stops_it():
    assert stops("0.36.0", "", before="VLLM_USE_DEEP_GEMM=false") == "VLLM_USE_DEEP_GEMM must be a whole number."
    assert not stops("0.36.0", "", before="VLLM_USE_DEEP_GEMM=0")
    assert "must be 1 or 0" in stops("1.0.1", "", before="SGLANG_ENABLE_JIT_DEEPGEMM=maybe")
    assert not stops("0.5.23", "", before="SGLANG_ENABLE_JIT_DEEPGEMM=maybe")


def test_a_refusal_quotes_no_value():
    assert "hunter2" not in stops("0.36.0", "--port hunter2 --no-such=hunter2 --trust-remote-code=hunter2 -phunter2")


def test_our_own_flags_stay_lenient_and_overrule_what_the_parser_would_stop_on():
    job = job_of("0.36.0", "--max-model-len 1e4", max_model_len="32,768", tp_size=2)
    assert (job.deployment.max_model_len, job.deployment.tensor_parallel_size, job.flag_refusals) == (32768, 2, {})
    assert not read_job({"model": "qwen3-30b-a3b", "dtype": "bf16", "enforce-eager": "true"}, Path()).flag_refusals


def test_an_unknown_release_is_refused_for_no_flag():
    job = job_of("0.99.0", "--max-num-seq-len 4 --all2all-backend teleport --port x -tp 2")
    assert (job.flag_refusals, job.deployment.tensor_parallel_size) == ({}, 2)
    assert "--max-num-seq-len" in job.ignored
    with pytest.raises(InputError, match="whole number"):
        job_of("0.99.0", "-tp many")


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_every_choice_of_a_flag_that_we_read_can_be_read_and_every_replacement_exists(engine):
    unread = set()
    for release in map(engine.releases.named, engine.releases.versions):
        parser = engine.parser(release)
        for flag, rule in parser.rules.items():
            setting = settings.find_setting(flag)
            for word in set(rule["words"]) - {"", "None"} if setting and rule.get("kind") == "word" else ():
                try:
                    setting.parse(word, flag)
                except InputError:
                    unread.add((flag, word))
        for flag in engine.flags.moved:
            instead = " ".join(replacement(engine, parser, flag))
            assert all(release.version in engine.releases.having(each) for each in re.findall(r"--[\w-]+", instead))
    assert not unread
