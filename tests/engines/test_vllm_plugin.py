"""The plugin, loaded by vLLM and called from vLLM's `FlashInferExperts`; then its edge cases, called directly.

Last comes the CUTLASS export under both engines' calls, which shares the process that has imported them.
"""

import dataclasses
import datetime
import json
import logging
import multiprocessing
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from moe_autotune import Activation, Problem
from moe_autotune.backends import make_space
from moe_autotune.backends.flashinfer_cutlass.packing import pack_weights
from moe_autotune.engines.plugin import joint_tuning, piece_check
from moe_autotune.engines.vllm.plugin import entry as vllm_plugin
from moe_autotune.engines.vllm.plugin.cutlass import TunedCall
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.server.pieces import Bound
from tests.engines.cutlass_call_sites import VLLM_SEAM, in_engine, serve_with_sglang, serve_with_vllm
from tests.engines.plugin_layers import declared_entry_point
from tests.export.test_flashinfer_export import OTHER_OPERATOR, RELU2, export
from tests.flashinfer_stand_in import PRECISIONS, core, gpu_for, standing_in
from tests.flashinfer_stand_in.layers import BACKEND, GPT_OSS, cache_for, ids_for, problem_of
from tests.support import B200, H100, made_up_cache

BF16 = problem_of("bf16")
REAL_TRIAL = piece_check._trial


def saved(folder, *caches):
    folder.mkdir(exist_ok=True)
    for index, cache in enumerate(caches):
        cache.save(folder / f"{index}.cache.json")
    return str(folder)


def arguments_for(problem, tokens):
    """A bf16 call as vLLM makes it."""
    packed, batch = pack_weights(problem, synthetic_weights(problem)), synthetic_batch(problem, tokens)
    return {
        "input": batch.hidden,
        "token_selected_experts": batch.topk_ids,
        "token_final_scales": batch.topk_weights,
        "output": torch.empty_like(batch.hidden),
        "output_dtype": torch.bfloat16,
        "quant_scales": [],
        "activation_type": core.ActivationType.Swiglu,
        "ep_size": problem.ep_size,
        **packed,
    }


@pytest.fixture(autouse=True)
def _without_checking_pieces(monkeypatch):
    """In this process, where most tests count the calls."""
    monkeypatch.setattr(piece_check, "_trial", lambda _: None)


@pytest.fixture
def warnings_logged(monkeypatch):
    handler, messages = logging.Handler(logging.WARNING), []
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("vllm.moe_autotune"), "handlers", [handler])
    return messages


@pytest.mark.parametrize("group", ["vllm.general_plugins", "sglang.srt.plugins"])
def test_unset_it_does_nothing_and_imports_nothing_heavy(group):
    heavy = {"torch", "vllm", "sglang", "flashinfer", "triton", "numpy", "yaml", "click", "rich"}
    code = (
        "import pkgutil, sys;"
        f"pkgutil.resolve_name({declared_entry_point(group).value!r})();"
        f"print(*{heavy} & sys.modules.keys())"
    )
    environment = {**os.environ, "MOE_AUTOTUNE_CACHE": "", "MOE_AUTOTUNE_WORKSPACE": " "}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "\n"


