"""`moe-autotune export`."""

import shlex
from pathlib import Path

import click

from moe_autotune.cli.output import json_option, print_json
from moe_autotune.core.values import key_name
from moe_autotune.export.exporter import export_engines
from moe_autotune.export.provenance import Export
from moe_autotune.export.writer import Exported, export_caches

_MOST_FILES_LISTED = 8


@click.command()
@click.argument("caches", metavar="CACHE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--engine", required=True, type=click.Choice(export_engines(), case_sensitive=False), help="Who loads the files."
)
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), metavar="DIR", help="Where to write.")
@click.option("--backend", metavar="NAME", help="Export only this backend. By default, all of the engine's own.")
@click.option(
    "--merge-into",
    type=click.Path(path_type=Path),
    help="A FlashInfer autotune file or folder that the engine wrote, to gain our entries and keep its others.",
)
@click.option("--overwrite", is_flag=True, help="Replace tables in DIR that no export wrote, or that were edited.")
@json_option
def export(
    caches: tuple[Path, ...],
    engine: str,
    output: Path,
    backend: str | None,
    merge_into: Path | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Write files that an unmodified engine loads, and print the settings that make it load them.

    CACHE is a cache, or a folder that `tune` wrote. Results for other problems that DIR already holds are kept.
    """
    merge_into = merge_into and merge_into.expanduser()
    backend = key_name(backend) if backend else None
    exported = export_caches(caches, engine, output, backend=backend, merge_into=merge_into, overwrite=overwrite)
    if as_json:
        exports = list(map(_record, exported.exports))
        print_json({"engine": engine, "folder": str(exported.folder), "exports": exports, "notes": exported.notes})
    else:
        click.echo("\n\n".join([*(_describe(each, exported) for each in exported.exports), *exported.notes]))


def _record(export: Export) -> dict[str, object]:
    return {
        "backend": export.backend,
        "files": list(map(str, export.files)),
        "environment": export.environment,
        "flags": export.flags,
        "notes": export.notes,
    }


def _describe(export: Export, exported: Exported) -> str:
    names = [str(path.relative_to(exported.folder)) for path in export.files if path.is_relative_to(exported.folder)]
    if len(names) > _MOST_FILES_LISTED:  # a store has a file for each entry
        names = list(dict.fromkeys("".join(name.partition("/")[:2]) for name in names))
    sections = {
        f"Wrote {export.backend} for {exported.engine} to {exported.folder}:": names,
        "Set on every node:": [f"export {name}={shlex.quote(value)}" for name, value in export.environment.items()],
        "Add to the serve command:": [shlex.join(export.flags)] if export.flags else [],
        "Notes:": list(export.notes),
    }
    return "\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)
