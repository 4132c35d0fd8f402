"""The plugin, loaded by vLLM and called from vLLM's `FlashInferExperts`; then its edge cases, called directly."""

import dataclasses
import datetime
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
from moe_autotune.engines import vllm_plugin
from moe_autotune.engines.vllm_cutlass import TunedCall
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from tests.engines.cutlass_call_sites import VLLM_SEAM, in_engine, serve_with_vllm
from tests.flashinfer_stand_in import PRECISIONS, core, gpu_for, standing_in
from tests.flashinfer_stand_in.layers import BACKEND, GPT_OSS, cache_for, ids_for, problem_of
from tests.support import B200, H100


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


@pytest.fixture
def warnings_logged(monkeypatch):
    handler, messages = logging.Handler(logging.WARNING), []
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(vllm_plugin.logger, "handlers", [handler])
    return messages


def test_unset_it_does_nothing_and_imports_nothing_heavy():
    code = (
        "import sys; from importlib.metadata import entry_points;"
        "entry_points(group='vllm.general_plugins')['moe_autotune'].load()();"
        "print(*{'torch', 'vllm', 'flashinfer', 'triton', 'numpy', 'yaml', 'click', 'rich'} & sys.modules.keys())"
    )
    environment = {**os.environ, "MOE_AUTOTUNE_CACHE": ""}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "\n"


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

    pieces = (128, 128, 44) if precision in ("nvfp4", "mxfp4") else (100, 100, 100)
    assert ours.calls == [(tokens, ids_for(problem, min(tokens, 64))) for tokens in (1, 3, 100, *pieces)]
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


def test_the_glm_profile_run_takes_3_1_gib(tmp_path):
    problem = Problem(num_experts=256, top_k=8, hidden_size=6144, intermediate_size=2048, precision="nvfp4", ep_size=4)
    tokens, calls = 131_072, []
    shapes = {
        "input": ((tokens, 3072), torch.uint8),
        "input_sf": ((tokens, 384), torch.float8_e4m3fn),
        "token_selected_experts": ((tokens, 8), torch.int32),
        "token_final_scales": ((tokens, 8), torch.float32),
        "output": ((tokens, 6144), torch.bfloat16),
        "fc1_expert_weights": ((64, 4096, 384), torch.int64),
        "fc2_expert_weights": ((64, 6144, 128), torch.int64),
    }
    tensors = {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in shapes.items()}
    call = TunedCall(
        lambda **each: calls.append(each), saved(tmp_path, cache_for(problem, cap=8192, piece_tokens=16_384))
    )
    with standing_in(B200):
        call(**tensors, output_dtype=torch.bfloat16, activation_type=3, ep_size=4, ep_rank=3)
    assert [(len(each["input"]), len(each["input_sf"])) for each in calls] == [(16_384, 16_384 * 384)] * 8
    assert {tuple(each["profile_ids"]) for each in calls} == {tuple(ids_for(problem, 8192))}
    assert 3 * 2**30 < len(calls[0]["workspace_buffer"]) < 3.1 * 2**30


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
def test_torchs_deterministic_mode_chooses_between_caches(order, tmp_path, monkeypatch):
    problem = problem_of("bf16")
    source = saved(tmp_path, *(cache_for(dataclasses.replace(problem, deterministic=each)) for each in order))
    with standing_in(H100) as module:
        for deterministic in (False, True):
            monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda on=deterministic: on)
            TunedCall(core.cutlass_fused_moe, source)(**arguments_for(problem, 2))
    assert [(call.fused_finalize, call.profile_ids) for call in module.calls] == [
        (fused, ids_for(problem, 2)) for fused in (True, False)
    ]


def stale(cache):
    versions = {**cache.environment.versions, "flashinfer": "0.6.17"}
    return dataclasses.replace(cache, environment=dataclasses.replace(cache.environment, versions=versions))


@pytest.mark.parametrize(
    ("make_source", "stand_in", "complaint"),
    [
        (lambda folder: str(folder / "typo"), {}, "typo does not exist"),
        (lambda folder: saved(folder, stale(cache_for(problem_of("bf16")))), {}, "tuned for 0.6.17"),
        (lambda folder: saved(folder, cache_for(problem_of("bf16", top_k=1))), {}, "top 2, TP1, EP1"),
        (lambda folder: saved(folder, cache_for(problem_of("bf16"))), {"tactic_counts": (2, 2)}, "ids are"),
    ],
)
def test_without_a_valid_cache_it_warns_once_and_steps_aside(
    make_source, stand_in, complaint, tmp_path, warnings_logged
):
    call = TunedCall(core.cutlass_fused_moe, make_source(tmp_path))
    with standing_in(H100, **stand_in) as module:
        for tokens in (2, 200):
            call(**arguments_for(problem_of("bf16"), tokens))
    assert [(each.tokens, each.profile_ids, each.workspace) for each in module.calls] == [
        (tokens, [-1, -1], None) for tokens in (2, 200)
    ]
    assert sum(complaint in message for message in warnings_logged) == 1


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
    [((1,), {}), ((), {"token_mask": 1}), ((), {"profile_ids": [0, 0]}), ((), {"output": None})],
)
def test_a_changed_call_is_passed_on_untouched(positional, change, tmp_path, warnings_logged):
    problem = problem_of("bf16")
    arguments = {**arguments_for(problem, 200), **change}
    call = TunedCall(lambda *args, **kwargs: (args, kwargs), saved(tmp_path, cache_for(problem)))
    for _ in range(2):
        args, kwargs = call(*positional, **arguments)
        assert args == positional and kwargs.keys() == arguments.keys() and kwargs["input"] is arguments["input"]
    assert ["unlike 0.35" in message for message in warnings_logged] == [True]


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
    set_autotune_process_group(torch.distributed.group.WORLD)
    call, arguments = TunedCall(core.cutlass_fused_moe, source), arguments_for(problem_of("bf16", ep_size=2), 2)
    with standing_in(H100, unlaunchable_ids=(*range(3, 45), *range(49, 126))) as module:
        call(**arguments, ep_rank=rank)  # the profile run
        with torch.inference_mode(), autotune(True, tuning_buckets=(2,)):
            call(**arguments, ep_rank=rank)
    results.put((module.calls[-1].profile_ids, bool(module.profiled)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("both_have_it", [True, False])
def test_ranks_use_the_cache_together_or_not_at_all(both_have_it, tmp_path):
    problem = problem_of("bf16", ep_size=2)
    source, context = saved(tmp_path / "caches", cache_for(problem)), multiprocessing.get_context("fork")
    results, sources = context.Queue(), (source, source if both_have_it else str(tmp_path / "unmounted"))
    ranks = [
        context.Process(target=tune_as_rank, args=(rank, tmp_path / "rendezvous", each, results), daemon=True)
        for rank, each in enumerate(sources)
    ]
    for process in ranks:
        process.start()
    first, second = (results.get(timeout=90) for _ in ranks)
    for process in ranks:
        process.join()
    assert first == second
    assert (first[0] == ids_for(problem, 2), first[1]) == (both_have_it, not both_have_it)
