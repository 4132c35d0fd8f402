"""Each config here is cut down to the keys that make its family awkward."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.core.errors import InputError
from moe_autotune.core.problem import Activation
from moe_autotune.readers.files.presets import list_presets
from moe_autotune.readers.models.config import resolve_model
from moe_autotune.readers.models.model import ModelChanges, read_model

BASE = {
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "hidden_size": 256,
    "moe_intermediate_size": 128,
    "intermediate_size": 1024,
    "num_hidden_layers": 12,
    "hidden_act": "silu",
    "torch_dtype": "bfloat16",
}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def resolved(given=None, sibling=None, **changes):
    return resolve_model("model", BASE | changes, sibling or {}, given or {})


def shape(model):
    return model.num_experts, model.top_k, model.hidden_size, model.intermediate_size


def group(kind, bits, **weights):
    return {"config_groups": {"0": {"targets": ["Linear"], "weights": {"type": kind, "num_bits": bits, **weights}}}}


@pytest.mark.parametrize(
    "config",
    [
        {"n_routed_experts": 16, "num_experts_per_tok": 4, "hidden_size": 256, "moe_intermediate_size": 128},
        {"num_local_experts": 16, "experts_per_token": 4, "hidden_size": 256, "intermediate_size": 128},
        {"hidden_size": 999, "vision_config": {"num_experts": 3}, "text_config": BASE | {"top_k": 50, "index_topk": 9}},
        {"thinker_config": {"text_config": BASE}, "talker_config": {"text_config": BASE | {"num_experts": 8}}},
        {"d_model": 256, "ffn_config": {"moe_num_experts": 16, "moe_top_k": 4, "ffn_hidden_size": 128}},
        {"dim": 256, "hidden_dim": 128, "moe": {"num_experts": 16, "num_experts_per_tok": 4}},
        BASE | {"num_experts_per_tok": None, "moe_topk": [4] * 12, "moe_intermediate_size": [128] * 12},
        BASE | {"num_experts": "16", "hidden_size": 256.0},
    ],
    ids=["deepseek", "gpt-oss", "vision", "omni", "dbrx", "mistral", "hunyuan", "quoted"],
)
def test_shapes_are_read_by_their_keys_whatever_the_architecture(config):
    assert shape(resolve_model("model", {"architectures": ["Unseen"], **config}, {}, {})) == (16, 4, 256, 128)


@pytest.mark.parametrize("retyped", [str, float])
def test_numbers_that_were_saved_as_text_or_with_a_point_read_the_same(retyped):
    more = {"vocab_size": 1000, "num_attention_heads": 4, "n_shared_experts": 1, "max_position_embeddings": 4096}
    numbers = {key: retyped(value) for key, value in (BASE | more).items() if isinstance(value, int)}
    assert resolved(**numbers) == resolved(**more)


def test_a_latent_moe_runs_at_its_latent_width_and_says_so():
    model = resolved(routed_expert_hidden_size=64)
    assert (model.hidden_size, model.sources["hidden_size"]) == (64, "routed_expert_hidden_size")


@pytest.mark.parametrize(
    ("changes", "message", "given"),
    [
        (
            {"n_routed_experts": 32},
            "n_routed_experts has 32 and num_experts has 16.*--num-experts",
            {"num_experts": 16},
        ),
        ({"num_experts_per_tok": None, "top_k": 4}, r"top_k \(4\) might.*--top-k", {"top_k": 4}),
        ({"num_experts_per_tok": None}, "num_experts_per_tok.*--top-k", {"top_k": 4}),
        ({"num_experts_per_tok": 17}, "only 16 experts", {"top_k": 4}),
        (
            {"moe_intermediate_size": None, "expert_width": 128},
            "expert_width.*--intermediate-size",
            {"intermediate_size": 128},
        ),
        ({"moe_intermediate_size": [128, 64]}, "ambiguous.*--intermediate-size", {"intermediate_size": 128}),
        ({"num_experts": None}, "no routed experts.*--num-experts", {"num_experts": 16}),
        ({"hidden_size": 10**12}, "hidden_size is 1000000000000", {"hidden_size": 256}),
        ({"first_k_dense_replace": 12}, "first_k_dense_replace.*--num-moe-layers", {"num_moe_layers": 2}),
    ],
)
def test_doubt_names_the_key_and_the_flag_that_settles_it(changes, message, given):
    with pytest.raises(InputError, match=message):
        resolved(**changes)
    assert shape(resolved(given, **changes)) == (16, 4, 256, 128)


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({"first_k_dense_replace": 3, "moe_layer_freq": 1}, 9),
        ({"moe_layer_freq": [0, 0] + [1] * 11}, 10),
        ({"decoder_sparse_step": 2, "mlp_only_layers": [1, 2]}, 5),
        ({"hybrid_override_pattern": "MEM*EMEM"}, 3),
        ({"layers_block_type": ["mamba", "moe", "attention", "moe"]}, 2),
        ({"layer_types": ["sliding_attention"] * 12}, 12),
        ({"expert_layer_period": 4, "expert_layer_offset": 1}, 3),
        ({"moe_layers_enum": "4,5,6"}, 3),
    ],
)
def test_moe_layers(changes, count):
    assert resolved(**changes).num_moe_layers == count


@pytest.mark.parametrize(
    ("changes", "activation"),
    [
        ({"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"}, Activation("relu2", gated=False)),
        ({"model_type": "gpt_oss"}, Activation(alpha=1.702, beta=1, limit=7)),
        ({"swiglu_limit": 10}, Activation(limit=10)),
        ({"hidden_activation": "gelu_pytorch_tanh"}, Activation("geglu_tanh")),
        ({"hidden_act": "situ"}, Activation("situ")),
    ],
)
def test_activations(changes, activation):
    assert resolved(**changes).activation == activation


def test_each_assumption_is_said():
    assert resolved().notes == ()
    notes = " ".join(resolved(hidden_act=None, torch_dtype=None, num_hidden_layers=None).notes)
    assert all(word in notes for word in ("--activation", "bf16 is assumed", "--num-moe-layers"))


@pytest.mark.parametrize(
    ("declared", "precision"),
    [
        (BLOCK_FP8, "fp8_block"),
        ({"quant_method": "fp8"}, "fp8"),
        ({"quant_method": "gptq", "bits": 4, "modules_to_not_convert": ["gate"]}, "int4"),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.1.*", "*shared_experts*"]}, "nvfp4"),
        ({"quant_algo": "NVFP4", "ignore": ["*.mlp.experts*"]}, "bf16"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a.experts": {"quant_algo": "NVFP4"}}}, "nvfp4"),
        (group("float", 4, group_size=32), "mxfp4"),
        (group("int", 4) | {"ignore": [r"re:.*mlp\.(gate|up|down)_proj.*"]}, "int4"),
        (group("int", 4) | {"ignore": [rf"re:.*layers\.{n}\.self_attn.*" for n in range(90)]}, "int4"),
        (group("int", 4) | {"ignore": ["re:.*experts.*"]}, "bf16"),
    ],
)
def test_precisions(declared, precision):
    assert resolved(quantization_config=declared).precision == precision


def test_the_most_particular_of_conflicting_precisions_wins():
    assert resolved(quantization_config=BLOCK_FP8, expert_dtype="fp4").precision == "mxfp4"
    assert (
        resolved(quantization_config=BLOCK_FP8 | {"moe_quant_algo": "NVFP4"}, expert_dtype="fp4").precision == "nvfp4"
    )


def test_per_channel_scales():
    assert resolved(quantization_config=group("float", 8, strategy="channel")).per_channel


@pytest.mark.parametrize(
    "declared",
    [
        group("int", 8),
        {"quant_method": "bitsandbytes"},
        BLOCK_FP8 | {"weight_block_size": [1, 32]},
        {"ignore": ["re:(.*)*x"]},
    ],
)
def test_a_precision_that_cannot_be_read_is_not_guessed(declared):
    with pytest.raises(InputError, match="--precision"):
        resolved(quantization_config=declared)


def quantized_modules(**declared):
    """For each layer, the names of its matrices that are quantized."""
    body = resolved(vocab_size=1000, num_attention_heads=4, quantization_config=declared).body
    return [{matrix.name for matrix in layer.matrices if matrix.storage} for layer in body.layers]


@pytest.mark.parametrize(
    ("patterns", "wide_layers"),
    [
        ([], []),
        (["*self_attn*"], range(12)),
        (["re:.*self_attn.*"], range(12)),
        (["model.layers.1.self_attn"], [1]),
        (["model.layers.1.self_attn*", "mtp.layers.0*"], [1]),
        (["model.layers.1*"], [1, 10, 11]),
        ([r"re:model\.layers\.[23]\.self_attn"], [2, 3]),
        ([r"re:model\.layers\.4\.self_attn.*"], [4]),
    ],
)
def test_an_ignore_list_leaves_its_own_layers_wide(patterns, wide_layers):
    modules = quantized_modules(quant_method="fp8", ignore=patterns)
    attention = {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert modules == [set() if index in wide_layers else attention for index in range(12)]


def test_a_list_of_quantized_modules_leaves_the_others_wide():
    listed = {f"model.layers.{index}.mlp.experts": {"quant_algo": "NVFP4"} for index in range(12)}
    listed["model.layers.3.self_attn.o_proj"] = {"quant_algo": "FP8"}
    modules = quantized_modules(quant_algo="MIXED_PRECISION", quantized_layers=listed)
    assert modules == [{"o_proj"} if index == 3 else set() for index in range(12)]


@pytest.mark.parametrize("name", ["My Model", "My Model/config.json", "My Model/hf_quant_config.json"])
def test_a_folder_and_its_files_give_one_model(tmp_path, name):
    folder = tmp_path / "My Model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(BASE | {"time_step_limit": [0, float("inf")]}))
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    (folder / "model-1.safetensors").write_bytes(b"1234")
    model = read_model(name, tmp_path)
    assert (model.name, model.precision, model.checkpoint_bytes) == ("My Model", "nvfp4", 4)


def test_a_folder_in_the_hubs_cache(tmp_path):
    for name, text in (("refs/main", "abc\n"), ("snapshots/abc/config.json", json.dumps(BASE))):
        (path := tmp_path / "models--org--tiny" / name).parent.mkdir(parents=True)
        path.write_text(text)
    assert read_model("models--org--tiny", tmp_path).name == "org/tiny"


def test_a_preset_by_any_spelling_or_its_hub_id_even_beside_an_output_folder(tmp_path):
    (tmp_path / "deepseek-v3").mkdir()
    names = ("deepseek-v3", "DeepSeek_V3", "deepseek-ai/DeepSeek-V3", "https://huggingface.co/deepseek-ai/DeepSeek-V3")
    assert {shape(read_model(name, tmp_path)) for name in names} == {(256, 8, 7168, 2048)}


@pytest.mark.parametrize("name", list_presets("models"))
def test_presets_leave_nothing_to_assume(tmp_path, name):
    model = read_model(name, tmp_path)
    assert not model.notes and model.max_model_len and not model.body.weights_gap


def test_config_keys_can_be_overlaid(tmp_path):
    assert read_model("mixtral-8x7b", tmp_path, ModelChanges(config_keys={"num_hidden_layers": 2})).num_moe_layers == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mixtral-8x7", "Did you mean mixtral-8x7b"),
        ("a/b/c", "no model at"),
        ("x" * 999, "Unknown model"),
        (".", "config.json"),
    ],
    ids=["typo", "path", "long", "empty folder"],
)
def test_a_model_that_is_not_there(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read_model(name, tmp_path)


ODD_KEYS = (
    *BASE,
    *("text_config", "quantization_config", "config_groups", "quantized_layers", "ignore", "quant_algo", "weights"),
    *("rope_scaling", "factor", "max_position_embeddings", "moe_layer_freq", "moe_layer_end_index", "layer_types"),
    *("swiglu_limit", "swiglu_alpha", "architectures", "model_type", "n_shared_experts", "head_dim", "expert_dtype"),
)
ODD_VALUES = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=5)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(ODD_KEYS), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from(ODD_KEYS), ODD_VALUES, max_size=3))
def test_any_config_gives_a_possible_model_or_an_input_error(changes):
    with suppress(InputError):
        model = resolved(**changes)
        assert 1 <= model.top_k <= model.num_experts and model.num_moe_layers >= 1


def test_an_mxfp4_checkpoints_pattern_of_layers_leaves_only_those_in_16_bits(tmp_path):
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": [r"re:model\.layers\.[01]\.mlp\.experts"]}
    changes = ModelChanges(config_keys={"quantization_config": quantization})
    layers = read_model("gpt-oss-20b", tmp_path, changes).body.layers
    assert [index for index, layer in enumerate(layers) if layer.has_wide_experts] == [0, 1]
