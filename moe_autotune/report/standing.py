"""Whether a backend's results would serve on this machine, as `show` puts it."""

from dataclasses import dataclass

from moe_autotune.core.values import printable

_OPENINGS = {
    "stale": "STALE: the {} results would not serve here.",
    "superseded": "The {} results are superseded.",
    "unread": "This release cannot read the {} results, and leaves them in the file.",
    "other_kernels": "",
}


@dataclass(frozen=True)
class Standing:
    state: str  # valid, other_kernels, superseded, stale or unread
    reasons: tuple[str, ...] = ()


Standings = dict[str, Standing]  # by backend


def standing_lines(standings: Standings) -> list[str]:
    lines = []
    for backend, standing in standings.items():
        if standing.state in _OPENINGS:
            opening = _OPENINGS[standing.state].format(printable(backend))
            lines.append(" ".join([opening, "; ".join(map(printable, standing.reasons))]).strip())
    return lines
