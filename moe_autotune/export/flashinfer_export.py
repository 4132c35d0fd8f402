"""Exporting CUTLASS tactics to FlashInfer's tuner, alone or inside vLLM or SGLang, and checking such an export."""

import contextlib
import itertools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from moe_autotune.backends.flashinfer_cutlass.call_forms import BACKEND, engine_refusal
from moe_autotune.backends.flashinfer_cutlass.space import release
from moe_autotune.cache import TacticCache
from moe_autotune.cache.folder import CACHE_SUFFIX, file_stem
from moe_autotune.environment import installed_versions
from moe_autotune.errors import InputError
from moe_autotune.export.flashinfer_files import ANY_VALUE, ManagedStore, SingleFile, TunerFile, find_tuner_files
from moe_autotune.export.flashinfer_keys import Key, flashinfer_version, tuner_entries
from moe_autotune.export.provenance import Export
from moe_autotune.formats import Precision
from moe_autotune.variables import CACHE_VARIABLE, EXPORT_SUBFOLDER

FILE_NAME = "flashinfer_autotune.json"
STORE_NAME = "flashinfer_store"

_STORE_FROM = (0, 7, 0)
# CUTLASS ids depend on none of these, but FlashInfer ignores a file that leaves one out.
_OTHER_LIBRARIES = ("cuda", "cublas", "cudnn", "cudnn_frontend", "cutlass_dsl")


def export_flashinfer(
    caches: Sequence[TacticCache], engine: str, folder: Path, *, merge_into: Path | None = None
) -> Export:
    """Write the single file and the managed store under `folder`, and for vLLM the caches that its plugin reads.

    `merge_into` is a file or folder that the engine wrote: it gains our entries in place, and keeps its others.
    Raises `InputError`, before writing anything, if the results could not take effect.
    """
    caches, folder = _with_results(caches), folder.absolute()
    for reason in _refusals(caches, engine):
        raise InputError(f"{reason}.")
    targets = _merge_targets(merge_into, caches, engine) if merge_into else []
    single, store = _own_file(folder, caches[0]), _own_store(folder, caches[0])
    files = [path for own in (single, store) if own for path in own.write(_entries(caches, engine))]
    if engine == "vllm":
        for cache in caches:
            files.append(_plugin_path(folder, cache))
            cache.save(files[-1])
    # The same entries for every rank, since vLLM discards files that differ in size.
    merged = _entries(caches, engine, [key for target in targets for key in target.stored_keys()])
    for target in targets:
        target.merge(merged)

    notes = [f"Merged {len(merged)} entries into {target.path}, keeping its others." for target in targets]
    if targets:
        notes.append("Each node has files of its own: merge on all of them, while the server is stopped.")
    if store:
        notes.append(
            "The managed store is named after this installation's CUDA libraries: export in the serving image."
        )
    elif not targets and release(version := flashinfer_version(caches[0])) >= _STORE_FROM:
        notes.append(f"No managed store was written, because that needs FlashInfer {version} installed here.")
    environment, flags, advice = _activation(caches, engine, folder, has_store=bool(store), merged=bool(targets))
    return Export(backend=BACKEND, files=tuple(files), environment=environment, flags=flags, notes=(*advice, *notes))


def check_flashinfer(caches: Sequence[TacticCache], engine: str, folder: Path) -> list[str]:
    """Why the export in `folder` would not deliver these caches' tactics. Other entries beside ours do no harm."""
    caches = _with_results(caches)
    if reasons := _refusals(caches, engine):
        return reasons
    entries = _entries(caches, engine)
    try:
        files: list[TunerFile] = [SingleFile.load(folder / FILE_NAME)]
        if (folder / STORE_NAME).is_dir():
            files += [each for each in find_tuner_files(folder / STORE_NAME) if not _mismatch(each, caches[0])]
        for cache in caches if engine == "vllm" else ():
            if TacticCache.load(path := _plugin_path(folder, cache)).tactics(BACKEND) != cache.tactics(BACKEND):
                reasons.append(f"{path} no longer has the exported tactics")
    except (InputError, KeyError) as error:
        return [str(error).rstrip(".")]
    for file in files:
        if mismatch := _mismatch(file, caches[0]):
            reasons.append(mismatch)
        elif lost := sum(not file.holds(key, tactic_id) for key, tactic_id in entries.items()):
            reasons.append(f"{file.path} has lost or changed {lost} of the {len(entries)} exported entries")
    return reasons


def flashinfer_collisions(caches: Sequence[TacticCache], engine: str = "flashinfer") -> list[str]:
    """The pairs of problems that need different ids under one key, in one environment."""
    keyed = [(cache, tuner_entries(cache, engine)) for cache in caches if BACKEND in cache.backends]
    return [
        f"FlashInfer's keys cannot tell [{first.problem}] from [{second.problem}]. Export each to a folder of its own"
        for (first, ours), (second, theirs) in itertools.combinations(keyed, 2)
        if _identity(first) == _identity(second) and any(theirs.get(key, id_) != id_ for key, id_ in ours.items())
    ]


def _with_results(caches: Sequence[TacticCache]) -> list[TacticCache]:
    if not (usable := [cache for cache in caches if BACKEND in cache.backends]):
        raise InputError(f"There are no {BACKEND} results to export. Run `moe-autotune tune --backend {BACKEND}`.")
    return usable


