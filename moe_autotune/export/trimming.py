"""A copy of one backend's part of an export, with only what a server reads of it."""

from dataclasses import replace
from pathlib import Path, PurePath

from moe_autotune.core.files import read_text
from moe_autotune.core.stored_format import MAX_STORED_BYTES
from moe_autotune.export.flashinfer_files import FILE_NAME, STORE_NAME
from moe_autotune.export.provenance import Export, Provenance
from moe_autotune.export.table_folder import TableFolder
from moe_autotune.planning.job import Job
from moe_autotune.server.change import Change


def write_trimmed(export: Export, source: Path, folder: Path, job: Job) -> Provenance:
    """From the export in `source`. The record is the one file in `folder` that is for `verify`, not for the server."""
    whole = Provenance.load(source)
    own = [str(path.relative_to(source)) for path in export.files]
    own = [name for name in own if PurePath(name).parts[0] not in (FILE_NAME, STORE_NAME)]  # the plugin reads neither
    # Where the folder hides the engine's own tables, it keeps our shape's, and for a draft model all of them.
    hides_tables = job.engine.tables.hides_bundled and job.engine.tables.folder_variable in export.environment
    needs_all = hides_tables and job.deployment.has_draft
    copies = []
    if hides_tables:
        subfolders = {PurePath(name).parts[0] for name in own}
        twins = {f"{PurePath(name).stem}_down.json" for name in own}
        tables = [name for name in whole.files if PurePath(name).parts[0] in subfolders]
        copies = [name for name in tables if needs_all or PurePath(name).name in twins]

    texts = {name: read_text(source / name, MAX_STORED_BYTES) for name in (*own, *copies)}
    files = TableFolder(folder, texts, Provenance.find(folder))
    caches = tuple(cache for cache in whole.caches if cache.recommended == export.backend)
    record = Provenance(engine=whole.engine, caches=caches, files=files.digests, is_trimmed=not needs_all)
    files.write(record)
    return record


def moved_change(change: Change, source: Path, folder: Path) -> Change:
    """For the copy. The engine would write to FlashInfer's store, which the plugin makes needless."""
    variables = {name: value for name, value in change.variables.items() if value != str(source / STORE_NAME)}
    moved = {name: str(folder) for name, value in variables.items() if value == str(source)}
    return replace(change, variables=variables | moved)
