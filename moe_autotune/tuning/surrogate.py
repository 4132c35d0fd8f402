"""A Gaussian process over one stage's candidates, which guesses the most promising one to time next."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from moe_autotune.core.tactic import Params

_NOISE = 0.02  # of the scores' variance
_REACHES = (0.05, 0.15, 0.4, 1.0, 2.5)  # how quickly similarity may fall across one parameter's whole range
_USUAL_REACH = 0.4
_REFIT_EVERY = 8
_OPTIMISM = 1.0  # standard deviations


class Surrogate:
    def __init__(self, changes: Sequence[Params]) -> None:
        self._points = _points(changes)  # [candidates, parameters]
        parameters = self._points.shape[1]
        self._reach = torch.full((parameters,), _USUAL_REACH, dtype=torch.float64)
        self._fitted_count = 0

    def ranking(self, latencies_us: Mapping[int, float]) -> list[int]:
        """Every candidate's index, the most promising first, given some of their latencies."""
        seen = self._points[list(latencies_us)]
        scores = _normal_scores(list(latencies_us.values()))
        if len(seen) >= self._fitted_count + _REFIT_EVERY:
            self._fit(seen, scores)
        seen = seen * self._reach
        everything = self._points * self._reach
        factor = _factor(torch.cdist(seen, seen, p=1))
        similarity = torch.cdist(seen, everything, p=1).neg_().exp_()
        basis = _solve(factor, similarity)
        weights = _solve(factor, scores[:, None])
        mean = (weights.T @ basis)[0]
        variance = 1 - basis.square().sum(0)
        hope = mean - _OPTIMISM * variance.clamp(min=0).sqrt()
        return hope.argsort(stable=True).tolist()

    def _fit(self, seen: Tensor, scores: Tensor) -> None:
        """One pass over the parameters, giving each the reach under which the scores are likeliest."""
        self._fitted_count = len(seen)
        gaps = (seen[:, None] - seen[None]).abs()  # [seen, seen, parameters]
        options = torch.tensor(_REACHES, dtype=torch.float64)
        doubt = (options / _USUAL_REACH).log().square() / 2  # a few trials should not write a parameter off
        for parameter in range(len(self._reach)):
            reaches = self._reach.repeat(len(options), 1)
            reaches[:, parameter] = options
            distances = (gaps @ reaches.T).permute(2, 0, 1)  # [options, seen, seen]
            cost = _negative_log_likelihood(distances, scores) + doubt
            self._reach[parameter] = options[cost.argmin()]


def _points(changes: Sequence[Params]) -> Tensor:
    """Each parameter becomes its position among the values that it takes, from 0 to 1."""
    columns = []
    names = dict.fromkeys(name for change in changes for name in change)
    for name in names:
        column = [change.get(name) for change in changes]
        values = sorted(set(column), key=lambda value: (type(value).__name__, value))
        if len(values) > 1:
            position = {value: index / (len(values) - 1) for index, value in enumerate(values)}
            columns.append([position[value] for value in column])
    if not columns:
        columns = [[0.0] * len(changes)]
    return torch.tensor(columns, dtype=torch.float64).T


def _negative_log_likelihood(distances: Tensor, scores: Tensor) -> Tensor:
    """For each matrix of distances, with the scores' variance at its best value."""
    factors = _factor(distances)
    misfit = _solve(factors, scores[:, None]).square().sum((1, 2))
    half_log_determinant = factors.diagonal(dim1=1, dim2=2).log().sum(1)
    return len(scores) / 2 * misfit.clamp(min=1e-12).log() + half_log_determinant


def _factor(distances: Tensor) -> Tensor:
    noise = _NOISE * torch.eye(distances.shape[-1])
    return torch.linalg.cholesky((-distances).exp() + noise)


def _solve(factor: Tensor, values: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, values, upper=False)


def _normal_scores(latencies_us: list[float]) -> Tensor:
    """Ranks, spread as a normal sample, so that a failed or very slow tactic does not dominate."""
    values = torch.tensor(latencies_us, dtype=torch.float64)
    below = (values[None] < values[:, None]).sum(1)
    equal = (values[None] == values[:, None]).sum(1)
    centred_rank = (2 * below + equal).double() / len(values) - 1
    return math.sqrt(2) * torch.erfinv(centred_rank)
