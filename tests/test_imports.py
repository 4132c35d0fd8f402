"""What each use may load, and what the package promises to keep."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import moe_autotune
import moe_autotune.runtime
from moe_autotune.engines.catalog import ENGINES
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


def engine_knowledge(source):
    """Comparisons with an engine's name, and its variables. import-linter sees neither."""
    variable = re.compile(rf"({'|'.join(ENGINES).upper()})_[A-Z_]+")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            constants = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
            yield from constants & ENGINES.keys()
        elif isinstance(node, ast.Constant) and variable.fullmatch(str(node.value)):
            yield node.value


def test_only_an_engines_folder_compares_its_name_or_holds_its_variables():
    assert list(engine_knowledge('if name in ("vllm",): get("SGLANG_PLUGINS")')) == ["vllm", "SGLANG_PLUGINS"]
    root = Path(moe_autotune.__file__).parent
    outside = [path for path in root.rglob("*.py") if not ENGINES.keys() & set(path.relative_to(root).parts)]
    found = {str(path.relative_to(root)): list(engine_knowledge(path.read_text())) for path in outside}
    assert {path: words for path, words in found.items() if words} == {}
