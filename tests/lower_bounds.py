"""Prints the lowest release that pyproject.toml allows of each light package, for `make test-lower-bounds`."""

import tomllib
from pathlib import Path

# Too large to install twice. Triton has `make test-oldest-triton`.
HEAVY = ("torch", "triton", "flashinfer-python", "ray")


def lowest_releases():
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].values()
    requirements = [*project["dependencies"], *(each for extra in extras for each in extra)]
    bounds = dict(each.partition(";")[0].split(">=") for each in requirements)
    return {name: version for name, version in bounds.items() if name not in HEAVY}


if __name__ == "__main__":
    print("\n".join(f"{name}=={version}" for name, version in lowest_releases().items()))
