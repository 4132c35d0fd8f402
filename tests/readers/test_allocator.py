import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.core.errors import InputError
from moe_autotune.core.units import MIB
from moe_autotune.readers.allocator import parse_allocator
from moe_autotune.readers.job import read_job
from moe_autotune.server.allocator import Allocator
from moe_autotune.server.change import Change

CUDA, GENERAL = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "garbage_collection_threshold": st.sampled_from(["0.6", "1e-1"]),
        "roundup_power2_divisions": st.sampled_from(["4", "[256:1,512:2,>:8]"]),
        "max_split_size_mb": st.integers(20, 10**6).map(str),
        "an_option_of_a_later_release": st.just("True"),
        "expandable_segments": st.sampled_from(["True", "False"]),
    },
)


def job(**settings):
    return read_job({"model": "mixtral-8x7b", **settings}, Path())


@pytest.mark.parametrize(
    "settings",
    [
        {"server_args": f"{CUDA}=max_split_size_mb:512 vllm serve"},
        {"server_args": f"{GENERAL}='max_split_size_mb:64, max_split_size_mb : 512,' sglang serve"},
        {"env": {CUDA: "expandable_segments:False,max_split_size_mb:512"}},
        {"env": {CUDA: {"max_split_size_mb": 512, "expandable_segments": False}}},
        {"env": [f"{CUDA}=max_split_size_mb:512"]},
    ],
)
def test_the_split_limit_is_read_wherever_the_variable_is(settings):
    assert job(**settings).deployment.allocator == Allocator(expandable_segments=False, max_split_bytes=512 * MIB)


@pytest.mark.parametrize("order", [(CUDA, GENERAL), (GENERAL, CUDA)])
def test_of_both_variables_pytorch_reads_only_the_cuda_one(order):
    values = {CUDA: "", GENERAL: "expandable_segments:True"}
    both = job(env={name: values[name] for name in order})
    assert (both.deployment.allocator, both.ignored) == (Allocator(False, None), (GENERAL,))


def test_cudas_own_allocator_has_neither_option():
    deployment = job(env={CUDA: "backend:cudaMallocAsync,max_split_size_mb:64,expandable_segments:True"}).deployment
    assert deployment.allocator == Allocator(False, None)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("max_split_size_mb:19", "from 20 up"),
        ("max_split_size_mb:-1", "from 20 up"),
        ("max_split_size_mb:1GiB", "with no unit"),
        ("max_split_size_mb:" + "9" * 30, "whole number of MiB"),
        ("max_split_size_mb=512", "NAME:VALUE"),
        ("max_split_size_mb:", "NAME:VALUE"),
        ("max_split_size_mb:64;expandable_segments:True", "NAME:VALUE"),
        ("max_split_size:512", "Did you mean max_split_size_mb"),
        ("expandable_segment:True", "Did you mean expandable_segments"),
        ("expandable_segments:true", "only True or False"),
        (["max_split_size_mb:512"], "NAME:VALUE"),
    ],
)
def test_bad_values_are_refused_with_the_variables_name(value, message):
    with pytest.raises(InputError, match=message) as error:
        job(env={CUDA: value})
    assert CUDA in str(error.value)


@given(OPTIONS, st.sampled_from([CUDA, GENERAL]))
def test_options_survive_being_printed_for_a_shell(options, variable):
    is_on, parsed = parse_allocator(",".join(map(":".join, options.items())), variable)
    assert is_on == (options.pop("expandable_segments", None) == "True") and dict(parsed.pairs) == options
    (word,) = shlex.split(Change(variables=parsed.variables(is_on)).text)
    name, _, value = word.partition("=")
    assert (name, parse_allocator(value, name)) == (variable, (is_on, parsed))


@given(st.lists(st.sampled_from(["max_split_size_mb", "x", "64", "\u0663", "-", *":,[]> \n"])).map("".join))
def test_any_text_is_refused_or_gives_a_limit_that_pytorch_takes(text):
    try:
        limit_bytes = parse_allocator(text, CUDA)[1].max_split_bytes
    except InputError as error:
        assert CUDA in str(error)
    else:
        assert limit_bytes is None or limit_bytes >= 20 * MIB
