"""Builds the stand-in for this Python's torch, unless it is already built, and prints its folder."""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
LIBRARY = "libcuda.so.1"
NVIDIA = re.compile(r"(lib|__)?(cu(?!serid)|nccl|nvshmem|nvrtc|nvml)")
SUCCEED = re.compile(r"__cuda|cublas|nvrtc|cudaFuncSetAttribute|cudaProfiler")


def output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def build(folder: Path, libraries: list[Path], torch: Path, triton: Path) -> None:
    """One library holds every NVIDIA symbol that the libraries name, so no NVIDIA library need be installed."""
    undefined = [
        line.split()[-1].partition("@") for line in output("nm", "-Du", *libraries).splitlines() if " U " in line
    ]
    wanted = [(name, version) for name, _, version in undefined if NVIDIA.match(name) or version == "NVSHMEM"]
    names = {name for name, _ in wanted} | set(re.findall(r"\b(cu[A-Z]\w+)\(", (triton / "driver.c").read_text()))
    stubs = "int stand_in_missing(const char *);\n"
    for name in sorted(names):
        result = "0" if SUCCEED.match(name) else f'stand_in_missing("{name}")'
        stubs += f"__attribute__((weak)) int {name}(void) {{ return {result}; }}\n"
    (folder / "stubs.c").write_text(stubs)
    (folder / "versions").write_text("".join(f"{version} {{}};\n" for version in {v for _, v in wanted if v}))
    includes = [f"-I{path}" for path in (*torch.parent.glob("nvidia/cu*/include"), triton / "include")]
    flags = [
        "-O2",
        "-g",
        "-shared",
        "-fPIC",
        f"-Wl,-soname,{LIBRARY},-Bsymbolic,--version-script,{folder / 'versions'}",
    ]
    output(os.environ.get("CC", "cc"), *flags, *includes, HERE / "cuda.c", folder / "stubs.c", "-o", folder / LIBRARY)
    needed = set(re.findall(r"NEEDED\s+(\S+)", output("objdump", "-p", *libraries)))
    for name in {*filter(NVIDIA.match, needed), "libcuda.so", "libnvidia-ml.so.1"} - {LIBRARY}:
        (folder / name).symlink_to(LIBRARY)


def main() -> None:
    torch, triton = (Path(find_spec(name).origin).parent for name in ("torch", "triton"))
    if not (torch / "lib/libtorch_cuda.so").exists():
        sys.exit(f"rehearse: {sys.executable} needs a CUDA build of torch. See docs/rehearsal.md.")
    sources = (HERE / "cuda.c", HERE / "build.py", torch / "version.py", triton / "__init__.py")
    libraries = sorted(torch.glob("lib/lib*.so"))
    if vllm := find_spec("vllm"):
        libraries += sorted(Path(vllm.origin).parent.rglob("*_C*.so"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources) + str(libraries).encode()).hexdigest()[:12]
    folder = Path(sys.argv[1]).resolve() / digest
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        build(draft, libraries, torch, triton / "backends/nvidia")
        draft.rename(folder)
    print(folder)


if __name__ == "__main__":
    main()
