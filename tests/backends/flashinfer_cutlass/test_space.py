"""The workspace formula, the padding and what the backend declines. None of it needs FlashInfer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune import Activation, Problem
from moe_autotune.backends import make_space
from moe_autotune.backends.flashinfer_cutlass.workspace import call_bytes, profiler_bytes
from moe_autotune.core.device import Device
from moe_autotune.core.units import GIB
from tests.support import B200, H100

RELU2 = Activation("relu2", gated=False)
# What FlashInfer 0.7.6.post1's own host code returns: architecture, SMs, precision, hidden, intermediate, experts,
# top-k, EP, gated, fused finalize and tokens; then the bytes of a call and of profiling GEMM1 and GEMM2.
MEASURED = [
    (90, 132, "bf16", 2688, 1856, 128, 6, 64, 0, 0, 1048576, 57260728192, 81797584128, 58443704832),
    (90, 78, "bf16", 6144, 2048, 256, 8, 8, 1, 1, 2, 449408, 907392, 788608),
    (90, 132, "bf16", 2880, 2880, 128, 4, 64, 1, 0, 65536, 4533593984, 6093004032, 3073110912),
    (90, 132, "fp8", 2688, 928, 128, 6, 8, 0, 0, 65536, 4236855296, 2234843520, 2562004608),
    (90, 114, "fp8", 7168, 2048, 256, 8, 8, 1, 1, 31, 7192576, 4900224, 4660608),
    (90, 132, "fp8", 4096, 14336, 8, 2, 4, 1, 0, 1, 217728, 404096, 305792),
    (90, 132, "fp8_block", 2688, 1024, 128, 6, 8, 0, 1, 1048576, 64290463872, 0, 0),
    (90, 132, "fp8_block", 4096, 14336, 8, 2, 4, 1, 1, 333, 67190016, 0, 0),
    (100, 148, "bf16", 2688, 1856, 128, 6, 4, 0, 0, 131072, 7174625664, 10242165632, 7322935424),
    (100, 148, "bf16", 6144, 2048, 256, 8, 64, 1, 1, 32768, 6448446848, 6496859136, 4349387776),
    (100, 148, "fp8", 2688, 464, 128, 6, 1, 0, 0, 333, 23008256, 11850880, 15372672),
    (100, 148, "fp8", 7168, 2048, 256, 8, 64, 1, 0, 1, 1505408, 1594880, 1601024),
    (100, 148, "mxfp4", 2688, 1920, 128, 6, 4, 0, 1, 131072, 8553196416, 6896738176, 5990773888),
    (100, 148, "mxfp4", 7168, 2048, 256, 8, 4, 1, 1, 1, 3762816, 92657408, 92663552),
    (100, 148, "nvfp4", 2688, 1856, 128, 6, 4, 0, 1, 1048576, 68940137344, 40120858496, 42134129792),
    (100, 148, "nvfp4", 2880, 2880, 128, 4, 1, 1, 0, 8192, 581302144, 695428608, 459504768),
    (100, 152, "nvfp4", 7168, 2048, 256, 8, 8, 1, 1, 31, 10718208, 95363584, 96012800),
]


def space_of(precision, device, hidden=6144, intermediate=2048, **options):
    sizes = {"num_experts": 256, "top_k": 8, "hidden_size": hidden, "intermediate_size": intermediate}
    return make_space("flashinfer_cutlass", Problem(precision=precision, **{**sizes, **options}), device)


@pytest.mark.parametrize("row", MEASURED, ids=lambda row: f"sm{row[0]}-{row[2]}-{row[3]}")
def test_sizes_equal_flashinfers_to_the_byte(row):
    arch, sm_count, precision, hidden, intermediate, experts, top_k, ep_size, gated, fused, tokens, *expected = row
    device = Device(name="GPU", arch=arch, sm_count=sm_count)
    options = {"activation": Activation() if gated else RELU2, "deterministic": not fused, "ep_size": ep_size}
    problem = space_of(precision, device, hidden, intermediate, num_experts=experts, top_k=top_k, **options).problem
    profiled = [profiler_bytes(problem, device, tokens, gemm) for gemm in (1, 2)]
    assert [call_bytes(problem, device, tokens), *profiled] == expected


def test_the_reported_glm_failures():
    space = space_of("nvfp4", B200, ep_size=4)
    assert space.call_memory().workspace_bytes(131_072) == 26_227_621_248
    assert space.call_memory().workspace_bytes(65_536) == 13_116_194_176
    assert (space.call_memory().tuner_bytes(32_768) - space.call_memory().tuner_bytes(8192)) / GIB == pytest.approx(
        2.55, abs=0.01
    )
    assert space.call_memory().tuner_peak_bytes(8192) > space.call_memory().tuner_bytes(8192)


def test_the_reported_block_fp8_failure():
    """vLLM issue 47127: GLM-5.2 on H100 asked for 26.21 GiB, with 8,192 tokens from each of 16 ranks."""
    assert space_of("fp8_block", H100, ep_size=16).call_memory().workspace_bytes(131_072) / GIB == pytest.approx(
        26.21, abs=0.005
    )


@given(
    precision=st.sampled_from(["bf16", "fp8", "nvfp4", "mxfp4"]),
    experts=st.integers(1, 40),
    hidden=st.integers(1, 40),
    tokens=st.integers(1, 1100),
)
def test_a_workspace_serves_every_smaller_batch(precision, experts, hidden, tokens):
    space = space_of(precision, B200, 2 * hidden, 8, num_experts=experts, top_k=1)
    kernel_part = space.workspace_bytes(tokens) - sum(space.staging_bytes(tokens).values())
    assert kernel_part == max(space.call_memory().workspace_bytes(count) for count in range(1, tokens + 1))


@pytest.mark.parametrize(
    ("precision", "activation", "sizes", "padded"),
    [
        ("mxfp4", Activation(), (2880, 2880), (2944, 2944)),  # gpt-oss
        ("mxfp4", Activation(), (2880, 720), (2944, 768)),
        ("nvfp4", RELU2, (2688, 1856), (2688, 1920)),  # Nemotron
        ("fp8", RELU2, (2688, 464), (2688, 512)),
        ("fp8", Activation(), (2880, 360), (2880, 368)),
        ("bf16", RELU2, (2688, 464), (2688, 464)),
    ],
)
def test_estimates_include_the_engines_padding(precision, activation, sizes, padded):
    space, exact = (space_of(precision, B200, *each, activation=activation) for each in (sizes, padded))
    assert space.call_memory().workspace_bytes(4096) == call_bytes(exact.problem, B200, 4096)
    assert any("padded" in caveat for caveat in space.caveats({})) == (sizes != padded)


def test_estimates_are_called_estimates():
    assert space_of("nvfp4", B200).caveats({"flashinfer": "0.7.6.post1"}) == []
    assert "estimates for FlashInfer 0.6.17" in space_of("nvfp4", B200).caveats({"flashinfer": "0.6.17"})[0]
    assert "estimates on sm120" in space_of("nvfp4", Device(name="RTX", arch=120, sm_count=188)).caveats({})[0]


@pytest.mark.parametrize(
    ("precision", "device", "options", "reason"),
    [
        ("bf16", Device(name="A100", arch=80), {}, "not sm80"),
        ("bf16", Device(name="CPU"), {}, "cuda devices only"),
        ("nvfp4", H100, {}, "sm100 and later"),
        ("nvfp4", B200, {"intermediate": 33}, "even sizes"),
        ("fp8_block", B200, {}, "sm90 only"),
        ("fp8_block", H100, {"intermediate": 192}, "whole blocks"),
        ("fp8", H100, {"per_channel": True}, "not per channel"),
        ("int4", H100, {}, "no int4 kernels"),
        ("bf16", H100, {"activation": Activation("situ")}, "no situ activation"),
    ],
)
def test_what_it_cannot_run_it_declines_with_a_reason(precision, device, options, reason):
    assert reason in space_of(precision, device, **options).unsupported()


def test_a_missing_or_old_flashinfer_gives_one_line():
    space = space_of("bf16", H100)
    assert "pip install" in space.unavailable({})
    assert "0.6.16 or later" in space.unavailable({"flashinfer": "0.6.9"})
    assert space.unavailable({"flashinfer": "0.6.16.post1"}) is space.unavailable({"flashinfer": "0.10.0"}) is None
