"""Both engines' own layer classes, through the plugins, against the reference."""

import contextlib
import dataclasses
import functools
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from moe_autotune import Problem
from moe_autotune.backends.triton.features import as_an_engine_quantizes
from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.units import MIB
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.plugin.log import Log
from moe_autotune.engines.plugin.piece_check import PieceCheck
from moe_autotune.engines.plugin.seams import ChangedEngineError
from moe_autotune.engines.sglang.plugin import kernels as sglang_kernels
from moe_autotune.engines.sglang.plugin import pieces as sglang_pieces
from moe_autotune.engines.vllm.plugin import pieces as vllm_pieces
from moe_autotune.engines.vllm.plugin.pieces import run_in_pieces
from moe_autotune.kernels.reference import reference_moe
from moe_autotune.kernels.weights import Batch
from moe_autotune.measure.peak_memory import peak_bytes
from moe_autotune.planning.plan import make_plan
from moe_autotune.readers.job import read_job
from moe_autotune.server.pieces import Bound
from tests.engines import contests, cpu_engines
from tests.engines.plugin_layers import SERVERS, in_own_process, on_cpu, same, vllm_module
from tests.engines.vllm_classes import described_classes
from tests.engines.vllm_gpu import experts_modules
from tests.support import H100, made_up_cache, run_cli

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
each_engine = pytest.mark.parametrize("engine", SERVERS)

BF16 = Problem(num_experts=4, top_k=2, hidden_size=128, intermediate_size=128)
SMALLEST_PIECES = {"MOE_AUTOTUNE_WORKSPACE": "1KiB"}


def wide_default(space, tokens):
    """Few programs, which is what the interpreter's time follows."""
    default = space.default(tokens)
    wide = default.changed({"up_block_n": 64, "down_block_n": 128})
    return default if space.rejects(wide, tokens) else wide


contest = functools.partial(contests.contest, choose=wide_default)
kernels_variable = functools.partial(contests.kernels_variable, choose=wide_default)


def problem_of(precision, ep_size):
    form = {"precision": precision.removesuffix("_channel"), "per_channel": precision == "fp8_channel"}
    return dataclasses.replace(BF16, **form, ep_size=ep_size, num_local_experts=0)


def theirs(*sizes):
    return [("theirs", tokens) for tokens in sizes]


@each_engine
@pytest.mark.parametrize(("precision", "ep_size"), [("bf16", 1), ("fp8_block", 2)])
@in_own_process
def test_the_engines_kernel_runs_whole_or_in_pieces(engine, precision, ep_size):
    with on_cpu(engine, problem_of(precision, ep_size), H100, SMALLEST_PIECES) as server:
        # Without expert parallelism, neither engine's Triton kernel takes an id of -1.
        same(server.serve(261, padding=140 * (ep_size > 1)), theirs(128, 128, 5))
        server.lock()
        same(server.serve(3), theirs(3))
        server.said("in pieces of up to 128 tokens")
        same(len(server.log), 1)


@each_engine
@pytest.mark.parametrize(("precision", "ep_size"), [("bf16", 2), ("fp8_block", 1), ("fp8", 2), ("fp8_channel", 1)])
@in_own_process
def test_our_kernels_serve_the_buckets_that_they_won(engine, precision, ep_size, tmp_path):
    problem = problem_of(precision, ep_size)
    with on_cpu(engine, problem, H100, kernels_variable(tmp_path, problem, H100, engine, 17, lost=(4,))) as server:
        same(server.serve(18), theirs(18))  # above the top bucket
        server.lock()
        same(server.serve(17, padding=5), [("ours", 17)])  # the fewest whose routes are sorted
        same(server.serve(3), theirs(3))
        same(server.serve(2, padding=1), [("ours", 2)])
        server.said("its own kernels on batches of 1 to 2 and 5 to 17 tokens")


