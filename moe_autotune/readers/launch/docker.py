"""The words of `docker run`, and of the tools that copy its command line."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from moe_autotune.planning.launch import VisibleGpus

CONTAINER_TOOLS = ("docker", "podman", "nerdctl")

_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|init|detach|interactive|tty|privileged|read-only|publish-all|quiet|replace|sig-proxy"
    r"|no-healthcheck|oom-kill-disable|disable-content-trust|use-api-socket)"
)


class DockerRun(NamedTuple):
    options: list[tuple[str, str]]
    image: str
    end: int  # where the words after the image begin

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names]

    @property
    def gpus(self) -> VisibleGpus | None:
        """None where it may get all of the machine's."""
        requests = self.values("--gpus")
        if len(requests) != 1 or self.values("--privileged", "--device"):
            return None
        fields = next(csv.reader([requests[0].partition("\n")[0]]), [])
        for name, _, value in (each.rpartition("=") for each in fields):
            if name in ("", "count") and re.fullmatch("[0-9]{1,4}", value) and fields[0][:7] != "device=":
                return VisibleGpus(int(value), "--gpus")
            if name == "device":
                return listed_gpus(value, "--gpus") if len(fields) == 1 else None
        return None


def docker_run(words: Sequence[str]) -> DockerRun | None:
    tool = next((index for index, word in enumerate(words) if word.rpartition("/")[2] in CONTAINER_TOOLS), None)
    if tool is None or "run" not in words[tool : tool + 3] or "compose" in words[tool : tool + 2]:
        return None
    options, position = [], words.index("run", tool) + 1
    while position < len(words):
        word, following = words[position], "".join(words[position + 1 : position + 2])
        position += 1
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            takes_next = not (equals or _SWITCH.fullmatch(word)) and (word.startswith("--") or len(word) == 2)
            options.append((name, following if takes_next else value))
            position += takes_next
        elif not (re.fullmatch(r"\$\S+", word) and re.search(r"^[-$]|[/:]", following)):  # or it holds options
            return DockerRun(options, word, position)
    return None


def listed_gpus(devices: str, source: str) -> VisibleGpus | None:
    """From a list of indices or UUIDs. None for `all`, and for a list that is left open."""
    items = [item for item in devices.replace(" ", "").split(",") if item]
    is_plain = all(re.fullmatch(r"\d+|(GPU|MIG)-[\w/-]+", item) for item in items)
    return VisibleGpus(len(items), source) if is_plain else None
