"""The advice in a folder of caches: a file for the last advice on each problem, and a page that shows it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from moe_autotune.advice.record import ADVICE_SUFFIX, Advice, Decision, Shipment
from moe_autotune.cache import TacticCache
from moe_autotune.cache.folder import file_stem
from moe_autotune.core.errors import InputError
from moe_autotune.core.files import exists, keep_copy, write_atomically, write_error
from moe_autotune.core.versions import installed_versions


def save_advice(advice: Advice, caches: Sequence[TacticCache], folder: Path) -> Path:
    """Returns the page's path."""
    from moe_autotune.advice.report import advice_parts
    from moe_autotune.report.cache_page import cache_page

    stem = file_stem(advice.problem, advice.measured_with.device)
    path = folder / (stem + ADVICE_SUFFIX)
    if advice.decision is Decision.UNKNOWN and _has_a_decision(path):
        keep_copy(path)
    advice.save(path)
    _remove_earlier_shipment(advice, folder)
    page = folder / f"{stem}.html"
    write_atomically(page, cache_page([(cache, {}) for cache in caches], advice_parts(advice)))
    return page


def shipment_paths(advice: Advice, folder: Path) -> tuple[Path, Path]:
    """Of its patch and its ConfigMap."""
    stem = file_stem(advice.problem, advice.measured_with.device)
    return folder / f"{stem}.patch", folder / f"{stem}.configmap.yaml"


def _remove_earlier_shipment(advice: Advice, folder: Path) -> None:
    """What is no longer advised must not lie there to be applied. The folder stays, since a server may read it."""
    shipment = advice.shipment or Shipment()
    for path, is_advised in zip(shipment_paths(advice, folder), (shipment.patch, shipment.config_map), strict=True):
        if not is_advised and exists(path):
            try:
                path.unlink()
            except OSError as error:
                raise write_error(path, error) from None


def load_advice(caches: Mapping[Path, TacticCache], note: Callable[[str], object]) -> list[Advice]:
    """What lies beside those caches. A damaged file costs only itself."""
    paths = [
        path.with_name(file_stem(cache.problem, cache.environment.device) + ADVICE_SUFFIX)
        for path, cache in caches.items()
    ]
    found = []
    for path in filter(exists, dict.fromkeys(paths)):
        try:
            found.append(_with_age(Advice.load(path)))
        except InputError as error:
            note(str(error))
    return found


def _has_a_decision(path: Path) -> bool:
    try:
        return Advice.load(path).decision is not Decision.UNKNOWN
    except InputError:
        return False


def _with_age(advice: Advice) -> Advice:
    here = installed_versions()
    changed = [name for name, version in advice.measured_with.versions.items() if here.get(name) != version]
    if not changed:
        return advice
    warning = (
        f"It was measured with another {', '.join(changed)} than is installed here, and may not hold for this one."
    )
    return replace(advice, notes=(warning, *advice.notes))
