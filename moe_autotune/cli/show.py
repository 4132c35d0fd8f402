"""`moe-autotune show`."""

from pathlib import Path

import click

from moe_autotune.cache import TacticCache
from moe_autotune.cache.folder import cache_paths
from moe_autotune.cli.output import console, json_option, note, print_json
from moe_autotune.files import write_atomically
from moe_autotune.records import to_record


@click.command()
@click.argument("sources", metavar="CACHE...", nargs=-1, required=True)
@click.option("--rejections", is_flag=True, help="List each rejected tactic, with its reason.")
@click.option("--html", "page", type=Path, metavar="FILE", help="Also write a self-contained page with plots.")
@json_option
def show(sources: tuple[str, ...], rejections: bool, page: Path | None, as_json: bool) -> None:
    """Print a cache, or each cache in a folder."""
    caches = {path: TacticCache.load(path) for source in sources for path in cache_paths(source)}
    if page:
        from moe_autotune.report.cache_page import cache_page

        if page.suffix.lower() not in (".html", ".htm"):  # or a slip would overwrite a cache
            page /= "report.html"
        write_atomically(page, cache_page(list(caches.values())))
        note(f"Wrote {page}")
    if as_json:
        print_json({"caches": [{"path": str(path), **to_record(cache)} for path, cache in caches.items()]})
        return
    from moe_autotune.report.cache_screen import print_cache

    for path, cache in caches.items():
        print_cache(console(), cache, path, rejections=rejections)
