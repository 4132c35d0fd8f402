"""One rule says which results serve, and nothing that a folder holds is lost."""

import dataclasses
import json
import os
import warnings

import pytest
import torch

from moe_autotune import CacheError, TacticCache
from moe_autotune.cache.selection import CacheSet
from moe_autotune.cache.store import store_results
from moe_autotune.core.environment import Environment, current_environment
from moe_autotune.kernels.synthetic import synthetic_weights
from moe_autotune.measure.trial import Failure
from moe_autotune.runtime import TunedMoE
from moe_autotune.tuning.settings import DenyRule
from tests.support import H100, TINY, made_up_cache, run_cli
from tests.tuning.scripted import Script

HERE = current_environment("cpu")
WIDER = dataclasses.replace(TINY, hidden_size=256, intermediate_size=128)


def saved(path, cap, age_s=0, **versions):
    """Its piece size tells it from the others."""
    cache = made_up_cache(TINY, HERE.device, "cpu", cap, piece_tokens=1000 + len(list(path.parent.iterdir())))
    cache = dataclasses.replace(cache, environment=Environment(HERE.device, {**HERE.versions, **versions}))
    cache.save(path)
    os.utime(path, (1e9 - age_s, 1e9 - age_s))
    return cache


def edit(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def store(folder, cache, **options):
    return store_results(folder, cache.problem, cache.environment, cache.backends, **options)[0]


def layer_from(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        layers = [TunedMoE.from_folder(folder, TINY, *synthetic_weights(TINY)) for _ in range(3)]
    return layers[0], [str(warning.message) for warning in caught]


def test_the_layer_verify_and_show_take_the_same_one_of_several(tmp_path):
    saved(tmp_path / "a.cache.json", 256, torch="1.0")
    saved(tmp_path / "b.cache.json", 128, cpu_kernels="older")
    saved(tmp_path / "c.cache.json", 16)
    saved(tmp_path / "d.cache.json", 64, age_s=100)
    best = saved(tmp_path / "e.cache.json", 64, age_s=50, vllm="unrelated")
    (tmp_path / "._e.cache.json").write_bytes(b"\x00\x05\x16\x07Mac OS X")

    assert layer_from(tmp_path)[0].piece_tokens == best.backends["cpu"].piece_tokens
    assert [each["top_bucket"] for each in json.loads(run_cli("verify", tmp_path, "--json").stdout)["valid"]] == [64]
    shown = json.loads(run_cli("show", tmp_path, "--json").stdout)["caches"]
    assert [each["standing"]["cpu"]["state"] for each in shown] == ["stale", *["superseded"] * 3, "valid"]
    assert run_cli("show", tmp_path).exit_code == run_cli("verify", tmp_path).exit_code == 0
    assert "STALE: the cpu results would not serve here. torch: tuned for 1.0" in run_cli("show", tmp_path).stdout


def test_after_our_kernels_change_the_tactics_still_accepted_serve_with_one_warning(tmp_path):
    saved(path := tmp_path / "a.cache.json", 4, cpu_kernels="older")

    def retire(record):
        for winner, gemm in zip(record["backends"]["cpu"]["winners"], ("upcast", "retired", "upcast"), strict=True):
            winner["params"]["gemm"] = gemm

    edit(path, retire)
    assert [tactic.params["gemm"] for tactic in TacticCache.load(path).tactics("cpu")] == ["upcast", "loop", "upcast"]
    layer, messages = layer_from(tmp_path)
    assert len(messages) == 1 and "moe-autotune tune" in messages[0]
    assert layer(torch.ones(2, 64).bfloat16(), torch.arange(4).expand(2, -1), torch.ones(2, 4)).isfinite().all()
    verified = run_cli("verify", tmp_path)
    assert verified.exit_code == 0 and "another release" in verified.stdout


@pytest.mark.parametrize(
    "spoil",
    [
        lambda backends: backends.update(from_the_future=backends.pop("triton")),
        lambda backends: [w["params"].update(new_knob=1) for w in backends["triton"]["winners"]],
        lambda backends: backends["triton"].update(new_field=[1.5, None]),
    ],
)
def test_what_a_later_release_added_costs_its_backend_alone_and_survives_a_rewrite(tmp_path, spoil):
    caches = {name: made_up_cache(WIDER, H100, name, 2) for name in ("triton", "vllm_triton", "sglang_triton")}
    store(tmp_path, caches["triton"])
    path = store(tmp_path, caches["vllm_triton"])
    edit(path, lambda record: (spoil(record["backends"]), record.update(recommended=min(record["backends"]))))
    before = json.loads(path.read_text())["backends"]
    assert list(TacticCache.load(path).backends) == ["vllm_triton"]
    assert "cannot read" in run_cli("show", path).stdout

    assert store(tmp_path, caches["sglang_triton"]) == path
    after = json.loads(path.read_text())["backends"]
    assert after == {**before, "sglang_triton": after["sglang_triton"]}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text.replace('"version": 2', '"version": 99'),
        lambda text: text[:100],
        lambda text: text.replace('"top_k"', '"new_field": 1, "top_k"'),
        lambda text: text.replace('"gemm"', '"new_knob": 1, "gemm"'),
    ],
)
def test_a_cache_that_cannot_be_read_is_never_lost(tmp_path, spoil):
    cache, notes, texts = made_up_cache(TINY, HERE.device, "cpu", 2), [], []
    path = store(tmp_path, cache)
    for count in range(2):
        texts.append(spoil(path.read_text()) + " " * count)
        path.write_text(texts[-1])
        assert TacticCache.load(store(tmp_path, cache, note=notes.append)) == cache
    assert [each.read_text() for each in sorted(tmp_path.glob("*.kept-*"))] == texts
    assert len(notes) == 2 and "kept-2" in notes[1]


