"""vLLM 0.35 doubles its default limits for throughput, in `_set_default_max_num_seqs_and_batched_tokens_args`."""

import json

import pytest

from tests.support import run_cli


@pytest.mark.parametrize(
    ("flags", "batch_limit"),
    [
        ("--performance-mode balanced", 8192),
        ("--performance-mode interactivity", 8192),
        ("--performance-mode throughput", 16384),
        ("--performance-mode throughput --max-num-batched-tokens 4096", 4096),
    ],
)
def test_throughput_doubles_the_default_batch_limit(flags, batch_limit):
    result = run_cli("plan", "qwen3-30b-a3b", "--gpu", "H200", "--json", *flags.split())
    assert json.loads(result.stdout)["tokens"]["batch_limit"] == batch_limit
