"""SGLang's defaults and refusals, found by giving commands to a release's own resolution of its arguments.

`moe_autotune/engines/sglang/rules.py` reads the answers, and says what each means.
"""

import functools
import re
import tempfile
from importlib.util import find_spec
from pathlib import Path

from moe_autotune.engines.sglang.rules import ARCHS, USUAL_CLASS
from tests.engines.sglang.configs import checkpoint_config, write_checkpoint

PRELOADED = ("tests.engines.sglang.resolver",)

_USUAL, _LATENT, _FP8 = "mixtral-8x7b", "deepseek-v3", "qwen3-30b-a3b-fp8"
_MODELS = (
    *(_USUAL, "deepseek-v3", "deepseek-v3.2", "deepseek-v4-flash", "gemma-4-26b-a4b", "glm-4-moe", "glm-5.2"),
    *("gpt-oss-20b", "kimi-k2.5-nvfp4", "llama-4-scout", "minimax-m2.5", "nemotron-3-nano-30b-a3b", "qwen3-30b-a3b"),
    *("qwen3-next", "qwen3-vl", "qwen3.5-35b-a3b"),
)
_OWN_KINDS = {"gpt-oss-20b": "mxfp4/mxfp4", "deepseek-v4-flash": "fp8/mxfp4"}  # these come in no other
_USUAL_KINDS = ("bf16", "fp8/fp8_block", "modelopt/nvfp4", "modelopt/fp8", "compressed_tensors/fp8")
_ATTENTION = ("triton", "flashinfer", "fa3", "fa4", "trtllm_mha", "trtllm_mla", "flashmla")
_MEMORY_GIB = 59  # below the floor on the reserve, which would hide its parts
_EAGLE = (
    "--speculative-algorithm EAGLE --speculative-draft-model-path {model} --speculative-num-steps 3 "
    "--speculative-eagle-topk 1 --speculative-num-draft-tokens 4 --max-running-requests 128"
)
_FEATURES = {
    "attention_dp": "{attention_dp}",
    "pipeline": "--pp-size 2",
    "speculation": _EAGLE,
    "deepep": "--moe-a2a-backend deepep",
    "other_exchange": "--moe-a2a-backend mooncake",
    "lora": "--enable-lora --max-lora-rank 8 --lora-target-modules q_proj",
    "eplb": "--ep-size 2 --enable-eplb",
    "offload": "--cpu-offload-gb 1",
    "determinism": "--enable-deterministic-inference",
    "prefill_server": "--disaggregation-mode prefill",
}
_DOUBTFUL = {  # what some releases refuse
    "overlap_without_exchange": "{attention_dp} --enable-two-batch-overlap",
    "whole_dense_tp": "--moe-dense-tp-size 2",
    "pipeline_speculation_in_prefill": f"--pp-size 2 --disaggregation-mode prefill {_EAGLE}",
}
_QUANTIZED_KINDS = ("fp8/fp8_block", "mxfp4/mxfp4", "compressed_tensors/fp8", "awq/int4", "gptq/int4")
_METHODS = (
    *("fp8", "mxfp4", "mxfp8", "awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "compressed-tensors"),
    *("modelopt", "modelopt_fp8", "modelopt_fp4", "w8a8_fp8", "w8a8_int8", "w4afp8"),
)


def ask():
    from tests.engines.sglang.resolver import Resolver

    with tempfile.TemporaryDirectory() as folder:
        return Questions(Resolver(), Path(folder)).all()


class Questions:
    def __init__(self, resolver, folder):
        self._resolver, self._folder = resolver, folder
        self._no_prefill_graphs = self._first_flag("--disable-prefill-cuda-graph", "--disable-piecewise-cuda-graph")
        self._no_decode_graphs = self._first_flag("--disable-decode-cuda-graph", "--disable-cuda-graph")
        has_own_flag = resolver.has_flag("--attn-dp-size")
        self._attention_dp = "--attn-dp-size 2" if has_own_flag else "--dp-size 2 --enable-dp-attention"
        self.answer = functools.cache(self._answer)

    def all(self):
        facts = {"tiers": self._tiers(), **self._graphs(), **self._reserves(), **_classes()}
        for model in _MODELS:
            name = checkpoint_config(model)["architectures"][0]
            if f"class {name}" in facts:
                facts |= {f"{fact} {name}": value for fact, value in self._of_class(model).items()}
        assert f"pages {USUAL_CLASS}" in facts
        return facts | self._refused_values()

    def _first_flag(self, *flags):
        return next(filter(self._resolver.has_flag, flags))

    def _answer(self, model, flags, arch, memory_gib):
        path = write_checkpoint(model, self._folder)
        words = flags.format(model=path, attention_dp=self._attention_dp).split()
        return self._resolver.resolve(["--model-path", path, *words], arch, memory_gib * 1024)

    def _accepted(self, model, flags="", arch=90, memory_gib=_MEMORY_GIB):
        answer = self.answer(model, flags, arch, memory_gib)
        assert "refused" not in answer, (model, flags, arch, answer)
        return answer

    def _reserve_mib(self, model, flags="", arch=90):
        return (1 - self._accepted(model, flags.strip(), arch)["mem_fraction_static"]) * _MEMORY_GIB * 1024

    def _added_mib(self, flags, base, model=_USUAL, arch=90):
        """Shares have three digits, so this is to the nearest 256."""
        added_mib = self._reserve_mib(model, f"{base} {flags}", arch) - self._reserve_mib(model, base, arch)
        return 256 * round(added_mib / 256)

    def _tiers(self):
        tiers = []
        for gib in range(5, 205, 5):
            narrow = self._accepted(_USUAL, memory_gib=gib)
            sizes = [narrow["chunked_prefill_size"], narrow["graph_seqs"]]
            if not tiers or tiers[-1][1:3] != sizes:
                wide = self._accepted(_USUAL, "--tp-size 4", memory_gib=gib)
                tiers.append([gib if tiers else 0, *sizes, wide["graph_seqs"]])
        return tiers

    def _graphs(self):
        def seqs(requests):
            return self._accepted(_USUAL, f"--max-running-requests {requests}")["graph_seqs"]

        def is_off(flags):
            if self._error(_FP8, f"--tp-size 2 {flags}"):
                return False
            return self._added_mib(self._no_prefill_graphs, f"--tp-size 2 {flags}", _FP8) == 0

        return {
            "requests_lower_graphs": seqs(4) == 4,
            "requests_raise_graphs": seqs(2048) == 2048,
            "latent_graph_tokens": self._accepted("kimi-k2.5-nvfp4", memory_gib=200)["graph_tokens"],
            "without_prefill_graphs": [name for name, flags in _FEATURES.items() if is_off(flags)],
        }

    def _reserves(self):
        plain = f"--tp-size 2 {self._no_prefill_graphs}"
        deepep = "--tp-size 2 --moe-a2a-backend deepep"
        graphs_mib = -self._added_mib(self._no_prefill_graphs, deepep, _FP8)
        large_graphs = f"{plain} {self._first_flag('--cuda-graph-max-bs-decode', '--cuda-graph-max-bs')} 1024"
        decoding = f"{plain} --disaggregation-mode decode"
        return {
            "draft_mib": self._added_mib(_EAGLE, large_graphs),
            "whole_draft_mib": self._added_mib(_EAGLE.replace("EAGLE", "STANDALONE"), large_graphs),
            "deepep_mib": self._added_mib("--moe-a2a-backend deepep", plain, _FP8),
            "deepep_prefill_mib": graphs_mib // 1024 * 1024,  # the graphs themselves take under half of that
            "reserves_by_role": self._added_mib("--disaggregation-mode decode", plain) < 0,
            "reserves_for_no_graphs": self._added_mib(self._no_decode_graphs, large_graphs) == 0,
            "decoders_reserve_for_towers": self._tower_factor("qwen3.5-35b-a3b", decoding) < 1,
        }

    def _tower_factor(self, model, flags):
        shares = [self._accepted(each, flags)["mem_fraction_static"] for each in (model, _USUAL)]
        return round(shares[0] / shares[1], 4)

    def _of_class(self, model):
        if model == "deepseek-v3.2" and self._accepted(model)["attention_backend"] not in ("nsa", "dsa"):
            model = "deepseek-v3.2-as-v3"  # as it does itself, with the transformers that it pins
        kinds = {kind: f"{model}:{kind}" for kind in (*_USUAL_KINDS, "compressed_tensors/int4")}
        kinds = {_OWN_KINDS[model]: model} if model in _OWN_KINDS else kinds
        plain = next(iter(kinds.values()))
        answers = {kind: [] for kind in kinds}
        has_graphs = []
        for arch in ARCHS:  # outermost, since a change of GPU clears the release's caches
            for kind, each in kinds.items():
                answers[kind].append(self.answer(each, "", arch, _MEMORY_GIB))
            is_taken = not self._error(plain, "", arch)
            has_graphs.append(is_taken and self._added_mib(self._no_prefill_graphs, "", plain, arch) < 0)
        return {
            **{f"runners {kind}": [each.get("moe_runner_backend") for each in row] for kind, row in answers.items()},
            "pages": [each.get("page_size") for each in next(iter(answers.values()))],
            "prefill_graphs": has_graphs,
            "tower_factor": self._tower_factor(plain, self._no_prefill_graphs),
            "refused_attention": self._refused(plain, "--attention-backend", _ATTENTION, 100),
        }

    def _refused(self, model, flag, values, arch):
        return [value for value in values if self._error(model, f"{flag} {value}", arch)]

    def _error(self, model, flags="", arch=90):
        return self.answer(model, flags, arch, _MEMORY_GIB).get("refused", "")

    def _refused_values(self):
        facts = {}
        dtypes = self._resolver.choices("--kv-cache-dtype")
        for arch in ARCHS:
            facts[f"refused_attention sm{arch}"] = self._refused(_USUAL, "--attention-backend", _ATTENTION, arch)
            for kind, model in (("plain", _USUAL), ("latent", _LATENT)):
                facts[f"refused_caches {kind} sm{arch}"] = self._refused(model, "--kv-cache-dtype", dtypes, arch)
        methods = [each for each in self._resolver.choices("--quantization") if each in _METHODS]
        for kind in _QUANTIZED_KINDS:  # a ModelOpt checkpoint overrules the flag
            errors = {each: self._error(f"{_USUAL}:{kind}", f"--quantization {each}", 100) for each in methods}
            contrary = [each for each, error in errors.items() if "does not match" in error]
            facts[f"refused_methods {kind.partition('/')[0]}"] = contrary
        facts["refused"] = [name for name, flags in _DOUBTFUL.items() if self._error(_FP8, f"--tp-size 2 {flags}")]
        return dict(sorted(facts.items()))


def _classes():
    """Each model class that the release has, and whether its rules for arguments name that class."""
    root = Path(find_spec("sglang").origin).parent / "srt"
    rules = "".join(path.read_text() for path in [root / "server_args.py", *root.glob("arg_groups/**/*.py")])
    names = set()
    for path in root.glob("models/**/*.py"):
        names |= set(re.findall(r"^class (\w+(?:ForCausalLM|ForConditionalGeneration))\b", path.read_text(), re.M))
    return {f"class {name}": f'"{name}"' in rules for name in sorted(names)}
