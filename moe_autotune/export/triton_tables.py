"""The tables of Triton configurations that vLLM and SGLang load: their paths, their rows and what switches them on."""

import importlib.util
import json
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import combinations, pairwise
from pathlib import Path

from moe_autotune.backends.engine_space import Config, EngineTritonSpace, down_config, up_config
from moe_autotune.buckets import MAX_TOKENS, bucket_ladder
from moe_autotune.cache import TacticCache
from moe_autotune.export.provenance import Export
from moe_autotune.files import read_text, write_atomically
from moe_autotune.tactic import Tactic
from moe_autotune.units import MIB

TRITON_BACKENDS = {"vllm": "vllm_triton", "sglang": "sglang_triton"}
_FOLDER_VARIABLES = {"vllm": "VLLM_TUNED_CONFIG_FOLDER", "sglang": "SGLANG_MOE_CONFIG_DIR"}
_BACKEND_FLAGS = {"vllm": "--moe-backend", "sglang": "--moe-runner-backend"}
_BUNDLED_FOLDERS = {
    "vllm": "model_executor/layers/fused_moe/configs",
    "sglang": "srt/layers/moe/moe_runner/triton_utils/configs",
}
_MAX_TABLE_BYTES = 4 * MIB

Table = dict[int, Config]


def _table_path(cache: TacticCache, engine: str) -> str:
    """Where the engine looks for the cache's first GEMM, within the exported folder."""
    name = _space(cache, engine).table_name()
    return f"configs/{_version_folder(cache)}/{name}" if engine == "sglang" else name


def table_texts(cache: TacticCache, engine: str) -> dict[str, str]:
    """Each file for one cache, by its path within the exported folder."""
    rows, path = _rows(cache, engine), _table_path(cache, engine)
    texts = {path: _table_text(rows, up_config)}
    if engine == "sglang":  # without it the second GEMM would take the first one's USE_TMA, which was never timed
        texts[_down_name(path)] = _table_text(rows, down_config)
    return texts


def table_collisions(caches: Sequence[TacticCache]) -> list[str]:
    """The pairs of caches that need one file name, which holds no hidden size, top-k, EP size or activation."""
    named = [
        (_space(cache, engine).table_name(), engine, cache)
        for engine, backend in TRITON_BACKENDS.items()
        for cache in caches
        if backend in cache.backends
    ]
    return [
        f"[{_origin(first)}] and [{_origin(second)}] collide: {engine} reads {name} for both. "
        "Export each cache file to a folder of its own"
        for (name, engine, first), (*other, second) in combinations(named, 2)
        if other == [name, engine]
    ]


def _origin(cache: TacticCache) -> str:
    return f"{cache.problem} on {cache.environment.device.name}"


def export_tables(caches: Sequence[TacticCache], engine: str, folder: Path) -> Export:
    """Write each cache's tables. The caller has checked for `table_collisions`."""
    texts = {folder / path: text for cache in caches for path, text in table_texts(cache, engine).items()}
    for path, text in texts.items():
        write_atomically(path, text)
    return Export(
        backend=TRITON_BACKENDS[engine],
        files=tuple(texts),
        environment={_FOLDER_VARIABLES[engine]: str(folder)},
        flags=(_BACKEND_FLAGS[engine], "triton"),
        notes=tuple(dict.fromkeys(note for cache in caches for note in _notes(cache, engine))),
    )


def _notes(cache: TacticCache, engine: str) -> list[str]:
    space = _space(cache, engine)
    cap = cache.backends[space.name].buckets[-1]
    notes = [f"Batches above {cap:,} tokens keep the engine's own choice."]
    if _bundled_root(engine) is None:
        notes.append(
            f"{engine} is not installed here, so that choice is its built-in default. Export where it is installed "
            "to keep the rows of any table that it bundles."
        )
    if engine == "sglang":
        notes.append("SGLANG_MOE_CONFIG_DIR hides SGLang's bundled tables: export a draft model's to this folder too.")
    elif _bundled_table(cache, engine, _down_name(space.table_name())):
        notes.append("vLLM bundles a table for this shape's second GEMM, which stays in use and was not timed.")
    notes.append("Batch-invariant and deterministic modes ignore these tables.")
    return notes


def _rows(cache: TacticCache, engine: str) -> dict[int, Tactic]:
    """Rows whose nearest key gives each batch its own bucket's winner, and above the cap the engine's choice.

    The engine takes the nearest key where we take the next bucket up. A key on both sides of every change makes
    the two agree, so that no tactic serves a size outside the bucket that it was checked for.
    """
    backend = TRITON_BACKENDS[engine]
    tuned = dict(zip(cache.backends[backend].buckets, cache.tactics(backend), strict=True))
    cap = max(tuned)
    default, landmarks = _engine_choice(cache, engine)
    rows = dict(tuned)
    for low, high in pairwise(tuned):
        if tuned[low] != tuned[high]:
            rows[low + 1] = tuned[high]
    rows[cap + 1] = default(cap + 1)
    for low, high in pairwise(sorted({cap + 1, *(tokens for tokens in landmarks if tokens > cap)})):
        while default(low) != default(high):
            before = default(low)
            low += bisect_left(range(low, high), True, key=lambda tokens: default(tokens) != before)
            rows |= {low - 1: before, low: default(low)}
    return dict(sorted(rows.items()))


def _engine_choice(cache: TacticCache, engine: str) -> tuple[Callable[[int], Tactic], list[int]]:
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


def _bundled_table(cache: TacticCache, engine: str, name: str) -> Table:
    """The installed engine's own table of that name, read without importing the engine; empty if it has none."""
    if (root := _bundled_root(engine)) is None:
        return {}
    folders = [root]
    if engine == "sglang":  # this Triton's folder, then the newest that has the table
        newest_first = sorted(root.glob("triton_*"), key=lambda folder: _numbers(folder.name), reverse=True)
        folders = [root / _version_folder(cache), *newest_first]
    for folder in folders:
        if (folder / name).is_file():
            table = json.loads(read_text(folder / name, _MAX_TABLE_BYTES))
            return {int(key): row for key, row in table.items() if key.isdigit()}
    return {}


def _bundled_root(engine: str) -> Path | None:
    spec = importlib.util.find_spec(engine)
    return Path(spec.origin).parent / _BUNDLED_FOLDERS[engine] if spec and spec.origin else None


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


def _space(cache: TacticCache, engine: str) -> EngineTritonSpace:
    space = cache.space(TRITON_BACKENDS[engine])
    assert isinstance(space, EngineTritonSpace)
    return space
