import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "decision_replay.py"
HEADER = "gpu,model,dtype,tp,ep,framework,backend,tokens,us_power_law_1.01"


def replay(monkeypatch, table):
    monkeypatch.setattr(sys, "argv", [SCRIPT.name, str(table)])
    runpy.run_path(str(SCRIPT), run_name="__main__")


def test_a_kernel_that_wins_at_both_ends_and_loses_between_is_counted(tmp_path, monkeypatch, capsys):
    lines = [HEADER]
    for tokens in (1, 16, 32, 48, 64, 128, 256, 1024, 8192):
        factor = 1.25 if 32 <= tokens <= 256 else 0.7
        lines += [f"H100,m,bf16,1,1,e,old,{tokens},100", f"H100,m,bf16,1,1,e,new,{tokens},{100 * factor}"]
    (tmp_path / "table.csv").write_text("\n".join(lines))
    replay(monkeypatch, tmp_path / "table.csv")
    before, before_score, after, _ = capsys.readouterr().out.splitlines()
    assert ("advises 1 of 2" in before, "advises 0 of 2" in after) == (True, True)
    assert "1 at all" in before_score and "worst 0.800x" in before_score


def test_a_table_of_another_kind_is_refused_by_the_missing_column(tmp_path, monkeypatch):
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    with pytest.raises(SystemExit, match="no column 'gpu'"):
        replay(monkeypatch, tmp_path / "table.csv")
