"""Getting the advice to a server: one folder, a patch to the user's file, and for Kubernetes a ConfigMap."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moe_autotune.advice.command import shell_line, with_changed_command
from moe_autotune.advice.conclusion import Findings, conclude, verify_start
from moe_autotune.advice.folder import shipment_paths
from moe_autotune.advice.patch.patcher import NoPatchError, Patcher
from moe_autotune.advice.patch.reading import Reading
from moe_autotune.advice.record import Advice, Shipment
from moe_autotune.core.errors import InputError
from moe_autotune.core.files import write_atomically
from moe_autotune.core.units import format_bytes
from moe_autotune.export.config_map import MAX_CONFIG_MAP_BYTES, ConfigMap
from moe_autotune.export.provenance import Export, Provenance
from moe_autotune.export.trimming import moved_change, write_trimmed
from moe_autotune.planning.launch import Launch, ServeFile
from moe_autotune.readers.launch.containers import as_text, mapping_at
from moe_autotune.readers.launch.edits import serve_words
from moe_autotune.readers.launch.privacy import HIDDEN, storable_words
from moe_autotune.server.change import Change


def conclude_and_ship(findings: Findings, exports: Mapping[str, Export], output: Path) -> Advice:
    """The comparison's export holds every contender's files, so the winner's get a folder of their own."""
    winner, source, job = findings.winner, findings.export_folder, findings.job
    if not (winner and source and findings.advised):
        return conclude(findings)
    folder = source.with_name(f"{source.name}-{winner.backend}")
    record = write_trimmed(exports[winner.backend], source, folder, job) if winner.is_as_exported else None
    change = moved_change(winner.change, source, folder)
    advised = replace(findings.advised, environment=dict(change.variables))
    findings = replace(
        findings,
        rows=[advised if row == findings.advised else row for row in findings.rows],
        advised=advised,
        contenders=[replace(winner, change=change, job=with_changed_command(job, change))],
        export_folder=folder if record else source,
    )
    advice = conclude(findings)
    file = job.launch.file if job.launch else None
    is_read = str(folder) in change.variables.values()
    notes = [f"The server reads {folder}, so every node needs that folder."] * is_read
    if job.launch and file and (file.path or not advice.whole_command):
        shipper = _Shipper(job.launch, file, change, folder, record, *shipment_paths(advice, output.resolve()))
        advice = replace(advice, shipment=shipper.ship(verify_start(findings)))
        notes = shipper.notes if advice.shipment and advice.shipment.config_map else [*notes, *shipper.notes]
    if is_read and job.launch and job.launch.mounts is not None and not (advice.shipment and advice.shipment.patch):
        notes.append("The variables must be set inside the container, to the path at which the folder is mounted.")
    return replace(advice, notes=(*advice.notes, *notes))


@dataclass
class _Shipper:
    launch: Launch
    file: ServeFile
    change: Change
    folder: Path
    record: Provenance | None  # None where there is nothing to read or to verify
    patch_path: Path
    config_map_path: Path
    notes: list[str] = field(default_factory=list)

    def ship(self, verify_words: list[str]) -> Shipment:
        shipment = Shipment()
        read_folder = self.folder if str(self.folder) in self.change.variables.values() else None
        try:
            patcher = Patcher(self.file, Reading.of(self.file, self.file.text))
            config_map = self._config_map(patcher.original) if read_folder else None
            shipment = replace(shipment, config_map=str(self.config_map_path) if config_map else None)
            diff = patcher.diff(self.change, read_folder, config_map)
        except (NoPatchError, InputError) as error:
            self.notes.append(f"No safe patch can be made for {self.file.name}: {str(error).rstrip('.')}.")
            return shipment
        if patcher.reading is patcher.original:
            self.notes.append(f"{self.file.name} has these settings already, and needs no patch.")
        else:
            write_atomically(self.patch_path, diff)
            command = shlex.join(["patch", self.file.name, str(self.patch_path)])
            shipment = replace(shipment, patch=str(self.patch_path), patch_command=command)
        beside = list(self._beside(patcher.original))
        if beside:
            self.notes.append(f"The advice also counts on {shell_line(beside)}, which the patch does not add.")
        words = [*verify_words, *self._naming(patcher), *beside]
        return replace(shipment, verify_command=shell_line(words) if self.record else None)

    def _config_map(self, reading: Reading) -> ConfigMap | None:
        """Written, if the file is a manifest."""
        place = reading.commands[reading.chosen(self.file.choice)[0]].site.place
        if not (self.record and reading.documents and "containers" in place):
            return None
        config_map = ConfigMap(self.record.files)
        if (size_bytes := config_map.size_bytes(self.folder)) > MAX_CONFIG_MAP_BYTES:
            raise NoPatchError(
                f"the folder has {format_bytes(size_bytes)}, and a ConfigMap holds at most "
                f"{format_bytes(MAX_CONFIG_MAP_BYTES)}. Copy the folder into the image or onto a volume, at a path of "
                "your own, and set the variables to that path"
            )
        workload: Any = reading.documents
        for key in place[: place.index("spec")]:
            workload = workload[key]
        namespace = as_text(mapping_at(workload, "metadata").get("namespace"))
        write_atomically(self.config_map_path, config_map.text(self.folder, namespace))
        return config_map

    def _naming(self, patcher: Patcher) -> Iterator[str]:
        """The words that make `verify` read the patched file as `tune` read it."""
        choice = self.file.choice
        if choice and patcher.reading.documents is None:  # a line's number, which the patch has moved
            choice = patcher.reading.commands[patcher.original.chosen(choice)[0]].site.names[0]
        yield self.file.name + (f"#{choice}" if choice else "")
        yield from [f"--engine={self.file.engine}"] if self.file.engine else []
        own_places = [Path(self.file.name).parent.absolute(), *(self.launch.mounts or {}).values()]
        for flag in self.launch.own_flags:  # the file itself leads to a model there, on any machine
            name, _, value = flag.partition("=")
            if name != "--hf-config-path" or not any(map(Path(value).is_relative_to, own_places)):
                yield flag
        known = serve_words(self.launch)
        for name, value in self.file.pinned.items():
            if name in patcher.original.used_names or f"{name}={value}" in known:
                yield f"{name}={value}" if value in known or f"{name}={value}" in known else f"{name}=${name}"

    def _beside(self, reading: Reading) -> Iterator[str]:
        """The engine's flags that were given beside the file."""
        own = reading.launches[reading.chosen(self.file.choice)[0]].arguments
        for argument in self.launch.arguments:
            if argument not in own and argument.key not in self.change.flags:
                yield from (str(word) for word in storable_words(argument) if HIDDEN not in word)
