"""A few greedy answers from each server. Kernels round differently, so right ones agree only for a while."""

import os
import statistics
from collections.abc import Sequence

from moe_autotune.bench.record import Agreement

ANSWER_TOKENS = 32
PROMPTS = (
    "The first ten prime numbers are 2, 3,",
    "The days of the week, in order, are Monday,",
    'def fibonacci(n):\n    """Return the n-th Fibonacci number."""\n',
    "Water is a chemical compound that consists of",
    "Question: A box holds 12 eggs. How many eggs are in 7 boxes?\nAnswer:",
    "La capitale de la France est",
    "SELECT name, COUNT(*) FROM orders",
    "中国的首都是",
)


def agreement(first: Sequence[str], second: Sequence[str]) -> Agreement:
    pairs = list(zip(first, second, strict=True))
    return Agreement(
        prompts=len(pairs),
        identical=sum(one == other for one, other in pairs),
        shared=statistics.fmean(_shared(one, other) for one, other in pairs),
    )


def _shared(one: str, other: str) -> float:
    agreeing = len(os.path.commonprefix([one, other]))  # noqa: RUF071 - these are no paths
    return 1.0 if one == other else agreeing / max(len(one), len(other))
