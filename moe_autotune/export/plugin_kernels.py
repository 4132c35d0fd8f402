"""Exporting our Triton kernels to the plugins, which run them in the buckets where they beat the engine's own."""

from pathlib import Path

from moe_autotune.cache import TacticCache
from moe_autotune.cache.folder import CACHE_SUFFIX, file_stem
from moe_autotune.cache.wins import OUR_BACKEND, describe_wins, won_tactics
from moe_autotune.core.errors import InputError
from moe_autotune.core.variables import KERNELS_SUBFOLDER, KERNELS_VARIABLE
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.export.exporter import EXPORTERS, Caches, Collision, Exporter
from moe_autotune.export.provenance import Export
from moe_autotune.server.change import Change


class KernelsExporter(Exporter):
    """The engine's Triton kernel serves the other buckets, so its tuned tables are exported too."""

    name = OUR_BACKEND
    folder_variable = KERNELS_VARIABLE

    def __init__(self, engine: str) -> None:
        super().__init__(engine)
        self._title = ENGINES[engine].title
        self._rival = ENGINES[engine].triton_backend
        self._rival_exporter = EXPORTERS[self._rival](engine)
        self.ignored_under = (*self._rival_exporter.ignored_under, "--enable-lora")
        self.only_if_named = (
            f"Our own kernels reach {self._title} only after `moe-autotune tune` with --backend {self.name} "
            f"--backend {self._rival}, and `export` with --backend {self.name}. This export does not name them"
        )

    def collisions(self, caches: Caches) -> list[Collision]:
        return self._rival_exporter.collisions([cache for cache in caches if self._rival in cache.backends])

    def tables(self, caches: Caches) -> dict[str, str]:
        self._require_a_win(caches)
        own = {_cache_name(cache): cache.text() for cache in caches}
        return own | self._rival_exporter.tables(caches)

    def write(self, caches: Caches, folder: Path, merge_into: Path | None) -> Export:
        theirs = self._rival_exporter.write(caches, folder, None)
        notes = [f"{KERNELS_VARIABLE} turns on the plugin, so install moe-autotune beside {self._title} on every node."]
        for cache in caches:
            sizes = describe_wins(cache, self._rival)
            notes.append(f"Our kernels serve batches of {sizes}, and {self._title}'s the others: {cache.problem}.")
        return Export(
            backend=self.name,
            files=(*(folder / _cache_name(cache) for cache in caches), *theirs.files),
            change=Change(variables={KERNELS_VARIABLE: str(folder)}) | theirs.change,
            notes=(*notes, *theirs.notes),
        )

    def damage(self, caches: Caches, folder: Path) -> list[str]:
        return self._rival_exporter.damage(caches, folder)

    def _require_a_win(self, caches: Caches) -> None:
        for cache in caches:
            if self._rival not in cache.backends:
                raise InputError(
                    f"Nothing shows that our kernels beat {self._title}'s own for {cache.problem}. "
                    f"Run `moe-autotune tune` with --backend {self.name} --backend {self._rival}."
                )
        if not any(won_tactics(cache, self._rival) for cache in caches):
            raise InputError(
                f"Our kernels beat {self._title}'s own in no bucket that both were timed for, with the same routing.",
                f"Export with --backend {self._rival}.",
            )


def _cache_name(cache: TacticCache) -> str:
    stem = file_stem(cache.problem, cache.environment.device)
    return f"{KERNELS_SUBFOLDER}/{stem}{CACHE_SUFFIX}"
