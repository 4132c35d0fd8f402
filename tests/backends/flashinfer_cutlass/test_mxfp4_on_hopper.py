"""MXFP4 weights with bf16 inputs, which is how Hopper runs gpt-oss through CUTLASS."""

import pytest
import torch

from moe_autotune import CacheError, Tactic
from moe_autotune.backends import make_runner, make_space
from moe_autotune.backends.flashinfer_cutlass.library import CutlassLibrary
from moe_autotune.core.formats.kernel_rounding import WEIGHT_ONLY
from moe_autotune.export.flashinfer_export import CutlassExporter
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.measure.meter import Meter, Workload
from moe_autotune.measure.peak_memory import peak_bytes
from moe_autotune.measure.routing import Routing
from moe_autotune.runtime import TunedMoE
from tests.engines.cutlass_call_sites import in_engine, serve_with_vllm
from tests.flashinfer_stand_in import standing_in
from tests.flashinfer_stand_in.layers import ACTIVATIONS, BACKEND, GPT_OSS, cache_for, ids_for, problem_of
from tests.support import H100, made_up_cache

CPU = torch.device("cpu")


def layer_error(problem, consume=True):
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, 40)
    rank = problem.ep_ranks[-1]
    expected = reference_moe(problem, weights, batch, problem.first_expert(rank), WEIGHT_ONLY)
    with standing_in(H100):
        layer = TunedMoE(cache_for(problem, H100), *weights, ep_rank=rank, consume=consume)
        return mismatch(problem, layer(*batch), expected, WEIGHT_ONLY)


def prepared_runner(problem):
    runner = make_runner(make_space(BACKEND, problem, H100), CPU)
    runner.prepare()
    return runner


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_each_activation_equals_the_reference(activation):
    assert layer_error(problem_of("mxfp4", activation=activation, has_bias=activation.beta != 0, ep_size=2)) is None


@pytest.mark.parametrize("consume", [False, True])
def test_gpt_oss_is_padded_on_an_uneven_rank(consume):
    problem = problem_of("mxfp4", num_experts=5, ep_size=2, hidden_size=192, intermediate_size=160, **GPT_OSS)
    assert layer_error(problem, consume) is None


def test_the_stand_in_exposes_weights_or_scales_that_are_not_interleaved(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(CutlassLibrary, "interleave_weights", lambda _, weights: weights)
        assert "relative error" in layer_error(problem_of("mxfp4"))
    fold = CutlassLibrary.interleave_scales
    monkeypatch.setattr(CutlassLibrary, "interleave_scales", lambda self, scales: scales.view_as(fold(self, scales)))
    assert "relative error" in layer_error(problem_of("mxfp4"))


def test_the_meter_checks_it_without_quantizing_inputs():
    space = make_space(BACKEND, problem_of("mxfp4", **GPT_OSS), H100)
    with standing_in(H100):
        meter = Meter(Workload(space, 300, Routing(), seed=0), "cpu")
        assert meter.verify(space.default(300), (300,)) >= space.call_memory().workspace_bytes(300)
    assert space.staging_bytes(300) == {} and space.call_memory().quantized_input_bytes(300) == []


def test_packing_changes_weights_only_if_it_may_consume_them():
    problem = problem_of("mxfp4", has_bias=True)
    weights = synthetic_weights(problem)
    with standing_in(H100):
        runner = prepared_runner(problem)
        copied = runner.pack(weights)
        for name, tensor in synthetic_weights(problem).tensors().items():
            assert torch.equal(weights.tensors()[name], tensor)
        consumed = runner.pack(weights, consume=True)
    assert consumed["fc1_expert_weights"].data_ptr() == weights.gate_up.weight.data_ptr()
    assert consumed["fc2_expert_weights"].data_ptr() == weights.down.weight.data_ptr()
    assert all(torch.equal(consumed[name], copied[name]) for name in copied)


@pytest.mark.parametrize("hidden", [256, 288])
def test_packing_stays_within_its_estimate(hidden, monkeypatch):
    monkeypatch.setattr(CutlassLibrary, "interleave_weights", lambda _, weights: weights.clone())  # all that it holds
    problem = problem_of("mxfp4", hidden_size=hidden)
    weights = synthetic_weights(problem)
    with standing_in(H100):
        runner = prepared_runner(problem)
        assert 0 < peak_bytes(lambda: runner.pack(weights, consume=True), CPU) <= runner.space.packing_bytes()


@pytest.mark.parametrize(
    ("sizes", "counts"),
    [((2880, 2880), (44, 36)), ((2880, 1440), (44, 92)), ((4096, 2048), (100, 100)), ((128, 128), (44, 32))],
    ids=str,
)
def test_only_tiles_that_divide_the_layer_are_candidates(sizes, counts):
    problem = problem_of("mxfp4", hidden_size=sizes[0], intermediate_size=sizes[1])
    with standing_in(H100):
        runner = prepared_runner(problem)
        candidates = runner.candidates(64)
    assert tuple(1 + len(stage) for stage in candidates.stages) == counts  # with the default
    assert candidates == runner.space.candidates(64)  # what `tactics` lists without FlashInfer


def test_a_cache_with_a_tile_that_does_not_fit_is_refused():
    problem = problem_of("mxfp4")
    too_deep = Tactic(BACKEND, {"gemm1": 8, "gemm2": -1})
    cache = made_up_cache(problem, H100, BACKEND, choose=lambda *_: too_deep)
    with standing_in(H100), pytest.raises(CacheError, match="gemm1 id 8 do not divide"):
        TunedMoE(cache, *synthetic_weights(problem))


def test_stock_vllm_and_the_plugin_take_the_export(tmp_path):
    problem = problem_of("mxfp4", **GPT_OSS)
    with standing_in(H100):
        exported = CutlassExporter("vllm").write([cache_for(problem, H100, piece_tokens=128)], tmp_path, None)
    assert exported.flags == ("--moe-backend", BACKEND)  # asking for MXFP8 inputs would stop the server
    small, top = (ids_for(problem, tokens, H100) for tokens in (3, 64))

    stock = in_engine(serve_with_vllm, problem, (3, 64), {**exported.environment, "VLLM_PLUGINS": ""}, "store", H100)
    assert stock.calls == [(3, small), (64, top)]
    assert stock.mismatches == []
    assert min(tokens for _, tokens in stock.profiled) == 128  # above our cap

    plugin = in_engine(serve_with_vllm, problem, (3, 200), exported.environment, None, H100)
    assert plugin.calls == [(3, small), (128, top), (72, top)]
    assert plugin.warnings == plugin.mismatches == []
