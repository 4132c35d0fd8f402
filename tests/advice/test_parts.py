"""The command's text, and the sizes."""

import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.advice.command import shell_line
from moe_autotune.advice.sizes import Wanted, choose_sizes, read_sizes
from moe_autotune.core.buckets import bucket_ladder
from moe_autotune.core.errors import InputError


def test_a_shell_reads_the_line_back_as_the_same_words():
    value, words = "/my dir/$HOME's `id`", ['{"a": [1, 2]}', "<hidden>", "a;b\nc", "", "*", "X=1 2"]
    script = 'printf "%s\\0" "$FOLDER" "$@"'
    line = shell_line([f"FOLDER={value}", "sh", "-c", script, "sh", *words])
    assert subprocess.run(["sh", "-c", line], capture_output=True, text=True).stdout.split("\0")[:-1] == [value, *words]
    assert shlex.split(line)[0] == f"FOLDER={value}"


@pytest.mark.parametrize("value", ["Decode, 8 4K", ["8", 4096, "decode"], ("decode,8", "4096")])
def test_sizes_read_the_same_however_they_are_written(value):
    assert read_sizes(value) == Wanted(frozenset({8, 4096}), frozenset({"decode"}))


@pytest.mark.parametrize("value", ["", "0", "-1", "fast", "1,024", "1.5", ",".join(map(str, range(1, 14)))])
def test_a_bad_size_is_refused(value):
    with pytest.raises(InputError, match="--sizes"):
        read_sizes(value)


@given(st.integers(1, 20_000), st.sets(st.integers(1, 20_000), max_size=4), st.sampled_from([1, 2, 8]))
def test_every_bucket_is_timed_and_each_one_asked_for_matters(cap, asked, dp_size):
    buckets, asked = bucket_ladder(cap), frozenset(tokens for tokens in asked if tokens <= cap)
    sizes = choose_sizes(Wanted(asked), buckets, dp_size)
    assert tuple(size.tokens for size in sizes) == buckets
    serving = {min(bucket for bucket in buckets if bucket >= tokens) for tokens in asked}
    assert {size.tokens for size in sizes if size.matters} == (serving or {size.tokens for size in sizes})