def test_a_library_that_has_changed_under_our_imports_does_not_stop_vllm(monkeypatch, warnings_logged):
    monkeypatch.setenv("MOE_AUTOTUNE_WORKSPACE", "auto")
    monkeypatch.setitem(sys.modules, "moe_autotune.engines.vllm.plugin.hooks", None)  # so that importing it fails
    declared_entry_point("vllm.general_plugins").load()()
    assert ["moe-autotune is off" in line for line in warnings_logged] == [True]


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        *((precision, {}) for precision in PRECISIONS),
        ("mxfp4", GPT_OSS),
        ("nvfp4", {"hidden_size": 288}),  # its input scales have padded columns
        ("nvfp4", {"activation": Activation("relu2", gated=False), "intermediate_size": 80}),
        ("bf16", {"activation": Activation("geglu_tanh"), "tp_size": 2, "ep_size": 1}),
    ],
)
def test_our_tactics_reach_the_kernel_and_pieces_equal_the_whole(precision, options, tmp_path):
    problem, sizes = problem_of(precision, **{"ep_size": 2, **options}), (1, 3, 100, 300)
    environment = {"MOE_AUTOTUNE_CACHE": saved(tmp_path, cache_for(problem, cap=64, piece_tokens=128))}
    ours, stock = (in_engine(serve_with_vllm, problem, sizes, each) for each in (environment, {}))

    assert ours.calls == [(tokens, ids_for(problem, min(tokens, 64))) for tokens in (1, 3, 100, 128, 128, 44)]
    assert stock.calls == [(tokens, [-1, -1]) for tokens in sizes]
    assert ours.outputs == stock.outputs
    assert ours.mismatches == ours.warnings == []
    planned = make_space(BACKEND, problem, gpu_for(precision)).workspace_bytes(128)
    assert [size for _, size in ours.workspaces] == [planned]


def test_flashinfers_profiler_is_not_entered_while_vllm_tunes(tmp_path):
    problem = problem_of("nvfp4")
    environment = {"MOE_AUTOTUNE_CACHE": saved(tmp_path, cache_for(problem, piece_tokens=7))}
    served = in_engine(serve_with_vllm, problem, [130], environment, tmp_path / "rank0.json")
    assert served.profiled == served.mismatches == []
    assert [tokens for tokens, _ in served.calls] == [128, 2]  # swizzled scales cannot be cut finer


def test_layers_share_the_largest_workspace_and_a_captured_one_is_kept(tmp_path):
    small, large = problem_of("bf16"), problem_of("bf16", hidden_size=512)
    call = TunedCall(core.cutlass_fused_moe, saved(tmp_path, cache_for(small), cache_for(large)))
    with standing_in(H100, capturing=True) as module:
        for problem in (small, large, small):
            call(**arguments_for(problem, 5))
    first, second, third = (each.workspace for each in module.calls)
    assert second is third and len(first) < len(second)
    assert any(kept is first for kept in call._captured.values())


def test_an_empty_batch_launches_nothing(tmp_path):
    problem = problem_of("bf16")
    with standing_in(H100) as module:
        TunedCall(core.cutlass_fused_moe, saved(tmp_path, cache_for(problem)))(**arguments_for(problem, 0))
    assert module.calls == []


@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_a_deterministic_cache_serves_before_one_that_fuses(order, tmp_path):
    problem = problem_of("bf16")
    source = saved(tmp_path, *(cache_for(dataclasses.replace(problem, deterministic=each)) for each in order))
    with standing_in(H100) as module:
        TunedCall(core.cutlass_fused_moe, source)(**arguments_for(problem, 2))
    assert [(call.fused_finalize, call.profile_ids) for call in module.calls] == [(False, ids_for(problem, 2))]


def stale(cache):
    versions = {**cache.environment.versions, "flashinfer": "0.6.17"}
    return dataclasses.replace(cache, environment=dataclasses.replace(cache.environment, versions=versions))


@pytest.mark.parametrize(
    ("make_source", "stand_in", "complaint", "pieces"),
    [
        (lambda folder: str(folder / "typo"), {}, "typo does not exist", [1030]),
        (lambda folder: saved(folder, cache_for(problem_of("bf16", top_k=1))), {}, "top 2, TP1, EP1", [1030]),
        (lambda folder: saved(folder, stale(cache_for(BF16, cap=512))), {}, "tuned for 0.6.17", [512, 512, 6]),
        (lambda folder: saved(folder, cache_for(BF16, cap=512)), {"tactic_counts": (2, 2)}, "ids are", [512, 512, 6]),
    ],
)
def test_without_a_valid_cache_it_warns_once_and_keeps_the_pieces(
    make_source, stand_in, complaint, pieces, tmp_path, warnings_logged
):
    call = TunedCall(core.cutlass_fused_moe, make_source(tmp_path))
    arguments = arguments_for(BF16, 1030)
    with standing_in(H100, **stand_in) as module:
        call(**arguments_for(BF16, 2))
        call(**arguments)
    assert [(each.tokens, each.profile_ids, each.workspace) for each in module.calls] == [
        (tokens, [-1, -1], None) for tokens in (2, *pieces)
    ]
    assert sum(complaint in message for message in warnings_logged) == 1
    expected = reference_moe(BF16, synthetic_weights(BF16), synthetic_batch(BF16, 1030))
    assert mismatch(BF16, arguments["output"], expected) is None


