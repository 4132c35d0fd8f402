"""Says whether PyPI has a release whose facts we lack: `python -m tests.releases.missing`. Not for CI."""

import subprocess
import sys

from packaging.version import Version

from moe_autotune.engines.catalog import ENGINES


def published(package):
    command = [sys.executable, "-m", "pip", "index", "versions", "--only-binary=:all:", package]
    done = subprocess.run(command, capture_output=True, text=True)
    listed = done.stdout.partition("Available versions:")[2].partition("\n")[0]
    if not listed:
        sys.exit(f"pip lists no release of {package}: {done.stderr.strip()}")
    return [version.strip() for version in listed.split(",")]


def lacking(known, versions):
    """Those from our oldest release on."""
    return sorted((each for each in versions if each not in known and Version(each) > Version(known[0])), key=Version)


def main():
    found = {name: lacking(engine.releases.versions, published(name)) for name, engine in ENGINES.items()}
    for name, versions in found.items():
        print(f"Run: python -m tests.releases {name} {' '.join(versions)}" if versions else f"{name}: none is missing")
    sys.exit(any(found.values()))


if __name__ == "__main__":
    main()
