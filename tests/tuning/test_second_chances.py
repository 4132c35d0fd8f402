"""Which failures count against a tactic at once, and which only if they recur."""

import json

import pytest

from moe_autotune.measure.trial import Failure
from tests.tuning.scripted import Script


def failing(failure, times):
    """The fastest tactic fails in its first screenings."""
    left = [failure] * times

    def fault(step, tactic, tokens):
        is_chosen = step == "screen" and tactic.params["gemm"] == "native"
        return left.pop() if is_chosen and left else None

    return Script(fault=fault)


def winners(cache):
    return {winner.params["gemm"] for winner in cache.backends["cpu"].winners}


@pytest.mark.parametrize(
    ("failure", "times", "winner"),
    [(Failure.HANG, 1, "native"), (Failure.HANG, 2, "grouped_mm"), (Failure.WRONG_RESULT, 1, "grouped_mm")],
)
def test_a_hang_must_recur_and_a_wrong_result_need_not(tmp_path, failure, times, winner):
    assert winners(failing(failure, times).tune(tmp_path)) == {winner}
    assert winners(Script().tune(tmp_path)) == {winner}


@pytest.mark.parametrize(
    ("failure", "reason", "winner"),
    [
        ("crash", "Terminated", "native"),
        ("crash", "Interrupt (last output: KeyboardInterrupt)", "native"),
        ("hang", "no answer in 120 s", "native"),
        ("crash", "Segmentation fault (last output: Terminated)", "grouped_mm"),
    ],
)
def test_what_the_first_release_blamed_on_a_tactic(tmp_path, failure, reason, winner):
    failing(Failure.CRASH, 1).tune(tmp_path)
    (journal,) = tmp_path.glob("*.jsonl")
    lines = [json.loads(line) for line in journal.read_text().splitlines()]
    (ban,) = (line for line in lines if line["trials"][0].get("failure"))
    ban["trials"][0] |= {"failure": failure, "reason": reason}
    ban["key"] |= {"limit_s": 120.0} if failure == "hang" else {}
    journal.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert winners(Script().tune(tmp_path)) == {winner}