@pytest.mark.every_release
@each_engine
@in_own_process
def test_an_export_serves_pieces_with_both_kernels_and_int64_ids(engine, tmp_path):
    problem = problem_of("fp8_block", 2)
    contest(problem, H100, engine, 128, lost=(2,)).save(tmp_path / "a.cache.json")
    printed = run_cli("export", tmp_path, "--engine", engine, "--backend", "triton", "-o", tmp_path / "out", "--json")
    (export,) = json.loads(printed.stdout)["exports"]
    with on_cpu(engine, problem, H100, export["environment"] | SMALLEST_PIECES) as server:
        same(server.serve(130)[1:], theirs(2))
        server.lock()
        same(server.serve(130, padding=20), [("ours", 128), ("theirs", 2)])
        batch = server.batch(5)
        out = server.forward(batch.hidden.clone(), batch.topk_ids.long(), batch.topk_weights)
        same((server.calls[-1], server.mismatch(out, batch)), (("ours", 5), None))
        assert ("ours", 0) not in server.serve(0)


@pytest.mark.every_release
@each_engine
@pytest.mark.parametrize("is_changed", [False, True])
@in_own_process
def test_pieces_are_held_to_the_whole_once_at_warm_up(engine, is_changed):
    """The changed kernel takes the same arguments, but gives its rows in another order."""
    with on_cpu(engine, problem_of("bf16", 2), H100, SMALLEST_PIECES, checks_pieces=True) as server:
        if is_changed:
            server.reverse_rows()
        # vLLM starts with its largest batch, and SGLang with a small one. Neither holds a real token.
        tokens = {"vllm": 130, "sglang": 1}[engine]
        server.forward(*server.batch(tokens, padding=tokens))
        same(server.calls[:3], theirs(128, 96, 32))
        server.lock()
        server.calls.clear()
        server.forward(*server.batch(130, padding=130))
        same(server.calls, theirs(130) if is_changed else theirs(128, 2))
        same(len(server.log), 1 + is_changed)
        if is_changed:
            server.said("unbounded, because its pieces give other results than the whole batch")


@in_own_process
def test_a_piece_does_not_get_the_whole_batchs_counts_of_rows():
    """DeepEP counts each expert's rows, and a kernel that is given those counts reads that many."""
    experts_class = vllm_module("experts.triton_moe").TritonExperts
    apply, counts_seen = experts_class.apply, []

    @functools.wraps(apply)
    def watched(experts, **call):
        counts_seen.append(call["expert_tokens_meta"])
        return apply(experts, **call)

    with mock.patch.object(experts_class, "apply", watched), on_cpu("vllm", BF16, H100, SMALLEST_PIECES) as server:
        in_pieces = server.experts.apply
        server.experts.apply = lambda **call: in_pieces(**call | {"expert_tokens_meta": "the batch's"})
        server.serve(3)
        server.serve(130)
    assert counts_seen == ["the batch's", None, None]


def peak_of(server, tokens):
    """With the GEMMs skipped, and operators that allocate nothing, as the real ones do."""
    batch = server.batch(tokens)
    with (
        mock.patch.object(cpu_engines._Kernel, "__getitem__", lambda *_: cpu_engines._skip),
        mock.patch.object(cpu_engines._Operator, "__call__", cpu_engines._skip),
    ):
        return peak_bytes(lambda: server.forward(*batch), torch.device("cpu"))


@each_engine
@pytest.mark.parametrize("precision", ["bf16", "fp8_block"])
@in_own_process
def test_the_measured_peak_is_within_the_bound(engine, precision):
    problem = Problem(num_experts=8, top_k=8, hidden_size=256, intermediate_size=256, precision=precision)
    tokens, bound_bytes = 8192, 24 * MIB
    output_bytes = 2 * tokens * problem.hidden_size
    # vLLM allocates an output, keeps room for another, and quantizes the whole input. SGLang works in place.
    whole_bytes = {"vllm": 2.6 if precision != "bf16" else 2, "sglang": 0}[engine] * output_bytes
    with on_cpu(engine, problem, H100, {}) as server:
        stock_bytes = peak_of(server, tokens)
    with on_cpu(engine, problem, H100, {"MOE_AUTOTUNE_WORKSPACE": "24MiB"}) as server:
        scratch_bytes = peak_of(server, tokens) - whole_bytes
    assert bound_bytes / 2 < scratch_bytes <= bound_bytes < stock_bytes / 2, (scratch_bytes, stock_bytes)


