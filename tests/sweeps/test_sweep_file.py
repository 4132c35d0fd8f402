import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune import InputError
from moe_autotune.core.buckets import bucket_ladder
from moe_autotune.readers.files.presets import list_presets
from moe_autotune.sweeps.series import case_sizes
from moe_autotune.sweeps.sweep_file import read_sweep
from tests.support import run_cli

MODEL = "models: [mixtral-8x7b]\n"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
    return read_sweep(str(tmp_path / "s.yaml"))


@pytest.mark.parametrize("name", list_presets("sweeps"))
def test_every_shipped_sweep_plans_eight_cases_or_more(name, tmp_path):
    result = run_cli("sweep", name, "--dry-run", "--json", "-o", tmp_path / "out")
    rows = json.loads(result.stdout)["rows"]
    assert sum(row["status"] == "planned" for row in rows) >= 8
    assert not (tmp_path / "out").exists()


def test_a_file_as_people_write_it_reads_as_the_clean_one(tmp_path):
    clean = MODEL + "tokens: [1, 32768]\nprecisions: [bf16]\nbackends: [vllm_triton]\ntune_max_num_tokens: 4096\n"
    messy = (
        'Models: Mixtral-8x7B\r\nTOKENS: ["32K", 1, "32,768"]\r\nprecisions: BF16\r\nbackends: vllm-triton\r\n'
        'tune-max-num-tokens: "4K"\r\nlayouts:\r\n'
    )
    assert read(tmp_path, messy, "utf-8-sig") == read(tmp_path, clean)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tokens: [1]", "lists no models"),
        (MODEL + "token: [1]", "Did you mean tokens"),
        (MODEL + "tokens: [0]", "tokens is 0"),
        (MODEL + "backends: [tritn]", "Did you mean triton"),
        (MODEL + "layouts: [8]", "neither text nor a mapping"),
        (MODEL + "layouts: [{tp: many}]", "many"),
        (MODEL + "layouts: [{tp: 2}, {tp: 2}]", "give each a `name`"),
        (MODEL + "layouts: [{tensor_paralel_size: 2}]", "tensor.parallel.size"),
        (MODEL + "layouts: [{shards: 2}]", "shards"),
        (MODEL + f"tokens: {list(range(1, 10_002))}", "limit is 10,000"),
        ("models: [{num_experts: 4, top_k: 8, hidden_size: 8, intermediate_size: 8}]", "top"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, words):
    with pytest.raises(InputError, match=f"(?s)(?=.*s.yaml).*{words}"):
        read(tmp_path, text)


@given(st.sets(st.integers(1, 3000), max_size=4), st.sampled_from([4, 64, 1000]))
def test_some_size_always_lies_between_the_buckets_and_some_above(listed, cap):
    buckets = bucket_ladder(cap)
    sizes = case_sizes(tuple(listed), buckets, reachable_tokens=2048)
    assert listed <= set(sizes)
    assert any(size < cap and size not in buckets for size in sizes) and max(sizes) > cap
