import ast
import json
import re
import shlex
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.core.errors import InputError
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.sglang.deployment import A2A_BACKENDS, SglangDeployment
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.parallel import ALL2ALL_BACKENDS
from moe_autotune.readers import settings
from moe_autotune.readers.job import read_job

VLLM, SGLANG = (ENGINES[name].releases.find() for name in ("vllm", "sglang"))
DEPLOYMENT = VllmDeployment(
    release=VLLM,
    tensor_parallel_size=2,
    prefill_context_parallel_size=2,
    enable_expert_parallel=True,
    max_num_batched_tokens=32768,
    expandable_segments=True,
)
ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
FLAGS = "-tp 2 -pcp 2 -ep --max-num-batched-tokens 32768"


def from_line(line, **more):
    return read_job({"server_args": line, **more}, Path())


@pytest.mark.parametrize(
    "line",
    [
        f"glm-5.2 {FLAGS} --expandable-segments",
        f"$ {ALLOCATOR} /opt/bin/vllm serve zai-org/GLM-5.2 {FLAGS} 2>&1 | tee log",
        f"export {ALLOCATOR};\nvllm serve glm-5.2 \\\r\n  --tensor_parallel_size=2 \\ \n  -pcp 2 # four GPUs\n"
        "  --enable_expert_parallel \u2013max-num-batched-tokens \u201c32K\u201d &",
        f"{ALLOCATOR} python3 -m vllm.entrypoints.openai.api_server --model glm-5.2 {FLAGS}",
        f"docker run --gpus all -p 8000:8000 -e {ALLOCATOR} vllm/vllm-openai:latest --model glm-5.2 {FLAGS}",
        f"{ALLOCATOR} vllm serve --trust-remote-code glm-5.2 -tp 8 "
        "--tensor-parallel 2 -pcp 2 -ep --max-num-batched 32768",
        ["--model", "glm-5.2", "-tp", 2, "-pcp 2", "-ep", "--max-num-batched-tokens=32768", "--expandable-segments"],
    ],
    ids=["flags", "shell", "web page", "module", "docker", "abbreviated", "list"],
)
def test_a_line_however_it_was_pasted(line):
    job = from_line(line)
    assert (job.deployment, job.model.hidden_size) == (DEPLOYMENT, 6144)


@pytest.mark.parametrize(
    "text",
    [
        "model: glm-5.2\ntp: 2\npcp: '2'\nep: yes\nMax Num Batched Tokens: 32K\nexpandable_segments: true\ndp:",
        "model: glm-5.2\ntensor-parallel-size: 2\nprefill-context-parallel-size: 2\nenable-expert-parallel: true\n"
        f"max-num-batched-tokens: 32768\nport: 8000\ncompilation-config: {{backend: eager}}\nenv: ['{ALLOCATOR}']",
        f'model_name: "zai-org/GLM-5.2"\naccuracy_threshold: 0.9\nserver_args: >-\n  {FLAGS}\n'
        """  --compilation-config '{"compile_sizes":[1]}'\n"""
        'env:\n  PYTORCH_CUDA_ALLOC_CONF: "expandable_segments:True"',
    ],
    ids=["ours", "vllm config", "vllm evaluation"],
)
@pytest.mark.parametrize("key", ["config", "model"])
def test_each_kind_of_yaml(tmp_path, text, key):
    (tmp_path / "job.yaml").write_text(text)
    job = read_job({key: "job.yaml"}, tmp_path)
    assert (job.deployment, job.model.hidden_size) == (DEPLOYMENT, 6144)


def test_flags_overrule_the_line_which_overrules_the_file(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "model: glm-5.2\ntensor-parallel-size: 2\ndata-parallel-size: 2\npipeline-parallel-size: 2"
    )
    job = read_job({"server_args": "vllm serve --config job.yaml -tp 4 -dp 4 -ep", "--tp-size": "8"}, tmp_path)
    sizes = {"tensor_parallel_size": 8, "data_parallel_size": 4, "pipeline_parallel_size": 2}
    assert job.deployment == VllmDeployment(release=VLLM, **sizes, enable_expert_parallel=True)


