"""Installing us replaces nothing, so what is missing or too old has to be found at run time."""

import json
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from moe_autotune.core.environment import describe_device
from moe_autotune.core.errors import UnavailableError
from tests.support import H100, TINY, made_up_cache, run_cli

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MODEL = "granite-3.0-1b-a400m"


def test_pip_is_given_no_reason_to_replace_a_package():
    always = list(map(Requirement, PROJECT["dependencies"]))
    extras = [Requirement(text) for extra in PROJECT["optional-dependencies"].values() for text in extra]
    assert [str(each) for each in always + extras if each.specifier] == []
    assert not {each.name for each in always} & {"torch", "triton", "flashinfer-python"}


@pytest.fixture(scope="module")
def without_torch(tmp_path_factory):
    """Runs the command where only the packages that `pip install` brings can be found."""
    site = tmp_path_factory.mktemp("site")
    pending = list(PROJECT["dependencies"])
    while pending:
        wanted = Requirement(pending.pop())
        if wanted.marker is None or wanted.marker.evaluate({"extra": ""}):
            package = metadata.distribution(wanted.name)
            pending += package.requires or []
            for name in {path.parts[0] for path in package.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(package.locate_file(name))

    def run(*words):
        command = [sys.executable, "-S", "-m", "moe_autotune", *map(str, words)]
        return subprocess.run(command, cwd=site, env={"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)

    return run


def test_plan_and_show_need_no_torch(without_torch, tmp_path):
    assert json.loads(without_torch("plan", MODEL, "--gpu", "H100", "--json").stdout)["verdict"] == "fits"
    made_up_cache(TINY, H100, "triton").save(tmp_path / "a.cache.json")
    shown = without_torch("show", tmp_path)
    assert (shown.returncode, shown.stderr) == (0, "")


@pytest.mark.parametrize("words", [("tune", MODEL), ("tune", MODEL, "--dry-run"), ("selftest",)])
def test_what_measures_says_how_to_get_torch(without_torch, words):
    done = without_torch(*words)
    assert done.returncode == 1
    assert done.stderr.startswith("Error: This needs torch") and "pip install 'torch>=2.11'" in done.stderr


def pretend(monkeypatch, package, version):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version if name == package else real(name))


def test_an_old_torch_stops_measuring_and_not_planning(monkeypatch):
    pretend(monkeypatch, "torch", "2.10.0+cu128")
    with pytest.raises(UnavailableError, match=r"torch 2\.11 or later, and 2\.10\.0\+cu128 is installed"):
        describe_device("cpu")
    assert run_cli("plan", MODEL, "--gpu", "H100").exit_code == 0
    pretend(monkeypatch, "torch", "2.11.0a0+nv26.02")
    assert describe_device("cpu").kind == "cpu"


def test_old_bindings_for_nvml_are_named_before_they_are_called(monkeypatch):
    pretend(monkeypatch, "nvidia-ml-py", "11.450.51")
    result = run_cli("plan", MODEL)
    assert result.exit_code == 2 and "needs nvidia-ml-py 12.535.77 or later" in result.stderr


def test_an_old_light_package_is_named(monkeypatch):
    pretend(monkeypatch, "rich", "12.6.0")
    result = run_cli("plan", MODEL, "--gpu", "H100")
    assert result.exit_code == 1 and "needs rich 13 or later" in result.stderr
