"""The model, GPU and job presets that ship in `configs/`."""

import os
from pathlib import Path

from moe_autotune.core.values import key_name

_CONFIGS = Path(__file__).parents[2] / "configs"


def list_presets(kind: str) -> dict[str, Path]:
    """Each preset's file by its name. `kind` is "models", "gpus" or "jobs"."""
    return {path.stem: path for path in sorted((_CONFIGS / kind).glob("*.yaml"))}


def find_preset(kind: str, name: str) -> Path | None:
    """The preset of that name, in any case and with dashes or underscores."""
    return next((path for stem, path in list_presets(kind).items() if key_name(stem) == key_name(name)), None)


def local_path(name: str, base_dir: Path) -> Path:
    """Where a name leads if it is a path and not a preset."""
    return base_dir / os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def is_file(path: Path) -> bool:
    """As `Path.is_file`, which raises on a name that is too long."""
    return os.path.isfile(path)  # noqa: PTH113