def test_two_images_keep_their_own_results_in_one_folder(tmp_path):
    old = made_up_cache(WIDER, H100, "vllm_triton", 2)
    new = dataclasses.replace(old, environment=Environment(H100, {**old.environment.versions, "vllm": "99.0"}))
    paths = [store(tmp_path, cache) for cache in (old, new, old, new)]
    assert paths[0] == paths[2] != paths[1] == paths[3]
    assert [CacheSet.load(tmp_path).find(WIDER, cache.environment).cache for cache in (old, new)] == [old, new]


def test_a_lower_cap_keeps_the_higher_buckets_unless_their_winner_is_now_ruled_out(tmp_path):
    def slower_above(tactic, tokens):
        return {"native": 50, "grouped_mm": 70 if tokens <= 8 else 10}.get(tactic.params["gemm"], 100)

    first = Script(slower_above).tune(tmp_path, cap=32)
    assert Script(slower_above).tune(tmp_path, cap=2).tactics("cpu") == first.tactics("cpu")
    assert Script().tune(tmp_path, cap=3).buckets == (1, 2, 3, 4, 8, 16, 32)
    assert Script().tune(tmp_path, cap=2, deny=(DenyRule.parse("gemm=grouped_mm"),)).buckets == (1, 2, 3, 4, 8)

    def wrong(step, tactic, tokens):
        return Failure.WRONG_RESULT if step == "screen" and tactic.params["gemm"] == "native" else None

    assert Script(fault=wrong).tune(tmp_path, cap=2, fresh=True).buckets == (1, 2)


def test_one_damaged_file_does_not_hide_the_others_from_show(tmp_path):
    saved(tmp_path / "a.cache.json", 2)
    (tmp_path / "b.cache.json").write_text("{")
    shown = run_cli("show", tmp_path)
    assert (shown.exit_code, "a.cache.json" in shown.stdout, "b.cache.json is damaged" in shown.stderr) == (2, 1, 1)
    with pytest.raises(CacheError, match="is damaged"):
        CacheSet.load(tmp_path / "b.cache.json").find(TINY, HERE)
