"""The real kernels. The first test on a machine waits many minutes for FlashInfer to compile them."""

import pytest
import torch

from moe_autotune import Problem
from moe_autotune.backends import make_runner, make_space
from moe_autotune.backends.flashinfer_cutlass.library import CutlassLibrary
from moe_autotune.backends.flashinfer_cutlass.packing import swizzle_scales
from moe_autotune.backends.flashinfer_cutlass.workspace import EXACT_ARCHS, EXACT_VERSION
from moe_autotune.core.environment import describe_device
from moe_autotune.core.units import GIB
from moe_autotune.core.versions import installed_versions
from moe_autotune.engines.vllm.plugin.cutlass import TunedCall
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.runtime import TunedMoE
from tests.flashinfer_stand_in import PRECISIONS, mixed_input
from tests.flashinfer_stand_in.layers import ACTIVATIONS, BACKEND, problem_of
from tests.support import made_up_cache

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


def runner_for(problem):
    space = make_space(BACKEND, problem, describe_device(GPU))
    if reason := space.unsupported():
        pytest.skip(reason)
    runner = make_runner(space, GPU)
    runner.prepare()
    return runner


class Layer:
    def __init__(self, problem, tokens):
        self.problem, self.runner = problem, runner_for(problem)
        self.first_expert = problem.first_expert(problem.ep_ranks[-1])
        weights, self.batch = synthetic_weights(problem, GPU), synthetic_batch(problem, tokens, GPU)
        self.batch.topk_ids[0] = (self.first_expert + torch.arange(problem.top_k)) % problem.num_experts
        self.rounding = self.runner.roundings()[0]
        self.expected = reference_moe(problem, weights, self.batch, self.first_expert, self.rounding)
        self.packed = self.runner.pack(weights, consume=True)
        self.workspace = torch.empty(self.runner.workspace_bytes(tokens), dtype=torch.uint8, device=GPU)
        self.out = torch.empty_like(self.batch.hidden)
        self.default = self.runner.space.default(tokens)

    def run(self, tactic):
        self.out.fill_(torch.nan)
        self.workspace.fill_(0xFF)
        self.runner.run(tactic, self.packed, self.batch, self.out, self.workspace, self.first_expert)
        return self.out

    def mismatch(self, tactic):
        return mismatch(self.problem, self.run(tactic), self.expected, self.rounding)


@pytest.mark.parametrize("tokens", [1, 333])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_precision_and_activation_equals_the_reference(precision, activation, tokens):
    shrink = 2 if precision == "mxfp4" else 1  # the rehearsal is slow to interleave its weights
    options = {
        "activation": activation,
        "has_bias": activation.beta != 0,
        "hidden_size": 1024 // shrink,
        "intermediate_size": 512 // shrink,
    }
    layer = Layer(problem_of(precision, num_experts=16, top_k=4, ep_size=2, **options), tokens)
    assert layer.mismatch(layer.default) is None


@pytest.mark.parametrize("precision", PRECISIONS)
def test_padded_sizes_on_an_uneven_rank(precision):
    sizes = {"hidden_size": 468, "intermediate_size": 256 if precision == "fp8_block" else 340}
    layer = Layer(problem_of(precision, num_experts=10, ep_size=4, **sizes), 200)
    assert layer.mismatch(layer.default) is None


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_candidate_is_right_or_refuses_to_launch(precision):
    hidden_size = 512 if precision == "mxfp4" else 1024  # Hopper has 200 tactics for it, with tiles up to 512 deep
    layer = Layer(problem_of(precision, hidden_size=hidden_size, intermediate_size=512), 200)
    candidates, verdicts = layer.runner.candidates(200), {}
    tactics = [candidates.default, *(candidates.default.changed(c) for stage in candidates.stages for c in stage)]
    for tactic in tactics:
        try:
            verdicts[tactic] = layer.mismatch(tactic)
        except RuntimeError:
            torch.cuda.synchronize()  # raises again if a kernel faulted
    assert not any(verdicts.values()), verdicts
    assert len(verdicts) > len(tactics) / 2


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_graph_replays_and_deterministic_mode_repeats(precision):
    layer = Layer(problem_of(precision, num_experts=16, top_k=8, deterministic=True), 300)
    first, graph = layer.run(layer.default).clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.run(layer.default)
    for _ in range(3):
        graph.replay()
        assert torch.equal(layer.out, first)


