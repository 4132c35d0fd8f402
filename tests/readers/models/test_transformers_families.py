"""Every MoE family of the installed transformers, against the weights that transformers itself would build."""

import json
import re
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
import torch

from moe_autotune.core.errors import InputError
from moe_autotune.readers.models.config import resolve_model

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")


@cache
def default_configs():
    """The default config of each class whose source mentions experts."""
    folder, configs = Path(transformers.__file__).parent / "models", {}
    for family in transformers.CONFIG_MAPPING.keys():  # noqa: SIM118 (iterating it would import every class)
        module = transformers.models.auto.configuration_auto.model_type_to_module_name(family)
        if any("expert" in path.read_text() for path in (folder / module).glob("configuration_*.py")):
            try:
                configs[family] = transformers.CONFIG_MAPPING[family]()
            except Exception:  # a few have no valid defaults
                continue
    return configs


def resolve(family):
    return resolve_model(family, json.loads(default_configs()[family].to_json_string(use_diff=False)), {}, {})


def test_each_family_resolves_or_names_the_flag_to_give():
    outcomes = Counter()
    for family in default_configs():
        try:
            outcomes["resolved"] += bool(resolve(family))
        except InputError as error:
            assert re.search("--(num-experts|top-k|intermediate-size|hidden-size)", str(error)), family
            outcomes["dense" if "no routed experts" in str(error) else "asked"] += 1
    assert outcomes["resolved"] > 8 * outcomes["asked"]


@cache
def built_families():
    """Each family that resolves and that transformers can build, with both."""
    families = []
    for family, config in default_configs().items():
        if f"{family}_text" in default_configs() or "vision" in family:
            continue
        try:
            model = resolve(family)
            with torch.device("meta"):
                families.append((family, model, transformers.AutoModel.from_config(config)))
        except Exception:  # dense, or its defaults make no model
            continue
    return families


def test_other_weights_are_sized_within_two_percent_of_the_whole_or_said_to_be_unknown():
    errors, sized = {}, []
    for family, model, built in built_families():
        body = model.body
        if body.weights_gap:
            continue
        matrices = [body.embedding, *(matrix for layer in body.layers for matrix in layer.matrices)]
        ours = sum(matrix.outputs * matrix.inputs for matrix in matrices) + body.tower_parameters
        ours += (
            model.num_moe_layers
            * model.num_experts
            * model.hidden_size
            * model.intermediate_size
            * (2 + model.activation.gated)
        )
        error = ours / sum(parameter.numel() for parameter in built.parameters()) - 1  # they lack their output head
        errors |= {family: round(error, 3)} if abs(error) > 0.02 else {}
        sized.append(family)
    assert not errors
    assert len(sized) > 0.8 * len(built_families())


def test_resolved_shapes_are_those_of_the_weights():
    compared = []
    for family, model, built in built_families():
        layers = [module for name, module in built.named_modules() if re.search(r"(?<!attention)\.experts$", name)]
        if not layers:
            continue
        matrices = model.num_experts * model.hidden_size * model.intermediate_size * (2 + model.activation.gated)
        sizes = [sum(p.numel() for p in layer.parameters() if p.dim() == 3) for layer in layers]
        assert sizes == [matrices] * model.num_moe_layers, family
        assert model.has_bias == any("bias" in name for name, _ in layers[0].named_parameters()), family
        compared.append(family)
    assert {"mixtral", "deepseek_v3", "gpt_oss", "nemotron_h", "qwen3_next", "jamba"} <= set(compared)
