"""A client that asks Transformers to trust a model, as SGLang's does."""

import json

import pytest

from moe_autotune.bench.distrusting import distrust_models
from tests.rehearsal.bench import write_tokenizer

transformers = pytest.importorskip("transformers")


def test_the_models_code_never_runs_and_its_tokenizer_still_loads(tmp_path, monkeypatch):
    mark, classes = tmp_path / "ran", {"AutoConfig": "own.Config", "AutoTokenizer": [None, "own.Tokenizer"]}
    (tmp_path / "own.py").write_text(f"open({str(mark)!r}, 'w').close()")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", "vocab_size": 8, "auto_map": classes}))
    write_tokenizer(tmp_path)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "auto_map": classes}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))

    modules, tokenizers = transformers.dynamic_module_utils, transformers.AutoTokenizer
    monkeypatch.setattr(modules, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    for owner, name in ((modules, "get_class_in_module"), (tokenizers, "from_pretrained")):
        monkeypatch.setattr(owner, name, vars(owner)[name])  # so that it is put back
    distrust_models()

    assert tokenizers.from_pretrained(tmp_path, trust_remote_code=True).vocab_size == 8
    with pytest.raises(SystemExit, match="add --trust-remote-code"):
        transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True)
    assert not mark.exists()
