import json
import shlex

import pytest

from tests.support import run_cli


def ask(command, line):
    return json.loads(run_cli(command, *shlex.split(line), "--json").stdout)


@pytest.mark.parametrize(
    "line",
    [
        "qwen3-235b-a22b-fp8 --gpu H200",
        "deepseek-v3 --gpu H200 -pcp 2 -ep --enable-eplb --eplb-config.num_redundant_experts 8",
        "deepseek-v3 --gpu H200 --engine sglang --tp 4 --dp 4 --enable-dp-attention",
    ],
)
def test_each_layouts_flags_give_plan_the_same_answer_on_all_the_gpus(line):
    layouts = ask("layouts", f"{line} --num-gpus 8")["layouts"]
    assert len({layout["flags"] for layout in layouts}) == len(layouts) >= 10
    for layout in layouts[::3]:
        plan = ask("plan", f"{line} {layout['flags']}")
        assert (plan["verdict"], plan["kernel"]["name"]) == (layout["verdict"], layout["kernel"])
        assert plan["memory"]["weights_bytes"] == layout["weights_bytes"]


def test_the_order_is_the_one_that_is_stated_and_tokens_count_every_dp_rank():
    line = "qwen3-235b-a22b-fp8 --gpu H200"
    layouts = ask("layouts", f"{line} --num-gpus 8")["layouts"]
    verdicts = ["fits", "at_risk", "does_not_fit"]
    keys = [(verdicts.index(each["verdict"]), "-pp" in each["flags"]) for each in layouts]
    assert keys == sorted(keys)
    tokens = {each["flags"]: each["kv_cache_tokens"] for each, key in zip(layouts, keys, strict=True) if not any(key)}
    assert list(tokens.values()) == sorted(tokens.values(), reverse=True)
    assert tokens["-dp 8 -ep"] == 8 * ask("plan", f"{line} -dp 8 -ep")["memory"]["kv_cache_tokens"]


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("qwen3-30b-a3b --gpu H200 --num-gpus 8", 0, "It also fits on 1, with -tp 1"),
        ("deepseek-v3 --gpu H200 -tp 8", 0, "Ranked by verdict"),
        ("deepseek-v3 --gpu H100 --num-gpus 4", 1, "does not fit (weights)"),
        ("deepseek-v3 --gpu H100 --num-gpus 0", 2, "--num-gpus is '0'"),
    ],
)
def test_what_it_says(line, status, words):
    result = run_cli("layouts", *line.split())
    assert (result.exit_code, words in " ".join(result.output.split())) == (status, True)


def test_the_screen_says_why_every_layout_is_refused():
    line = "--gpu H200 --num-gpus 2 sglang serve qwen3-30b-a3b --disable-cuda-graph"
    assert "--disable-decode-cuda-graph" in run_cli("layouts", *line.split()).stdout


def held(line, flags, num_caches):
    """Requests of the full length, by `plan`'s own figures."""
    memory = ask("plan", f"{line} {flags}")["memory"]
    return memory["kv_cache_tokens"] // memory["max_model_len"] * num_caches


def test_separate_servers_count_toward_the_fewest_gpus():
    line = "gpt-oss-20b --gpu H100 --max-model-len 64K"
    each = held(line, "-tp 1", 1)
    (best,) = ask("layouts", f"{line} --concurrency {3 * each}")["gpus"]
    assert (best["num_gpus"], best["num_servers"], best["flags"], best["concurrency"]) == (3, 3, "-tp 1", 3 * each)


@pytest.mark.parametrize(("model", "concurrency"), [("qwen3-30b-a3b", 128), ("qwen3-235b-a22b-fp8", 40)])
def test_the_answer_holds_the_requests_and_half_as_many_gpus_do_not(model, concurrency):
    line = f"{model} --gpu H200 --max-model-len 32K --concurrency {concurrency}"
    answer = ask("layouts", line)
    assert all(each["concurrency"] >= concurrency and each["verdict"] == "fits" for each in answer["layouts"])
    half = run_cli("layouts", *line.split(), "--num-gpus", str(answer["gpus"][0]["num_gpus"] // 2))
    assert (half.exit_code, f"does not hold {concurrency} requests" in " ".join(half.output.split())) == (1, True)


def test_the_scheduler_limits_the_requests_too():
    (best,) = ask("layouts", "gpt-oss-20b --gpu H200 --max-model-len 1K --max-num-seqs 10 --concurrency 25")["gpus"]
    assert (best["num_gpus"], best["concurrency"]) == (3, 30)


def test_each_kind_of_gpu_gets_its_answer_and_the_fewest_come_first():
    gpus = ask("layouts", "qwen3-235b-a22b --gpu H100 --gpu GB300 --gpu H200")["gpus"]
    assert [(each["gpu"], each["num_gpus"]) for each in gpus] == [
        ("NVIDIA GB300", 2),
        ("NVIDIA H200", 4),
        ("NVIDIA H100 80GB HBM3", 8),
    ]


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("qwen3-30b-a3b --gpu H200", 0, "judges memory alone"),
        ("qwen3-30b-a3b --gpu H200 --max-model-len 4M", 1, "is sure to start in no layout"),
        ("qwen3-30b-a3b --gpu H200 --concurrency 0", 2, "--concurrency is '0'"),
        (
            "--num-experts 8 --top-k 2 --hidden-size 256 --intermediate-size 128 --gpu H200 --concurrency 4",
            2,
            "Leave out --concurrency",
        ),
    ],
)
def test_what_a_search_says(line, status, words):
    result = run_cli("layouts", *line.split())
    assert (result.exit_code, words in " ".join(result.output.split())) == (status, True)
