import sys
from pathlib import Path

import pytest

from moe_autotune.core.errors import InputError
from moe_autotune.planning.plan import make_plan
from moe_autotune.readers.job import read_job
from moe_autotune.report.plan_plot import draw_plan, write_plan_plot


def planned(line):
    job = read_job({"server_args": line}, Path())
    return make_plan(job, job.gpu)


def test_the_budget_the_cap_and_the_reach_are_marked_on_the_plans_own_figures():
    (axes,) = draw_plan(planned("glm-5.2-pcp4 --memory-budget 40GiB")).axes
    assert {text.get_text() for text in axes.texts} == {
        "Budget 40.00 GiB",
        "Cap 8,192",
        "Serving 39,936",
        "Reachable 131,072",
    }
    ends = {line.get_label().partition(":")[0]: tuple(line.get_xydata()[-1]) for line in axes.lines}
    assert ends["vLLM's workspace"] == pytest.approx((131_072, 24.43 + 1.00), abs=0.01)
    assert ends["With 3.46 GiB of input and output, and rounding"] == pytest.approx((131_072, 28.89), abs=0.01)
    assert ends["If freed segments stay pinned"] == pytest.approx((131_072, 55.31), abs=0.02)
    assert ends["Our layer, in pieces"] == pytest.approx((131_072, 3.06), abs=0.01)
    assert ends["Tuning"][0] == 8192


@pytest.mark.parametrize(
    ("line", "name", "start"),
    [
        ("glm-5.2-pcp4", "new/plan.PNG", b"\x89PNG"),
        ("deepseek-v3 --gpu H100 --backend triton", "no-room.svg", b"<?xml"),
        ("glm-5.2-pcp4 --max-num-batched-tokens 1 -pcp 1 -tp 4", "one-token.pdf", b"%PDF"),
    ],
)
def test_formats_and_extreme_plans(tmp_path, line, name, start):
    write_plan_plot(planned(line), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_refusals_write_nothing(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"\.png, \.svg"):
        write_plan_plot(planned("glm-5.2-pcp4"), tmp_path / "config.json")
    with pytest.raises(InputError, match="nothing to plot"):
        write_plan_plot(planned("glm-5.2-tp2-pcp2 --precision int4"), tmp_path / "plan.png")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(InputError, match="pip install matplotlib"):
        write_plan_plot(planned("glm-5.2-pcp4"), tmp_path / "plan.png")
    assert not list(tmp_path.iterdir())


def test_a_raised_cap_is_drawn_against_what_the_kv_cache_leaves():
    line = "glm-5.2-pcp4 -tp 2 -pcp 2 --tune-max-num-tokens 32K --no-enable-extensible-kv-cache"
    _, axes = draw_plan(planned(line)).axes
    assert "Left by the KV cache: 28.21 GiB" in [line.get_label() for line in axes.lines]


def test_the_bar_fills_the_gpu_and_a_kernel_that_is_not_tuned_has_its_panel():
    bar, panel = draw_plan(planned("deepseek-v3 --gpu B200 -tp 8")).axes
    assert sum(patch.get_width() for patch in bar.patches) == pytest.approx(178.35)
    assert panel.get_title("left").startswith("flashinfer_trtllm")
