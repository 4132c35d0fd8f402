"""What each use may load, and what the package promises to keep."""

import subprocess
import sys

import moe_autotune
import moe_autotune.runtime
from tests.support import CPU, TINY, made_up_cache


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_lookup_loads_nothing_heavy(tmp_path):
    made_up_cache(TINY, CPU, "cpu").save(path := tmp_path / "c.json")
    loaded = modules_after(f"from moe_autotune import TacticCache; TacticCache.load({str(path)!r}).lookup(5)")
    assert not loaded & {"torch", "triton", "click", "rich", "yaml", "filelock"}


def test_serving_loads_no_command_line_libraries():
    assert not modules_after("import moe_autotune.runtime") & {"click", "rich", "yaml", "matplotlib"}


def test_help_loads_no_torch():
    assert "torch" not in modules_after("from moe_autotune.cli.main import cli; cli(['-h'], standalone_mode=False)")


def test_the_public_names_are_all_still_there():
    assert set(moe_autotune.runtime.__all__) >= {"Projection", "TunedMoE"}
    errors = {"CacheError", "InputError", "MoeAutotuneError", "StaleCacheError"}
    assert set(moe_autotune.__all__) >= {"Activation", "Precision", "Problem", "Tactic", "TacticCache", *errors}