@pytest.mark.parametrize("bound", [None, Bound()])  # the bound's own pieces step aside for some layers
def test_without_any_cache_the_pieces_are_those_of_auto(bound, tmp_path):
    calls = []
    call = TunedCall(lambda **each: calls.append(each), str(tmp_path), bound)
    with standing_in(B200):
        call(**meta_call(32_769, 6144, torch.bfloat16, 1, torch.bfloat16))
    assert [len(each["input"]) for each in calls] == [16_384, 16_384, 1]


@pytest.mark.parametrize("precision", ["nvfp4", "mxfp4", "fp8_block"])
def test_an_uncovered_layer_is_cut_with_its_scales(precision, tmp_path):
    problem = problem_of(precision, ep_size=2)
    environment = {"MOE_AUTOTUNE_CACHE": saved(tmp_path, stale(cache_for(problem, cap=128)))}
    served = in_engine(serve_with_vllm, problem, [300], environment)
    assert ([tokens for tokens, _ in served.calls], served.mismatches) == ([128, 128, 44], [])


def meta_call(tokens, input_width, input_dtype, weights_per_item, weight_dtype):
    """GLM-5.2's call at EP4."""
    shapes = {
        "input": ((tokens, input_width), input_dtype),
        "token_selected_experts": ((tokens, 8), torch.int32),
        "token_final_scales": ((tokens, 8), torch.float32),
        "output": ((tokens, 6144), torch.bfloat16),
        "fc1_expert_weights": ((64, 4096, 6144 // weights_per_item), weight_dtype),
        "fc2_expert_weights": ((64, 6144, 2048 // weights_per_item), weight_dtype),
    }
    if weights_per_item > 1:
        shapes["input_sf"] = (tokens, 384), torch.float8_e4m3fn
    tensors = {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in shapes.items()}
    return {**tensors, "output_dtype": torch.bfloat16, "activation_type": 3, "ep_size": 4, "ep_rank": 3}


def test_the_glm_profile_run_takes_3_1_gib_with_its_bf16_draft_layer(tmp_path):
    problem = Problem(num_experts=256, top_k=8, hidden_size=6144, intermediate_size=2048, precision="nvfp4", ep_size=4)
    calls, source = [], saved(tmp_path, cache_for(problem, cap=8192, piece_tokens=16_384))
    call = TunedCall(lambda **each: calls.append(each), source)
    with standing_in(B200):
        call(**meta_call(131_072, 3072, torch.uint8, 16, torch.int64))
        call(**meta_call(131_072, 6144, torch.bfloat16, 1, torch.bfloat16))
    target, draft = calls[:8], calls[8:]
    assert [(len(each["input"]), len(each["input_sf"])) for each in target] == [(16_384, 16_384)] * 8
    assert {tuple(each["profile_ids"]) for each in target} == {tuple(ids_for(problem, 8192))}
    assert [(len(each["input"]), each.get("profile_ids")) for each in draft] == [(16_384, None)] * 8
    assert all(each["workspace_buffer"] is calls[0]["workspace_buffer"] for each in calls)
    assert 3 * 2**30 < len(calls[0]["workspace_buffer"]) < 3.1 * 2**30


def test_a_draft_layer_that_needs_more_enlarges_the_shared_workspace(tmp_path):
    call = TunedCall(core.cutlass_fused_moe, saved(tmp_path, cache_for(BF16, cap=128)))
    with standing_in(H100) as module:  # which refuses a buffer that is too small
        call(**arguments_for(BF16, 2))
        call(**arguments_for(problem_of("bf16", intermediate_size=512), 200))
    sizes = [len(each.workspace) for each in module.calls]
    assert sizes[0] < sizes[1] == sizes[2]


def test_a_kernel_whose_pieces_differ_gets_the_whole_batch_with_our_tactics(tmp_path, monkeypatch, warnings_logged):
    def changed(**arguments):
        core.cutlass_fused_moe(**arguments)
        arguments["output"] /= len(arguments["output"])

    monkeypatch.setattr(piece_check, "_trial", REAL_TRIAL)
    call = TunedCall(changed, saved(tmp_path, cache_for(BF16, cap=128)))
    with standing_in(H100) as module:
        for _ in range(2):
            call(**arguments_for(BF16, 200))
    assert [each.tokens for each in module.calls] == [128, 96, 32, 200, 200]
    assert module.calls[-1].profile_ids == ids_for(BF16, 128)
    assert ["other results than the whole batch" in message for message in warnings_logged] == [True]


def test_a_size_cuts_finer_than_the_cache_does(tmp_path):
    size_bytes = make_space(BACKEND, BF16, H100).call_memory().workspace_bytes(256)
    call = TunedCall(core.cutlass_fused_moe, saved(tmp_path, cache_for(BF16, cap=1024)), Bound(size_bytes))
    with standing_in(H100) as module:
        call(**arguments_for(BF16, 512))
    assert [(each.tokens, len(each.workspace)) for each in module.calls] == [(256, size_bytes)] * 2


def test_stale_and_damaged_caches_do_not_hide_a_valid_one(tmp_path, warnings_logged):
    problem = problem_of("bf16")
    source = saved(tmp_path, stale(cache_for(problem)), cache_for(problem))
    (tmp_path / "0-cut-short.cache.json").write_text("{")
    with standing_in(H100) as module:
        TunedCall(core.cutlass_fused_moe, source)(**arguments_for(problem, 2))
    assert module.calls[0].profile_ids == ids_for(problem, 2)
    assert ["cut-short" in message for message in warnings_logged] == [True]


@pytest.mark.parametrize(
    ("positional", "change"),
    [
        ((1,), {}),
        ((), {"token_mask": 1}),
        ((), {"profile_ids": [0, 0]}),
        ((), {"output": None}),
        ((), {"input_sf": torch.ones(200, 4)}),
    ],
)
def test_a_changed_call_is_passed_on_untouched(positional, change, tmp_path, warnings_logged):
    problem = problem_of("bf16")
    arguments = {**arguments_for(problem, 200), **change}
    call = TunedCall(lambda *args, **kwargs: (args, kwargs), saved(tmp_path, cache_for(problem)))
    for _ in range(2):
        args, kwargs = call(*positional, **arguments)
        assert args == positional and kwargs.keys() == arguments.keys() and kwargs["input"] is arguments["input"]
    assert ["differs from the releases that we know (it passes" in message for message in warnings_logged] == [True]


@pytest.mark.parametrize("change", ["module gone", "name gone", "name unused"])
def test_a_moved_seam_gives_one_warning(change, tmp_path, monkeypatch, warnings_logged):
    module = SimpleNamespace(FlashInferExperts=SimpleNamespace(apply=lambda: None))
    if change == "name unused":
        module.flashinfer_cutlass_fused_moe = print
    monkeypatch.setitem(sys.modules, VLLM_SEAM, None if change == "module gone" else module)
    monkeypatch.setenv("MOE_AUTOTUNE_CACHE", saved(tmp_path, cache_for(problem_of("bf16"))))
    vllm_plugin.register()
    assert getattr(module, "flashinfer_cutlass_fused_moe", print) is print
    assert ["moe-autotune is off" in message for message in warnings_logged] == [True]


def tune_as_rank(rank, rendezvous, source, results):
    """One of two ranks in vLLM's tuning pass, with FlashInfer's real reductions between them."""
    from flashinfer.autotuner import autotune, set_autotune_process_group

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=60)
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", timeout, world_size=2, rank=rank)
    call = TunedCall(core.cutlass_fused_moe, source) if source else core.cutlass_fused_moe
    problem = problem_of("bf16", ep_size=2)
    arguments = arguments_for(problem, 200)
    skipped = {*range(3, 45), *range(49, 126)} - set(ids_for(problem, 100))  # so that tuning is quick
    with standing_in(H100, computes=False, unlaunchable_ids=skipped) as module:
        call(**arguments, ep_rank=rank)  # the profile run
        torch.distributed.barrier()
        set_autotune_process_group(torch.distributed.group.WORLD)
        with torch.inference_mode(), autotune(True, tuning_buckets=(2,)):
            for _ in range(2):
                call(**arguments, ep_rank=rank)
        set_autotune_process_group(None)
        call(**arguments, ep_rank=rank)
    results.put((rank, max(each.tokens for each in module.calls), module.calls[-1].profile_ids, bool(module.profiled)))
    torch.distributed.barrier()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("other", ["other tactics", "stale", "no cache", "no plugin"])
def test_whatever_another_rank_has_this_one_keeps_its_tactics_and_its_pieces(other, tmp_path, monkeypatch):
    problem = problem_of("bf16", ep_size=2)
    cache = cache_for(problem, cap=128)
    sources = {
        "other tactics": saved(tmp_path / "other", made_up_cache(problem, H100, BACKEND, cap=64)),
        "stale": saved(tmp_path / "stale", stale(cache)),
        "no cache": str(tmp_path / "unmounted"),
        "no plugin": None,
    }
    monkeypatch.setattr(piece_check, "_trial", REAL_TRIAL)  # which a rank without the plugin does not make
    if other == "no plugin":
        monkeypatch.setattr(joint_tuning, "_PATIENCE_S", 0.1)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [
        context.Process(target=tune_as_rank, args=(rank, tmp_path / "rendezvous", source, results), daemon=True)
        for rank, source in enumerate([saved(tmp_path / "own", cache), sources[other]])
    ]
    for process in ranks:
        process.start()
    first, second = sorted(results.get(timeout=90) for _ in ranks)
    for process in ranks:
        process.join()
    had_to_tune = other != "other tactics"
    assert first == (0, 128, ids_for(problem, 100), had_to_tune)
    assert (second[1], second[3]) == (128 if other in ("other tactics", "stale") else 200, had_to_tune)


# An export, under the engines' own calls


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        *((precision, {}) for precision in PRECISIONS),
        ("mxfp4", GPT_OSS),
        ("bf16", {"activation": Activation("geglu_tanh")}),
    ],
)
def test_stock_vllm_on_one_gpu_takes_the_store(precision, options, tmp_path):
    problem = problem_of(precision, **options)
    exported = export(cache_for(problem, cap=8192), "vllm", tmp_path)
    assert exported.flags[:2] == ("--moe-backend", BACKEND)
    stock = {**exported.environment, "VLLM_PLUGINS": ""}
    served = in_engine(serve_with_vllm, problem, (3, 200), stock, "store")
    assert served.calls == [(3, ids_for(problem, 3)), (200, ids_for(problem, 200))]
    assert served.profiled == served.mismatches == []
    assert served.workspaces == {None}


def test_above_our_cap_stock_vllm_tunes_as_it_would_without_the_store(tmp_path):
    problem = problem_of("bf16")
    exported = export(cache_for(problem, cap=48), "vllm", tmp_path / "out")
    empty = {"VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR": str(tmp_path / "empty")}
    stock = in_engine(serve_with_vllm, problem, [65], empty, "store")
    served = in_engine(serve_with_vllm, problem, (64, 65), {**exported.environment, "VLLM_PLUGINS": ""}, "store")
    assert served.calls == [(64, ids_for(problem, 48)), *stock.calls]
    assert served.profiled == [each for each in stock.profiled if each[1] > 64]
    assert served.profiled


def test_the_printed_variables_turn_on_the_plugin(tmp_path):
    problem = problem_of("nvfp4", ep_size=2, deterministic=True)
    exported = export(cache_for(problem), "vllm", tmp_path)
    assert exported.environment == {"MOE_AUTOTUNE_CACHE": str(tmp_path)}
    assert in_engine(serve_with_vllm, problem, [3], exported.environment).calls == [(3, ids_for(problem, 3))]


def test_merging_into_vllms_files_keeps_their_entries_on_every_rank(tmp_path):
    problem, ranks = problem_of("nvfp4", ep_size=2), [tmp_path / f"autotune_configs_dp0_rank{n}.json" for n in (0, 1)]
    stock = in_engine(serve_with_vllm, problem, [200], {}, ranks[0])
    assert stock.profiled
    written = {**json.loads(ranks[0].read_text()), **OTHER_OPERATOR}
    for path in ranks:
        path.write_text(json.dumps(written))

    assert export(cache_for(problem), "vllm", tmp_path / "out", merge_into=ranks[0]).environment == {}
    first, second = (json.loads(path.read_text()) for path in ranks)
    assert first == second
    assert first.keys() == written.keys()  # ours are exactly the keys that vLLM had tuned
    assert all(first[key] == written[key] for key in ("_metadata", *OTHER_OPERATOR))
    served = in_engine(serve_with_vllm, problem, (3, 64, 200), {}, ranks[1])
    assert served.calls == [(3, ids_for(problem, 3)), (64, ids_for(problem, 64)), *stock.calls]  # the cap is 64


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("nvfp4", {"deterministic": True}),
        ("fp8", {"activation": RELU2, "intermediate_size": 84}),  # 96 there, and 128 in vLLM
        ("fp8", {"intermediate_size": 72}),
        ("bf16", {"deterministic": True, "tp_size": 2, "activation": Activation("geglu_tanh")}),
    ],
)
def test_merging_into_sglangs_stores_covers_its_own_cap(precision, options, tmp_path):
    problem, store = problem_of(precision, ep_size=2, **options), tmp_path / "sglang/managed/1f2e/rank_tp1_pp0_dp0"
    cache = cache_for(problem, cap=32)
    first = export(cache, "sglang", tmp_path / "out")
    assert any("Not in effect yet" in note for note in first.notes)
    # A deterministic cache must match SGLang's default, with nothing set.
    environment = {} if problem.deterministic else first.environment
    assert in_engine(serve_with_sglang, problem, [], environment, store, 24).profiled

    export(cache, "sglang", tmp_path / "out", merge_into=tmp_path / "sglang")
    served = in_engine(serve_with_sglang, problem, (3, 100), environment, store, 24)
    assert served.calls == [(3, ids_for(problem, 3)), (100, ids_for(problem, 24))]
    assert served.profiled == served.mismatches == []


def test_above_our_cap_sglang_keeps_what_it_tuned(tmp_path):
    problem, store = problem_of("bf16", deterministic=True), tmp_path / "sglang/managed/1f2e/rank_tp0_pp0_dp0"
    stock = in_engine(serve_with_sglang, problem, (9, 100), {}, store, 24)
    export(cache_for(problem, cap=8), "sglang", tmp_path / "out", merge_into=tmp_path / "sglang")
    served = in_engine(serve_with_sglang, problem, (8, 9, 100), {}, store, 24)
    assert served.calls == [(8, ids_for(problem, 8)), *stock.calls]
    assert all(ids != ids_for(problem, 8) for _, ids in stock.calls)
    assert served.profiled == served.mismatches == []
