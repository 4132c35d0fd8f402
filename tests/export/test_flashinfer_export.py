"""The FlashInfer export, loaded by FlashInfer's `AutoTuner` under its own calls.

The engines' calls are in tests/engines/test_vllm_plugin.py, which has paid for importing them.
"""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_autotune import Activation, InputError, Tactic
from moe_autotune.backends import make_runner
from moe_autotune.backends.flashinfer_cutlass.library import CutlassLibrary
from moe_autotune.core.buckets import bucket_ladder
from moe_autotune.export import flashinfer_files
from moe_autotune.export.flashinfer_export import FILE_NAME, STORE_NAME, CutlassExporter
from moe_autotune.export.flashinfer_keys import filler_entries, tuner_entries
from moe_autotune.export.writer import export_caches
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from tests.flashinfer_stand_in import PRECISIONS, AutoTuner, core, gpu_for, standing_in
from tests.flashinfer_stand_in.layers import BACKEND, GPT_OSS, cache_for, ids_for, problem_of
from tests.support import H100, made_up_cache

RELU2 = Activation("relu2", gated=False)
OTHER_OPERATOR = {"('fp4_gemm', 'CutlassFp4GemmRunner', ((1, 64),), ())": ["CutlassFp4GemmRunner", 7]}


def export(cache, engine, folder, merge_into=None):
    with standing_in(cache.environment.device):
        return CutlassExporter(engine).write([cache], folder, merge_into)


def call_untuned(cache, sizes, monkeypatch):
    """Our runner's calls, less `profile_ids`, so that FlashInfer's tuner chooses."""
    monkeypatch.setattr(CutlassLibrary, "fused_moe", lambda _, profile_ids, **rest: core.cutlass_fused_moe(**rest))
    problem, runner = cache.problem, make_runner(cache.space(BACKEND), torch.device("cpu"))
    packed = runner.pack(synthetic_weights(problem))
    for tokens in sizes:
        batch, workspace = (
            synthetic_batch(problem, tokens),
            torch.empty(runner.workspace_bytes(tokens), dtype=torch.uint8),
        )
        runner.run(cache.lookup(1), packed, batch, torch.empty_like(batch.hidden), workspace, problem.num_local_experts)


def in_version(cache, version):
    environment = dataclasses.replace(cache.environment, versions={"flashinfer": version})
    return dataclasses.replace(cache, environment=environment)


@pytest.mark.parametrize("form", ["file", "store"])
@pytest.mark.parametrize(
    ("precision", "options"),
    [
        *((precision, {}) for precision in PRECISIONS),
        ("mxfp4", {**GPT_OSS, "hidden_size": 96}),
        ("bf16", {"activation": Activation("geglu_tanh"), "tp_size": 4, "deterministic": True}),
    ],
)
def test_the_autotuner_gives_our_ids_and_profiles_nothing(precision, options, form, tmp_path, monkeypatch):
    from flashinfer import autotune, autotune_v2

    problem, sizes = problem_of(precision, ep_size=2, **options), (1, 3, 48, 49, 300, 9000)
    cache = cache_for(problem, cap=48)
    exported = export(cache, "flashinfer", tmp_path)
    monkeypatch.setenv(*next(iter(exported.environment.items())))
    with standing_in(gpu_for(precision), computes=False) as module:
        with autotune(True, cache=str(tmp_path / FILE_NAME)) if form == "file" else autotune_v2(mode="tune"):
            call_untuned(cache, [8], monkeypatch)
        call_untuned(cache, sizes, monkeypatch)
        assert form == "file" or len(AutoTuner.get()._active_managed_store.preload()[0]) == len(exported.files) - 2
    assert module.profiled == []
    assert [call.profile_ids for call in module.calls[1:]] == [ids_for(problem, min(tokens, 48)) for tokens in sizes]
    assert CutlassExporter("flashinfer").damage([cache], tmp_path) == []


