import json

import pytest

from tests.support import TINY_FLAGS, run_cli


@pytest.mark.parametrize(
    ("args", "status"),
    [
        (["show", "nothing"], 2),
        (["plan", "mixtral-8x7b", "--memory-buget", "1GiB"], 2),
        (["tune", *TINY_FLAGS, "--device", "cpu", "--memory-budget", "1KiB"], 1),
    ],
)
def test_with_json_an_error_is_one_object_too(args, status):
    result = run_cli(*args, "--json")
    assert result.exit_code == status
    assert result.stderr.endswith(f"Error: {json.loads(result.stdout)['error']}\n")


def test_a_misspelt_command_gets_a_suggestion():
    result = run_cli("plna")
    assert result.exit_code == 2 and "Did you mean plan?" in result.stderr
