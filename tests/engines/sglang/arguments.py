"""Makes `arguments.json`: what SGLang's own resolution of arguments gives for each line of `commands.txt`.

    python -m tests.engines.sglang.arguments            # the installed release
    PYTHONPATH=UNPACKED_WHEEL python -m tests.engines.sglang.arguments

It needs no GPU. The answers of other releases stay in the file.
"""

import json
import shlex
import tempfile
from importlib import metadata
from pathlib import Path

from moe_autotune.core.units import MIB
from moe_autotune.readers.gpus import read_gpu
from tests.engines.sglang.configs import write_checkpoint

TABLE = Path(__file__).with_suffix(".json")
COMMANDS = [line for line in TABLE.with_name("commands.txt").read_text().splitlines() if line and line[0] != "#"]


def serve_words(command, folder):
    """The GPU's name, and what follows `sglang serve`."""
    gpu, model, *flags = shlex.split(command)
    path = str(write_checkpoint(model, folder))
    return gpu, ["--model-path", path, *(path if flag == "SELF" else flag for flag in flags)]


def resolve_all(commands):
    from tests.engines.sglang.resolver import Resolver

    resolver, answers = Resolver(), {}
    with tempfile.TemporaryDirectory() as folder:
        for command in commands:
            gpu, words = serve_words(command, Path(folder))
            device = read_gpu(gpu, Path())
            answer = resolver.resolve(words, device.arch, device.memory_bytes / MIB)
            answers[command] = [answer["refused"][:90]] if "refused" in answer else _row(answer)
    return answers


def _row(answer):
    names = "chunked_prefill_size", "page_size", "moe_runner_backend", "disable_shared_experts_fusion", "graph_seqs"
    return [round(answer["mem_fraction_static"], 3), *(answer[name] for name in names)]


def main():
    table = json.loads(TABLE.read_text()) if TABLE.exists() else {}
    version = metadata.version("sglang")
    for command, answer in resolve_all(COMMANDS).items():
        table.setdefault(command, {})[version] = answer
    rows = [f"{json.dumps(command)}: {json.dumps(dict(sorted(table[command].items())))}" for command in COMMANDS]
    TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
