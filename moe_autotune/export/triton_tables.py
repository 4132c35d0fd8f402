"""The tables of Triton configurations that vLLM and SGLang load: their paths, their rows and what switches them on."""

import importlib.util
import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path, PurePath

from moe_autotune.cache import TacticCache
from moe_autotune.core.buckets import MAX_TOKENS, bucket_ladder
from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError
from moe_autotune.core.files import exists, read_text
from moe_autotune.core.problem import Problem
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import MIB
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.engine import Engine
from moe_autotune.engines.triton.space import Config, EngineTritonSpace, down_config, up_config
from moe_autotune.export.exporter import Caches, Collision, Exporter
from moe_autotune.export.provenance import Export
from moe_autotune.server.change import Change

_MAX_TABLE_BYTES = 4 * MIB
_MAX_NAME_BYTES = 255

Table = dict[int, Config]


class TableExporter(Exporter):
    """For the backend that tunes the engine's Triton kernel."""

    def __init__(self, engine: str) -> None:
        super().__init__(engine)
        self._engine = ENGINES[engine]
        self.name = self._engine.triton_backend
        self.folder_variable = self._engine.tables.folder_variable
        self.ignored_under = (self._engine.deployment.deterministic_switch,)

    def tables(self, caches: Caches) -> dict[str, str]:
        tuned = self._tuned_tables(caches)
        if not self._engine.tables.hides_bundled:
            return tuned
        if _bundled_root(self._engine) is None:
            raise InputError(
                f"{self.folder_variable} hides the tables that {self._engine.title} bundles, so an export must hold "
                f"copies of them. Export where {self._engine.title} is installed."
            )
        copies = {name: read_text(path, _MAX_TABLE_BYTES) for name, path in self._hidden_tables(tuned).items()}
        return copies | tuned

    def damage(self, caches: Caches, folder: Path) -> list[str]:
        hidden = self._hidden_tables(self._tuned_tables(caches))
        if missing := sum(not exists(folder / name) for name in hidden):
            return [f"The export would hide {missing} of the tables that the installed {self._engine.title} bundles"]
        return []

    def _hidden_tables(self, tuned: Iterable[str]) -> dict[str, Path]:
        """The bundled tables that the folder's variable hides and ours do not replace, by their paths."""
        root = _bundled_root(self._engine)
        if root is None or not self._engine.tables.hides_bundled:
            return {}
        # In any Triton's folder, or a copy could come before ours.
        replaced = {PurePath(path).name for path in tuned}
        paths = [path for path in sorted(root.rglob("E=*.json")) if path.name not in replaced]
        return {str(path.relative_to(root.parent)): path for path in paths}

    def _tuned_tables(self, caches: Caches) -> dict[str, str]:
        return {path: text for cache in caches for path, text in table_texts(cache, self._engine).items()}

    def write(self, caches: Caches, folder: Path, merge_into: Path | None) -> Export:
        notes = [note for cache in caches for note in _notes(cache, self._engine)]
        return Export(
            backend=self.name,
            files=tuple(folder / path for path in self._tuned_tables(caches)),
            change=Change(variables={self._engine.tables.folder_variable: str(folder)}) | self._engine.naming("triton"),
            notes=tuple(dict.fromkeys(notes)),
        )

    def collisions(self, caches: Caches) -> list[Collision]:
        """A table's name holds no hidden size, top-k, EP size or activation."""
        holders: dict[str, TacticCache] = {}
        collisions = []
        for cache in caches:
            name = _space(cache, self._engine).table_name()
            first = holders.setdefault(name, cache)
            if first is not cache:
                reason = (
                    f"[{_origin(first)}] and [{_origin(cache)}] collide: {self.engine} reads {name} for both. "
                    "Export each cache file to a folder of its own"
                )
                collisions.append(Collision(first, reason))
        return collisions

    def misreading(self, cache: TacticCache, problem: Problem, device: Device) -> str | None:
        tuned = _space(cache, self._engine)
        served = type(tuned)(problem, device)
        if served.unsupported() or served.table_name() != tuned.table_name():
            return None
        return f"The engine would load {tuned.table_name()}, which was tuned for [{cache.problem}]"


def table_texts(cache: TacticCache, engine: Engine) -> dict[str, str]:
    """Each file for one cache, by its path within the exported folder."""
    name = _table_name(cache, engine)
    path = f"configs/{_version_folder(cache)}/{name}" if engine.tables.by_triton_version else name
    rows = _rows(cache, engine)
    texts = {path: _table_text(rows, up_config)}
    if _space(cache, engine).configures_down:  # or else the second GEMM would take the first one's USE_TMA, untimed
        texts[_down_name(path)] = _table_text(rows, down_config)
    return texts


def _table_name(cache: TacticCache, engine: Engine) -> str:
    """It holds the device's name, which is text from a file."""
    name = _space(cache, engine).table_name()
    if "/" in name or not name.isprintable() or len(_down_name(name).encode()) > _MAX_NAME_BYTES:
        raise InputError(
            f"The cache's device name, {cache.environment.device.name!r:.60}, cannot be part of a file's name. "
            "Tune again on the serving GPU."
        )
    return name


