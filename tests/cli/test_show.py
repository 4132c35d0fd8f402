import dataclasses
import json
import os
import subprocess
import sys

from moe_autotune.cache import Rejection
from tests.support import CPU, TINY, made_up_cache, parse_page, run_cli

HOSTILE = "<script>alert(1)</script>[bold]\x1b[2J"


def saved(tmp_path):
    cache = made_up_cache(TINY, dataclasses.replace(CPU, name=HOSTILE), "cpu", cap=4)
    winners = tuple(dataclasses.replace(winner, roofline_us=5.0) for winner in cache.backends["cpu"].winners)
    rejections = (Rejection(2, {"gemm": "upcast"}, f"crash: {HOSTILE}"),)
    result = dataclasses.replace(cache.backends["cpu"], winners=winners, rejections=rejections)
    dataclasses.replace(cache, backends={"cpu": result}).save(path := tmp_path / "a.cache.json")
    return path


def test_show_prints_winners_and_rejections_as_plain_text(tmp_path):
    path = saved(tmp_path)
    screen = run_cli("show", path).stdout
    assert ["4", "gemm=loop", "(default)", "14.0", "us", "1.71x", "0", "B"] in [
        line.split() for line in screen.splitlines()
    ]
    assert "Rejected: 1 crash." in screen
    listed = run_cli("show", path, "--rejections").stdout
    assert "Rejected at 2: gemm=upcast: crash: <script>alert(1)</script>[bold]?" in listed
    assert "\x1b" not in listed
    assert json.loads(run_cli("show", tmp_path, "--json").stdout)["caches"][0]["problem"]["top_k"] == 4


def test_the_page_is_self_contained_and_keeps_names_as_text(tmp_path):
    run_cli("show", saved(tmp_path), "--html", tmp_path / "page")
    tags, text = parse_page(tmp_path / "page" / "report.html")
    assert "svg" in tags and not tags & {"script", "link", "img"}
    assert text.count("<script>alert(1)</script>") == 3
    assert all(label in text for label in ("cpu, tuned", "cpu, default", "roofline", "gemm=upcast"))


def test_a_terminal_without_unicode_still_gets_the_table(tmp_path):
    made_up_cache(TINY, dataclasses.replace(CPU, name="Zoë"), "cpu").save(path := tmp_path / "c.json")
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    screen = subprocess.check_output([sys.executable, "-m", "moe_autotune", "show", path], env=environment)
    assert rb"Zo\xeb" in screen and b"gemm=loop" in screen


def test_a_missing_or_cut_file_is_named(tmp_path):
    path = saved(tmp_path)
    path.write_text(path.read_text()[:100])
    for source in (path, tmp_path / "none"):
        result = run_cli("show", source)
        assert result.exit_code == 2 and source.name in result.stderr
