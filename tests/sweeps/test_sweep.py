import csv
import json

import pytest

from moe_autotune import TacticCache
from tests.support import parse_page, run_cli

NAME = "=cmd|' <script>x</script>"
SWEEP = f"""
name: {json.dumps(NAME)}
device: cpu
models: [{{name: {json.dumps(NAME)}, num_experts: 16, top_k: 4, hidden_size: 64, intermediate_size: 32}}]
layouts: [-tp 2 -ep, {{tp: 3}}]
precisions: [bf16, fp8]
backends: [cpu]
tokens: [1, 4, 2500, 100M]
tune_max_num_tokens: 4
memory_budget: 1GiB
"""


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "sweep.yaml").write_text(SWEEP)
    result = run_cli("sweep", folder / "sweep.yaml", "-o", folder / "out")
    assert result.exit_code == 0, result.stderr
    return folder


def rows(folder):
    return json.loads((folder / "out" / "results.json").read_text())["rows"]


def test_sizes_at_between_and_above_the_buckets_are_timed(swept):
    timed = [row for row in rows(swept) if row["status"] == "ok"]
    assert [(row["tokens"], row["position"], row["bucket"], row["pieces"]) for row in timed] == [
        (1, "at", 1, 1),
        (3, "between", 4, 1),
        (4, "at", 4, 1),
        (2500, "above", 4, 2),
    ]
    for row in timed:
        assert row["gain"] == pytest.approx(row["default_latency_us"] / row["latency_us"])
        assert row["over_roofline"] == pytest.approx(row["latency_us"] / row["roofline_us"])
        assert 0 < row["measured_bytes"] <= 2 * row["estimated_bytes"]
    local_flops = timed[-1]["tflop_per_s"] * 1e6 * timed[-1]["latency_us"]
    assert 0.5 <= local_flops / (2 * 2500 * 4 * 3 * 64 * 32) < 0.7, "the busier of two ranks"
    (cache,) = swept.glob("out/caches/power-law-0.5/*.cache.json")
    assert str(TacticCache.load(cache).lookup(3)) == timed[1]["tactic"]


def test_a_case_that_cannot_run_is_a_row_with_its_reason(swept):
    reasons = {(row["layout"], row["precision"], row["tokens"]): row["reason"] for row in rows(swept)}
    assert "the budget is 1.00 GiB" in reasons["tp 2 ep", "bf16", 100 * 2**20]
    assert "not fp8" in reasons["tp 2 ep", "fp8", 1]
    assert "does not divide" in reasons["tp 3", "bf16", 1]


def test_names_stay_text_in_the_table_and_the_page(swept):
    with (swept / "out" / "results.csv").open() as file:
        table = list(csv.DictReader(file))
    assert len(table) == len(rows(swept))
    assert {row["model"] for row in table} == {f"'{NAME}"}
    assert table[0]["device"] and table[0]["torch"]
    tags, text = parse_page(swept / "out" / "report.html")
    assert "svg" in tags and "script" not in tags
    assert all(words in text for words in (NAME, "roofline", "top bucket", "does not divide"))


@pytest.mark.parametrize(
    ("factor", "spread", "status", "words"),
    [(1e6, 0, 0, "faster"), (1e-6, 0, 1, "REGRESSION"), (1, 100, 1, "TOO NOISY TO JUDGE")],
)
def test_a_rerun_measures_nothing_and_is_judged_by_its_baseline(swept, tmp_path, factor, spread, status, words):
    before = json.loads((swept / "out" / "results.json").read_text())
    (row,) = (row for row in before["rows"] if (row["status"], row["tokens"]) == ("ok", 2500))
    assert row["samples"] >= 4
    old = [{**row, "latency_us": factor * row["latency_us"], "spread_us": spread * row["latency_us"]}]
    (tmp_path / "results.json").write_text(json.dumps({**before, "rows": old}))
    result = run_cli("sweep", swept / "sweep.yaml", "-o", swept / "out", "--baseline", tmp_path)
    assert (result.exit_code, result.stdout.count(f"  {words}: ")) == (status, 1)
    assert "\n0 trials run" in result.stderr
    assert rows(swept) == before["rows"]


def test_a_baseline_that_could_show_nothing_is_refused(swept, tmp_path):
    (tmp_path / "other.json").write_text((swept / "out" / "results.json").read_text().replace("tp 2 ep", "another"))
    for baseline, words in [
        (swept / "out", "compare it with itself"),
        (tmp_path / "other.json", "none of this sweep's cases"),
        (swept / "sweep.yaml", "not a sweep's results"),
    ]:
        result = run_cli("sweep", swept / "sweep.yaml", "-o", swept / "out", "--baseline", baseline)
        assert result.exit_code == 2 and words in result.stderr
