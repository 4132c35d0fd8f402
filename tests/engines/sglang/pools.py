"""Makes `pools.json`: the weights and the cache's pools of single ranks of SGLang, on the stand-in GPU.

    make sglang-pools

It starts only the commands that the file lacks, so delete the file to make it all again.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.engines.sglang.configs import write_checkpoint
from tests.rehearsal.server import NO_CHECKPOINT, server_environment
from tests.rehearsal.sglang_server import only_models

TABLE = Path(__file__).with_suffix(".json")
COMMANDS = """
H200 deepseek-v3 --tp-size 8
H200 deepseek-v3 --tp-size 8 --attn-dp-size 8 --ep-size 8
H200 deepseek-v3 --tp-size 8 --attn-dp-size 8 --enable-dp-lm-head --moe-dense-tp-size 1 --ep-size 8
H200 deepseek-v3.2 --tp-size 8
H200 glm-5.2-fp8 --tp-size 8 --kv-cache-dtype fp8_e4m3
H200 gpt-oss-120b --tp-size 2
H200 llama-4-scout --tp-size 4 --context-length 65536
H200 minimax-m2.5 --tp-size 4
H200 nemotron-3-nano-30b-a3b
H200 qwen3-vl --tp-size 2
H200 gemma-4-26b-a4b
H200 qwen3.5-35b-a3b --tp-size 2
H200 qwen3.5-35b-a3b --disable-radix-cache --max-running-requests 64
H200 qwen3.5-35b-a3b --mamba-full-memory-ratio 0.3 --mamba-ssm-dtype bfloat16 --max-total-tokens 200000
H200 qwen3-30b-a3b-fp8 --moe-runner-backend flashinfer_cutlass --max-total-tokens 100000
H200 gpt-oss-20b --disable-radix-cache --max-running-requests 64 --moe-runner-backend triton
H200 deepseek-v3 --tp-size 8 --speculative-algorithm EAGLE
H200 qwen3.5-35b-a3b --speculative-algorithm NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4
H200 qwen3.5-35b-a3b --speculative-algorithm NEXTN --tp-size 4
H200 qwen3.5-35b-a3b --speculative-algorithm NEXTN --max-running-requests 256
H200 qwen3.5-35b-a3b --speculative-algorithm NEXTN --tp-size 4 --speculative-num-steps 3 --speculative-eagle-topk 2 --speculative-num-draft-tokens 6
H200 qwen3.5-35b-a3b --speculative-algorithm NEXTN --disable-radix-cache --max-running-requests 200
H200 qwen3.5-35b-a3b --speculative-algorithm NEXTN --max-total-tokens 200000
A100 gpt-oss-20b
A100 gpt-oss-20b --moe-runner-backend marlin
B200 gemma-4-26b-a4b:modelopt/nvfp4 --tp-size 2 --moe-runner-backend flashinfer_cutlass
""".strip().splitlines()  # noqa: E501
_MODULES = (
    *("deepseek_v2", "deepseek_nextn", "gemma4_mm", "glm4_moe", "gpt_oss", "minimax_m2", "mllama4", "nemotron_h"),
    *("qwen3_5", "qwen3_5_mtp", "qwen3_moe", "qwen3_vl_moe"),
)


def read_table():
    return json.loads(TABLE.read_text()) if TABLE.exists() else {}


def main():
    missing = [command for command in COMMANDS if command not in read_table()]
    for gpu in dict.fromkeys(command.split()[0] for command in missing):
        with tempfile.TemporaryDirectory() as folder:
            variables = {"REHEARSE_ONE_RANK": 1, "REHEARSE_COMPILE": 0, "REHEARSE_POOLS_ONLY": 1, "REHEARSE_GPU": gpu}
            environment = server_environment(Path(folder), **variables, **only_models(*_MODULES))
            commands = [command for command in missing if command.startswith(gpu)]
            subprocess.run([sys.executable, "-m", __spec__.name, folder, *commands], env=environment, check=True)


def start_each(folder, commands):
    """Each in a fork, since importing SGLang takes several times as long as a start."""
    import sglang.srt.models.registry  # noqa: F401
    import torch

    from tests.rehearsal import sglang_rank

    torch.cuda._is_in_bad_fork = lambda: False  # the stand-in has no context to lose
    for number, command in enumerate(commands):
        _, model, *flags = shlex.split(command)
        record = folder / f"{number}.json"
        if not (child := os.fork()):
            sglang_rank.main(record, [str(write_checkpoint(model, folder)), *flags, *NO_CHECKPOINT])
            os._exit(0)
        os.waitpid(child, 0)
        store(command, json.loads(record.read_text()))


def store(command, record):
    del record["peak_bytes"]  # no batch has run
    table = read_table() | {command: record}
    rows = [f"{json.dumps(each)}: {json.dumps(table[each])}" for each in COMMANDS if each in table]
    TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        start_each(Path(sys.argv[1]), sys.argv[2:])
    else:
        main()
