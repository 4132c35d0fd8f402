"""Replays recorded timings through the real search code, beside random search, local search and Optuna's TPE.

Each CSV has one row per configuration: parameter columns, then one `*_ms` column per device. Columns with gaps
are left out. The figure is how many distinct trials it takes to time a configuration within 2% of the optimum.

    python benchmarks/search_replay.py TIMINGS.csv...
"""

import argparse
import csv
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from moe_autotune.backends.space import Candidates
from moe_autotune.core.tactic import Tactic
from moe_autotune.tuning.search import Search

Point = tuple[int, ...]
TOLERANCE = 1.02


class Finished(Exception):
    pass


class Replay:
    """One run's view of a table: noisy latencies, until a trial is near enough to the true optimum."""

    def __init__(self, table: dict[Point, float], noise: float, seed: int, max_trials: int) -> None:
        self.table, self.noise, self.max_trials = table, noise, max_trials
        self.random = random.Random(seed)
        self.points = self.random.sample(list(table), len(table))  # shuffled: the file's order is no prior
        self.values = [sorted(set(column)) for column in zip(*table, strict=True)]
        self.goal = min(table.values()) * TOLERANCE
        self.seen: dict[Point, float] = {}
        self.trials = math.inf

    def time(self, point: Point) -> float:
        if point not in self.seen:
            self.seen[point] = self.table[point] * self.random.lognormvariate(0, self.noise)
            if self.table[point] <= self.goal:
                self.trials = len(self.seen)
            if self.trials < math.inf or len(self.seen) >= self.max_trials:
                raise Finished
        return self.seen[point]


def ours(replay: Replay) -> None:
    def measure(tactics: Sequence[Tactic]) -> Iterator[float]:
        return (replay.time(tuple(map(int, tactic.params.values()))) for tactic in tactics)

    stage = tuple({str(index): value for index, value in enumerate(point)} for point in replay.points)
    Search(Candidates(Tactic("replay", stage[0]), (stage,)), measure, replay.max_trials).run()


def random_search(replay: Replay) -> None:
    for point in replay.points:
        replay.time(point)


def local_search(replay: Replay) -> None:
    """First improvement over changes to one parameter, with restarts."""
    for start in replay.points:
        point: Point | None = start
        while point is not None:
            latency = replay.time(point)
            near = [(*point[:i], value, *point[i + 1 :]) for i, values in enumerate(replay.values) for value in values]
            replay.random.shuffle(near)
            point = next((other for other in near if other in replay.table and replay.time(other) < latency), None)


def optuna_tpe(replay: Replay) -> None:
    import optuna

    def objective(trial: optuna.Trial) -> float:
        point = tuple(values[trial.suggest_int(str(i), 0, len(values) - 1)] for i, values in enumerate(replay.values))
        return replay.time(point) if point in replay.table else math.inf  # an invalid point costs no trial

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=replay.random.randrange(2**31)))
    study.optimize(objective, n_trials=3 * replay.max_trials)


# Each with the trials after which a run is given up.
STRATEGIES: dict[str, tuple[Callable[[Replay], None], int]] = {
    "moe-autotune": (ours, 300),
    "local": (local_search, 20_000),
    "random": (random_search, 20_000),
    "tpe": (optuna_tpe, 200),
}


def read_tables(path: Path) -> list[dict[Point, float]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    points = [tuple(int(value) for name, value in row.items() if not name.endswith("_ms")) for row in rows]
    complete = [name for name in rows[0] if name.endswith("_ms") and all(row[name] for row in rows)]
    return [{point: float(row[name]) for point, row in zip(points, rows, strict=True)} for name in complete]


def trials_needed(strategy: str, table: dict[Point, float], noise: float, seed: int) -> float:
    run, max_trials = STRATEGIES[strategy]
    replay = Replay(table, noise, seed, max_trials)
    try:  # noqa: SIM105
        run(replay)
    except Finished:
        pass
    return replay.trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timings", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=20, help="runs for each table")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--strategy", action="append", choices=list(STRATEGIES))
    options = parser.parse_args()
    tables = [table for path in options.timings for table in read_tables(path)]
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print(f"{len(tables)} tables, {len(seeds)} runs each\n{'strategy':14}noise  median     p90  within 64")
    for strategy in options.strategy or STRATEGIES:
        for noise in (0.0, 0.02):
            needed = sorted(trials_needed(strategy, table, noise, seed) for table in tables for seed in seeds)
            figures = statistics.median(needed), needed[math.ceil(0.9 * len(needed)) - 1]
            median, p90 = (f"{n:.0f}" if n < math.inf else f">{STRATEGIES[strategy][1]}" for n in figures)
            print(f"{strategy:14}{noise:5.0%}{median:>8}{p90:>8}{statistics.mean(n <= 64 for n in needed):11.0%}")


if __name__ == "__main__":
    main()
