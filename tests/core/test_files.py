import os

import pytest

from moe_autotune import InputError
from moe_autotune.core.files import read_text, write_atomically


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "f").write_bytes(f"é{newline}b".encode(encoding))
    assert read_text(tmp_path / "f", 100) == "é\nb"


def test_unreadable_files_are_named(tmp_path):
    (tmp_path / "latin").write_bytes(b"\xe9")
    (tmp_path / "large").write_bytes(b"x" * 11)
    for name, words in (("latin", "Save it as UTF-8"), ("large", "limit of 10 B"), ("none", "Check the path")):
        with pytest.raises(InputError, match=f"{name}.*{words}"):
            read_text(tmp_path / name, 10)


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    write_atomically(tmp_path / "f", "old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space left"):
        write_atomically(tmp_path / "f", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"f": "old"}
