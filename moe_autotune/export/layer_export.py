"""Exporting the results of an engine's layer: the flag that picks its kernel, and any of FlashInfer's tactics."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_autotune.backends.flashinfer_cutlass.call_forms import BACKEND as CUTLASS
from moe_autotune.backends.flashinfer_cutlass.space import unsafe_release
from moe_autotune.cache import TacticCache, Winner
from moe_autotune.core.errors import InputError
from moe_autotune.core.variables import ENTRIES_SUBFOLDER, ENTRIES_VARIABLE
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.layer.space import PICKED_BY, LayerBackend, layer_backend, read_choice
from moe_autotune.export.exporter import Caches, Collision, Exporter
from moe_autotune.export.flashinfer_files import file_metadata
from moe_autotune.export.provenance import Export
from moe_autotune.server.change import Change


class LayerExporter(Exporter):
    folder_variable = ENTRIES_VARIABLE

    def __init__(self, backend: LayerBackend) -> None:
        super().__init__(backend.engine)
        self.name = layer_backend(backend.engine, backend.kernel)
        self.kernel = backend.kernel

    def tables(self, caches: Caches) -> dict[str, str]:
        entries = {key: entry for cache in caches for key, entry in self._entries(cache)}
        if not entries:
            return {}
        content = {"_metadata": file_metadata(caches[0]), **dict(sorted(entries.items()))}
        return {f"{ENTRIES_SUBFOLDER}/{self.kernel}.json": json.dumps(content, indent=1) + "\n"}

    def write(self, caches: Caches, folder: Path, merge_into: Path | None) -> Export:
        engine = ENGINES[self.engine]
        files = tuple(folder / name for name in self.tables(caches))
        # Naming a kernel can change what else the engine picks, so its own choice is left to it.
        is_own_choice = all(cache.backends[self.name].settings.get(PICKED_BY) == "engine" for cache in caches)
        change = Change() if is_own_choice else engine.naming(self.kernel)
        if not files:
            return Export(backend=self.name, files=(), change=change)
        note = f"{ENTRIES_VARIABLE} turns on a plugin, so install moe-autotune beside {engine.title} on every node."
        change |= Change(variables={ENTRIES_VARIABLE: str(folder)})
        return Export(backend=self.name, files=files, change=change, notes=(note,))

    def hazard(self, cache: TacticCache) -> str | None:
        return unsafe_release(cache.problem, cache.environment.versions) if self.kernel == CUTLASS else None

    def collisions(self, caches: Caches) -> list[Collision]:
        found = []
        tuned = [cache for cache in caches if any(self._entries(cache))]
        for cache in tuned[1:]:
            if file_metadata(cache) != file_metadata(tuned[0]):
                reason = "One FlashInfer export cannot serve two GPUs or releases. Export each to a folder of its own"
                found.append(Collision(tuned[0], reason))
        return found

    def _entries(self, cache: TacticCache) -> Iterator[tuple[str, list[Any]]]:
        for winner in cache.backends[self.name].winners:
            try:
                yield from _winner_entries(winner)
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
                raise InputError(
                    f"The {self.name} results at {winner.tokens} tokens are damaged. Tune again."
                ) from None


def _winner_entries(winner: Winner) -> Iterator[tuple[str, list[Any]]]:
    """What FlashInfer's tuner wrote for the bucket, with our winner in the place of its own."""
    for operator, (key, entry) in json.loads(winner.tuner_entries or "{}").items():
        runner, _, *rest = entry  # the rest says how it was timed, without which FlashInfer times it again
        choice = read_choice(winner.params[operator])
        if choice is None:
            raise ValueError(operator)
        yield key, [runner, choice[1], *rest]
