"""Getting the advice to a server: one folder, a patch to the user's file, and for Kubernetes a ConfigMap."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from moe_autotune.advice.command import shell_line, with_changed_command
from moe_autotune.advice.conclusion import Findings, conclude, verify_start
from moe_autotune.advice.folder import shipment_paths
from moe_autotune.advice.patch.patcher import NoPatchError, Patcher
from moe_autotune.advice.patch.reading import value_at
from moe_autotune.advice.record import Advice, Shipment
from moe_autotune.core.errors import InputError
from moe_autotune.core.files import write_atomically
from moe_autotune.core.units import format_bytes
from moe_autotune.export.config_map import MAX_CONFIG_MAP_BYTES, ConfigMap
from moe_autotune.export.provenance import Provenance
from moe_autotune.export.trimming import moved_change, write_trimmed
from moe_autotune.planning.launch import Launch, ServeFile
from moe_autotune.readers.launch.containers import as_text, mapping_at
from moe_autotune.readers.launch.edits import serve_words
from moe_autotune.readers.launch.privacy import HIDDEN, storable_words
from moe_autotune.server.change import Change


def conclude_and_ship(findings: Findings, output: Path) -> Advice:
    """The comparison's export holds every contender's files, so the winner's get a folder of their own."""
    winner, source, job = findings.winner, findings.export_folder, findings.job
    if not (winner and source):
        return conclude(findings)
    folder = source.with_name(f"{source.name}-{winner.backend}")
    record = write_trimmed(winner.export, source, folder, job) if winner.export else None
    change = moved_change(winner.change, source, folder)
    findings = replace(
        findings,
        rows=[replace(row, environment=change.variables) if row is findings.advised else row for row in findings.rows],
        winner=replace(winner, change=change, job=with_changed_command(job, change)),
        export_folder=folder if record else source,
    )
    advice = conclude(findings)
    launch, shipment = job.launch, None
    read_folder = folder if str(folder) in change.variables.values() else None
    notes = [f"The server reads {folder}, so every node needs that folder."] if read_folder else []
    if launch and launch.file and (launch.file.path or not advice.whole_command):
        shipper = _Shipper(launch, launch.file, change, read_folder, record, *shipment_paths(advice, output.resolve()))
        shipment = shipper.ship(verify_start(findings))
        notes = shipper.notes if shipment.config_map else [*notes, *shipper.notes]
    if read_folder and launch and launch.mounts is not None and not (shipment and shipment.patch):
        notes.append("The variables must be set inside the container, to the path at which the folder is mounted.")
    return replace(advice, shipment=shipment, notes=(*advice.notes, *notes))


@dataclass
class _Shipper:
    launch: Launch
    file: ServeFile
    change: Change
    folder: Path | None  # that the server reads
    record: Provenance | None  # None where there is nothing to read or to verify
    patch_path: Path
    config_map_path: Path
    notes: list[str] = field(default_factory=list)

    def ship(self, verify_words: list[str]) -> Shipment:
        shipment = Shipment()
        try:
            patcher = Patcher(self.file)
            if config_map := self._config_map(patcher):
                shipment = Shipment(config_map=str(self.config_map_path))
            diff = patcher.diff(self.change, self.folder, config_map)
        except (NoPatchError, InputError) as error:
            self.notes.append(f"No safe patch can be made for {self.file.name}: {str(error).rstrip('.')}.")
            return shipment
        if patcher.reading is patcher.original:
            self.notes.append(f"{self.file.name} has these settings already, and needs no patch.")
        else:
            write_atomically(self.patch_path, diff)
            command = shlex.join(["patch", self.file.name, str(self.patch_path)])
            shipment = replace(shipment, patch=str(self.patch_path), patch_command=command)
        if beside := list(self._beside(patcher)):
            self.notes.append(f"The advice also counts on {shell_line(beside)}, which the patch does not add.")
        words = [*verify_words, *self._naming(patcher), *beside]
        return replace(shipment, verify_command=shell_line(words) if self.record else None)

    def _config_map(self, patcher: Patcher) -> ConfigMap | None:
        """Written, if the file is a manifest."""
        place = patcher.original.commands[patcher.chosen[0]].site.place
        if not (self.folder and self.record and "containers" in place):
            return None
        config_map = ConfigMap(self.record.files)
        if (size_bytes := config_map.size_bytes(self.folder)) > MAX_CONFIG_MAP_BYTES:
            raise NoPatchError(
                f"the folder has {format_bytes(size_bytes)}, and a ConfigMap holds at most "
                f"{format_bytes(MAX_CONFIG_MAP_BYTES)}. Copy the folder into the image or onto a volume, at a path of "
                "your own, and set the variables to that path"
            )
        workload = value_at(patcher.original.documents, place[: place.index("spec")])
        namespace = as_text(mapping_at(workload, "metadata").get("namespace"))
        write_atomically(self.config_map_path, config_map.text(self.folder, namespace))
        return config_map

    def _naming(self, patcher: Patcher) -> Iterator[str]:
        """The words that make `verify` read the patched file as `tune` read it."""
        choice = self.file.choice
        if choice and patcher.reading.documents is None:  # a line's number, which the patch has moved
            choice = patcher.reading.commands[patcher.chosen[0]].site.names[0]
        yield self.file.name + (f"#{choice}" if choice else "")
        if self.file.engine:
            yield f"--engine={self.file.engine}"
        own_places = [Path(self.file.name).parent.absolute(), *(self.launch.mounts or {}).values()]
        for flag in self.launch.own_flags:  # the file itself leads to a model there, on any machine
            name, _, value = flag.partition("=")
            if name != "--hf-config-path" or not any(map(Path(value).is_relative_to, own_places)):
                yield flag
        known = serve_words(self.launch)
        for name, value in self.file.pinned.items():
            assignment = f"{name}={value}"
            if assignment in known:
                yield assignment
            elif name in patcher.original.used_names:
                yield assignment if value in known else f"{name}=${name}"

    def _beside(self, patcher: Patcher) -> Iterator[str]:
        """The engine's flags that were given beside the file."""
        own = patcher.original.launches[patcher.chosen[0]].arguments
        for argument in self.launch.arguments:
            if argument not in own and argument.key not in self.change.flags:
                yield from (str(word) for word in storable_words(argument) if HIDDEN not in word)
