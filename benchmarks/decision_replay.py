"""Replays the decision on measured latencies: would a switch that it advises slow a busy server?

    python benchmarks/decision_replay.py TABLE.csv

Each row has one kernel's latency for one layer and batch size, as latency_table.py writes them.
Every ordered pair of kernels for a layer is a possible switch. A rule sees only the sizes that `tune` would time, under
one routing. It is then scored at every size from 32 to 256 tokens, under routings that it did not see.
"""

import argparse
import csv
import itertools
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.advice.judging import judge, overall
from moe_autotune.advice.record import Phase, Size, Status
from moe_autotune.advice.sizes import Wanted, choose_sizes
from moe_autotune.core.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS, bucket_ladder
from moe_autotune.core.faster import WORTHWHILE, Gain, paired_gain

LAYER_COLUMNS = ("gpu", "model", "dtype", "tp", "ep")
KERNEL_COLUMNS = ("framework", "backend")
LATENCY_PREFIX = "us_"  # one column for each routing
BUSY_TOKENS = range(32, 257)
NEEDED_TOKENS = (1, 16, 32, 64, 128, 256, 1024)
ROUNDS = 32
SMALL_GAIN = 1.10

Curve = Mapping[int, Mapping[str, float]]  # microseconds, by tokens and then by routing
Rule = Callable[[Mapping[int, Gain], list[Size]], float | None]  # the gain that it advises the switch at, if it does


@dataclass(frozen=True)
class Switch:
    baseline: Curve
    challenger: Curve

    def busy_gain(self, routing: str) -> float:
        sizes = [tokens for tokens in self.baseline.keys() & self.challenger.keys() if tokens in BUSY_TOKENS]
        return statistics.geometric_mean(self.ratio(tokens, routing) for tokens in sizes)

    def ratio(self, tokens: int, routing: str) -> float:
        return self.baseline[tokens][routing] / self.challenger[tokens][routing]


def every_bucket(gains: Mapping[int, Gain], sizes: list[Size]) -> float | None:
    """The rule that `tune` uses."""
    return overall(gains, sizes).ratio if judge(gains, sizes).status is Status.FASTER else None


def five_sizes(gains: Mapping[int, Gain], sizes: list[Size]) -> float | None:
    """For comparison: a mean over the five sizes that tables show, with neither phase slower, and no veto."""
    shown = [size for size in sizes if size.is_shown]
    phases = [overall(gains, [size for size in shown if size.phase is phase]) for phase in Phase]
    gain = overall(gains, shown)
    is_advised = gain.is_faster(WORTHWHILE) and all(each.ratio * WORTHWHILE > 1 for each in phases)
    return gain.ratio if is_advised else None


def read_switches(path: Path) -> Iterator[Switch]:
    layers: dict[tuple[str, ...], dict[tuple[str, ...], dict[int, dict[str, float]]]] = defaultdict(dict)
    with path.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            kernels = layers[tuple(row[name] for name in LAYER_COLUMNS)]
            curve = kernels.setdefault(tuple(row[name] for name in KERNEL_COLUMNS), {})
            curve[int(row["tokens"])] = {name: float(row[name]) for name in row if name.startswith(LATENCY_PREFIX)}
    for kernels in layers.values():
        whole = [curve for curve in kernels.values() if curve.keys() >= set(NEEDED_TOKENS)]
        yield from itertools.starmap(Switch, itertools.permutations(whole, 2))


def advised_gain(rule: Rule, switch: Switch, routing: str, noise: float) -> float | None:
    """From a duel in which each timing is the table's, with seeded noise."""
    timed = switch.baseline.keys() & switch.challenger.keys()
    buckets = [tokens for tokens in bucket_ladder(DEFAULT_TUNE_MAX_NUM_TOKENS) if tokens in timed]
    generator = random.Random(str(switch.baseline[1]) + str(switch.challenger[1]))

    def samples_us(curve: Curve, tokens: int) -> list[float]:
        return [curve[tokens][routing] * generator.lognormvariate(0, noise) for _ in range(ROUNDS)]

    gains = {
        each: paired_gain(samples_us(switch.baseline, each), samples_us(switch.challenger, each)) for each in buckets
    }
    return rule(gains, list(choose_sizes(Wanted(), buckets, dp_size=1)))


def report(rule: Rule, switches: list[Switch], seen: str, noise: float) -> None:
    gains = [(switch, advised_gain(rule, switch, seen, noise)) for switch in switches]
    advised = [(switch, gain) for switch, gain in gains if gain]
    small = [switch for switch, gain in advised if gain < SMALL_GAIN]
    print(
        f"{rule.__name__}: advises {len(advised)} of {len(switches)} switches, {len(small)} at under {SMALL_GAIN:.2f}x"
    )
    for routing in next(iter(switches[0].baseline.values())):
        busy = [switch.busy_gain(routing) for switch, _ in advised]
        print(
            f"  {routing + (' (seen)' if routing == seen else ''):26} slower across 32 to 256 tokens: "
            f"{sum(gain < 1 for gain in busy):3} at all, {sum(gain * WORTHWHILE <= 1 for gain in busy):3} by 2% "
            f"({sum(switch.busy_gain(routing) * WORTHWHILE <= 1 for switch in small):2} of the small gains); "
            f"worst {min(busy, default=1):.3f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--seen", default="us_power_law_1.01", help="the column that the rules decide by")
    parser.add_argument("--noise", type=float, default=0.02, help="the relative noise of one timing")
    arguments = parser.parse_args()
    try:
        switches = list(read_switches(arguments.table))
        if not switches:
            sys.exit(f"{arguments.table} has no layer with two kernels that were timed from 1 to 1,024 tokens.")
        for rule in (five_sizes, every_bucket):
            report(rule, switches, arguments.seen, arguments.noise)
    except KeyError as error:
        sys.exit(f"{arguments.table} has no column {error}.")
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use {arguments.table}: {error}")


if __name__ == "__main__":
    main()