@pytest.mark.parametrize(("size", "covered"), [(1856, {1856, 1920}), (464, {512}), (128, {128})])
def test_a_direct_caller_need_not_pad_where_the_tactics_allow(size, covered):
    entries = tuner_entries(cache_for(problem_of("fp8", activation=RELU2, intermediate_size=size)), "flashinfer")
    assert {shapes[1][1] for _, _, shapes, _ in entries} == covered


def test_our_ladder_is_flashinfers():
    for cap in (1, 48, 3000, 8192, 40_000):
        assert bucket_ladder(cap) == core.get_hybrid_num_tokens_buckets(cap)


def test_another_gpu_refuses_the_file(tmp_path):
    export(cache_for(problem_of("bf16")), "flashinfer", tmp_path)
    with standing_in(dataclasses.replace(H100, name="NVIDIA H200")):
        assert not AutoTuner.get().load_configs(tmp_path / FILE_NAME)


@pytest.mark.parametrize(
    ("version", "options"),
    [
        ("0.6.17", ["()"]),
        (
            "0.7.1",
            [
                f"2, 1, 0, 2, {rank}, 1, 0, False, False, False, False, False, False, True, 3, False, True)"
                for rank in (0, 1)
            ],
        ),
        ("0.7.2", ["2, 1, 2, 1, False, False, False, False, False, False, True, 3, False, True)"]),
    ],
)
def test_keys_follow_the_version_that_was_tuned(version, options):
    entries = tuner_entries(in_version(cache_for(problem_of("bf16", ep_size=2)), version), "vllm")
    start = "('trtllm::fused_moe::gemm2', 'MoERunner', ((8, 256), (2, 256, 256), (0,), (2, 256, 128), (0,)), "
    dtypes = "" if version == "0.6.17" else "(torch.bfloat16, torch.bfloat16, torch.bfloat16, "
    assert [key for key in map(str, entries) if key.startswith(start)] == [
        f"{start}{dtypes}{each})" for each in options
    ]


@pytest.mark.parametrize(
    ("engine", "cap", "known", "top_sizes"),
    [
        ("vllm", 48, [], [32, 64]),
        ("vllm", 3000, [], [2560, 3072]),
        ("sglang", 48, [56, 128], [48, 56, 64]),
        ("sglang", 8192, [16384], [4096, 8192]),
        ("flashinfer", 48, [], [4096, 8192]),
        ("flashinfer", 48, [4096, 8192, 10_000], [4096, 8192, 10_000]),
    ],
)
def test_sizes_that_were_never_timed_are_left_to_whoever_tunes_them(engine, cap, known, top_sizes):
    keys = [f"('trtllm::fused_moe::gemm1', 'MoERunner', (({tokens}, 256), " for tokens in known]
    entries = tuner_entries(cache_for(problem_of("bf16"), cap=cap), engine, keys)
    sizes = sorted({shapes[0][0] for _, _, shapes, _ in entries})
    assert sizes[-len(top_sizes) :] == top_sizes


def calling(path, is_tuning):
    from flashinfer import autotune, autotune_v2

    if path.name == FILE_NAME:
        return autotune(is_tuning, cache=str(path))
    return autotune_v2(mode="tune" if is_tuning else "replay", cache_root=path)


def ids_from(path, cache, sizes, monkeypatch, is_tuning=False):
    """What a program gets from the file or store. If it is tuning, it first saves there what was missing."""
    with standing_in(H100, computes=False) as module:
        with calling(path, is_tuning):
            call_untuned(cache, [1], monkeypatch)
        module.calls.clear()
        call_untuned(cache, sizes, monkeypatch)
    return [call.profile_ids for call in module.calls]


