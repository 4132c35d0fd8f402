"""Holds our formula for the CUTLASS workspace against the installed FlashInfer's own host code. Needs no GPU.

It builds FlashInfer's headers and the functions that size a workspace with g++, and asks both about seeded random
layers. One term is given and not computed: CUTLASS's scratch for each SM, which takes every kernel compiled.

    python -m benchmarks.flashinfer_workspace --cases 10000
    python -m benchmarks.flashinfer_workspace --cases 120 --record tests/flashinfer_stand_in/workspace_bytes.csv
"""

import argparse
import csv
import importlib.metadata
import importlib.util
import random
import re
import subprocess
import tempfile
from pathlib import Path

from moe_autotune.backends.flashinfer_cutlass.workspace import call_bytes, profiler_bytes
from tests.flashinfer_stand_in.recorded import Case

# Recorded from a build of FlashInfer 0.7.6.post1's kernels. That for FP8 on sm100 is from all but 29 of them.
SCRATCH_BYTES_PER_SM = {
    (90, "bf16"): 512,
    (90, "fp8"): 512,
    (90, "fp8_block"): 0,
    (90, "mxfp4"): 384,  # this one is read from the source, for the module that any Hopper GPU can use
    (100, "bf16"): 8576,
    (100, "fp8"): 8576,
    (100, "nvfp4"): 10752,
    (100, "mxfp4"): 11264,
}
SM_COUNTS = {90: (78, 114, 132), 100: (148, 152)}
KERNELS = "nv_internal/tensorrt_llm/kernels/cutlass_kernels"
# For each file: its namespace, and a piece of the first lines of each definition that is needed.
DEFINITIONS = {
    "nv_internal/tensorrt_llm/deep_gemm/scheduler.cuh": ("deep_gemm", ["T_offset compute_padded_offset("]),
    f"{KERNELS}/fp8_blockscale_gemm/fp8_blockscale_gemm.cu": (
        "tensorrt_llm::kernels::fp8_blockscale_gemm",
        [">::getWorkspaceSizeBase(", ">::getWorkspaceSize("],
    ),
    f"{KERNELS}/moe_gemm/moe_gemm_tma_warp_specialized_input.cu": (
        "tensorrt_llm::kernels::cutlass_kernels",
        ["::workspaceBuffers(", "::workspaceSize("],
    ),
    f"{KERNELS}/moe_gemm/launchers/moe_gemm_tma_ws_mixed_input_prebuild.h": (
        "tensorrt_llm::kernels::cutlass_kernels_oss::detail",
        [
            "int kPrecomputedSchedulerThreads",  # the constants, and `div_round_up` after them
            *("uint64_t round_up_to_multiple(", "size_t align_bytes(", "int log_swizzle_size("),
            *("uint64_t max_work_tiles_from_total_tokens(", "size_t precomputed_scheduler_workspace_size("),
        ],
    ),
    "fused_moe/cutlass_backend/cutlass_fused_moe_kernels.cuh": (
        "tensorrt_llm::kernels::cutlass_kernels",
        [
            *("int64_t computeNumTokensPerBlock(", "int64_t getOffsetWeightSF(", "int64_t getOffsetActivationSF("),
            "makeDeepSeekBlockScaleGemmRunnerIfSupported(",
            *(">::CutlassMoeFCRunner(", ">::getDeepSeekBlockScaleGemmRunner("),
            *(">::getWorkspaceDeviceBufferSizes(", ">::getWorkspaceSize("),
            *("Backend::getProfilerWorkspaces(", "Backend::getWorkspaceSize("),
        ],
    ),
}
PRELUDE = """
using namespace tensorrt_llm::common;
#undef TLLM_LOG_TRACE
#define TLLM_LOG_TRACE(...)
inline size_t div_up(size_t a, size_t b) { return (a + b - 1) / b; }
"""


