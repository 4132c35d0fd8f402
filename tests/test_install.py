"""The main job from an installed copy, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
SERVE = """
import sys, torch, moe_autotune
from moe_autotune.runtime import TunedMoE
layer = TunedMoE(moe_autotune.TacticCache.load(sys.argv[1]), *(torch.ones(32, 1024, k).bfloat16() for k in (1024, 512)))
print(*layer(torch.ones(3, 1024).bfloat16(), torch.arange(8).expand(3, 8), torch.ones(3, 8)).unique().tolist())
print(*(each.__file__ for name, each in sys.modules.items() if name.startswith("moe_autotune.") and each.__file__))
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy, because building writes into the tree."""
    copy = tmp_path / "source"
    for name in ("moe_autotune", "kernels", "configs", "docs"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel_of(source):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", source.parent, source)
    (wheel,) = source.parent.glob("*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    wanted = {path for name in ("kernels", "configs") for path in (source / name).rglob("*") if path.is_file()}
    assert {f"moe_autotune/{path.relative_to(source)}" for path in wanted} <= packed
    assert {"moe_autotune/report/page.css", "moe_autotune/backends/tile_prior.json"} <= packed
    return wheel


def git_url_of(source):
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run("git", "-C", source, *command)
    return f"git+{source.as_uri()}"


def install(package, site):
    """The content of each file, but for those that say where the package came from."""
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, package)
    files = (path for path in site.rglob("*") if path.is_file() and path.name not in ("RECORD", "direct_url.json"))
    return {path.relative_to(site): path.read_bytes() for path in files}


def test_a_wheel_and_a_git_url_install_the_same_files_and_the_main_job_runs_from_them(source, tmp_path):
    site = tmp_path / "site"
    from_git = install(git_url_of(source), tmp_path / "from-git")  # first, or the wheel's build would be committed
    assert install(wheel_of(source), site) == from_git
    shutil.rmtree(source)
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    flags = "--device", "cpu", "--tune-max-num-tokens", 2, "-o", "tuned", "--json"
    cache = json.loads(run(site / "bin" / "moe-autotune", "tune", "granite-3.0-1b-a400m", *flags, **outside))["cache"]
    value, files = run(sys.executable, "-c", SERVE, cache, **outside).splitlines()
    assert float(value) == 8 * 512 * 1024 * 1024
    assert all(file.startswith(str(site)) for file in files.split())