@each_engine
@in_own_process
def test_auto_gives_few_experts_pieces_of_8192_tokens_and_a_smaller_batch_pays_nothing(engine):
    peaks = []
    for environment in ({}, {"MOE_AUTOTUNE_WORKSPACE": "auto"}):
        with on_cpu(engine, BF16, H100, environment) as server:
            peaks.append(peak_of(server, 8192))
            same(server.calls, theirs(8192, 8192))
            server.calls.clear()
            peak_of(server, 9216)
    same(peaks[0], peaks[1])
    same(server.calls, theirs(8192, 1024, 4608, 4608))  # the first batch shows vLLM a full piece


@each_engine
@pytest.mark.parametrize("precision", ["bf16", "fp8_block"])
@in_own_process
def test_plan_counts_on_the_pieces_that_the_plugin_cuts(engine, precision):
    problem, variables = problem_of(precision, 1), {"MOE_AUTOTUNE_WORKSPACE": "5MiB"}
    shape = {name: getattr(problem, name) for name in ("num_experts", "top_k", "hidden_size", "intermediate_size")}
    job = read_job(
        {**shape, "precision": precision, "engine": engine, "moe_backend": "triton", "env": variables}, Path()
    )
    with on_cpu(engine, problem, H100, variables) as server:
        server.serve(1)
        server.said(f"pieces of up to {make_plan(job, H100).call.bound_tokens:,} tokens")


@each_engine
@in_own_process
def test_a_bad_size_costs_a_warning_and_not_the_bound(engine):
    with on_cpu(engine, BF16, H100, {"MOE_AUTOTUNE_WORKSPACE": "lots"}) as server:
        server.serve(1)
        server.said("'lots'; it must be auto, or a size")
        server.said("pieces of up to 8,192 tokens")


def stale(cache, library):
    versions = {**cache.environment.versions, library: "0.1"}
    return dataclasses.replace(cache, environment=dataclasses.replace(cache.environment, versions=versions))


@each_engine
@pytest.mark.parametrize(
    ("case", "complaint"),
    [
        ("lost", "no bucket in which ours are faster"),
        ("other shape", "for no layer of 4 experts"),
        ("no rival", "for no layer of 4 experts"),
        ("newer engine", "tuned for 0.1"),
        ("newer triton", "tuned for 0.1"),
        ("weights on input", "router"),
    ],
)
@in_own_process
def test_without_proof_of_a_win_the_engines_kernel_stays(engine, case, complaint, tmp_path):
    problem = dataclasses.replace(BF16, top_k=1)
    cache = contest(BF16 if case == "other shape" else problem, H100, engine, 1, lost=[1] * (case == "lost"))
    if case == "no rival":
        cache = dataclasses.replace(cache, recommended="triton", backends={"triton": cache.backends["triton"]})
    if case.startswith("newer"):
        cache = stale(cache, case.removeprefix("newer ").replace("engine", engine))
    cache.save(tmp_path / "a.cache.json")
    options = {"apply_router_weight_on_input": case == "weights on input"}
    options = {"layer_options": options} if engine == "vllm" else options
    with on_cpu(engine, problem, H100, {"MOE_AUTOTUNE_KERNELS": str(tmp_path)}, **options) as server:
        for _ in range(2):
            server.forward(*server.batch(1))
        same(server.calls, theirs(1, 1))
        server.said(complaint)


@each_engine
@in_own_process
def test_the_released_variable_alone_never_starts_our_kernels(engine, tmp_path):
    contest(BF16, H100, engine).save(tmp_path / "a.cache.json")
    with on_cpu(engine, BF16, H100, {"MOE_AUTOTUNE_CACHE": str(tmp_path)}) as server:
        same(server.serve(1) + server.serve(1), theirs(1, 1))


