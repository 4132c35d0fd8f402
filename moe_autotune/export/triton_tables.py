"""The tables of Triton configurations that vLLM and SGLang load: their paths, their rows and what switches them on."""

import functools
import importlib.util
import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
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
        return {path: text for cache in caches for path, text in CacheTables(cache, self._engine).texts().items()}

    def write(self, caches: Caches, folder: Path, merge_into: Path | None) -> Export:
        notes = [note for cache in caches for note in CacheTables(cache, self._engine).notes()]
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
            name = CacheTables(cache, self._engine).name
            first = holders.setdefault(name, cache)
            if first is not cache:
                reason = (
                    f"[{_origin(first)}] and [{_origin(cache)}] collide: {self.engine} reads {name} for both. "
                    "Export each cache file to a folder of its own"
                )
                collisions.append(Collision(first, reason))
        return collisions

    def misreading(self, cache: TacticCache, problem: Problem, device: Device) -> str | None:
        tuned = CacheTables(cache, self._engine).space
        served = type(tuned)(problem, device)
        if served.unsupported() or served.table_name() != tuned.table_name():
            return None
        return f"The engine would load {tuned.table_name()}, which was tuned for [{cache.problem}]"


class CacheTables:
    """One cache's tables for an engine."""

    def __init__(self, cache: TacticCache, engine: Engine) -> None:
        space = cache.space(engine.triton_backend)
        assert isinstance(space, EngineTritonSpace)
        self.space = space
        self.name = space.table_name()
        self._down_name = self.name.removesuffix(".json") + "_down.json"
        self._cache = cache
        self._result = cache.backends[space.name]
        self._engine = engine
        # Numbers only: SGLang raises on any other folder name, and falls back to this one from a local build's.
        numbers = _numbers(cache.environment.versions.get("triton", ""))[:3] or [0]
        self._version_folder = "_".join(["triton", *map(str, numbers)])

    def texts(self) -> dict[str, str]:
        """By their paths within the exported folder. Their names hold the device's, which is text from a file."""
        if "/" in self.name or not self.name.isprintable() or len(self._down_name.encode()) > _MAX_NAME_BYTES:
            raise InputError(
                f"The cache's device name, {self.space.device.name!r:.60}, cannot be part of a file's name. "
                "Tune again on the serving GPU."
            )
        folder = f"configs/{self._version_folder}/" if self._engine.tables.by_triton_version else ""
        rows = self._rows()
        texts = {folder + self.name: _table_text(rows, up_config)}
        if self.space.configures_down:  # or else the second GEMM would take the first one's USE_TMA, untimed
            texts[folder + self._down_name] = _table_text(rows, down_config)
        return texts

    def notes(self) -> Iterator[str]:
        engine = self._engine
        yield f"Batches above {self._result.buckets[-1]:,} tokens keep the engine's own choice."
        if _bundled_root(engine) is None:
            yield (
                f"{engine.name} is not installed here, so that choice is its built-in default. Export where it is "
                "installed to keep the rows of any table that it bundles."
            )
        if engine.tables.hides_bundled:
            yield (
                f"{engine.tables.folder_variable} hides {engine.title}'s bundled tables, so the export holds copies of "
                f"all the others. Export again when you upgrade {engine.title}."
            )
        elif self._bundled(self._down_name):
            yield f"{engine.title} bundles a table for this shape's second GEMM, which stays in use and was not timed."
        yield "Batch-invariant and deterministic modes ignore these tables."

    def _rows(self) -> dict[int, Tactic]:
        """Rows whose nearest key gives each batch its bucket's winner, and the engine's choice where nothing beat it.

        The engine takes the nearest key where we take the next bucket up. A key on both sides of every change makes
        the two agree, so that no tactic serves a size outside the bucket that it was checked for.
        """
        buckets, winners = self._result.buckets, self._cache.tactics(self.space.name)
        default, landmarks = self._engine_choice()

        @functools.cache
        def served(tokens: int) -> Tactic:
            index = bisect_left(buckets, tokens)
            if index == len(buckets):
                return default(tokens)
            keeps_finer_rows = winners[index] == default(buckets[index]) and not self._result.settings.get("deny")
            return default(tokens) if keeps_finer_rows else winners[index]

        rows = {tokens: served(tokens) for tokens in (*buckets, buckets[-1] + 1)}
        for low, high in pairwise(sorted({*rows, *(tokens + 1 for tokens in buckets), *landmarks})):
            while served(low) != served(high):
                before = served(low)
                low += bisect_left(range(low, high), True, key=lambda tokens: served(tokens) != before)
                rows |= {low - 1: before, low: served(low)}
        return dict(sorted(rows.items()))

    def _engine_choice(self) -> tuple[Callable[[int], Tactic], list[int]]:
        """What the engine uses without us, and sizes between which that never changes and then changes back."""
        space = self.space
        up = self._bundled(self.name)
        down = (self._bundled(self._down_name) or up) if space.configures_down else {}

        def choice(tokens: int) -> Tactic:
            tactic = space.tactic_from(_nearest(up, tokens) or space.heuristic(tokens), _nearest(down, tokens))
            return space.default(tokens) if space.rejects(tactic, tokens) else tactic

        return choice, [*bucket_ladder(MAX_TOKENS), *up, *down]

    def _bundled(self, name: str) -> Table:
        """The installed engine's own table of that name, read without importing the engine; empty if it has none."""
        if (root := _bundled_root(self._engine)) is None:
            return {}
        folders = [root]
        if self._engine.tables.by_triton_version:  # this Triton's folder, then the newest that has the table
            newest_first = sorted(root.glob("triton_*"), key=lambda folder: _numbers(folder.name), reverse=True)
            folders = [root / self._version_folder, *newest_first]
        for folder in folders:
            if (folder / name).is_file():
                table = json.loads(read_text(folder / name, _MAX_TABLE_BYTES))
                return {int(key): row for key, row in table.items() if key.isdigit()}
        return {}


def _origin(cache: TacticCache) -> str:
    return f"{cache.problem} on {cache.environment.device.name}"


def _nearest(table: Table, tokens: int) -> Config | None:
    return table[min(table, key=lambda key: abs(key - tokens))] if table else None


def _bundled_root(engine: Engine) -> Path | None:
    spec = importlib.util.find_spec(engine.name)
    return Path(spec.origin).parent / engine.tables.bundled_folder if spec and spec.origin else None


def _table_text(rows: dict[int, Tactic], config: Callable[[Config], Config]) -> str:
    return json.dumps({str(tokens): config(tactic.params) for tokens, tactic in rows.items()}, indent=4) + "\n"


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,9}", text)]
