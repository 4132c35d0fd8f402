"""What the three parts share."""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import MoeAutotuneError

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True, kw_only=True)
class Context:
    environment: Environment
    device: str
    folder: Path
    models: tuple[str, ...]
    sizes: tuple[int, ...]
    effort: str | None  # of every search, in place of each part's own
    vllm: Path | None  # its folder `fused_moe`

    @property
    def builds(self) -> Path:
        """Triton's cache. It is ours, so that a cold start can empty it."""
        return self.folder / "builds"

    def run_logged(self, name: str, command: Sequence[str | Path]) -> str:
        """The last line that a command printed. All of them go to a log, and a failure names it."""
        log = self.folder / f"{name}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("w") as file:
            status = subprocess.run(command, cwd=ROOT, stdout=file, stderr=file).returncode
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2].strip("= ")
        if status:
            raise MoeAutotuneError(f"{last_line} (see {log.name})")
        return last_line
