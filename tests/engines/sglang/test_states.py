"""Speculation and recurrent states. The refusals are those of each release's own resolution of its arguments."""

import pytest

from moe_autotune.engines.sglang.attention import page_tokens
from tests.engines.sglang.test_releases import on

HYBRID, PLAIN = "qwen3.5-35b-a3b --gpu H200", "qwen3-30b-a3b --gpu H200"
NEXTN, NGRAM = "--speculative-algorithm NEXTN", "--speculative-algorithm NGRAM"
TREE = f"{NEXTN} --speculative-num-steps 3 --speculative-eagle-topk 2 --speculative-num-draft-tokens 6"
DFLASH = "--speculative-algorithm DFLASH --speculative-draft-model-path draft"
BLOCK_SIZE = "--speculative-dflash-block-size"
BLOCK = f"{DFLASH} {BLOCK_SIZE} 8"
PREFILL, DECODE = "--disaggregation-mode prefill", "--disaggregation-mode decode"
DECODE_CACHE = f"{DECODE} --disaggregation-decode-enable-radix-cache"
OLD, NEW = "--mamba-scheduler-strategy", "--mamba-radix-cache-strategy"
LAZY = f"{NEW} extra_buffer_lazy"
SLOT_BYTES = 64_389_120


@pytest.mark.parametrize(
    ("version", "line", "cause", "cure"),
    [
        ("0.5.12", f"{HYBRID} {NEXTN}", "does not speculate", "--disable-radix-cache"),
        ("0.5.13", f"{HYBRID} {NEXTN}", "does not speculate", f"{OLD} extra_buffer"),
        ("0.5.13", f"{HYBRID} {NEXTN}", "does not speculate", DECODE),
        ("0.5.10", f"{HYBRID} {NEXTN} {DECODE}", "does not speculate", "--disable-radix-cache"),
        ("0.5.13", f"{HYBRID} {OLD} extra_buffer --disable-radix-cache", "without the radix", f"{OLD} auto"),
        ("0.5.10", f"{HYBRID} --linear-attn-decode-backend flashinfer", "Under no_buffer", f"{OLD} extra_buffer"),
        ("0.5.16", f"{HYBRID} {TREE} {NEW} extra_buffer_lazy", "takes no speculation", f"{NEW} extra_buffer"),
        ("1.0.1", f"{HYBRID} {NEW} no_buffer", "needs --disable-overlap", "--disable-overlap-schedule"),
        ("1.0.1", f"{HYBRID} {NEW} extra_buffer --linear-attn-backend flashinfer", "triton", f"{NEW} auto"),
        ("1.0.1", f"{HYBRID} --linear-attn-backend flashinfer --page-size 64", "one token", "--page-size 1"),
        ("1.0.1", f"{HYBRID} --max-mamba-cache-size 2", "at least 5", "--disable-radix-cache"),
        ("1.0.1", f"{HYBRID} {NGRAM} --tp-size 2 --attn-dp-size 2", "DP attention", "--attn-dp-size 1"),
        ("1.0.1", f"{HYBRID} {NGRAM} --page-size 64 --attention-backend fa3", "branches", "--page-size 1"),
        ("1.0.1", f"{PLAIN} {NGRAM} --page-size 64", "branches", "--speculative-ngram-max-bfs-breadth 1"),
        ("1.0.1", f"{PLAIN} {TREE} --attention-backend trtllm_mha", "branches", "--attention-backend fa3"),
        ("0.5.12", f"{PLAIN} {TREE} --page-size 64 --attention-backend triton", "branches", "--attention-backend fa3"),
        ("1.0.1", f"{PLAIN} {DFLASH} --tp-size 2 --attn-dp-size 2", "DP attention", "--enable-dp-lm-head"),
        ("1.0.1", f"{PLAIN} --speculative-algorithm DFLASH", "needs a draft model", DFLASH),
        ("1.0.1", f"{PLAIN} {NGRAM} {DECODE_CACHE}", "with a radix cache", NEXTN),
        ("1.0.1", f"{PLAIN} {NEW} extra_buffer", "no states", f"{NEW} auto"),
        ("1.0.1", f"{PLAIN} {DFLASH} --speculative-num-steps 3", "in one step", "--speculative-num-steps 1"),
        ("1.0.1", f"{PLAIN} {BLOCK} --speculative-num-draft-tokens 4", "contradicts", f"{BLOCK_SIZE} 4"),
        ("1.0.1", f"{PLAIN} {NGRAM} {PREFILL} --enable-pd-role-switch", "role-switch", "--disaggregation-mode null"),
        ("1.0.1", f"{HYBRID} --page-size 128 --mamba-track-interval 192", "no multiple", "--page-size 64"),
        ("1.0.1", f"{HYBRID} {LAZY} --pp-size 2", "overlap schedule", f"{NEW} extra_buffer"),
        ("0.5.23", f"{HYBRID} {LAZY} {PREFILL}", "prefill server", f"{NEW} extra_buffer"),
        ("0.5.23", f"{PLAIN} {DFLASH} {PREFILL} --pp-size 2", "pipeline stages", "--pp-size 1"),
        ("0.5.17", f"{HYBRID} {LAZY} {DFLASH}", "no DFLASH", f"{NEW} extra_buffer"),
    ],
)
def test_a_refusal_ends_with_its_cure(version, line, cause, cure):
    assert cause in " ".join(on(version, line).refusals)
    assert not on(version, f"{line} {cure}").refusals


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max-mamba-cache-size 4", "at least 5"),
        (DECODE_CACHE, "decode server's states"),
        (f"{NEXTN} {DECODE} --max-running-requests 256 --enable-linear-replayssm-spec", "ReplaySSM"),
        (f"{NEXTN} --speculative-num-steps 3", "given in part"),
        (f"{NEXTN} --speculative-num-draft-tokens 4", "given in part"),
        (f"{NGRAM} --gpu H200 --page-size 64 --decode-attention-backend fa3", "branches"),
        ("--enable-unified-memory", "unified-memory"),
        (DFLASH, "--speculative-dflash-block-size"),
        (f"{NEXTN} --speculative-adaptive", "longest draft"),
        ("--mamba-track-interval 100", "below the model's chunk"),
        ("--gpu B200 --linear-attn-decode-backend flashinfer", "states in BF16"),
    ],
)
def test_what_cannot_be_settled_is_at_risk(flags, words):
    plan = on("1.0.1", f"{HYBRID} {flags}")
    assert plan.verdict == "at_risk"
    assert words in " ".join(reason.text for reason in plan.reasons)