@pytest.mark.parametrize("name", [FILE_NAME, STORE_NAME])
def test_a_merge_fills_a_programs_gaps_and_replaces_only_our_own_fillers(name, tmp_path, monkeypatch):
    theirs, ours = (problem_of("bf16", hidden_size=size, ep_size=2) for size in (64, 32))
    target = tmp_path / name
    (tuned,) = ids_from(target, cache_for(theirs), [32], monkeypatch, is_tuning=True)
    for cap in (4, 16):
        export(cache_for(ours, cap=cap), "flashinfer", tmp_path / "out", merge_into=target)
        assert ids_from(target, cache_for(ours), [32], monkeypatch) == [ids_for(ours, cap)]
    export(cache_for(theirs, cap=16), "flashinfer", tmp_path / "out", merge_into=target)
    assert ids_from(target, cache_for(theirs), (16, 32), monkeypatch) == [ids_for(theirs, 16), tuned]


@pytest.mark.parametrize("name", [FILE_NAME, STORE_NAME])
def test_a_merge_with_a_lower_cap_keeps_what_an_earlier_one_timed(name, tmp_path, monkeypatch):
    problem, target = problem_of("bf16", ep_size=2), tmp_path / name
    ids_from(target, cache_for(problem_of("bf16", hidden_size=64, ep_size=2)), [], monkeypatch, is_tuning=True)
    for cap in (16, 4):
        export(cache_for(problem, cap=cap), "flashinfer", tmp_path / "out", merge_into=target)
    assert ids_from(target, cache_for(problem), (8, 32), monkeypatch) == [ids_for(problem, 8), ids_for(problem, 16)]


@pytest.mark.parametrize("was_exported", [False, True])
def test_a_file_that_flashinfer_saved_for_another_release_is_not_replaced(was_exported, tmp_path):
    cache, path = cache_for(problem_of("bf16")), tmp_path / FILE_NAME
    if was_exported:
        export(in_version(cache, "0.7.1"), "flashinfer", tmp_path)  # only ours, so the next may replace it
        export(cache, "flashinfer", tmp_path)
    with standing_in(H100):
        AutoTuner.get().save_configs(path)
    path.write_text(text := json.dumps({**json.loads(path.read_text()), **OTHER_OPERATOR}))
    with pytest.raises(InputError, match="Move it"):
        export(in_version(cache, "0.7.2"), "flashinfer", tmp_path)
    assert path.read_text() == text


def test_a_damaged_file_is_written_anew_but_not_one_that_cannot_be_read(tmp_path, monkeypatch):
    cache, path = in_version(cache_for(problem_of("bf16")), "0.7.1"), tmp_path / FILE_NAME
    path.write_text("{")
    export(cache, "flashinfer", tmp_path)
    monkeypatch.setattr(flashinfer_files, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match=FILE_NAME):
        export(cache, "flashinfer", tmp_path)


@pytest.mark.parametrize("name", [FILE_NAME, STORE_NAME])
@pytest.mark.parametrize("engine", ["vllm", "flashinfer"])
def test_exporting_again_keeps_what_was_tuned_into_the_export(engine, name, tmp_path, monkeypatch):
    cache = cache_for(problem_of("bf16", ep_size=2))
    (tuned,) = ids_from(tmp_path / name, cache, [128], monkeypatch, is_tuning=True)
    tuned_keys = set(flashinfer_files.find_tuner_files(tmp_path / name)[0].stored_keys())
    export(cache, engine, tmp_path)
    assert tuned_keys <= set(flashinfer_files.find_tuner_files(tmp_path / name)[0].stored_keys())
    assert ids_from(tmp_path / name, cache, (64, 128), monkeypatch) == [ids_for(cache.problem, 64), tuned]
    assert CutlassExporter(engine).damage([cache], tmp_path) == []


