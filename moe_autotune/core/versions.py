"""The versions of what is installed, and comparing versions."""

import functools
import hashlib
from importlib import metadata
from pathlib import Path

from moe_autotune.core.registry import BACKEND_GROUP

_DISTRIBUTIONS = {
    "torch": ("torch",),
    "triton": ("triton", "pytorch-triton"),
    "flashinfer": ("flashinfer-python",),
    "vllm": ("vllm",),
    "sglang": ("sglang",),
    # What the engines' other kernels come from. vLLM has copies of the last two, for when they are not installed.
    "sglang_kernel": ("sglang-kernel", "sgl-kernel"),
    "flashinfer_cubin": ("flashinfer-cubin",),
    "cutlass_dsl": ("nvidia-cutlass-dsl",),
    "humming": ("humming-kernels",),
    "deep_gemm": ("deep-gemm", "sgl-deep-gemm"),
    "openai_triton_kernels": ("triton-kernels",),
}
OUR_KERNELS = {"cpu_kernels": "cpu", "triton_kernels": "triton"}  # each family's key, and its folder


def installed_versions() -> dict[str, str]:
    """The version of each installed library that a backend uses, and a digest of each family of our kernels."""
    versions = {}
    for library, distributions in {**_outside_libraries(), **_DISTRIBUTIONS}.items():
        for name in distributions:
            if found := next(iter(metadata.distributions(name=name)), None):
                versions[library] = found.version
                break
    for name, folder in OUR_KERNELS.items():
        versions[name] = _source_digest(Path(__file__).parents[1] / "kernels" / folder)
    return versions


def release(version: str) -> tuple[int, ...]:
    """Major, minor and micro, so that a nightly counts as the release that it leads to. Zeros if it is no version."""
    from packaging.version import Version  # here, so that looking a tactic up does not pay for importing it

    try:
        parsed = Version(version)
    except ValueError:
        return 0, 0, 0
    return parsed.major, parsed.minor, parsed.micro


@functools.cache
def _outside_libraries() -> dict[str, tuple[str, ...]]:
    """Each package that declares a backend, and those that it requires, by the names that pip normalises to."""
    packages = [entry.dist for entry in metadata.entry_points(group=BACKEND_GROUP) if entry.dist]
    if not packages:
        return {}
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    names = [package.name for package in packages]
    for package in packages:
        names += [Requirement(text).name for text in package.requires or ()]
    return {canonicalize_name(name): (name,) for name in names}


def _source_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*")):
        if path.suffix in (".py", ".c") and not path.name.startswith("."):
            digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:12]
