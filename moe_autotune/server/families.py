"""What a family's modelling code does that its config does not say. A family is a config's `model_type`.

How one engine treats a model's class, such as the kernel that it picks for it, is in that engine's folder.
"""

from fnmatch import fnmatchcase

from moe_autotune.core.device import Device
from moe_autotune.server.model import Model


class Quirks:
    def __init__(self, model_type: object) -> None:
        family = str(model_type).removesuffix("_text")  # a multimodal model's language model

        def among(*patterns: str) -> bool:
            return any(fnmatchcase(family, pattern) for pattern in patterns)

        # The experts
        is_gpt_oss = among("gpt_oss", "openai_privacy_filter")
        self.activation = "swigluoai" if is_gpt_oss else {"ergo": "relu2", "lfm2_moe": "swiglu"}.get(family)
        self.is_ungated = among("nemotron_h", "switch_transformers", "nllb-moe")
        self.has_expert_biases = is_gpt_oss
        self.heeds_mlp_bias = among("nemotron_h")
        self.has_shared_expert = among("llama4")
        self.minds_deep_gemm = among("qwen3_5_moe")  # vLLM has found that its scales cost accuracy on Blackwell

        # The router
        self.has_llama4_router = among("llama4")
        self.has_own_router = among("gemma4", "phimoe", "zaya", "ernie4_5_moe", "longcat_flash")
        self.has_biased_sigmoid = among(
            "nemotron_h", "glm4_moe", "glm4_moe_lite", "glm4v_moe", "deepseek_v3", "lfm2_moe"
        )
        self.normalizes_by_default = not among("qwen2_moe", "qwen3_moe", "olmoe", "flex_olmo", "deepseek_v2")

        # The rest of the model
        self.ties_embeddings_by_default = among("gemma*", "cohere*", "lfm2*", "ernie4_5*")
        self.has_draft_layer = among("qwen3_next")
        self.doubles_blocks = among("longcat*")  # two of attention and two MLPs, around each layer's experts
        self.has_attention_sinks = among("gpt_oss")
        self.gates_attention = among(
            "qwen3_next", "qwen3_5_moe", "afmoe", "hy_v4", "hy_v4_vl", "beam", "muse_spark", "minicpm5_moe"
        )
        self.chunks_attention = among("llama4")
        self.sees_whole_images = among("gemma4")  # in its sliding layers, an image's tokens see those after them
        self.doubles_sliding_heads = among("mimo_v2_flash")
        self.has_positions = not among("nemotron_h")
        self.has_float32_state_by_default = among("nemotron_h")
        self.gates_tower = among("gemma4_vision")


def deep_gemm_costs_accuracy(model: Model, device: Device) -> bool:
    return Quirks(model.family).minds_deep_gemm and device.has_fp4