def test_exporting_again_removes_the_fillers_that_an_earlier_release_gave_an_engine(tmp_path):
    small, large = (cache_for(problem_of("bf16"), cap=cap) for cap in (64, 1024))
    export(small, "vllm", tmp_path)
    for file in (*flashinfer_files.find_tuner_files(tmp_path), flashinfer_files.SingleFile.load(tmp_path / FILE_NAME)):
        file.write(filler_entries(small, "vllm"))
    assert CutlassExporter("vllm").damage([small], tmp_path) == []
    reasons = CutlassExporter("vllm").damage([large], tmp_path)
    assert sum("lost or changed 28 of the 42" in each for each in reasons) == 2  # the file and the store

    export(large, "vllm", tmp_path)
    (store,) = flashinfer_files.find_tuner_files(tmp_path)
    wanted = set(map(str, tuner_entries(large, "vllm")))
    assert set(store.stored_keys()) == wanted
    assert json.loads((tmp_path / FILE_NAME).read_text()).keys() == {"_metadata", *wanted}


def test_where_flashinfer_does_not_mark_its_entries_only_those_of_the_last_export_are_ours(tmp_path):
    small, large = (in_version(cache_for(problem_of("bf16"), cap=cap), "0.7.0") for cap in (64, 1024))
    source, path = tmp_path / "cache.json", tmp_path / "out" / FILE_NAME
    small.save(source)
    export_caches([source], "flashinfer", path.parent)
    *fillers, (tuned_key, _) = filler_entries(large, "flashinfer").items()
    flashinfer_files.SingleFile.load(path).write({tuned_key: 80})

    large.save(source)
    export_caches([source], "flashinfer", path.parent)
    file = flashinfer_files.SingleFile.load(path)
    assert file.holds(tuned_key, 80)
    assert all(file.holds(*filler) for filler in fillers)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "Cannot read"),
        ('{"_metadata": {"gpu": ', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "not a FlashInfer autotune file"),
        ('{"hidden_size": 7168}', "not a FlashInfer autotune file"),
        ('{"_metadata": 3}', "not a FlashInfer autotune file"),
        ('{"_metadata": {"gpu": "NVIDIA B200"}}', "is for gpu 'NVIDIA B200'"),
        ('{"_metadata": {"flashinfer_version": "0.6.17"}}', "is for flashinfer_version '0.6.17'"),
    ],
    ids=range(8),
)
def test_a_bad_merge_target_is_refused_and_nothing_is_written(content, complaint, tmp_path):
    target = tmp_path / "theirs.json"
    if content:
        target.write_text(content)
    with pytest.raises(InputError, match=complaint):
        export(cache_for(problem_of("bf16")), "vllm", tmp_path / "out", merge_into=target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ([content] if content else [])


def test_an_empty_or_endless_folder_is_refused(tmp_path, monkeypatch):
    (tmp_path / "a/b/c").mkdir(parents=True)
    for most, complaint in ((4, "Start the engine once"), (3, "more than 3 folders")):
        monkeypatch.setattr(flashinfer_files, "MAX_FOLDERS", most)
        with pytest.raises(InputError, match=complaint):
            export(cache_for(problem_of("bf16")), "sglang", tmp_path / "out", merge_into=tmp_path)


def test_eight_merges_at_once_lose_nothing(tmp_path):
    target = tmp_path / "theirs.json"
    target.write_text(json.dumps(OTHER_OPERATOR))
    caches = [in_version(cache_for(problem_of("bf16", hidden_size=8 * size)), "0.6.18") for size in range(1, 9)]

    def merge(index):
        CutlassExporter("vllm").write([caches[index]], tmp_path / str(index), target)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(merge, range(8)))
    assert len(json.loads(target.read_text())) == 1 + 8 * 2 * 7


def test_a_file_saved_on_windows_is_merged_and_then_loads(tmp_path):
    target = tmp_path / "theirs.json"
    target.write_text(json.dumps(OTHER_OPERATOR, indent=1), encoding="utf-16", newline="\r\n")
    export(cache_for(problem_of("bf16")), "flashinfer", tmp_path / "out", merge_into=target)
    with standing_in(H100):
        assert AutoTuner.get().load_configs(target)
        assert len(AutoTuner.get()._file_configs) == 1 + 2 * 21


