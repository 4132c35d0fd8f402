"""An exporter: how one backend's results reach an engine. Each kind of file has one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from moe_autotune.cache import TacticCache
from moe_autotune.core.device import Device
from moe_autotune.core.problem import Problem
from moe_autotune.core.registry import EXPORTER_GROUP, Registry
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.layer.space import LAYER_BACKENDS
from moe_autotune.export.provenance import Export

Caches = Sequence[TacticCache]  # each cut down to the exporter's backend


class Collision(NamedTuple):
    """Two caches that the engine cannot tell apart. The reason names both."""

    first: TacticCache
    reason: str


class Exporter(ABC):
    name: str  # of its backend
    merges: ClassVar[bool] = False  # whether it takes --merge-into
    folder_variable: str | None = None  # must name the export's folder, if the engine can find it in no other way
    ignored_under: tuple[str, ...] = ()  # the variables and flags that, switched on, make the engine pass over it
    only_if_named: str | None = None  # why an export without --backend leaves these results out, if it does

    def __init__(self, engine: str) -> None:
        self.engine = engine

    @classmethod
    def engines(cls) -> tuple[str, ...]:
        """The values of --engine that load its files."""
        return tuple(ENGINES)

    @abstractmethod
    def write(self, caches: Caches, folder: Path, merge_into: Path | None) -> Export:
        """Write whatever `tables` leaves out, and say how to switch it all on. Refuse before the first write."""

    def tables(self, caches: Caches) -> dict[str, str]:
        """JSON files by their paths within the export. They are written, guarded and verified for the exporter."""
        return {}

    def refusal(self, problem: Problem) -> str | None:
        """Why the engine would never run this problem with the backend."""
        return None

    def hazard(self, cache: TacticCache) -> str | None:
        """Why the libraries that it was tuned with must not serve it."""
        return None

    def collisions(self, caches: Caches) -> list[Collision]:
        return []

    def misreading(self, cache: TacticCache, problem: Problem, device: Device) -> str | None:
        """How the engine would take the cache's results for another problem."""
        return None

    def damage(self, caches: Caches, folder: Path) -> list[str]:
        """What is wrong with the files that `write` wrote."""
        return []


_OURS = {
    **{engine.triton_backend: "moe_autotune.export.triton_tables:TableExporter" for engine in ENGINES.values()},
    "flashinfer_cutlass": "moe_autotune.export.flashinfer_export:CutlassExporter",
    "triton": "moe_autotune.export.plugin_kernels:KernelsExporter",
}
# The engines' layers share one class, so they are not among these.
EXPORTERS: Registry[Exporter] = Registry("exporter", EXPORTER_GROUP, Exporter, _OURS)  # type: ignore[type-abstract]


def exporters_for(engine: str) -> dict[str, Exporter]:
    """By their backends."""
    from moe_autotune.export.layer_export import LayerExporter  # it imports this module

    exporters = [EXPORTERS[name](engine) for name in EXPORTERS if engine in EXPORTERS[name].engines()]
    exporters += [LayerExporter(each) for each in LAYER_BACKENDS.values() if each.engine == engine]
    return {exporter.name: exporter for exporter in exporters}


def export_engines() -> list[str]:
    return list(dict.fromkeys(engine for name in EXPORTERS for engine in EXPORTERS[name].engines()))
