"""Plans and advice change only on purpose. When they should, run `python -m tests.recorded`."""

import pytest

from tests.recorded.answers import ADVICE_PATH, PLANS_PATH, advice_answer, plan_answer, read_blocks
from tests.recorded.cases import PLANS, TUNES


@pytest.mark.parametrize("index", range(len(PLANS)))
def test_the_plan_is_as_recorded(index):
    assert plan_answer(PLANS[index]) == read_blocks(PLANS_PATH)[index]


@pytest.mark.parametrize("index", range(len(TUNES)))
def test_the_advice_is_as_recorded(index, tmp_path):
    assert advice_answer(*TUNES[index], tmp_path) == read_blocks(ADVICE_PATH)[index]
