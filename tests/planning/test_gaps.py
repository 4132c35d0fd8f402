"""What a plan cannot size keeps it from saying `fits`."""

import pytest

from moe_autotune.planning.what_if.remedies import find_remedies
from tests.planning.test_refusals import planned

VLLM, SGLANG = "vllm serve qwen3-30b-a3b --gpu H200", "sglang serve qwen3-30b-a3b --gpu H200"


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        (f"{VLLM} --enable-lora --max-loras 16 --max-lora-rank 64", "at_risk"),
        (f"{SGLANG} --lora-paths a=/adapters/a", "at_risk"),
        (f"{VLLM} --spec-model Qwen/Qwen3-32B --spec-tokens 3", "at_risk"),
        (f"{SGLANG} --speculative-algorithm STANDALONE --speculative-draft-model-path Qwen/Qwen3-32B", "at_risk"),
        (f"{VLLM} --spec-model some/head --spec-method eagle3 --spec-tokens 3", "fits"),
    ],
)
def test_weights_of_unknown_size_are_a_risk_that_no_remedy_claims_to_mend(line, verdict):
    plan = planned(line)
    assert plan.verdict == verdict
    assert not find_remedies(plan)


def test_what_else_stops_such_a_server_still_gets_a_remedy():
    plan = planned("vllm serve qwen3-235b-a22b --gpu H200 --enable-lora")
    assert plan.verdict == "does_not_fit"
    assert find_remedies(plan)