@each_engine
@pytest.mark.parametrize("tokens", [2, 3])
@in_own_process
def test_under_our_kernels_the_input_is_left_for_the_shared_expert_to_read(engine, tokens, tmp_path):
    with on_cpu(engine, BF16, H100, kernels_variable(tmp_path, BF16, H100, engine, 2)) as server:
        assert engine == "vllm" or not server.layer.moe_runner_config.inplace  # before any call: models branch on it
        server.serve(1)
        batch = server.batch(tokens)
        given = batch.hidden.clone()
        same(server.mismatch(server.forward(given, *batch[1:]), batch), None)
        same(server.calls[-1], ("ours" if tokens == 2 else "theirs", tokens))
        assert torch.equal(given, batch.hidden)


@each_engine
@in_own_process
def test_so_it_is_by_pieces_in_a_graph(engine):
    with on_cpu(engine, BF16, H100, SMALLEST_PIECES) as server:
        server.patch(sglang_pieces, "is_capturing", lambda _: True)
        batch = server.batch(129)
        given = batch.hidden.clone()
        same(server.mismatch(server.forward(given, *batch[1:]), batch), None)
        same(server.calls, theirs(128, 1))
        assert torch.equal(given, batch.hidden)


@each_engine
@in_own_process
def test_kernels_that_cannot_run_here_leave_the_layer_to_the_engine(engine, tmp_path):
    with (
        mock.patch.object(TritonRunner, "prepare", side_effect=UnavailableError("needs a later Triton")),
        on_cpu(engine, BF16, H100, kernels_variable(tmp_path, BF16, H100, engine, 2)) as server,
    ):
        same(server.serve(1) + server.serve(1), theirs(1, 1))
        server.said("own kernel: needs a later Triton")


# vLLM


@pytest.mark.parametrize("with_ours", [False, True])
@in_own_process
def test_a_kernel_that_returns_its_result_gets_the_whole_batch(with_ours, tmp_path):
    """As vLLM 0.36's Triton kernel does when it leaves finalizing to the model. It then writes no output."""
    environment = kernels_variable(tmp_path, BF16, H100, "vllm", 512) if with_ours else SMALLEST_PIECES
    with on_cpu("vllm", BF16, H100, {}):
        triton = vllm_module("experts.triton_moe").TritonExperts
        unfinalized = mock.Mock(spec=vllm_module("modular_kernel").UnfinalizedMoEOutput)
    with (
        mock.patch.object(triton, "apply", functools.wraps(triton.apply)(lambda *_, **__: unfinalized)),
        on_cpu("vllm", BF16, H100, environment) as server,
    ):
        for _ in range(2):
            assert server.forward(*server.batch(300)) is unfinalized
            server.lock()
        same(server.calls, theirs(300, 300) if with_ours else theirs(128, 300, 300))
        server.said("sums each token's experts itself" if with_ours else "returns something other")


@pytest.mark.every_release
@in_own_process
def test_autotune_files_that_lack_our_operators_are_not_found_without_us(tmp_path):
    made_up_cache(BF16, H100, "flashinfer_cutlass").save(tmp_path / "a.cache.json")
    served, unmounted = ({"MOE_AUTOTUNE_CACHE": str(folder)} for folder in (tmp_path, tmp_path / "unmounted"))
    preloading = {"MOE_AUTOTUNE_FLASHINFER": str(tmp_path)}
    listing_more = preloading | {"VLLM_PLUGINS": "moe_autotune_flashinfer,moe_autotune"}  # the first is not installed
    runner, paths = mock.Mock(), []
    for environment in ({}, served, unmounted, preloading, served, {}, listing_more):
        with (
            mock.patch.object(SERVERS["vllm"], "watch"),  # the plugin would not know a watched CUTLASS class
            mock.patch("moe_autotune.engines.plugin.start.preload_entries"),  # FlashInfer's tuner is left as it is
            on_cpu("vllm", BF16, H100, environment | {"VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR": str(tmp_path)}),
        ):
            from vllm.config import get_current_vllm_config
            from vllm.model_executor.warmup.flashinfer_autotune_cache import resolve_flashinfer_autotune_file

            runner.vllm_config = runner.vllm_config if paths else get_current_vllm_config()
            paths.append(resolve_flashinfer_autotune_file(runner))
    same((len(set(paths)), paths[4:]), (4, [paths[1], paths[0], paths[3]]))


