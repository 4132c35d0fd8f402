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