def random_case(generator: random.Random) -> Case:
    arch, precision = generator.choice(list(SCRATCH_BYTES_PER_SM))
    multiple = {"bf16": 8, "fp8": 16, "nvfp4": 32}.get(precision, 128)  # what the kernels accept
    ep_size = generator.choice((1, 2, 4, 8, 64))
    num_experts = ep_size * generator.randint(1, 512 // ep_size)
    return Case(
        precision=precision,
        arch=arch,
        hidden_size=multiple * generator.randint(1, 8192 // multiple),
        intermediate_size=multiple * generator.randint(1, 2 ** generator.randint(8, 14) // multiple),
        num_experts=num_experts,
        top_k=generator.randint(1, min(num_experts, 10)),
        ep_size=ep_size,
        is_gated=generator.randint(0, 1),
        fuses_finalize=generator.randint(0, 1),
        tokens=generator.randint(1, 2 ** generator.randint(0, 20)),
        sm_count=generator.choice(SM_COUNTS[arch]),
    )


def our_sizes(case: Case) -> list[int]:
    problem, device = case.problem(), case.device()
    profiled = [profiler_bytes(problem, device, case.tokens, gemm) for gemm in (1, 2)]
    return [call_bytes(problem, device, case.tokens), *profiled]


def their_sizes(cases: list[Case]) -> list[list[int]]:
    lines = []
    for case in cases:
        scratch_bytes = case.sm_count * SCRATCH_BYTES_PER_SM[case.arch, case.precision]
        lines.append(" ".join(map(str, [*case[:-1], scratch_bytes])))
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.check_output([build(Path(folder))], input="\n".join(lines), text=True)
    return [list(map(int, line.split())) for line in output.splitlines()]


def build(folder: Path) -> Path:
    data = package_folder("flashinfer") / "data"
    sources = data / "csrc"
    parts = [PRELUDE]
    for name, (namespace, markers) in DEFINITIONS.items():
        text = (sources / name).read_text()
        parts += [f"namespace {namespace} {{", *(definition(text, marker) for marker in markers), "}"]
    (folder / "definitions.inc").write_text("\n".join(parts))
    # Of cuBLAS, the headers use only the names of its errors.
    cuda_helpers = sources / "nv_internal/include/tensorrt_llm/common/cudaUtils.h"
    errors = re.findall(r"CUBLAS_STATUS_\w+", cuda_helpers.read_text())
    (folder / "cublas_v2.h").write_text(f"enum cublasStatus_t {{ {', '.join(set(errors))} }};")
    (folder / "cublasLt.h").touch()
    includes = [
        folder,
        *(sources / name for name in (f"{KERNELS}/include", KERNELS, "nv_internal", "nv_internal/include")),
        sources / "nv_internal/tensorrt_llm/cutlass_extensions/include",
        *(data / name for name in ("include", "cutlass/include", "cutlass/tools/util/include")),
        data / "cccl/libcudacxx/include",
        package_folder("triton") / "backends/nvidia/include",  # CUDA's own headers
    ]
    command = ["g++", "-std=c++17", "-w", "-o", folder / "sizes", Path(__file__).with_suffix(".cpp")]
    command += [f"-I{path}" for path in includes]
    command += [f"-DENABLE_{name}" for name in ("BF16", "FP8", "FP8_BLOCK_SCALE", "FP4")]
    command += ["-static", "-Wl,--unresolved-symbols=ignore-all"]  # the kernels, which are never called
    subprocess.run(command, check=True)
    return folder / "sizes"


def definition(text: str, marker: str) -> str:
    """From the blank line before the marker to the end of that function."""
    position = text.index(marker)
    start = max(text.rfind(before, 0, position) + len(before) for before in ("\n\n", "kernels {\n"))
    ends = [text.find(end, position) + len(end) for end in ("\n}\n", " {}\n") if end in text[position:]]
    return text[start : min(ends)]


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if not (spec and spec.origin):
        raise SystemExit(f"This needs the package {name}.")
    return Path(spec.origin).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--record", type=Path, metavar="FILE", help="write FlashInfer's answers there, as CSV")
    options = parser.parse_args()
    generator = random.Random(0)
    cases = [random_case(generator) for _ in range(options.cases)]
    if options.record:  # our runner also asks about one token
        cases += [case._replace(tokens=1) for case in cases if case.tokens > 1]
    answers = list(zip(cases, their_sizes(cases), strict=True))
    if options.record:
        with options.record.open("w") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow([*Case._fields, "call_bytes", "gemm1_profiler_bytes", "gemm2_profiler_bytes"])
            writer.writerows([*case, *sizes] for case, sizes in answers)
    different = [(case, sizes) for case, sizes in answers if our_sizes(case) != sizes]
    for case, sizes in different[:10]:
        print(f"{case}: FlashInfer has {sizes}, and we have {our_sizes(case)}")
    version = importlib.metadata.version("flashinfer-python")
    print(f"{len(cases) - len(different):,} of {len(cases):,} cases equal FlashInfer {version}'s to the byte.")
    raise SystemExit(bool(different))


if __name__ == "__main__":
    main()
