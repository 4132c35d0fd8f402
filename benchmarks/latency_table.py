"""Writes a table for decision_replay.py from NVIDIA's measurements of MoE layers (Apache-2.0). It needs pyarrow.

pip download --no-deps aiconfigurator-core==0.12.0
python benchmarks/latency_table.py aiconfigurator_core-0.12.0-*.whl > table.csv
"""

import argparse
import csv
import itertools
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet

GPUS = ("h100", "h200", "b200")
RELEASES = ("vllm/0.24.0", "sglang/0.5.14", "trtllm/1.3.0rc20")
ROUTINGS = ("balanced", "power_law_1.01", "power_law_1.2")
LAYOUTS = ((1, 1), (2, 1), (4, 1), (8, 1), (1, 8))  # TP and EP
SHAPE_COLUMNS = ("hidden_size", "inter_size", "num_experts", "topk")
# The rule's thresholds were chosen with these in view: DeepSeek-V3, Mixtral-8x7B, Qwen3-235B and Qwen3-30B.
FITTED_SHAPES = ((7168, 2048, 256, 8), (4096, 14336, 8, 2), (4096, 1536, 128, 8), (2048, 768, 128, 8))


def measurements(wheel: Path) -> Iterator[tuple[str, str, dict[str, Any]]]:
    with zipfile.ZipFile(wheel) as archive:
        for gpu, release in itertools.product(GPUS, RELEASES):
            with archive.open(f"aiconfigurator_core/systems/data/{gpu}_sxm/moe/{release}/moe_perf.parquet") as file:
                for row in pyarrow.parquet.read_table(file).to_pylist():
                    yield gpu, release, row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--fitted", action="store_true", help="the shapes that the rule was fitted to, not the others")
    arguments = parser.parse_args()
    latencies_us: dict[tuple[object, ...], dict[str, float]] = defaultdict(dict)
    for gpu, release, row in measurements(arguments.wheel):
        shape = tuple(row[name] for name in SHAPE_COLUMNS)
        layout = row["moe_tp_size"], row["moe_ep_size"]
        if layout in LAYOUTS and (shape in FITTED_SHAPES) == arguments.fitted:
            layer = gpu, "x".join(map(str, shape)), row["moe_dtype"], *layout
            key = *layer, release, row["kernel_source"], row["num_tokens"]
            latencies_us[key][row["distribution"]] = round(1000 * row["latency"], 1)
    writer = csv.writer(sys.stdout)
    names = "gpu", "model", "dtype", "tp", "ep", "framework", "backend", "tokens"
    writer.writerow([*names, *(f"us_{routing}" for routing in ROUTINGS)])
    for key, by_routing in sorted(latencies_us.items()):
        if all(by_routing.get(routing) for routing in ROUTINGS):
            writer.writerow([*key, *(by_routing[routing] for routing in ROUTINGS)])


if __name__ == "__main__":
    main()
