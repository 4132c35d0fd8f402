"""SGLang's serving benchmark."""

from collections.abc import Mapping
from pathlib import Path

from moe_autotune.engines.bench import BenchUse, Drive, Obstacle
from moe_autotune.server.release import Release


def _client(drive: Drive, release: Release) -> list[str]:
    load = drive.load
    return [
        "sglang.benchmark.server_traffic" if release.rules >= (1, 0, 0) else "sglang.benchmark.serving",
        "--backend=sglang",
        f"--base-url={drive.url}",
        # No request holds it. By default it is the served name, which the client would fetch from the hub and trust.
        "--model=/dev/null",
        # Its dataset `random` would download ShareGPT. As text, the ids would come back in another number.
        *("--dataset-name=random-ids", "--tokenize-prompt"),
        f"--random-input-len={load.input_tokens}",
        f"--random-output-len={load.output_tokens}",
        "--random-range-ratio=1",
        f"--max-concurrency={load.concurrency}",
        f"--num-prompts={load.requests}",
        f"--warmup-requests={load.warm_up_requests}",
        f"--seed={drive.seed}",
        "--disable-tqdm",
        f"--output-file={drive.result_path}",
    ]


def _variables(folder: Path, given: Mapping[str, str]) -> dict[str, str]:
    usual = Path(given.get("SGLANG_CACHE_DIR") or "~/.cache/sglang").expanduser()
    # These binaries take many minutes to build, and hold no choice.
    binaries = {"FLASHINFER_WORKSPACE_BASE": usual, "SGLANG_DG_CACHE_DIR": usual / "deep_gemm"}
    return {
        "SGLANG_CACHE_DIR": str(folder / "sglang"),
        **{name: given.get(name) or str(path) for name, path in binaries.items()},
        "SGLANG_HOST_IP": "127.0.0.1",
    }


BENCH = BenchUse(
    client=_client,
    client_flags=r"$^",  # it asks the server for its tokenizer
    dropped_flags=r"--(ssl-[\w-]+|enable-ssl-refresh|(nccl|grpc)-port|dist-init-addr|log-level|kv-events-config)( |$)",
    refused_flags={
        r"--nnodes (?!1$)": Obstacle.SEVERAL_NODES,
        r"--use-ray": Obstacle.RAY,
        r"--disaggregation-mode (?!null)|--enable-lmcache|--hicache-storage-backend ": Obstacle.SHARED_CACHE,
        r"--load-format ipc.cache|--weight-cache-mode (?!off|none)": Obstacle.SHARED_WEIGHTS,
        r"--skip-tokenizer-init": Obstacle.NO_TOKENIZER,
        r"--(smg-)?grpc-mode": Obstacle.NO_HTTP,
    },
    keyless_flags=r"--tokenizer-worker-num (?!1$)",
    client_trusts_model=True,
    tuner_subfolders=("sglang/flashinfer/autotune",),
    server_flags=("--log-level=info",),
    variables=_variables,
)