@pytest.mark.parametrize(
    ("engine", "problems", "complaint"),
    [
        ("vllm", [problem_of("bf16", has_bias=True)], "biases only with mxfp4"),
        ("vllm", [problem_of("bf16", num_experts=5, ep_size=2)], "do not split evenly"),
        ("sglang", [problem_of("fp8_block")], "it takes bf16, fp16, fp8, nvfp4"),
        ("sglang", [problem_of("nvfp4", intermediate_size=96)], "does not pad an intermediate size of 96"),
        ("sglang", [problem_of("fp8", activation=RELU2, intermediate_size=464)], "not every tactic tuned at 512"),
        ("sglang", [problem_of("bf16"), problem_of("fp8", deterministic=True)], "in all layers or in none"),
        ("flashinfer", [problem_of("bf16"), problem_of("nvfp4")], "cannot serve NVIDIA B200 .* and NVIDIA H100"),
    ],
)
def test_what_could_not_take_effect_is_refused(engine, problems, complaint, tmp_path):
    with pytest.raises(InputError, match=complaint):
        CutlassExporter(engine).write([cache_for(problem) for problem in problems], tmp_path, None)
    assert not any(tmp_path.iterdir())


def test_problems_collide_only_where_one_key_needs_two_ids(tmp_path):
    plain, clamped = cache_for(problem_of("bf16")), problem_of("bf16", activation=Activation(limit=10))
    other_ids = made_up_cache(clamped, H100, BACKEND, choose=lambda *_: Tactic(BACKEND, {"gemm1": 9, "gemm2": 99}))
    harmless = [plain, cache_for(clamped), cache_for(problem_of("bf16", top_k=1), cap=2)]
    assert CutlassExporter("flashinfer").collisions(harmless) == []
    with pytest.raises(InputError, match="cannot tell"):
        CutlassExporter("vllm").write([plain, other_ids], tmp_path, None)


def test_for_another_version_only_the_single_file_is_written(tmp_path):
    exported = export(in_version(cache_for(problem_of("bf16")), "0.7.1"), "flashinfer", tmp_path)
    assert exported.files == (tmp_path / FILE_NAME,)
    assert any("needs FlashInfer 0.7.1 installed" in note for note in exported.notes)


def test_exporting_again_gives_the_same_bytes_and_keeps_other_operators(tmp_path):
    cache, path = cache_for(problem_of("nvfp4", ep_size=4)), tmp_path / FILE_NAME
    before = {each: each.read_bytes() for each in export(cache, "vllm", tmp_path).files}
    assert {each: each.read_bytes() for each in export(cache, "vllm", tmp_path).files} == before
    path.write_text(json.dumps({**json.loads(path.read_text()), **OTHER_OPERATOR}))
    assert CutlassExporter("vllm").damage([cache], tmp_path) == []
    export(cache, "vllm", tmp_path)
    assert OTHER_OPERATOR.items() <= json.loads(path.read_text()).items()


@pytest.mark.parametrize(
    ("pattern", "old", "new", "reason"),
    [
        (FILE_NAME, "(64, ", "(63, ", "lost or changed 2 of the 14"),
        (FILE_NAME, "H100", "H800", "is for gpu"),
        (FILE_NAME, "{", "", "not valid JSON"),
        (f"{STORE_NAME}/v2/*/entries/*", "hot", "cold", "lost or changed 1 of the 14"),
        ("vllm_plugin/*", '"gemm1": 1,', '"gemm1": 9,', "no longer has the exported tactics"),
        ("vllm_plugin/*", "{", "", "is damaged"),
    ],
)
def test_the_check_finds_each_damaged_part(pattern, old, new, reason, tmp_path):
    cache = cache_for(problem_of("bf16"))
    export(cache, "vllm", tmp_path)
    path = next(tmp_path.glob(pattern))
    path.write_text(path.read_text().replace(old, new))
    assert [reason in each for each in CutlassExporter("vllm").damage([cache], tmp_path)] == [True]
