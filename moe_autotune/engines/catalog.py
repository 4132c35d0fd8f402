"""The engines that can be planned for. A new one is a folder, and a line here."""

from moe_autotune.engines import sglang, vllm

ENGINES = {engine.name: engine for engine in (vllm.ENGINE, sglang.ENGINE)}
DEFAULT_ENGINE = vllm.ENGINE
