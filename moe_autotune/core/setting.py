"""A setting that users give as a flag or as a key in a file, and the parsers that several tables of them share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from moe_autotune.core.problem import MAX_EXPERTS
from moe_autotune.core.values import flag_name, parse_choice, parse_count

MAX_RANKS = 4096

Parser = Callable[[Any, str], Any]


@dataclass(frozen=True)
class Setting:
    """One flag or key. Those without `help` are read, but left out of `--help`."""

    key: str
    parse: Parser
    metavar: str = ""  # empty for a switch
    help: str = ""
    aliases: tuple[str, ...] = ()

    @property
    def flag(self) -> str:
        return flag_name(self.key)


def is_given(value: object, name: str) -> bool:
    """For a setting whose content is of no use here, and may hold addresses or keys."""
    return True


def one_of(choices: Iterable[str]) -> Parser:
    return partial(parse_choice, choices=tuple(choices))


parse_ranks = partial(parse_count, most=MAX_RANKS)
parse_few = partial(parse_count, least=0, most=MAX_EXPERTS)