@pytest.mark.parametrize("model_folder", ["jobs/tiny", "tiny"])
def test_a_files_model_is_beside_it_or_in_the_working_folder(tmp_path, model_folder):
    (tmp_path / "jobs").mkdir()
    (tmp_path / model_folder).mkdir()
    config = {"num_experts": 5, "num_experts_per_tok": 2, "hidden_size": 64, "intermediate_size": 32}
    (tmp_path / model_folder / "config.json").write_text(json.dumps(config))
    (tmp_path / "jobs/job.yaml").write_text("model: tiny")
    assert read_job({"config": "jobs/job.yaml"}, tmp_path).model.num_experts == 5


def test_a_model_from_its_shape_alone():
    job = from_line("--num-experts 8 --top-k 2 --hidden-size 64 --intermediate-size 32 --activation relu2")
    assert str(job.problems()[0]) == "8 experts, top 2, hidden 64, intermediate 32, bf16, relu2"


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("""--eplb-config '{"window_size": 9, "num_redundant_experts": 8}'""", {"num_redundant_experts": 8}),
        ("--eplb-config.window_size 9 --eplb-config.num_redundant_experts=8", {"num_redundant_experts": 8}),
        (
            """-sc '{"method": "mtp", "num_speculative_tokens": 3}'""",
            {"num_speculative_tokens": 3, "speculative_method": "mtp"},
        ),
        ("--kernel-config.moe_backend triton", {"moe_backend": "triton"}),
        ("-O0", {"enable_flashinfer_autotune": False, "cudagraph_mode": "none", "optimization_level": 0}),
        ("-cc.cudagraph_mode PIECEWISE", {"cudagraph_mode": "piecewise"}),
        ("-O3", {"optimization_level": 3}),
        ("--enable-chunked-prefill --no-enable-chunked-prefill", {"enable_chunked_prefill": False}),
        ("--enable-chunked-prefill --disable-chunked-prefill", {"enable_chunked_prefill": False}),
        ("--disable-hybrid-kv-cache-manager --enable-hybrid-kv-cache-manager", {}),
        ("--disable-flashinfer-autotune", {"enable_flashinfer_autotune": False}),
        ("--max-model-len -1 --ep 8", {"fits_model_len": True}),
        ("MOE_AUTOTUNE_CACHE=/tuned", {"uses_plugin": True}),
    ],
)
def test_vllms_less_plain_flags(flags, changes):
    expected = VllmDeployment(
        release=VLLM, data_parallel_size=8, enable_expert_parallel=True, enable_eplb=True, **changes
    )
    assert from_line(f"glm-5.2 -dp 8 -ep --enable-eplb {flags}").deployment == expected


def test_an_sglang_line_needs_no_engine_flag():
    job = from_line(
        "python -m sglang.launch_server --model-path deepseek-v3 --tp 8 --dp 8 --enable-dp-attention --ep 4 "
        "--chunked-prefill-size 4096 --mem-frac 0.8 --enable-eplb"
    )
    sizes = {"tensor_parallel_size": 8, "data_parallel_size": 8, "ep_size": 4, "max_num_batched_tokens": 4096}
    assert job.deployment == SglangDeployment(
        release=SGLANG, **sizes, enable_dp_attention=True, gpu_memory_utilization=0.8, enable_eplb=True
    )
    assert job.ignored == ()


@pytest.mark.parametrize(
    ("line", "precision"),
    [
        ("mixtral-8x7b --dtype half", "fp16"),
        ("mixtral-8x7b --dtype auto -q fp8", "fp8"),
        ("mixtral-8x7b -q fp8 --precision NVFP4", "nvfp4"),
        ("deepseek-v3 --dtype bfloat16 --quantization fp8", "fp8_block"),
    ],
)
def test_the_engines_flags_convert_only_an_unquantized_checkpoint(line, precision):
    assert from_line(line).model.precision == precision


