import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.core.errors import InputError
from moe_autotune.core.problem import Problem
from moe_autotune.core.records import to_record
from moe_autotune.core.values import parse_count
from moe_autotune.readers.files.documents import parse_yaml
from moe_autotune.readers.gpus import read_gpu
from moe_autotune.readers.job import read_job
from moe_autotune.sweeps.sweep_file import read_sweep


def batch_limit(folder, text):
    (folder / "job.yaml").write_text(text)
    return read_job({"model": "glm-5.2", "config": "job.yaml"}, folder).deployment.max_num_batched_tokens


def sweep_tokens(folder, tokens):
    (folder / "sweep.yaml").write_text(f"models: [glm-5.2]\ntokens: {tokens}")
    return read_sweep(str(folder / "sweep.yaml")).tokens


@pytest.mark.parametrize("form", ["max_num_batched_tokens: %s", "{max_num_batched_tokens: %s, tp: 2}"])
@pytest.mark.parametrize(
    ("typed", "meant"),
    [("04000", 4000), ("!!int 04000", 4000), ("8_192", 8192), ("0x2000", 8192), ("32,768", 32768), ("4096.0", 4096)],
)
def test_a_count_is_read_as_it_was_meant(tmp_path, form, typed, meant):
    assert batch_limit(tmp_path, form % typed) == meant


@pytest.mark.parametrize("typed", ["16.000", "1:20", "1:20.0", "0b101", "2026-01-01", ".inf"])
def test_a_count_that_may_mean_two_things_is_refused_as_typed(tmp_path, typed):
    with pytest.raises(InputError, match=f"max_num_batched_tokens.*{typed}"):
        batch_limit(tmp_path, f"max_num_batched_tokens: {typed}")


@pytest.mark.parametrize("tokens", ["[2, 1,024]", "[32,768]", "[8,192,16,384]", "[1,048,576]", "[1,500, 2]"])
def test_a_separator_of_thousands_never_splits_a_list(tmp_path, tokens):
    with pytest.raises(InputError, match=r"tokens has .* in a list"):
        sweep_tokens(tmp_path, tokens)


def test_clear_lists_are_read(tmp_path):
    assert sweep_tokens(tmp_path, "[1,64,128,512,1024]") == (1, 64, 128, 512, 1024)
    assert sweep_tokens(tmp_path, "[32, 768, '1,024']") == (32, 768, 1024)
    assert sweep_tokens(tmp_path, "\n- 010\n- 1,024") == (10, 1024)
    assert batch_limit(tmp_path, "cudagraph_capture_sizes: [96,192,384]\nmax_num_batched_tokens: 512") == 512


def test_gpu_files_and_names_are_read_so_too(tmp_path):
    (tmp_path / "gpu.yaml").write_text("name: 4090\narch: 0120\nsm_count: 0170\nmemory: 32GiB")
    gpu = read_gpu("gpu.yaml", tmp_path)
    assert (gpu.name, gpu.arch, gpu.sm_count) == ("4090", 120, 170)


@given(st.lists(st.integers(1, 2**30), min_size=2, max_size=5))
def test_counts_with_separators_are_right_or_refused(counts):
    typed = [f"{count:,}" for count in counts]
    (items,) = parse_yaml(f"[{', '.join(typed)}]", "the list")
    try:
        read = [parse_count(item, "tokens") for item in items]
    except InputError:
        assert max(counts) >= 1000
    else:
        assert read == counts


def test_numpys_integers_are_counts(tmp_path):
    sizes = {"num_experts": 256, "top_k": 8, "hidden_size": 7168, "intermediate_size": 2048, "num_local_experts": 256}
    problem = Problem(**{name: np.int32(size) for name, size in sizes.items()})
    assert json.dumps(to_record(problem)) == json.dumps(to_record(Problem(**sizes)))
    assert problem.weight_bytes == 256 * 3 * 7168 * 2048 * 2
    job = read_job({"model": "glm-5.2", "tp": np.int64(4), "ep": np.True_}, tmp_path)
    assert (job.problems()[0].ep_size, type(job.deployment.tensor_parallel_size)) == (4, int)


@pytest.mark.parametrize("top_k", [True, np.True_, 2.0, np.float32(2)])
def test_no_other_number_is(top_k):
    with pytest.raises(InputError, match="top_k"):
        Problem(num_experts=8, top_k=top_k, hidden_size=64, intermediate_size=64)
