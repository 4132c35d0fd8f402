"""Fit the tile prior to published winners, and measure it on shapes that the fit never saw.

    python benchmarks/derive_tile_prior.py WINNERS.csv [--write]

The CSV has one row per entry of vLLM's and SGLang's tuned tables, with the columns device, E, N, dtype, block_shape,
down, copy_of, M, BLOCK_M, BLOCK_N, BLOCK_K, GROUP_M, num_warps and num_stages.
"""

import csv
import io
import json
import random
import re
import statistics
from collections import defaultdict
from itertools import islice
from pathlib import Path

import click
import torch

from moe_autotune.backends import tile_prior
from moe_autotune.backends.tile_prior import SCHEDULES, TILE_PARAMETERS, TILES, Case, Features, Network, Prior
from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError
from moe_autotune.core.files import read_text, write_atomically
from moe_autotune.core.formats import Precision
from moe_autotune.core.units import MIB

CREDIT = "Fitted to the tuned fused-MoE tables of vLLM 0.35 and SGLang 1.0.1, by their contributors (Apache-2.0)."
COLUMNS = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M", "num_warps", "num_stages")
# The first word that a device's name holds decides; any other is taken for a GPU with little shared memory.
ARCHS = {"A100": 80, "A800": 80, "H100": 90, "H800": 90, "H20": 90, "B200": 100, "B300": 100}
UNITS, PENALTY = 12, 1.0
FIRST_TILES, FIRST_CONFIGS = 8, 64

Row = tuple[Case, tuple[int, ...]]


def read_winners(path: Path) -> list[Row]:
    rows = []
    for row in csv.DictReader(io.StringIO(read_text(path, 64 * MIB))):
        if row["copy_of"] or row["down"] != "0" or row["dtype"].startswith("int") or not all(map(row.get, COLUMNS)):
            continue
        precision = Precision.BF16
        if "8" in row["dtype"]:
            precision = Precision.FP8_BLOCK if row["block_shape"] else Precision.FP8
        experts = int(row["E"])
        top_k = min(experts, 2 if experts <= 16 else 10 if experts >= 512 else 8)  # the tables do not record it
        arch = next((arch for word, arch in ARCHS.items() if word in row["device"]), 89)
        case = Case(
            int(row["M"]) * top_k / experts, experts, int(row["N"]), precision, Device(name=row["device"], arch=arch)
        )
        rows.append((case, tuple(int(row[column]) for column in COLUMNS)))
    return rows


def fit(rows: list[Row]) -> Prior:
    tiles, schedules = [], []
    for case, won in rows:
        features, tile, schedule = tile_prior.case_features(case), won[:TILE_PARAMETERS], won[TILE_PARAMETERS:]
        if tile in TILES:
            tiles.append((features, TILES.index(tile)))
            if schedule in SCHEDULES:
                schedules.append(({**features, **tile_prior.tile_features(tile)}, SCHEDULES.index(schedule)))
    return Prior(train(tiles, len(TILES)), train(schedules, len(SCHEDULES)))


def train(examples: list[tuple[Features, int]], choices: int) -> Network:
    """Maximum likelihood with a ridge penalty, from a seeded start, rounded to two decimals."""
    names = list(examples[0][0])
    inputs = torch.tensor([list(features.values()) for features, _ in examples])
    targets = torch.tensor([choice for _, choice in examples])
    generator = torch.Generator().manual_seed(0)
    hidden = (0.3 * torch.randn(len(names), UNITS, generator=generator)).requires_grad_()
    output = (0.1 * torch.randn(choices, UNITS + 1, generator=generator)).requires_grad_()
    optimizer = torch.optim.LBFGS([hidden, output], max_iter=150, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        units = torch.nn.functional.pad((inputs @ hidden).tanh(), (0, 1), value=1.0)
        misfit = torch.nn.functional.cross_entropy(units @ output.T, targets, reduction="sum")
        total = (misfit + PENALTY * (hidden.square().sum() + output.square().sum())) / len(examples)
        total.backward()
        return total

    optimizer.step(loss)
    hidden_rows, output_rows = (weights.double().round(decimals=2).tolist() for weights in (hidden, output))
    return Network(dict(zip(names, hidden_rows, strict=True)), output_rows)


def held_out_hits(rows: list[Row], folds: int) -> dict[str, list[tuple[bool, bool]]]:
    """By group of rows: whether the first tiles held the winning tile, and the first configurations the winner."""
    shapes = sorted({shape_of(case) for case, _ in rows})
    random.Random(0).shuffle(shapes)
    hits = defaultdict(list)
    for fold in range(folds):
        left_out = set(shapes[fold::folds])
        prior = fit([row for row in rows if shape_of(row[0]) not in left_out])
        by_case = defaultdict(list)
        for case, won in rows:
            if shape_of(case) in left_out:
                by_case[case].append(won)
        for case, winners in by_case.items():
            tiles = list(prior.tile_chances(case))[:FIRST_TILES]
            configs = set(islice(prior.config_chances(case), FIRST_CONFIGS))
            for group in ("all", f"sm_{case.device.arch} {case.precision}"):
                hits[group] += [(won[:TILE_PARAMETERS] in tiles, won in configs) for won in winners]
    return hits


def shape_of(case: Case) -> tuple[int, int]:
    return case.num_local_experts, case.intermediate_size


def weights_text(prior: Prior) -> str:
    """JSON with each row of weights on one line."""
    record = {"credit": CREDIT, **{name: network._asdict() for name, network in prior._asdict().items()}}
    return re.sub(r"\[[-\d.,\s]+\]", lambda row: json.dumps(json.loads(row[0])), json.dumps(record, indent=1)) + "\n"


@click.command(help=__doc__)
@click.argument("winners", type=click.Path(path_type=Path))
@click.option("--folds", type=click.IntRange(2, 1000), default=10, help="Groups of shapes, each left out in turn.")
@click.option("--write", is_flag=True, help="Replace the package's weights with a fit to every row.")
def main(winners: Path, folds: int, write: bool) -> None:
    try:
        rows = read_winners(winners)
    except (InputError, KeyError, ValueError, ZeroDivisionError) as error:
        raise click.BadParameter(f"{error!r}. See --help for the columns.", param_hint="WINNERS") from None
    if (shapes := len({shape_of(case) for case, _ in rows})) < folds:
        raise click.BadParameter(f"{winners} holds {shapes} shapes, too few for {folds} folds.")
    if write:
        write_atomically(tile_prior.WEIGHTS_PATH, weights_text(fit(rows)))
    click.echo(f"{'held out':18}{'rows':>6}  tile in first {FIRST_TILES}  winner in first {FIRST_CONFIGS}")
    for group, hits in sorted(held_out_hits(rows, folds).items()):
        tiles, configs = (statistics.mean(column) for column in zip(*hits, strict=True))
        click.echo(f"{group:18}{len(hits):6}{tiles:17.1%}{configs:20.1%}")


if __name__ == "__main__":
    main()
