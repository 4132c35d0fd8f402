from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.core import values
from moe_autotune.core.errors import InputError
from moe_autotune.core.units import GIB, MIB
from moe_autotune.core.values import parse_bytes, parse_count, parse_duration, parse_fraction


@pytest.mark.parametrize(
    "text", [32768, 32768.0, "32768", " 32,768 ", "32_768", "32\xa0768", "32K", "32ki", "\uff13\uff12\uff2b", "32.768k"]
)
def test_counts_as_people_type_them(text):
    assert parse_count(text, "n") == 32768


@pytest.mark.parametrize(
    "text", [0, -1, 1.5, "1,5", "12,34", True, None, "many", "1e99", 10**5000, [1], "nan", "8x"], ids=values.shown
)
def test_a_bad_count_is_refused_by_name(text):
    with pytest.raises(InputError, match=r"^--limit is .*whole number"):
        parse_count(text, "--limit")


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("14GiB", 14 * GIB),
        ("14 gib", 14 * GIB),
        ("14G", 14 * GIB),
        ("15 GB", 15 * 10**9),
        (".5GiB", 512 * MIB),
        (GIB, GIB),
    ],
)
def test_sizes(text, size_bytes):
    assert parse_bytes(text, "size") == size_bytes


@pytest.mark.parametrize(
    ("text", "word"), [(14, "14GiB"), ("9,5GiB", "size such as"), ("0GiB", "above 0"), ("65TiB", "64TiB")]
)
def test_a_doubtful_size_is_refused(text, word):
    with pytest.raises(InputError, match=word):
        parse_bytes(text, "size")


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("10m", 600), ("1h30m", 5400), ("1.5 Hours", 5400)])
def test_durations(text, seconds):
    assert parse_duration(text, "time") == seconds


def test_a_share_is_a_fraction_or_a_percentage():
    assert parse_fraction("90%", "share") == parse_fraction("0.9", "share") == 0.9
    with pytest.raises(InputError, match="fraction"):
        parse_fraction(90, "share")


@given(st.integers(1, 2**30))
def test_a_count_reads_back_however_it_is_grouped(count):
    assert {parse_count(text, "n") for text in (count, f"{count:,}", f"{count:_}", f"{count}.0")} == {count}


@given(st.one_of(st.text("0123456789.,eEkKGiBms+- _%", max_size=12), st.text(), st.floats(), st.integers(), st.none()))
def test_parsers_give_a_value_in_range_or_an_input_error(value):
    for parse, most in ((parse_count, 2**30), (parse_bytes, 2**46), (parse_duration, 366 * 86400), (parse_fraction, 1)):
        with suppress(InputError):
            assert 0 < parse(value, "x") <= most
