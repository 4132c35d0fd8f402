"""Runs one asker on several releases, each in a fork: `python -m tests.releases.asking MODULE OUT FOLDER...`.

An asker imports its engine only inside functions. It has `ask()`, which returns a flat mapping of JSON values, and may
have `NEEDS_STAND_IN`, and `PRELOADED`: libraries that are imported once for all releases.
"""

import importlib.util
import json
import multiprocessing
import sys
from pathlib import Path


def main(name, out, *folders):
    asker = importlib.import_module(name)
    for library in getattr(asker, "PRELOADED", ()):
        importlib.import_module(library)
    for folder in map(Path, folders):
        print(f"Asking {folder.name}: {name}", file=sys.stderr, flush=True)
        child = multiprocessing.get_context("fork").Process(target=_answer, args=(asker, folder, Path(out)))
        child.start()
        child.join()


def _answer(asker, folder, out):
    engine = folder.name.partition("-")[0]
    assert engine not in sys.modules, f"{engine} was imported before the release was chosen"
    sys.path.insert(0, str(folder))
    answer = asker.ask()
    origin = Path(importlib.util.find_spec(engine).origin)
    assert origin.is_relative_to(folder), f"another {engine} than {folder} answered"
    (out / f"{folder.name}.json").write_text(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
