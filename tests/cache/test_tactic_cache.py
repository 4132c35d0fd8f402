import contextlib
import dataclasses
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_autotune import Activation, CacheError, Tactic, TacticCache
from moe_autotune.cache.selection import problem_differences, staleness
from moe_autotune.core.buckets import bucket_index
from moe_autotune.core.environment import Environment
from moe_autotune.core.stored_format import MAX_STORED_BYTES
from tests.support import CPU, H100, TINY, made_up_cache

GEMMS = ("loop", "native", "upcast")
CACHE = made_up_cache(TINY, CPU, "cpu", cap=100, choose=lambda _, n: Tactic("cpu", {"gemm": GEMMS[n.bit_length() % 3]}))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("cache") / "mine.cache.json"


def test_a_folder_and_an_untuned_backend_are_cache_errors(tmp_path):
    with pytest.raises(CacheError, match="from_folder"):
        TacticCache.load(tmp_path)
    with pytest.raises(CacheError, match="no triton results, only cpu"):
        CACHE.tactics("triton")


def test_lookup_agrees_with_the_tuners_mapping_at_every_size():
    tactics = CACHE.tactics("cpu")
    assert [CACHE.lookup(n) for n in range(300)] == [tactics[bucket_index(CACHE.buckets, n)] for n in range(300)]
    assert CACHE.lookup(2) != CACHE.lookup(3) == CACHE.lookup(4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_cache_survives_saving_and_an_editor(path, encoding):
    CACHE.save(path)
    assert path.stat().st_mode & 0o044 == 0o044, "servers often run as another user"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert TacticCache.load(str(path)) == CACHE


@pytest.mark.parametrize("respell", [r'"\1"', r"\1.0"])
def test_numbers_that_another_tool_respelt_read_the_same(path, respell):
    cache = made_up_cache(TINY, H100, "triton")
    cache.save(path)
    path.write_text(re.sub(r"(?<=: )(\d+)(?=,?\n)", respell, path.read_text()))
    assert TacticCache.load(path) == cache


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:200], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: '{"1": {"BLOCK_SIZE_M": 16}}', "is not a moe-autotune cache"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "Upgrade moe-autotune"),
        (lambda text: text.replace('"native"', '"magic"'), "unknown cpu tactic at 1 tokens: gemm is 'magic'"),
        (lambda text: text.replace('"cpu": {', '"tpu": {').replace('"cpu"', '"tpu"'), "Unknown backend"),
        (lambda text: text.replace('"tokens": 4,', '"tokens": 1,'), "must rise"),
        (lambda text: text.replace('"latency_us": 11.0', '"latency_us": NaN'), r"winners\[0\].latency_us"),
        (lambda text: text + " " * MAX_STORED_BYTES, "larger than the limit"),
    ],
)
def test_a_damaged_cache_is_an_error_that_names_the_file(path, damage, words):
    CACHE.save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(CacheError, match=f"mine.cache.json.*{words}"):
        TacticCache.load(path)


@settings(max_examples=300)
@given(st.data(), st.sampled_from([None, True, -1, 0, 10**30, 0.5, "x", "", [], [[]], {}, {"a": 1}]))
def test_any_value_in_any_field_loads_or_is_a_cache_error(path, data, value):
    CACHE.save(path)
    record = parent = json.loads(path.read_text())
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (isinstance(parent[key], dict | list) and parent[key] and data.draw(st.integers(0, 5))):
            break
        parent = parent[key]
    parent[key] = value
    path.write_text(json.dumps(record))
    with contextlib.suppress(CacheError):
        assert TacticCache.load(path).lookup(5).params["gemm"] in GEMMS


@pytest.mark.parametrize(
    "change",
    [
        {"top_k": 2},
        {"hidden_size": 128},
        {"precision": "fp16"},
        {"activation": Activation("geglu")},
        {"has_bias": True},
        {"tp_size": 2},
        {"deterministic": True},
    ],
)
def test_each_difference_in_the_problem_is_named(change):
    ((name, value),) = change.items()
    differences = problem_differences(TINY, dataclasses.replace(TINY, **change))
    assert differences == [f"{name}: tuned for {getattr(TINY, name)}, but here it is {value}"]


def test_the_device_and_the_backends_libraries_count_but_no_other_library_and_not_our_kernels():
    versions = {**CACHE.environment.versions, "torch": "9", "cpu_kernels": "edited", "vllm": "9"}
    differences = staleness("cpu", CACHE.environment, Environment(dataclasses.replace(CPU, name="other"), versions))
    assert [line.partition(":")[0] for line in differences] == ["device", "torch"]
