"""The oldest release of each package that we work with.

pyproject.toml names no release, since pip would replace an engine's package to satisfy it. They are checked here.
"""

from importlib import metadata

from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.versions import release

OLDEST = {
    "torch": "2.11",
    "triton": "3.6",
    "pyyaml": "6",
    "click": "8.1",
    "rich": "13",
    "packaging": "22",
    "filelock": "3.12",
    "nvidia-ml-py": "12.535.77",
    "matplotlib": "3.7",
    "huggingface_hub": "0.25",
    "ray": "2.30",
}


def require(*packages: str) -> None:
    """Raises `UnavailableError` for the first that is missing or too old."""
    for package in packages:
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            raise missing(package) from None
        if release(version) < release(OLDEST[package]):
            raise UnavailableError(
                f"This needs {package} {OLDEST[package]} or later, and {version} is installed. "
                "Upgrade it, or use a newer image if your engine depends on that release."
            )


def missing(package: str) -> UnavailableError:
    return UnavailableError(
        f"This needs {package}, which is not installed. Run it in the engine's environment, "
        f"or else `pip install '{package}>={OLDEST[package]}'`."
    )