@in_own_process
def test_an_unsafe_flashinfer_is_given_no_pieces():
    with on_cpu("vllm", problem_of("fp8_block", 2), H100, {}) as server:
        experts = object.__new__(vllm_module("experts.flashinfer_cutlass_moe").FlashInferExperts)
        experts.moe_config, experts.quant_config = server.config(), server.experts.quant_config
        server.patch(vllm_pieces, "installed_versions", lambda: {"flashinfer": "0.7.4"})
        run_in_pieces(experts, Bound(MIB), PieceCheck(), Log(ENGINES["vllm"]))
        assert "apply" not in vars(experts)
        server.said("0.7.4 is unsafe")


@in_own_process
def test_tokens_gathered_from_unequal_dp_ranks_are_cut_between_dispatch_and_combine():

    with on_cpu("vllm", problem_of("bf16", 2), H100, SMALLEST_PIECES) as server:
        gathered, exchange = server.batch(131), vllm_module("prepare_finalize.naive_dp_ep")
        group = mock.Mock(allocate_combine_input=lambda *_, **__: None)
        group.dispatch.return_value = gathered.hidden, gathered.topk_weights, gathered.topk_ids
        server.patch(exchange, "get_ep_group", lambda: group)
        config = server.config(parallel={"dp_size": 2, "all2all_backend": "allgather_reducescatter"})
        experts = type(server.experts)(config, server.experts.quant_config)
        prepare = exchange.MoEPrepareAndFinalizeNaiveDPEPModular(num_dispatchers=2)
        server.layer.quant_method.moe_kernel = vllm_module("modular_kernel").FusedMoEKernel(prepare, experts)
        server.forward(*gathered.rows(slice(2)))  # this rank's own tokens
        same((server.calls, group.dispatch.call_count), (theirs(128, 3), 1))
        (combined,) = group.combine_into_output.call_args_list
        same(server.mismatch(combined.args[0], gathered), None)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"is_lora_enabled": True}, "LoRA"),
        ({"parallel": {"dp_size": 2, "all2all_backend": "deepep_v2"}}, "deepep_v2 does not"),
        ({"parallel": {"all2all_backend": "passthrough"}}, "passthrough does not"),
    ],
)
@in_own_process
def test_where_pieces_would_be_wrong_vllms_kernel_is_left_alone(options, complaint, tmp_path):

    problem = problem_of("bf16", 2)
    with on_cpu("vllm", problem, H100, SMALLEST_PIECES | kernels_variable(tmp_path, problem, H100, "vllm")) as server:
        experts = type(server.experts)(server.config(**options), server.experts.quant_config)
        vllm_module("modular_kernel").FusedMoEKernel(server.layer.quant_method.moe_kernel.prepare_finalize, experts)
        assert "apply" not in vars(experts)
        server.said(f"unbounded, because {complaint}")
        server.said(f"own kernel: {complaint}")


@in_own_process
def test_a_hook_that_the_model_sets_later_gets_the_whole_batch():
    with on_cpu("vllm", BF16, H100, SMALLEST_PIECES) as server:
        server.experts.post_gemm2_hook = hook = mock.Mock()
        peak_of(server, 300)
        same([len(call.args[1]) for call in hook.call_args_list], [300, 300])
        server.said("sums each token's experts itself")


@in_own_process
def test_a_kernel_that_leaves_the_sum_to_its_model_gets_the_whole_batch():
    """Muse Spark's kernels for AMD keep the rows of their last call for a reducer of their own."""
    with on_cpu("vllm", BF16, H100, SMALLEST_PIECES) as server:
        server.patch(server.experts, "finalize_weight_and_reduce_impl", mock.Mock)
        peak_of(server, 300)
        same(server.calls, theirs(300, 300))
        server.said("sums each token's experts itself")


