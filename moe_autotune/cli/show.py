"""`moe-autotune show`."""

import dataclasses
from collections import defaultdict
from pathlib import Path

import click

from moe_autotune.advice.folder import load_advice
from moe_autotune.bench.store import load_results, result_record
from moe_autotune.cache.selection import CacheSet, Results
from moe_autotune.cli.output import console, json_option, note, print_json
from moe_autotune.cli.visible_gpu import visible_gpu
from moe_autotune.core.files import write_atomically
from moe_autotune.core.records import to_record
from moe_autotune.core.versions import installed_versions
from moe_autotune.export.stored import Stored
from moe_autotune.export.verification import Verifier
from moe_autotune.report.standing import Standing, Standings


@click.command()
@click.argument("sources", metavar="CACHE...", nargs=-1, required=True)
@click.option("--rejections", is_flag=True, help="List each rejected tactic, with its reason.")
@click.option("--html", "page", type=Path, metavar="FILE", help="Also write a self-contained page with plots.")
@json_option
def show(sources: tuple[str, ...], rejections: bool, page: Path | None, as_json: bool) -> None:
    """Print a cache, or each in a folder, with its advice and benchmarks. Mark what would not serve here."""
    found = CacheSet.load(*sources)
    caches = {results.path: results.cache for results in found.results if results.path}
    damage = list(found.damage.values())
    if not caches:
        raise damage[0]
    standings = _standings(found)
    advices = load_advice(caches, note)
    folders = dict.fromkeys(path.parent for path in caches)
    benchmarks = [each for folder in folders for each in load_results(folder, note)]
    if page:
        from moe_autotune.advice.report import advice_parts
        from moe_autotune.bench.report import result_parts
        from moe_autotune.report.cache_page import cache_page

        if page.suffix.lower() not in (".html", ".htm"):  # or a slip would overwrite a cache
            page /= "report.html"
        first_parts = [part for advice in advices for part in advice_parts(advice)]
        first_parts += [part for result in benchmarks for part in result_parts(result)]
        write_atomically(page, cache_page([(cache, standings[path]) for path, cache in caches.items()], first_parts))
        note(f"Wrote {page}")
    if as_json:
        records = [{"path": str(path), **to_record(caches[path]), "standing": standings[path]} for path in caches]
        shown = {"caches": records, "advice": advices, "bench": list(map(result_record, benchmarks))}
        print_json({**shown, **({"error": str(damage[0])} if damage else {})})
    else:
        from moe_autotune.advice.report import print_advice, print_lines
        from moe_autotune.bench.report import result_lines
        from moe_autotune.report.cache_screen import print_cache

        for path, cache in caches.items():
            print_cache(console(), cache, path, standings[path], rejections=rejections)
        for advice in advices:
            print_advice(console(), advice)
        for result in benchmarks:
            print_lines(console(), ["", *result_lines(result)])
    if damage:
        raise damage[0]


def _standings(found: CacheSet) -> dict[Path | None, Standings]:
    on_cpu = Verifier(stored=Stored(Path(), found, ()), versions=installed_versions())
    on_gpu = dataclasses.replace(on_cpu, gpu=visible_gpu(found))
    standings: dict[Path | None, Standings] = defaultdict(dict)
    for results in found.results:
        verifier = on_gpu if results.cache.environment.device.is_gpu else on_cpu
        standings[results.path][results.backend] = _standing(results, verifier)
        for name, unread in results.cache.unread.items():
            standings[results.path][name] = Standing("unread", (unread.reason,))
    return standings


def _standing(results: Results, verifier: Verifier) -> Standing:
    here = verifier.environment_for(results)
    if differences := results.staleness(here):
        return Standing("stale", tuple(differences))
    served = verifier.served(results.backend, results.problem)
    if served and served is not results and served.cache.environment.device == results.cache.environment.device:
        return Standing("superseded", (f"{served.path} serves in its place",))
    if warning := results.warning(here):
        return Standing("other_kernels", (warning,))
    return Standing("valid")