@pytest.mark.parametrize(
    ("version", "flags", "slots", "verdict"),
    [
        ("0.5.23", f"{NEXTN} {DECODE} --max-running-requests 256", 257 * 5, "does_not_fit"),
        ("0.5.23", f"{NEXTN} {DECODE} --max-running-requests 32 --mem-fraction-static 0.9", 97 * 5, "does_not_fit"),
        ("0.5.23", f"{NEXTN} {DECODE} --max-running-requests 33 --mem-fraction-static 0.9", 34 * 5, "fits"),
        ("1.0.1", f"{DECODE} --max-running-requests 32 --mem-fraction-static 0.9", 97, "fits"),
        ("1.0.1", f"{DECODE} --max-running-requests 32 --disaggregation-decode-extra-slots 0", 33, "fits"),
        ("0.5.23", f"{BLOCK} {DECODE} --max-running-requests 40", 41 * 9, "fits"),
        (
            "0.5.23",
            f"{NEXTN} {DECODE} --max-running-requests 40 --speculative-num-steps 7 --speculative-eagle-topk 1",
            41 * 9,
            "fits",
        ),
    ],
)
def test_a_decode_server_has_slots_for_running_and_arriving_requests(version, flags, slots, verdict):
    plan = on(version, f"{HYBRID} {flags}")
    assert (plan.memory.request.pool_bytes, plan.verdict) == (slots * SLOT_BYTES, verdict)


@pytest.mark.parametrize(
    ("version", "flags", "tokens"),
    [
        ("1.0.1", f"{NGRAM} --disable-radix-cache", 1),
        ("1.0.1", f"{NEW} extra_buffer --page-size 128", 64),
        ("0.5.22", BLOCK, 1),
        ("0.5.23", BLOCK, 64),
    ],
)
def test_on_blackwell_qwens_hybrids_choose_their_own_page(version, flags, tokens):
    job = on(version, f"{HYBRID} --gpu B200 {flags}").job
    assert page_tokens(job.deployment, job.model, job.gpu) == tokens


def test_a_decode_servers_windows_have_a_pool_without_prefill_chunks():
    """18 layers of 2,048 bytes a token. A window is 128 tokens and a page, and a running request trails 128."""
    plan = on("1.0.1", f"gpt-oss-120b --gpu H200 {DECODE} --max-running-requests 32")
    assert plan.memory.request.pool_bytes == 18 * 2048 * (32 * 257 + 64 * 129)


@pytest.mark.parametrize(
    ("flags", "is_whole"),
    [
        ("--linear-attn-decode-backend flashinfer", True),
        ("--linear-attn-backend flashinfer", True),
        ("--linear-attn-verify-backend cutedsl", True),
        ("--linear-attn-decode-backend flashinfer --linear-attn-verify-backend triton", False),
    ],
)
def test_only_triton_verifies_on_compact_states(flags, is_whole):
    plan = on("1.0.1", f"{HYBRID} {NEXTN} --disable-radix-cache --max-running-requests 512 {flags}")
    assert (plan.memory.request.pool_bytes == 513 * 5 * SLOT_BYTES) == is_whole
    assert plan.verdict == ("does_not_fit" if is_whole else "fits")


@pytest.mark.parametrize("ratio", ["1e17", "1e99", "1e-99"])
def test_a_ratio_that_leaves_one_pool_nothing_does_not_fit(ratio):
    assert on("1.0.1", f"{HYBRID} --mamba-full-memory-ratio {ratio}").verdict == "does_not_fit"
