"""Writes the record again: `python -m tests.recorded`. Read the difference before committing it."""

import tempfile
from pathlib import Path

from tests.recorded.answers import ADVICE_PATH, PLANS_PATH, advice_answer, plan_answer, write_blocks
from tests.recorded.cases import PLANS, TUNES

write_blocks(PLANS_PATH, [plan_answer(command) for command in PLANS])
with tempfile.TemporaryDirectory() as root:
    write_blocks(ADVICE_PATH, [advice_answer(*case, Path(root, str(index))) for index, case in enumerate(TUNES)])
