"""The tuned tables that a release ships for its Triton kernel, on NVIDIA's GPUs and in the precisions that we tune."""

import importlib.util
from pathlib import Path


def shipped(engine):
    package = Path(importlib.util.find_spec(engine).origin).parent
    names = {path.name for path in package.rglob("E=*,N=*,device_name=NVIDIA*.json")}
    return {name: True for name in sorted(names) if "dtype=int" not in name and not name.endswith("_down.json")}
