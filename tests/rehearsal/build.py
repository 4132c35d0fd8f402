"""`build.py FOLDER` builds the stand-in for this Python's torch, unless it is built already, and prints where it is.

One library holds every NVIDIA symbol that torch, Triton and vLLM name, so that no NVIDIA library need be installed.
"""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

SOURCES = Path(__file__).parent / "cuda"
LIBRARY = "libcuda.so.1"
LOADED_BY_NAME = {"libcuda.so", "libnvidia-ml.so.1"}
NVIDIA_NAME = re.compile(r"(lib|__)?(cu(?!serid)|nccl|nvshmem|nvrtc|nvml)")
# Calls that need only succeed. Any other that `cuda/` lacks fails, and says so.
SUCCEEDING_CALL = re.compile(r"__cuda|cublas|nvrtc|cudaFuncSetAttribute|cudaProfiler")


def output_of(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def package_folder(name):
    spec = find_spec(name)
    return Path(spec.origin).parent if spec else None


def client_libraries():
    """The compiled libraries that will load the stand-in."""
    libraries = sorted(package_folder("torch").glob("lib/lib*.so"))
    if vllm := package_folder("vllm"):
        libraries += sorted(vllm.rglob("*_C*.so"))
    return libraries


def wanted_symbols(libraries):
    """The NVIDIA symbols that the libraries leave undefined, each with its version."""
    symbols = {}
    for line in output_of("nm", "--dynamic", "--undefined-only", *libraries).splitlines():
        if " U " in line:
            name, _, version = line.split()[-1].partition("@")
            if NVIDIA_NAME.match(name) or version == "NVSHMEM":
                symbols[name] = version
    return symbols


def stub_source(names):
    """Weak definitions, which those in `cuda/` override."""
    lines = ["int stand_in_missing(const char *);"]
    for name in sorted(names):
        result = "0" if SUCCEEDING_CALL.match(name) else f'stand_in_missing("{name}")'
        lines.append(f"__attribute__((weak)) int {name}(void) {{ return {result}; }}")
    return "\n".join(lines) + "\n"


def compile_library(folder, libraries):
    triton = package_folder("triton") / "backends" / "nvidia"
    symbols = wanted_symbols(libraries)
    triton_calls = re.findall(r"\b(cu[A-Z]\w+)\(", (triton / "driver.c").read_text())
    stubs = folder / "stubs.c"
    stubs.write_text(stub_source({*symbols, *triton_calls}))
    versions = folder / "versions"
    versions.write_text("".join(f"{version} {{}};\n" for version in set(symbols.values()) if version))

    headers = [*package_folder("torch").parent.glob("nvidia/cu*/include"), triton / "include"]
    flags = ["-O2", "-g", "-Wall", "-shared", "-fPIC", *(f"-isystem{path}" for path in headers)]
    flags.append(f"-Wl,-soname,{LIBRARY},-Bsymbolic,--version-script,{versions}")
    output_of(os.environ.get("CC", "cc"), *flags, *SOURCES.glob("*.c"), stubs, "-o", folder / LIBRARY)


def link_other_names(folder, libraries):
    needed = re.findall(r"NEEDED\s+(\S+)", output_of("objdump", "-p", *libraries))
    names = LOADED_BY_NAME | set(filter(NVIDIA_NAME.match, needed))
    for name in names - {LIBRARY}:
        (folder / name).symlink_to(LIBRARY)


def build_name(libraries):
    """Changes with anything that the build depends on."""
    versions = [package_folder("torch") / "version.py", package_folder("triton") / "__init__.py"]
    digest = hashlib.sha256()
    for path in [*sorted(SOURCES.iterdir()), Path(__file__), *versions]:
        digest.update(path.read_bytes())
    for library in libraries:
        digest.update(f"{library.resolve()} {library.stat().st_size}".encode())
    return digest.hexdigest()[:12]


def main():
    torch = package_folder("torch")
    if not (torch and (torch / "lib" / "libtorch_cuda.so").exists()):
        sys.exit(f"rehearse: {sys.executable} needs a CUDA build of torch. See docs/developers/architecture.md.")
    libraries = client_libraries()
    parent = Path(sys.argv[1]).resolve()
    parent.mkdir(parents=True, exist_ok=True)
    folder = parent / build_name(libraries)
    with FileLock(parent / "lock"):
        if not folder.exists():
            draft = Path(tempfile.mkdtemp(dir=parent))  # so that a failed build is never taken for a finished one
            compile_library(draft, libraries)
            link_other_names(draft, libraries)
            draft.rename(folder)
    print(folder)


if __name__ == "__main__":
    main()
