"""What `verify` is pointed at: a cache, a folder of caches or an export."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.cache.selection import CacheSet
from moe_autotune.core.errors import CacheError, InputError
from moe_autotune.export.exporter import export_engines, exporters_for
from moe_autotune.export.provenance import PROVENANCE_NAME, Provenance, content_digest


@dataclass(frozen=True)
class Stored:
    path: Path
    caches: CacheSet
    damage: tuple[str, ...]
    export: Provenance | None = None

    @property
    def engine(self) -> str | None:
        """Set for an export."""
        return self.export.engine if self.export else None

    @property
    def tuned_versions(self) -> dict[str, str]:
        environments = [each.cache.environment for each in self.caches.results]
        return {name: version for each in environments for name, version in each.versions.items()}

    @property
    def served_files(self) -> Mapping[str, str]:
        """With their digests. Empty where the record does not tell which files one server reads."""
        if self.export and len({cache.recommended for cache in self.export.caches}) == 1:
            return self.export.files
        return {}

    def is_in(self, folder: Path) -> bool:
        """Whether that is the export, or a copy of it. The server needs no record, so a copy may lack it."""
        try:
            if os.path.realpath(folder) == os.path.realpath(self.path):
                return True
            if self.served_files:
                return all(content_digest(folder / name) == digest for name, digest in self.served_files.items())
            return Provenance.load(folder) == self.export and not Stored.load(folder).damage
        except (InputError, ValueError):
            return False

    @classmethod
    def load(cls, path: Path) -> "Stored":
        """Raises `CacheError` if nothing can be read. Damage beside something readable is kept instead."""
        folder = path.parent if path.name == PROVENANCE_NAME else path
        if export := Provenance.find(folder):
            if export.engine not in export_engines():
                raise CacheError(f"{folder} is an export for {export.engine}, which this release does not know.")
            return cls(folder, CacheSet.of(*export.caches), tuple(_export_damage(export, folder)), export)
        caches = CacheSet.load(path)
        if not caches.results:
            raise next(iter(caches.damage.values()))
        return cls(path, caches, tuple(map(str, caches.damage.values())))


def _export_damage(export: Provenance, folder: Path) -> Iterator[str]:
    for name, digest in export.files.items():
        try:
            if content_digest(folder / name) != digest:
                yield f"{folder / name} has changed since it was exported. Export again, with --overwrite."
        except InputError as error:
            yield f"{error.cause} Export again."
    if export.is_trimmed:  # its digests cover all of it
        return
    for backend, exporter in exporters_for(export.engine).items():
        if own := [cache for cache in export.caches if cache.recommended == backend]:
            yield from (f"{reason}. Export again." for reason in exporter.damage(own, folder))