def _refusals(caches: Sequence[TacticCache], engine: str) -> list[str]:
    reasons = [reason for cache in caches if (reason := engine_refusal(cache.problem, engine))]
    if len(places := {"{gpu} with FlashInfer {flashinfer_version}".format(**_identity(c)) for c in caches}) > 1:
        reasons.append(f"One FlashInfer export cannot serve {' and '.join(sorted(places))}. Export each on its own")
    if engine == "sglang" and len({cache.problem.deterministic for cache in caches}) > 1:
        reasons.append("SGLang is deterministic in all layers or in none. Export only caches of one kind")
    return reasons + flashinfer_collisions(caches, engine)


def _entries(caches: Sequence[TacticCache], engine: str, known_keys: Sequence[str] = ()) -> dict[Key, int]:
    return {key: id_ for cache in caches for key, id_ in tuner_entries(cache, engine, known_keys).items()}


def _identity(cache: TacticCache) -> dict[str, str]:
    """The fields of FlashInfer's metadata that the ids depend on."""
    return {"flashinfer_version": flashinfer_version(cache), "gpu": cache.environment.device.name}


def _mismatch(file: TunerFile, cache: TacticCache) -> str | None:
    for name, tuned in _identity(cache).items():
        if (stored := file.metadata.get(name, ANY_VALUE)) not in (tuned, ANY_VALUE):
            return f"{file.path} is for {name} {stored!r:.60}, but the tactics are for {tuned!r}"
    return None


def _merge_targets(path: Path, caches: Sequence[TacticCache], engine: str) -> list[TunerFile]:
    if engine == "vllm" and any(cache.problem.deterministic for cache in caches):
        raise InputError(
            "vLLM's own call always fuses finalize, so deterministic tactics need the plugin: do not merge."
        )
    if not (found := find_tuner_files(path.absolute())):
        raise InputError(f"{path} holds no FlashInfer autotune file or store. Start the engine once, so that it tunes.")
    # An engine's folder keeps the files of earlier versions and other GPUs too.
    if not (targets := [file for file in found if not _mismatch(file, caches[0])]):
        raise InputError(f"{_mismatch(found[0], caches[0])}. Tune in the serving image, on the serving GPU.")
    return targets


def _own_file(folder: Path, cache: TacticCache) -> SingleFile:
    with contextlib.suppress(InputError):  # FlashInfer may have saved other operators' entries into an earlier export
        if (earlier := SingleFile.load(folder / FILE_NAME)).metadata and not _mismatch(earlier, cache):
            return earlier
    metadata = {**_identity(cache), **{f"{library}_version": ANY_VALUE for library in _OTHER_LIBRARIES}}
    return SingleFile.new(folder / FILE_NAME, metadata)


def _own_store(folder: Path, cache: TacticCache) -> ManagedStore | None:
    """A store's name is a hash of exact library versions, which only the installed FlashInfer can give."""
    version = flashinfer_version(cache)
    if release(version) < _STORE_FROM or installed_versions().get("flashinfer") != version:
        return None
    try:
        with warnings.catch_warnings(record=True):  # its other kernels warn of deprecations, whatever the filters
            from flashinfer.autotuner.autotuner import _collect_metadata
    except Exception:  # a broken installation can raise anything, and the single file needs none
        return None
    return ManagedStore.new(folder / STORE_NAME, {**_collect_metadata(), "gpu": cache.environment.device.name})


def _plugin_path(folder: Path, cache: TacticCache) -> Path:
    return folder / EXPORT_SUBFOLDER / (file_stem(cache.problem, cache.environment) + CACHE_SUFFIX)


def _activation(
    caches: Sequence[TacticCache], engine: str, folder: Path, *, has_store: bool, merged: bool
) -> tuple[Mapping[str, str], tuple[str, ...], list[str]]:
    """The variables, flags and advice that make the export take effect."""
    deterministic = any(cache.problem.deterministic for cache in caches)
    environment, advice = {}, []
    if engine == "vllm":
        if not merged:
            environment[CACHE_VARIABLE] = str(folder)
            advice.append(f"{CACHE_VARIABLE} turns on the plugin, so install moe-autotune beside vLLM on every node.")
            if has_store and not deterministic and all(c.problem.tp_size == c.problem.ep_size == 1 for c in caches):
                environment["VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"] = str(folder / STORE_NAME)
                advice.append("On one GPU the store alone delivers the tactics, though not the smaller workspace.")
            advice.append(f"Never put {FILE_NAME} in place of vLLM's own file: it would then tune no other operator.")
        # Left alone, vLLM gives gpt-oss the kernel for bf16 input, which Blackwell does not have.
        has_mxfp4 = any(cache.problem.precision is Precision.MXFP4 for cache in caches)
        mxfp8_input = ("--quantization-config.moe.activation", "mxfp8") if has_mxfp4 else ()
        return environment, ("--moe-backend", BACKEND, *mxfp8_input), advice
    if engine == "sglang":
        environment["SGLANG_FLASHINFER_MOE_FUSED_FINALIZE"] = "0" if deterministic else "1"
        if not deterministic:
            advice.append("These tactics need fused finalize. To keep SGLang's default, tune with --deterministic.")
        if not merged:
            advice.append(
                "Not in effect yet: SGLang names its store after a hash of its settings. Start it once with these "
                "settings, then export again with --merge-into ~/.cache/sglang/flashinfer/autotune "
                "(or the same folder under SGLANG_CACHE_DIR)."
            )
        return environment, ("--moe-runner-backend", BACKEND), advice
    advice.append(f"Call under flashinfer.autotune(False, cache={str(folder / FILE_NAME)!r}).")
    if has_store:
        environment["FLASHINFER_AUTOTUNE_CACHE_DIR"] = str(folder / STORE_NAME)
        advice.append("Or set the variable and call under flashinfer.autotune_v2(mode='replay').")
    if deterministic:
        advice.append("Pass use_fused_finalize=False, as these tactics were tuned.")
    return environment, (), advice
