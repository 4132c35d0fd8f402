"""Reading and writing whole files safely."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
from pathlib import Path

from moe_autotune.core.errors import InputError
from moe_autotune.core.units import format_bytes


def exists(path: Path) -> bool:
    """As `Path.exists`, which raises on a name that is too long or a folder that is closed to us."""
    return os.path.exists(path)  # noqa: PTH110


def read_text(path: Path, max_bytes: int, *, keeps_line_ends: bool = False) -> str:
    """A Unicode text file, refused beyond `max_bytes`."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise read_error(path, error) from None
    return decode_text(data, path, max_bytes, keeps_line_ends=keeps_line_ends)


def decode_text(data: bytes, path: object, max_bytes: int, *, keeps_line_ends: bool = False) -> str:
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {format_bytes(max_bytes)}.", "Is it the right file?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text (at byte {error.start}).", "Save it as UTF-8.") from None
    return text if keeps_line_ends else text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace a file so that readers see the old content or the new, never a part. Creates its folder."""
    # Not tempfile, whose files only their owner can read: servers often run as another user.
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise write_error(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def keep_copy(path: Path) -> Path:
    """Copy a file that is about to be replaced to a name beside it that nothing has, and return that."""
    names = (path.with_name(f"{path.name}.kept-{number}") for number in itertools.count(1))
    copy = next(name for name in names if not os.path.lexists(name))
    try:
        if os.access(path, os.R_OK) and not path.is_dir():
            shutil.copy2(path, copy)
        else:
            path.rename(copy)
    except OSError as error:
        raise write_error(copy, error) from None
    return copy


def read_error(path: object, error: OSError | ValueError) -> InputError:
    return InputError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.", "Check the path.")


def write_error(path: Path, error: OSError) -> InputError:
    if isinstance(error, FileExistsError | NotADirectoryError):
        return InputError(f"Cannot write {path}: a file stands where its folder should be, so choose another folder.")
    return InputError(f"Cannot write {path}: {error.strerror or error}. Free some space or choose another folder.")