@pytest.mark.every_release
@in_own_process
def test_deep_gemms_warm_up_asks_for_no_more_workspace_than_a_piece():
    problem = dataclasses.replace(BF16, precision="fp8_block")
    with on_cpu("vllm", problem, H100, SMALLEST_PIECES) as server:
        from vllm.model_executor.warmup import deep_gemm_warmup as warm_up

        deep_gemm, launched_rows = vllm_module("experts.deep_gemm_moe"), []
        for module in (deep_gemm, warm_up):
            server.patch(module, "get_mk_alignment_for_contiguous_layout", lambda: [128, 128])
        stand_ins = {
            "get_dp_group": lambda: mock.Mock(world_size=8),
            "num_compute_units": lambda _: H100.sm_count,
            "mk_alignment_scope": lambda _: contextlib.nullcontext(),
            "m_grouped_fp8_gemm_nt_contiguous": lambda _, weight, out, ids: launched_rows.append(len(out)),
            "_get_grouped_gemm_params": warm_up._get_grouped_gemm_params,  # so that the plugin's change is undone
        }
        server.stack.enter_context(mock.patch.multiple(warm_up, **stand_ins))
        quant, layer = server.experts.quant_config, server.layer
        experts = deep_gemm.DeepGemmExperts(server.config(), quant)
        kernel = vllm_module("modular_kernel").FusedMoEKernel(layer.quant_method.moe_kernel.prepare_finalize, experts)
        sizes = 8 * 1024, 8 * 1024, problem.up_size, problem.hidden_size, problem.top_k, 4, 4
        kernel.impl._allocate_buffers(torch.bfloat16, server.device, *sizes, None, layer.activation)  # the profile run
        server.lock()
        weights = layer.w13_weight, layer.w2_weight, quant.w1_scale, quant.w2_scale
        warm_up._deepgemm_grouped_fp8_gemm_nt_contiguous_warmup(*weights, problem.top_k, max_tokens=1024)
        same(max(launched_rows), 768)  # a piece's 256 routes, and each expert's padding


@in_own_process
def test_experts_that_are_not_neighbours_keep_vllms_kernel(tmp_path):
    problem = problem_of("bf16", 2)
    with on_cpu("vllm", problem, H100, kernels_variable(tmp_path, problem, H100, "vllm")) as server:
        server.layer.expert_map.copy_(torch.tensor([-1, 0, -1, 1]))
        for _ in range(2):
            server.forward(*server.batch(1))
        same(server.calls, theirs(1, 1))
        server.said("not neighbours")


@in_own_process
def test_a_monolithic_kernel_gets_its_logits_and_its_replay_rows_cut_and_always_finalizes():
    import flashinfer
    from flashinfer.autotuner import AutoTuner, autotune

    def routed(hidden, logits):
        weights, ids = logits.softmax(-1).topk(BF16.top_k)
        return Batch(hidden, ids.int(), weights)

    def trtllm_bf16_moe(*, hidden_states, routing_logits, routing_replay_out, do_finalize, **_):
        batch = routed(hidden_states, routing_logits)
        routing_replay_out[: len(hidden_states)] = batch.topk_ids
        calls.append((len(hidden_states), do_finalize, AutoTuner.get().is_tuning_mode))
        return reference_moe(BF16, server.weights, batch).bfloat16()

    calls = []
    with on_cpu("vllm", BF16, H100, SMALLEST_PIECES) as server:
        server.patch(flashinfer.fused_moe, "trtllm_bf16_moe", trtllm_bf16_moe)
        config = server.config(parallel={"tp_size": 2})
        config.defer_moe_finalize(64)
        experts = vllm_module("experts.trtllm_bf16_moe").TrtLlmBf16ExpertsMonolithic(
            config, server.experts.quant_config
        )
        prepare = vllm_module("prepare_finalize.no_dp_ep").MoEPrepareAndFinalizeNoDPEPMonolithic()
        kernel, layer = vllm_module("modular_kernel").FusedMoEKernel(prepare, experts), server.layer
        batch = routed(server.batch(300).hidden, logits := torch.randn(300, BF16.num_experts))
        sink = mock.Mock(buffer=torch.full((400, BF16.top_k), -1, dtype=torch.int32))
        arguments = batch.hidden, layer.w13_weight, layer.w2_weight, logits, layer.activation, 4, None, False
        with autotune(True):
            out = kernel.apply_monolithic(*arguments, routing_sink=sink)
            assert AutoTuner.get().is_tuning_mode
        same(calls, [(128, True, True), (128, True, False), (44, True, False)])  # one visit to the tuner, as stock
        same(server.mismatch(out, batch), None)
        assert torch.equal(sink.buffer[:300], batch.topk_ids) and config.should_defer_moe_finalize(44)


