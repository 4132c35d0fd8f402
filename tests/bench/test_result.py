"""The stored result, and how it is shown."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.bench import evidence
from moe_autotune.bench.answers import agreement
from moe_autotune.bench.commands import runnable_command
from moe_autotune.bench.loads import Sizes, choose_loads
from moe_autotune.bench.record import Side, Turn
from moe_autotune.bench.report import markdown, result_parts
from moe_autotune.bench.store import load_result, result_record
from moe_autotune.core.errors import CacheError
from moe_autotune.core.records import to_record
from moe_autotune.export.withdrawal import Withdrawal
from moe_autotune.readers.job import read_job
from moe_autotune.server.deployment import Limits
from tests.bench.fake_engine import PREFIX
from tests.formats.test_formats import VERSION_1, holds
from tests.support import parse_page, run_cli

PATH = VERSION_1 / "invented.bench.json"


def test_a_stored_result_opens_whole_and_is_shown_beside_its_cache(tmp_path):
    stored, record = json.loads(PATH.read_text()), result_record(load_result(PATH))
    del stored["summary"], stored["comparisons"]  # they are worked out again
    assert holds(record, stored)
    for path in (PATH, VERSION_1 / "invented-bf16.cache.json"):
        shutil.copy(path, tmp_path)
    assert json.loads(run_cli("show", tmp_path, "--html", tmp_path, "--json").stdout)["bench"] == [record]
    assert record["summary"] in parse_page(tmp_path / "report.html")[1]


def test_a_stored_withdrawal_opens_whole():
    path = VERSION_1 / "invented.withdrawn.json"
    loaded = {"format": "moe-autotune withdrawal", "version": 1, **to_record(Withdrawal.load(path))}
    assert holds(loaded, json.loads(path.read_text()))


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record.update(version=2),
        lambda record: record["loads"].pop(),
        lambda record: record["rounds"][0][0].update(side=5),
        lambda record: record["rounds"][0][0]["readings"][0].update(output_tokens_per_s=0),
    ],
)
def test_a_damaged_result_is_refused_by_name(tmp_path, damage):
    damage(record := json.loads(PATH.read_text()))
    (path := tmp_path / PATH.name).write_text(json.dumps(record))
    with pytest.raises(CacheError, match=f"{path.name}.*--fresh"):
        load_result(Path(path))


def test_a_users_text_stays_text_on_the_page_and_in_the_table():
    result, text = load_result(PATH), "<script>|[a](b)\n# @all"
    result = replace(result, model=text, sides=(result.sides[0], replace(result.sides[1], label=text)))
    assert "<script>" not in "".join(result_parts(replace(result, command=text)))
    lines = markdown(result).splitlines()
    assert {line.replace("\\|", "").count("|") for line in lines if line.startswith("|")} == {6}
    assert not any(words in line for line in lines for words in ("<script>", "[a](b)", " @all"))


def test_answers_agree_up_to_their_first_difference():
    found = agreement(["abcd", "", "abcd", "ab"], ["abxd", "", "xbcd", "abcd"])
    assert (found.prompts, found.identical, found.shared) == (4, 1, (0.5 + 1 + 0 + 0.5) / 4)


@given(st.integers(1, 2048), st.integers(32, 200_000))
def test_the_default_loads_fit_any_server(seqs, length):
    for load in choose_loads(Limits(batch_tokens=8192, seqs=seqs, length=length), Sizes()):
        assert load.concurrency <= min(seqs, load.requests) and load.input_tokens + load.output_tokens < length - 8


@pytest.mark.parametrize(
    ("line", "is_proved"), [("", True), ("Using default MoE config. Config file not found at E.json", False)]
)
def test_our_kernels_may_leave_the_advised_table_unread_but_not_unfound(line, is_proved):
    command = runnable_command(read_job({"server_args": "vllm serve Qwen/Qwen3-30B-A3B"}, Path()))
    turn = Turn(side=1, start_s=0, readings=())
    variables = {"MOE_AUTOTUNE_KERNELS": "/ours", "VLLM_TUNED_CONFIG_FOLDER": "/ours"}
    sides = [Side(label="as it is"), Side(label="ours", environment=variables)]
    log = "".join(f"{PREFIX}{each}\n" for each in ("moe-autotune runs its own kernels on batches of 1 token", line))
    if is_proved:
        assert evidence.with_proof(turn, command, log, sides).loaded == ("MOE_AUTOTUNE_KERNELS",)
    else:
        with pytest.raises(evidence.ServerError, match="did not act on VLLM_TUNED_CONFIG_FOLDER"):
            evidence.with_proof(turn, command, log, sides)
