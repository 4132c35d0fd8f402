"""A Hugging Face cache that holds a config for each of our presets, so that an engine finds them offline by name."""

import json
from pathlib import Path

import yaml

PRESETS = Path(__file__).parents[2] / "configs" / "models"
_REVISION = "0" * 40


def write_hub(folder):
    for path in PRESETS.glob("*.yaml"):
        preset = yaml.safe_load(path.read_text())
        for hub_id in preset.pop("hub_ids"):
            write_model(folder, hub_id, engine_config(preset))


def write_model(folder, hub_id, config):
    repository = folder / f"models--{hub_id.replace('/', '--')}"
    files = {"refs/main": _REVISION, f"snapshots/{_REVISION}/config.json": json.dumps(config)}
    for name, text in files.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)


def engine_config(preset):
    """A preset holds only what `plan` reads. transformers' defaults for its family fill in nearly all the rest."""
    config = {"dtype": "bfloat16", "moe_layer_freq": 1, **preset}
    if "quant_algo" in (quantization := config.get("quantization_config", {})):
        quantization = {"quant_method": "modelopt", "group_size": 16, **quantization}
        quantization["ignore"] = ["lm_head", *quantization.get("ignore", [])]
        if quantization.get("kv_cache_quant_algo") == "FP8":
            quantization["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
        config["quantization_config"] = quantization
    elif quantization.get("quant_method") == "fp8":
        config["quantization_config"] = {"activation_scheme": "dynamic", **quantization}
    return config
