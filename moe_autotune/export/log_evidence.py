"""Whether a server's log shows that it loaded some results."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.core.errors import InputError
from moe_autotune.core.files import exists
from moe_autotune.core.values import printable
from moe_autotune.core.variables import CACHE_VARIABLE, ENTRIES_VARIABLE, KERNELS_VARIABLE
from moe_autotune.export.provenance import content_digest
from moe_autotune.export.stored import Stored
from moe_autotune.export.verification import Flaw
from moe_autotune.planning.job import Job
from moe_autotune.server.start_log import StartLog

_PLUGIN_DEEDS = {CACHE_VARIABLE: "gave FlashInfer our tactics", KERNELS_VARIABLE: "ran our kernels"}


@dataclass(frozen=True)
class LogEvidence:
    stored: Stored
    job: Job
    log: StartLog

    def versions(self) -> Mapping[str, str]:
        """A log gives no version but the engine's, so the others are taken to be those of the tuning."""
        logged = {self.log.engine: self.log.version} if self.log.version else {}
        return self.stored.tuned_versions | logged

    def failures(self) -> Iterator[Flaw]:
        log = self.log
        if log.failure and not log.is_started:
            yield Flaw("failed", log.failure.explanation)
        elif not log.is_started:
            yield Flaw("failed", f"The log ends {log.phase.words}, before the server has started. Give the whole log.")
        elif not self.loaded():
            why = " ".join(self._why())
            yield Flaw("unloaded", f"The log does not show that the server loaded these results. {why}")

    def loaded(self) -> list[str]:
        """A sentence for each way in which it did."""
        found = []
        for variable in (self.job.engine.tables.folder_variable, ENTRIES_VARIABLE):
            for path in filter(self._is_ours, map(Path, self.log.loaded.get(variable, ()))):
                doubt = "" if exists(path) else " Its folder is not here, so only the name was compared."
                found.append(f"The server read {printable(path.name)}.{doubt}")
        for variable, deed in _PLUGIN_DEEDS.items():
            if variable in self.log.loaded:
                found.append(f"Our plugin {deed}. The log does not say from which folder.")
        return found

    def _is_ours(self, path: Path) -> bool:
        """By its name, and by its content too if it is on this machine."""
        twins = [Path(folder, path.name) for folder, _, names in os.walk(self.stored.path) if path.name in names]
        try:
            return any(not exists(path) or content_digest(path) == content_digest(twin) for twin in twins)
        except InputError:
            return False

    def _why(self) -> Iterator[str]:
        log = self.log
        if {self.job.engine.tables.folder_variable, ENTRIES_VARIABLE} & log.loaded.keys():
            yield "The files that it read are not among them."
        elif log.missing_tables:
            yield f"It found no {log.missing_tables[0]}, and ran with defaults."
        elif log.kernel:
            yield f"It ran {log.kernel}."
        yield from log.plugin_warnings
        yield "Start it with the flags and variables that `tune` or `export` printed."