def test_ignored_flags_are_listed_without_their_values():
    job = from_line(
        "HF_TOKEN=secret vllm serve glm-5.2 --api-key=secret --served-model-name a b -dpl 2 -cc.mode 3 -tp 2"
    )
    assert set(job.ignored) == {"HF_TOKEN", "--api-key", "--served-model-name", "-dpl"}
    assert job.deployment.tensor_parallel_size == 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tune_max_tokens": 64}, "Did you mean tune_max_num_tokens"),
        ({"--memory-buget": "1GiB"}, "Did you mean --memory-budget"),
        ({"budget": "1GiB"}, "Did you mean memory_budget"),
        ({"gup": "H100"}, "Did you mean gpu"),
        ({"max_num_batched_token": 64}, "Did you mean max_num_batched_tokens"),
        ({"server_args": "--tensor-paralel-size 2"}, "Did you mean --tensor-parallel-size"),
        ({"server_args": "-tp8"}, "Did you mean --tp"),
        ({"eplb_config": {"num_redundant_expert": 8}}, "Did you mean num_redundant_experts"),
        ({"backend": "tritn"}, "Did you mean triton"),
        ({"deployment": {"tp": 2}}, "top level"),
        ({"tp": 2, "tensor-parallel-size": 4}, "two values"),
        ({"tp": 10**9}, "from 1 to 4,096"),
        ({"tp": 8, "ep": 4}, "TP x DP x PCP, which is 8"),
        ({"attn_dp_size": 2}, "--engine sglang"),
        ({"engine": "sglang", "ep": True}, "--ep-size N"),
        ({"max_num_batched_tokens": -1}, "1 or more"),
        ({"tune_max_num_tokens": "all"}, "or auto"),
        ({"quantization": "awq"}, "--precision"),
        ({"server_args": "-tp"}, "needs a value"),
        ({"server_args": "--api-key 'open"}, "never closed"),
        ({"server_args": "-tp 2 " * 20_000}, "65,536 characters"),
        ({"model": None}, "No model is given"),
    ],
)
def test_refusals_say_what_to_do(given, message):
    with pytest.raises(InputError, match=message):
        read_job({"model": "glm-5.2", **given}, Path())


def test_files_that_name_each_other_are_refused(tmp_path):
    (tmp_path / "a.yaml").write_text("config: a.yaml\nserver_args: --config a.yaml")
    with pytest.raises(InputError, match="circle"):
        read_job({"config": "a.yaml"}, tmp_path)


def engine_source(engine, pattern):
    if not (spec := find_spec(engine)):
        pytest.skip(f"needs {engine}")
    return "\n".join(path.read_text() for path in Path(spec.origin).parent.glob(pattern))


def engine_flags():
    vllm = engine_source("vllm", "engine/arg_utils.py") + engine_source("vllm", "entrypoints/*/cli_args.py")
    sglang = engine_source("sglang", "srt/arg_groups/fields/*.py")
    fields = {node.target.id for node in ast.walk(ast.parse(sglang)) if isinstance(node, ast.AnnAssign)}
    return fields | set(re.findall(r'"(--?[a-z][a-z0-9-]*)"', vllm + sglang))


def test_no_real_flag_of_the_engines_is_taken_for_a_typo_or_an_abbreviation():
    flags = engine_flags()
    assert len(flags) > 500
    for flag in flags:
        if not (settings.find_setting(flag) or settings.find_negated_switch(flag)):
            settings.refuse_typo(flag)
            assert settings.find_abbreviated(flag) is None


def test_the_all2all_backends_are_the_engines_own():
    vllm = re.search(r"All2AllBackend = Literal\[(.*?)\]", engine_source("vllm", "config/parallel.py"), re.DOTALL)
    sglang = engine_source("sglang", "srt/arg_groups/fields/*.py")
    sglang = re.search(r" moe_a2a_backend:.*?choices=\[(.*?)\]", sglang, re.DOTALL)
    assert set(re.findall(r'"(\w+)"', vllm[1])) == set(ALL2ALL_BACKENDS)
    only_older = {"flashinfer", "ascend_tp"}
    assert set(re.findall(r'"(\w+)"', sglang[1])) == set(A2A_BACKENDS) - only_older


ENGINE_SETTINGS = (
    *settings.MODEL,
    *settings.BOTH_ENGINES,
    *(each for engine in ENGINES.values() for each in engine.flags.settings),
)
# Nothing that names a model, since that could be looked for on the hub.
ODD_FLAGS = [setting.flag for setting in ENGINE_SETTINGS if setting.key not in ("hf_config_path", "revision")]
ODD_WORDS = [
    "--engine",
    "sglang",
    "--env",
    "--eplb-config.a.b",
    "1",
    "2",
    "8",
    "-1",
    "0.5",
    "auto",
    "{}",
    "[",
    "",
    "fp8",
]


@given(st.lists(st.tuples(st.sampled_from(ODD_FLAGS + ODD_WORDS), st.sampled_from(ODD_WORDS)), max_size=3))
def test_any_line_gives_a_job_or_an_input_error(pairs):
    with suppress(InputError):
        job = from_line(shlex.join(word for pair in pairs for word in pair), model="glm-5.2")
        assert 1 <= job.tokens().serving <= job.tokens().profile_run