@pytest.mark.parametrize("precision", ["bf16", "nvfp4", "mxfp4"])
def test_the_estimate_equals_flashinfers_figure(precision):
    runner = runner_for(problem_of(precision, num_experts=256, top_k=8, ep_size=4))
    if installed_versions()["flashinfer"] != EXACT_VERSION or runner.space.device.arch not in EXACT_ARCHS:
        pytest.skip("the figure is only an estimate here")
    if runner.space.has_mixed_input:  # some GPUs get a build of their own
        asked_bytes = CutlassLibrary(runner.space, GPU, fuses_finalize=True).workspace_bytes(131_072)
        assert asked_bytes == pytest.approx(runner.space.call_memory().workspace_bytes(131_072), abs=50 * 1024)
        return
    assert [runner.notes(tokens) for tokens in (1, 333, 131_072)] == [[]] * 3


def test_hoppers_mxfp4_tactics_and_weight_order_are_as_read_from_the_source():
    runner = runner_for(problem_of("mxfp4", hidden_size=2880, intermediate_size=1440))
    if not runner.space.has_mixed_input or installed_versions()["flashinfer"] != EXACT_VERSION:
        pytest.skip(f"needs Hopper and FlashInfer {EXACT_VERSION}")
    assert runner.candidates(64) == runner.space.candidates(64)
    weights = torch.randint(256, (2, 64, 128), dtype=torch.uint8)
    interleaved = CutlassLibrary(runner.space, GPU, fuses_finalize=True).interleave_weights(weights.to(GPU))
    assert torch.equal(interleaved.cpu(), mixed_input.interleave_weights(weights))


@pytest.mark.real_gpu(reason="FlashInfer would have to compile and run its own kernel")
def test_the_swizzle_equals_flashinfers():
    from flashinfer import block_scale_interleave

    runner_for(problem_of("nvfp4"))
    scales = torch.randint(256, (3, 200, 22), dtype=torch.uint8, device=GPU)
    assert torch.equal(swizzle_scales(scales).flatten(), block_scale_interleave(scales).flatten())


@pytest.mark.real_gpu(reason="its tensors are too large to compute on the host")
def test_the_glm_batch_needs_3_1_gib():
    problem = Problem(num_experts=256, top_k=8, hidden_size=6144, intermediate_size=2048, precision="nvfp4", ep_size=4)
    cache = made_up_cache(problem, runner_for(problem).space.device, BACKEND, cap=8192, piece_tokens=16_384)
    weights, batch = synthetic_weights(problem, GPU), synthetic_batch(problem, 131_072, GPU)
    sample = slice(None, None, 521)
    expected = reference_moe(problem, weights, batch.rows(sample))
    layer = TunedMoE(cache, *weights, ep_rank=0, consume=True)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = layer(*batch)
    assert len(layer.workspace) + torch.cuda.max_memory_allocated() - before - out.nbytes < 3.1 * GIB
    assert mismatch(problem, out[sample], expected) is None


@pytest.mark.real_gpu(reason="FlashInfer would have to compile and run its quantizer")
def test_the_plugins_pieces_equal_the_whole_with_swizzled_input_scales(tmp_path):
    from flashinfer import fp4_quantize
    from flashinfer.fused_moe import core

    problem = problem_of("nvfp4", hidden_size=1056, deterministic=True)
    layer = Layer(problem, 700)
    made_up_cache(problem, layer.runner.space.device, BACKEND, cap=256).save(tmp_path / "one.cache.json")
    packed, (hidden, ids, router_weights) = layer.packed, layer.batch
    values, scales = fp4_quantize(hidden, packed["fc1_quant"].view(1))
    arguments = {
        **{"input": values, "input_sf": scales, "token_selected_experts": ids, "token_final_scales": router_weights},
        **{name: packed[name] for name in ("fc1_expert_weights", "fc2_expert_weights")},
        "quant_scales": [
            packed[f"{gemm}_{name}"] for gemm in ("fc1", "fc2") for name in ("quant", "blocks", "dequant")
        ],
        "output_dtype": torch.bfloat16,
        "activation_type": core.ActivationType.Swiglu,
    }
    whole = core.cutlass_fused_moe(**arguments, use_fused_finalize=False, profile_ids=[-1, -1])[0]
    TunedCall(core.cutlass_fused_moe, str(tmp_path))(**arguments, output=layer.out)
    assert torch.equal(layer.out, whole)
    assert mismatch(problem, whole, layer.expected) is None
