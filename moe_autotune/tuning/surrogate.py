"""A Gaussian process over one stage's candidates, which guesses the most promising one to time next."""

import math
from collections.abc import Mapping, Sequence

import torch

from moe_autotune.tactic import Params

_NOISE = 0.02  # of the scores' variance
_REACHES = (0.05, 0.15, 0.4, 1.0, 2.5)  # how quickly similarity may fall across one parameter's whole range
_REFIT_EVERY = 8
_OPTIMISM = 1.0  # standard deviations


class Surrogate:
    def __init__(self, changes: Sequence[Params]) -> None:
        """Each parameter becomes its position among the values that it takes, from 0 to 1."""
        columns = []
        for name in dict.fromkeys(name for change in changes for name in change):
            values = sorted({change.get(name) for change in changes}, key=lambda v: (type(v).__name__, v))
            if len(values) > 1:
                position = {value: index / (len(values) - 1) for index, value in enumerate(values)}
                columns.append([position[change.get(name)] for change in changes])
        self._points = torch.tensor(columns or [[0.0] * len(changes)], dtype=torch.float64).T
        self._reach = torch.full((self._points.shape[1],), _REACHES[2], dtype=torch.float64)
        self._fitted_count = 0

    def ranking(self, latencies_us: Mapping[int, float]) -> list[int]:
        """Every candidate's index, the most promising first, given some of their latencies."""
        seen = self._points[list(latencies_us)]
        scores = _normal_scores(list(latencies_us.values()))
        if len(seen) >= self._fitted_count + _REFIT_EVERY:
            self._fit(seen, scores)
        factor = _factor(torch.cdist(seen * self._reach, seen * self._reach, p=1))
        similarity = torch.cdist(seen * self._reach, self._points * self._reach, p=1).neg_().exp_()
        basis = torch.linalg.solve_triangular(factor, similarity, upper=False)
        mean = (torch.linalg.solve_triangular(factor, scores[:, None], upper=False).T @ basis)[0]
        deviation = (1 - basis.square().sum(0)).clamp(min=0).sqrt()
        return (mean - _OPTIMISM * deviation).argsort(stable=True).tolist()

    def _fit(self, seen: torch.Tensor, scores: torch.Tensor) -> None:
        """One pass over the parameters, giving each the reach under which the scores are likeliest."""
        self._fitted_count = len(seen)
        gaps = (seen[:, None] - seen[None]).abs()
        options = torch.tensor(_REACHES, dtype=torch.float64)
        for parameter in range(len(self._reach)):
            reaches = self._reach.repeat(len(options), 1)
            reaches[:, parameter] = options
            factors = _factor((gaps @ reaches.T).permute(2, 0, 1))
            misfit = torch.linalg.solve_triangular(factors, scores[:, None], upper=False).square().sum((1, 2))
            cost = len(seen) / 2 * misfit.clamp(min=1e-12).log() + factors.diagonal(dim1=1, dim2=2).log().sum(1)
            doubt = (options / _REACHES[2]).log().square() / 2  # a few trials should not write a parameter off
            self._reach[parameter] = options[(cost + doubt).argmin()]


def _factor(distances: torch.Tensor) -> torch.Tensor:
    return torch.linalg.cholesky((-distances).exp() + _NOISE * torch.eye(distances.shape[-1]))


def _normal_scores(latencies_us: list[float]) -> torch.Tensor:
    """Ranks, spread as a normal sample, so that a failed or very slow tactic does not dominate."""
    values = torch.tensor(latencies_us, dtype=torch.float64)
    below, equal = (values[None] < values[:, None]).sum(1), (values[None] == values[:, None]).sum(1)
    return math.sqrt(2) * torch.erfinv((2 * below + equal).double() / len(values) - 1)