def _origin(cache: TacticCache) -> str:
    return f"{cache.problem} on {cache.environment.device.name}"


def _notes(cache: TacticCache, engine: Engine) -> list[str]:
    space = _space(cache, engine)
    cap = cache.backends[space.name].buckets[-1]
    notes = [f"Batches above {cap:,} tokens keep the engine's own choice."]
    if _bundled_root(engine) is None:
        notes.append(
            f"{engine.name} is not installed here, so that choice is its built-in default. Export where it is "
            "installed to keep the rows of any table that it bundles."
        )
    if engine.tables.hides_bundled:
        notes.append(
            f"{engine.tables.folder_variable} hides {engine.title}'s bundled tables, so the export holds copies of "
            f"all the others. Export again when you upgrade {engine.title}."
        )
    elif _bundled_table(cache, engine, _down_name(space.table_name())):
        notes.append(
            f"{engine.title} bundles a table for this shape's second GEMM, which stays in use and was not timed."
        )
    notes.append("Batch-invariant and deterministic modes ignore these tables.")
    return notes


def _rows(cache: TacticCache, engine: Engine) -> dict[int, Tactic]:
    """Rows whose nearest key gives each batch its own bucket's winner, and the engine's choice where nothing beat it.

    The engine takes the nearest key where we take the next bucket up. A key on both sides of every change makes
    the two agree, so that no tactic serves a size outside the bucket that it was checked for.
    """
    result = cache.backends[engine.triton_backend]
    buckets, winners = result.buckets, cache.tactics(engine.triton_backend)
    default, landmarks = _engine_choice(cache, engine)

    def served(tokens: int) -> Tactic:
        index = bisect_left(buckets, tokens)
        if index == len(buckets):
            return default(tokens)
        keeps_finer_rows = winners[index] == default(buckets[index]) and not result.settings.get("deny")
        return default(tokens) if keeps_finer_rows else winners[index]

    rows = {tokens: served(tokens) for tokens in (*buckets, buckets[-1] + 1)}
    for low, high in pairwise(sorted({*rows, *(tokens + 1 for tokens in buckets), *landmarks})):
        while served(low) != served(high):
            before = served(low)
            low += bisect_left(range(low, high), True, key=lambda tokens: served(tokens) != before)
            rows |= {low - 1: before, low: served(low)}
    return dict(sorted(rows.items()))


def _engine_choice(cache: TacticCache, engine: Engine) -> tuple[Callable[[int], Tactic], list[int]]:
    """What the engine uses without us, and sizes between which that never changes and then changes back."""
    space = _space(cache, engine)
    up = _bundled_table(cache, engine, space.table_name())
    down = (_bundled_table(cache, engine, _down_name(space.table_name())) or up) if space.configures_down else {}

    def choice(tokens: int) -> Tactic:
        tactic = space.tactic_from(_nearest(up, tokens) or space.heuristic(tokens), _nearest(down, tokens))
        return space.default(tokens) if space.rejects(tactic, tokens) else tactic

    return choice, [*bucket_ladder(MAX_TOKENS), *up, *down]


def _nearest(table: Table, tokens: int) -> Config | None:
    return table[min(table, key=lambda key: abs(key - tokens))] if table else None


def _bundled_table(cache: TacticCache, engine: Engine, name: str) -> Table:
    """The installed engine's own table of that name, read without importing the engine; empty if it has none."""
    if (root := _bundled_root(engine)) is None:
        return {}
    folders = [root]
    if engine.tables.by_triton_version:  # this Triton's folder, then the newest that has the table
        newest_first = sorted(root.glob("triton_*"), key=lambda folder: _numbers(folder.name), reverse=True)
        folders = [root / _version_folder(cache), *newest_first]
    for folder in folders:
        if (folder / name).is_file():
            table = json.loads(read_text(folder / name, _MAX_TABLE_BYTES))
            return {int(key): row for key, row in table.items() if key.isdigit()}
    return {}


def _bundled_root(engine: Engine) -> Path | None:
    spec = importlib.util.find_spec(engine.name)
    return Path(spec.origin).parent / engine.tables.bundled_folder if spec and spec.origin else None


def _table_text(rows: dict[int, Tactic], config: Callable[[Config], Config]) -> str:
    return json.dumps({str(tokens): config(tactic.params) for tokens, tactic in rows.items()}, indent=4) + "\n"


def _version_folder(cache: TacticCache) -> str:
    # Numbers only: SGLang raises on any other folder name, and falls back to this one from a local build's.
    numbers = _numbers(cache.environment.versions.get("triton", ""))[:3] or [0]
    return "_".join(["triton", *map(str, numbers)])


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,9}", text)]


def _down_name(name: str) -> str:
    return name.removesuffix(".json") + "_down.json"


def _space(cache: TacticCache, engine: Engine) -> EngineTritonSpace:
    space = cache.space(engine.triton_backend)
    assert isinstance(space, EngineTritonSpace)
    return space
