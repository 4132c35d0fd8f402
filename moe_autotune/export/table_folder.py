"""Writing tables into an export's folder without replacing a file that no export wrote."""

import contextlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from moe_autotune.core.errors import InputError
from moe_autotune.core.files import exists, read_text, write_atomically
from moe_autotune.core.units import MIB
from moe_autotune.export.provenance import Provenance, check_inside, content_digest, text_digest

# The digests of tables that an export set out to write. It outlives one that is stopped, as by a full disk.
_UNFINISHED_NAME = ".moe-autotune-export.unfinished"
_WRITERS = 16  # an export for SGLang holds hundreds of tables, and each write waits for the disk


class TableFolder:
    def __init__(self, folder: Path, texts: Mapping[str, str], earlier: Provenance | None) -> None:
        """`texts` holds the new tables by their paths, and `earlier` is the record of the folder's last export."""
        for name in texts:
            check_inside(name)
        self._folder = folder
        self._texts = texts
        self._earlier = earlier.files if earlier else {}
        self._unfinished_path = folder / _UNFINISHED_NAME
        self.digests = {name: text_digest(text) for name, text in texts.items()}

    def refuse_strangers(self) -> None:
        for name in self._texts:
            if os.path.lexists(self._folder / name) and not self._is_ours(name):
                raise InputError(
                    f"{self._folder / name} exists, and is not as an earlier export left it. "
                    "Pass --overwrite to replace it, or choose another folder."
                )

    def write(self, record: Provenance) -> None:
        """Write the new tables, remove ours that are not among them, and save the export's record."""
        if self._texts:
            write_atomically(self._unfinished_path, " ".join([*self._unfinished(), *self.digests.values()]))
        with ThreadPoolExecutor(_WRITERS) as writers:
            list(writers.map(write_atomically, (self._folder / name for name in self._texts), self._texts.values()))
        for name in self._earlier.keys() - self._texts.keys():
            if self._is_ours(name):  # SGLang would go on reading the folder of an earlier Triton
                with contextlib.suppress(OSError):
                    (self._folder / name).unlink()
        record.save(self._folder)
        with contextlib.suppress(OSError):
            self._unfinished_path.unlink()

    def _is_ours(self, name: str) -> bool:
        try:
            digest = content_digest(self._folder / name)
        except InputError:
            return False
        return digest in (self._earlier.get(name), self.digests.get(name)) or digest in self._unfinished()

    def _unfinished(self) -> list[str]:
        return read_text(self._unfinished_path, MIB).split() if exists(self._unfinished_path) else []