@in_own_process
def test_every_class_that_plan_knows_takes_the_pieces_that_plan_counts_on():
    with on_cpu("vllm", BF16, H100, {}) as server:
        classes = {name: value for module in experts_modules() for name, value in vars(module).items()}
        described = described_classes()
        for name in described:
            experts = object.__new__(classes[name])  # most constructors need a GPU, and all set these two
            experts.moe_config, experts.quant_config = server.config(), server.experts.quant_config
            run_in_pieces(experts, Bound(MIB), PieceCheck(), Log(ENGINES["vllm"]))
            same((name, "apply" in vars(experts)), (name, "Batched" not in name))
        assert len(described) > 30


@pytest.mark.every_release
@in_own_process
def test_flashinfers_cutlass_runs_in_pieces_with_no_cache():
    from tests.flashinfer_stand_in import standing_in

    with on_cpu("vllm", BF16, H100, {}):  # so that the module below is imported for a GPU
        cutlass = vllm_module("experts.flashinfer_cutlass_moe")
    with (
        standing_in(H100) as module,
        mock.patch.object(cutlass, "has_flashinfer_cutlass_fused_moe", lambda: True),
        mock.patch("vllm.utils.flashinfer.has_flashinfer", lambda: True),  # it looks for nvcc
        on_cpu("vllm", problem_of("bf16", 2), H100, SMALLEST_PIECES, backend="flashinfer_cutlass") as server,
    ):
        same(server.serve(300, padding=50), theirs(128, 128, 44))
        same([call.tokens for call in module.calls], [128, 128, 44])


@in_own_process
def test_a_saved_kv_cache_size_is_found_only_under_the_same_bound():
    keys = []
    for size in ("", "auto", "1GiB", "auto"):
        environment = {"MOE_AUTOTUNE_WORKSPACE": size, "VLLM_ENABLE_STARTUP_PLAN": "1"}
        with on_cpu("vllm", BF16, H100, {}):
            from vllm.v1.worker import startup_plan
        with (
            mock.patch.object(startup_plan, "compute_plan_fingerprint", lambda *_: "stock"),
            on_cpu("vllm", BF16, H100, environment),
        ):
            keys.append(startup_plan.compute_plan_fingerprint(None, 0, 1))
    same((keys[0], keys[1], len(set(keys))), ("stock", keys[3], 3))


@in_own_process
def test_a_vllm_whose_kernels_take_another_argument_is_left_as_it_was():

    with on_cpu("vllm", BF16, H100, {}):
        modular = vllm_module("modular_kernel").FusedMoEExpertsModular
    with (
        mock.patch.object(modular, "apply", lambda self, output, token_mask: None),
        on_cpu("vllm", BF16, H100, SMALLEST_PIECES) as server,
    ):
        assert "apply" not in vars(server.experts)
        server.said("differs from the releases that we know")


# SGLang


@pytest.mark.parametrize("with_ours", [False, True])
@in_own_process
def test_sglang_keeps_its_input_when_asked_and_scales_the_output(with_ours, tmp_path):
    environment = SMALLEST_PIECES | (kernels_variable(tmp_path, BF16, H100, "sglang", 128) if with_ours else {})
    with on_cpu("sglang", BF16, H100, environment, inplace=False, routed_scaling_factor=2.5) as server:
        batch = server.batch(129)
        given = batch.hidden.clone()
        same(server.mismatch(server.forward(given, *batch[1:]), batch), None)
        same(server.calls, [("ours" if with_ours else "theirs", tokens) for tokens in (128, 1)])
        assert torch.equal(given, batch.hidden)


