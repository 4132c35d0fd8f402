"""`vllm bench serve`, whose flags and results are the same from 0.30 to 0.36."""

from collections.abc import Mapping
from pathlib import Path

from moe_autotune.engines.bench import BenchUse, Drive, Obstacle
from moe_autotune.server.release import Release


def _client(drive: Drive, release: Release) -> list[str]:
    load = drive.load
    return [
        *("vllm.entrypoints.cli.main", "bench", "serve"),
        f"--base-url={drive.url}",
        # It asks the server for its model's name with this header only, and not with OPENAI_API_KEY.
        *("--header", f"Authorization=Bearer {drive.api_key}"),
        "--dataset-name=random",
        f"--random-input-len={load.input_tokens}",
        f"--random-output-len={load.output_tokens}",
        f"--max-concurrency={load.concurrency}",
        f"--num-prompts={load.requests}",
        f"--num-warmups={load.warm_up_requests}",
        f"--seed={drive.seed}",
        *("--temperature=0", "--ignore-eos", "--disable-tqdm", "--save-result"),
        f"--result-filename={drive.result_path}",
    ]


def _variables(folder: Path, given: Mapping[str, str]) -> dict[str, str]:
    usual = Path(given.get("VLLM_CACHE_ROOT") or Path(given.get("XDG_CACHE_HOME") or "~/.cache", "vllm")).expanduser()
    return {
        "VLLM_CACHE_ROOT": str(folder / "vllm"),
        # DeepGEMM's binaries take many minutes to build, and hold no choice.
        "DG_JIT_CACHE_DIR": given.get("DG_JIT_CACHE_DIR") or str(usual / "deep_gemm"),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CONFIGURE_LOGGING": "1",
        "VLLM_LOGGING_LEVEL": "INFO",
    }


BENCH = BenchUse(
    client=_client,
    client_flags=r"--(tokenizer|tokenizer-mode|trust-remote-code)( |$)",
    dropped_flags=r"--(uds|ssl-[\w-]+|enable-ssl-refresh|log-level|kv-events-config[\w.-]*)( |$)",
    refused_flags={
        r"(--nnodes|-n) (?!1$)|--headless": Obstacle.SEVERAL_NODES,
        r"--data-parallel-([\w-]*lb|rank|start-rank)|-dp[ehmnr]\b": Obstacle.SEVERAL_NODES,
        r"(--data-parallel-address|-dpa) (?!127\.|localhost)": Obstacle.SEVERAL_NODES,
        r"(--distributed-executor-backend|--data-parallel-backend|-dpb) ray": Obstacle.RAY,
        r"--(kv|ec)-transfer-config": Obstacle.SHARED_CACHE,
        r"--load-format ipc.cache|--weight-cache-mode (?!off|none)": Obstacle.SHARED_WEIGHTS,
        r"--skip-tokenizer-init|--tokens-only": Obstacle.NO_TOKENIZER,
        r"--grpc( |$)": Obstacle.NO_HTTP,
        r"(--compilation-config|-cc)\b.*cache.dir": "the servers would share its cache_dir",
    },
    variables=_variables,
)
