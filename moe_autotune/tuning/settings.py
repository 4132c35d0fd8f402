"""How to tune: effort, time, routing, and tactics to leave out."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from moe_autotune.backends import backend_choices
from moe_autotune.backends.space import Space
from moe_autotune.core.errors import InputError, suggestion
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.values import key_name, parse_choice, shown
from moe_autotune.measure.routing import Routing

# The most timed trials per bucket. The first is the default's.
EFFORTS: Mapping[str, int | None] = {"none": 1, "quick": 16, "standard": 64, "thorough": 256, "exhaustive": None}


@dataclass(frozen=True)
class DenyRule:
    """Matches the tactics that have all of these values, in one backend or in any."""

    backend: str | None
    values: tuple[tuple[str, str], ...]

    @classmethod
    def parse(cls, text: str) -> "DenyRule":
        """From `[BACKEND:]NAME=VALUE`, with more pairs after commas or spaces, as tables print a tactic."""
        backend, _, rest = text.rpartition(":")
        pairs = re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", rest.strip(" ,")))
        if not all(re.fullmatch(r"[\w-]+=[\w.-]+", pair) for pair in pairs):
            raise InputError(f"The deny rule {shown(text)} must look like gemm1=7, or triton:up_tma=true,up_warps=8.")
        values = tuple((key_name(name), value.lower()) for name, value in (pair.split("=") for pair in pairs))
        return cls(
            parse_choice(backend, "The deny rule's backend", backend_choices(backend)) if backend else None, values
        )

    def matches(self, tactic: Tactic) -> bool:
        if self.backend not in (None, tactic.backend):
            return False
        params = {name.lower(): value for name, value in tactic.params.items()}
        return all(name in params and text in _spellings(params[name]) for name, text in self.values)

    def check(self, spaces: Iterable[Space]) -> None:
        """Refuse a misspelt parameter, which would otherwise deny nothing, silently."""
        known = {name.lower() for s in spaces if self.backend in (None, s.name) for name in s.parameter_names()}
        for name, _ in self.values:
            if known and name not in known:
                raise InputError(f"The deny rule {self} names no parameter {name}. {suggestion(name, sorted(known))}")

    def can_match(self, tactics: Sequence[Tactic]) -> bool:
        """Whether each of its values is in some tactic. Search combines stages, so none need have them all."""
        return all(any(map(DenyRule(self.backend, (pair,)).matches, tactics)) for pair in self.values)

    def __str__(self) -> str:
        return (f"{self.backend}:" if self.backend else "") + ",".join(map("=".join, self.values))


@dataclass(frozen=True, kw_only=True)
class Settings:
    effort: str = "standard"
    time_budget_s: float | None = None
    trial_limit_s: float = 120.0
    routing: Routing = field(default_factory=Routing)
    seed: int = 0
    deny: tuple[DenyRule, ...] = ()
    allows_varying: bool = False  # whether a winner's output may differ from run to run, where the default's does not

    @property
    def max_trials(self) -> int | None:
        return EFFORTS[self.effort]

    @property
    def searches(self) -> bool:
        return self.max_trials != 1

    def denies(self, tactic: Tactic) -> bool:
        return any(rule.matches(tactic) for rule in self.deny)

    def described(self) -> dict[str, str]:
        """What a cache records of how it was tuned."""
        denied = {"deny": " ".join(map(str, self.deny))} if self.deny else {}
        varying = {"allow_varying": "true"} if self.allows_varying else {}
        return {"effort": self.effort, "routing": str(self.routing), "seed": str(self.seed), **denied, **varying}


def _spellings(value: object) -> tuple[str, ...]:
    return (str(value).lower(), str(int(value))) if isinstance(value, bool) else (str(value).lower(),)
