"""Draws the facts of an engine's releases from their own code: `python -m tests.releases vllm 0.36.0`.

Each `ENGINE_PART.py` here with an `ask()` gives one part of them, which is stored as `PART.json` in that engine's
`releases` folder. See `asking.py` for what such a module may declare.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from packaging.version import Version

from moe_autotune.engines.catalog import ENGINES
from tests.releases.storing import store

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.releases", description=__doc__.partition("\n")[0])
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("versions", nargs="*", type=Version, metavar="VERSION", help="default: all that we have")
    parser.add_argument("--part", action="append", help="ask for this part only; repeatable")
    parser.add_argument("--unpacked", type=Path, metavar="DIR", help="where ENGINE-VERSION is unpacked, or will be")
    given = parser.parse_args()
    releases = ENGINES[given.engine].releases
    versions = [str(version) for version in given.versions] or releases.versions
    askers = find_askers(given.engine)
    if unknown := set(given.part or ()) - set(askers):
        parser.error(f"there is no part {', '.join(unknown)}; the parts are {', '.join(askers)}")
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        folders = {version: unpack(given.engine, version, given.unpacked or Path(scratch)) for version in versions}
        for part in given.part or askers:
            answers = ask(askers[part], folders)
            store(releases.folder / f"{part}.json", answers)
            failed += [f"{part} of {version}" for version in versions if version not in answers]
    if failed:
        sys.exit(f"No answer for {', '.join(failed)}.")


def find_askers(engine):
    return {
        path.stem.removeprefix(f"{engine}_"): importlib.import_module(f"tests.releases.{path.stem}")
        for path in sorted(HERE.glob(f"{engine}_*.py"))
        if "\ndef ask(" in path.read_text()
    }


def unpack(engine, version, parent):
    """The folder of that release's Python files, fetched from PyPI if it is not there yet."""
    folder = parent.resolve() / f"{engine}-{version}"
    if folder.is_dir():
        return folder
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
        if subprocess.run([sys.executable, "-m", "pip", "download", *options, f"{engine}==={version}"]).returncode:
            sys.exit(f"pip could not fetch a wheel of {engine} {version}.")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if not name.endswith((".so", ".cubin"))])
    return folder


def ask(asker, folders):
    """The answers by version. A release that fails has printed why, and has none."""
    program = [sys.executable]
    if getattr(asker, "NEEDS_STAND_IN", False):
        program = [ROOT / "tests/rehearsal/rehearse", "python"]
    variables = {"REHEARSE_VENV": str(ROOT / ".venv-server"), **os.environ, "PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([*program, "-m", "tests.releases.asking", asker.__name__, out, *folders.values()], env=variables)
        paths = {version: Path(out, f"{folder.name}.json") for version, folder in folders.items()}
        return {version: json.loads(path.read_text()) for version, path in paths.items() if path.exists()}


if __name__ == "__main__":
    main()
