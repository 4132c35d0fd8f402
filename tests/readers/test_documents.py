import pytest

from moe_autotune.core.errors import InputError
from moe_autotune.readers.files.documents import MAX_YAML_BYTES, load_json, load_yaml

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60))
BAD_FILES = {
    "bomb.yaml": (ALIAS_BOMB, "aliases"),
    "merges.yaml": (MERGE_BOMB, "aliases"),
    "circle.yaml": ("a: &a [*a]", "aliases"),
    "deep.yaml": ("a: " + "[" * 100_000, "nest"),
    "large.yaml": ("#" * (MAX_YAML_BYTES + 1), "limit"),
    "digits.yaml": ("a: " + "9" * 100_000, "digits"),
    "twice.yaml": ("tp: 1\ntp: 2", "second time at line 2"),
    "tabs.yaml": ("a:\n\tb: 1", "line 2"),
    "code.yaml": ("a: !!python/object/apply:print [1]", "not valid YAML"),
    "list.yaml": ("- a", "keys and their values"),
    "empty.yaml": ("", "empty"),
    "deep.json": ("[" * 100_000, "nested"),
    "deepish.json": ('{"a":' * 40 + "1" + "}" * 40, "nested"),
    "digits.json": ('{"a": ' + "9" * 100_000 + "}", "digits"),
    "cut.json": ('{"a": 1, "b', "line 1"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name):
    text, fault = BAD_FILES[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{fault}"):
        (load_json if name.endswith("json") else load_yaml)(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    (tmp_path / "file").write_bytes('{\r\n"a": 1,\r\n"b": "é"\r\n}\r\n'.encode(encoding))
    assert load_json(tmp_path / "file") == load_yaml(tmp_path / "file") == {"a": 1, "b": "é"}


def test_modest_aliases_are_expanded(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &base {x: 1}\nb: {<<: *base, y: 2}")
    assert load_yaml(tmp_path / "a.yaml")["b"] == {"x": 1, "y": 2}