@pytest.mark.parametrize(("with_ours", "tokens", "calls"), [(False, 130, (128, 2)), (True, 4, (4,))])
@in_own_process
def test_sglang_may_give_its_tokens_only_in_fp8(with_ours, tokens, calls, tmp_path):
    """As for GLM-5-Next under context parallelism, where the 16-bit hidden states are never written."""
    problem = problem_of("fp8_block", 1)
    environment = kernels_variable(tmp_path, problem, H100, "sglang", 4) if with_ours else SMALLEST_PIECES
    with on_cpu("sglang", problem, H100, environment) as server:
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        server.serve(1)
        server.calls.clear()
        batch = server.batch(tokens)
        quantized = as_an_engine_quantizes(problem, server.weights, batch)
        routing = StandardTopKOutput(batch.topk_weights, batch.topk_ids, None)
        with torch.inference_mode():
            out = server.layer(torch.zeros_like(batch.hidden), routing, (quantized.hidden, quantized.hidden_scale))
        same((server.mismatch(out, batch), server.calls), (None, theirs(*calls)))


@in_own_process
def test_sglang_runners_that_route_get_their_logits_and_padding_count_cut():
    with on_cpu("sglang", BF16, H100, SMALLEST_PIECES) as server:
        from sglang.srt.layers.moe.moe_runner import flashinfer_trtllm as trtllm
        from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
        from sglang.srt.layers.moe.topk import BypassedTopKOutput

        def runner(layer, dispatch_output):
            routing = dispatch_output.topk_output
            seen.append((int(routing.num_token_non_padded), dispatch_output.hidden_states_pre_quant))
            return StandardCombineInput(routing.hidden_states + routing.router_logits[:, :1])

        seen, hidden, logits = [], torch.randn(300, 128), torch.randn(300, 4)
        server.patch(server.layer.quant_method, "apply", runner)
        routing = BypassedTopKOutput(hidden, logits, None, torch.tensor(200))
        made_early = trtllm.Nvfp4RoutedInputPreQuant("values", "scales", ready=None)
        assert torch.equal(server.layer(hidden, routing, made_early), hidden + logits[:, :1])
        same(seen, [(128, None), (72, None), (0, None)])
        with trtllm.flashinfer_trtllm_deferred_finalize_context():
            server.layer(hidden, routing)
        same(seen[3:], [(200, None)])
        server.said("sums each token's experts itself")


@in_own_process
def test_a_piece_that_gives_more_than_its_rows_is_not_passed_off_as_the_whole():
    with on_cpu("sglang", BF16, H100, SMALLEST_PIECES) as server:
        from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput

        def runner(layer, dispatch_output):
            return StandardCombineInput(dispatch_output.hidden_states, dispatch_output.topk_output.topk_ids)

        server.patch(server.layer.quant_method, "apply", runner)
        with pytest.raises(ChangedEngineError, match="Unset MOE_AUTOTUNE_WORKSPACE"):
            server.forward(*server.batch(129))


@in_own_process
def test_a_workspace_that_sglang_has_reserved_is_used_whole():
    with on_cpu("sglang", BF16, H100, SMALLEST_PIECES) as server:
        server.layer.quant_method._fi_kernel = "trtllm_sm100"  # as its MXFP4 method has on Blackwell
        peak_of(server, 300)
        same(server.calls, theirs(300, 300))
        server.said("SGLang reserves")


@in_own_process
def test_sglang_with_lora_or_another_signature_is_left_as_it_was(tmp_path):
    with on_cpu("sglang", BF16, H100, SMALLEST_PIECES, settings={"enable_lora": True}) as server:
        peak_of(server, 300)
        same(server.calls, theirs(300, 300))
        server.said("unbounded, because LoRA")
        layer_class = type(server.layer)

    def changed(self, dispatch_output, mask=None):
        pass

    with (
        mock.patch.object(layer_class, "run_moe_core", changed),
        on_cpu("sglang", BF16, H100, SMALLEST_PIECES) as server,
    ):
        assert layer_class.run_moe_core is changed
        server.said("differs from the releases that we know")


@in_own_process
def test_where_our_kernels_cannot_enter_sglang_its_layers_still_work_in_place(tmp_path):
    with (
        mock.patch.object(sglang_kernels, "make_hook", side_effect=ChangedEngineError("it takes mask")),
        on_cpu("sglang", BF16, H100, kernels_variable(tmp_path, BF16, H100, "sglang", 2)) as server,
    ):
        server.said("off for MOE_AUTOTUNE_KERNELS")
        assert server.layer.moe_runner_config.inplace
