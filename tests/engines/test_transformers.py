"""Tiny random transformers models through `experts_implementation="moe_autotune"`."""

import copy
import gc
import weakref

import pytest
import torch

from moe_autotune.backends.cpu.runner import CpuRunner
from moe_autotune.cache.store import store_results
from moe_autotune.core.environment import Environment, describe_device
from moe_autotune.core.errors import CacheError, StaleCacheError, UnavailableError
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.versions import installed_versions
from moe_autotune.engines import transformers as integration
from moe_autotune.engines.transformers import register
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from tests.interpreter import repair_interpreter
from tests.support import H100, made_up_cache, run_cli

transformers = pytest.importorskip("transformers", exc_type=ModuleNotFoundError)  # `-m gpu` must collect without it
from transformers.integrations import finegrained_fp8  # noqa: E402
from transformers.integrations.moe import use_experts_implementation  # noqa: E402

GPT_OSS = {"activation": Activation(alpha=1.702, beta=1, limit=7), "has_bias": True}
# Large weights, so that the experts decide the logits and gpt-oss's clamp is reached.
SIZES = {"hidden_size": 64, "num_experts_per_tok": 2, "num_hidden_layers": 2, "vocab_size": 99}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.5}
MODELS = {
    "mixtral": ({"num_local_experts": 8, "intermediate_size": 32}, {}),
    "qwen3_moe": ({"num_experts": 8, "moe_intermediate_size": 32}, {}),
    "gpt_oss": ({"num_local_experts": 8, "intermediate_size": 32}, GPT_OSS),
}
PROMPT = torch.arange(3, 43)[None]


def problem_of(**changes):
    shape = {"num_experts": 8, "top_k": 2, "hidden_size": 64, "intermediate_size": 32, "precision": "fp32"}
    return Problem(**{**shape, **changes})


def store(folder, problem, device=None, backend="cpu", choose=None):
    cache = made_up_cache(problem, device or describe_device("cpu"), backend, cap=16, choose=choose)
    store_results(folder, problem, cache.environment, cache.backends)


def model_of(family, experts, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **MODELS[family][0])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_()
    return model.eval().requires_grad_(False)


def tuned_model(folder, family):
    store(folder, problem_of(**MODELS[family][1]))
    register(folder)
    return model_of(family, "moe_autotune")


def same_logits(first, second):
    torch.testing.assert_close(first(PROMPT).logits, second(PROMPT).logits, atol=2e-3, rtol=1e-3)


@pytest.fixture
def calls(monkeypatch):
    """The token count, tactic and weights of each call that reaches the CPU backend."""
    seen, run = [], CpuRunner.run

    def spy(self, tactic, packed, batch, *rest):
        seen.append((len(batch.hidden), tactic.params["gemm"], {n: t.data_ptr() for n, t in packed.items()}))
        run(self, tactic, packed, batch, *rest)

    monkeypatch.setattr(CpuRunner, "run", spy)
    return seen


@pytest.mark.parametrize("family", MODELS)
def test_a_model_tuned_from_its_own_config_gives_eagers_logits_and_tokens(tmp_path, calls, family):
    eager = model_of(family, "eager")
    eager.config.save_pretrained(tmp_path)
    options = ("--device", "cpu", "--precision", "fp32", "--tune-max-num-tokens", 2)
    assert run_cli("tune", tmp_path, *options, "-o", tmp_path / "out").exit_code == 0
    register(tmp_path / "out")
    tuned = model_of(family, "moe_autotune")
    same_logits(tuned, eager)
    assert len(calls) == SIZES["num_hidden_layers"]
    generated = [model.generate(PROMPT, max_new_tokens=8, do_sample=False) for model in (tuned, eager)]
    assert torch.equal(*generated)


def test_each_batch_gets_its_buckets_tactic(tmp_path, calls):
    store(tmp_path, problem_of(), choose=lambda _, n: Tactic("cpu", {"gemm": "grouped_mm" if n == 4 else "loop"}))
    register(tmp_path)
    model = model_of("mixtral", "moe_autotune")
    for tokens in (2, 3, 5):
        model(PROMPT[:, :tokens])
    assert [call[:2] for call in calls[::2]] == [(2, "loop"), (3, "grouped_mm"), (5, "loop")]


@pytest.mark.parametrize("family", MODELS)
def test_the_kernel_reads_the_parameters_own_memory(tmp_path, calls, family):
    model = tuned_model(tmp_path, family)
    experts = model.model.layers[-1].mlp.experts
    originals = [weakref.ref(weight.untyped_storage()) for weight in (experts.gate_up_proj, experts.down_proj)]
    model(PROMPT)
    gc.collect()
    addresses, current = calls[-1][2], [experts.gate_up_proj.data_ptr(), experts.down_proj.data_ptr()]
    assert [addresses["gate_up_weight"], addresses["down_weight"]] == current
    assert all(original() is None or original().data_ptr() in current for original in originals)


def test_rearranged_weights_are_saved_copied_reloaded_and_run_eagerly_in_the_checkpoints_order(tmp_path):
    model, eager = tuned_model(tmp_path, "gpt_oss"), model_of("gpt_oss", "eager")
    model(PROMPT)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), atol=0, rtol=0)
    same_logits(copy.deepcopy(model), eager)
    model.save_pretrained(tmp_path / "saved")
    for experts in ("eager", "moe_autotune"):
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", experts_implementation=experts)
        with torch.inference_mode():
            same_logits(saved, eager)
    eager.model.layers[0].mlp.experts.gate_up_proj.mul_(2)
    model.load_state_dict(eager.state_dict())
    same_logits(model, eager)
    model.set_experts_implementation("eager")
    same_logits(model, eager)


def test_a_model_that_changes_dtype_finds_its_new_cache_and_frees_its_old_weights(tmp_path):
    model = tuned_model(tmp_path, "gpt_oss")
    model(PROMPT)
    experts = model.model.layers[0].mlp.experts
    old = weakref.ref(experts.gate_up_proj.untyped_storage())
    model.half()
    assert old() is None
    with pytest.raises(StaleCacheError, match="precision: tuned for fp32, but here it is fp16"):
        model(PROMPT)
    store(tmp_path, problem := problem_of(**GPT_OSS, precision="fp16"))
    batch, eager = synthetic_batch(problem, 9), model_of("gpt_oss", "eager").half().float().model.layers[0].mlp.experts
    expected = eager(batch.hidden.float(), batch.topk_ids.long(), batch.topk_weights)
    assert mismatch(problem, experts(*batch), expected) is None


def experts_module(problem, weights, act_fn=None, gate=None, **layout):
    """An experts module in any layout that transformers' decorator describes."""

    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = problem.num_local_experts, act_fn or torch.nn.functional.silu
            self.alpha, self.limit = problem.activation.alpha, problem.activation.limit
            for name, part in zip(("gate_up_proj" if problem.gated else "up_proj", "down_proj"), weights, strict=True):
                weight = part.weight.mT if layout.get("is_transposed") else part.weight
                self.register_parameter(name, torch.nn.Parameter(weight.contiguous().clone(), requires_grad=False))
                if problem.has_bias:
                    self.register_parameter(f"{name}_bias", torch.nn.Parameter(part.bias.clone(), requires_grad=False))

    if gate:
        Experts._apply_gate = gate
    config = transformers.MixtralConfig(experts_implementation="moe_autotune")
    return use_experts_implementation(Experts, has_gate=problem.gated, has_bias=problem.has_bias, **layout)(config)


def test_one_route_in_each_row_is_served_from_a_cache_for_the_models_top_k(tmp_path):
    problem = problem_of(ep_size=2)
    store(tmp_path, problem)
    register(tmp_path)
    routes = problem_of(num_experts=4, top_k=1)
    weights, batch = synthetic_weights(routes), synthetic_batch(routes, 9)
    modules = [experts_module(problem, weights) for _ in range(2)]
    with pytest.warns(RuntimeWarning, match="one route in each row") as warned:
        for module in modules:
            module._is_expert_parallel = True
            assert mismatch(routes, module(*batch), reference_moe(routes, weights, batch)) is None
    assert len(warned) == 1
    another = problem_of(num_experts=4, top_k=1, intermediate_size=16)
    with pytest.raises(StaleCacheError):
        experts_module(another, synthetic_weights(another))(*batch)


def test_a_transformers_that_would_refuse_our_name_is_refused_first(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.6.2")
    with pytest.raises(UnavailableError, match=r"5\.7 or later \(5\.6\.2"):
        register(tmp_path, fallback=True)


def clamped_gate(self, values):
    gate, up = values.chunk(2, -1)
    return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


GATES = {
    "swiglu": (Activation(), {}),
    "clamped": (Activation(limit=1.5), {"gate": clamped_gate}),
    "geglu": (Activation("geglu"), {"act_fn": transformers.activations.ACT2FN["gelu"]}),
    "geglu_tanh": (Activation("geglu_tanh"), {"act_fn": transformers.activations.ACT2FN["gelu_pytorch_tanh"]}),
    "relu2": (Activation("relu2", gated=False), {"act_fn": transformers.activations.ACT2FN["relu2"]}),
}


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("gate", GATES)
def test_every_layout_and_activation(tmp_path, calls, gate, is_transposed, has_bias):
    activation, options = GATES[gate]
    store(tmp_path, problem := problem_of(activation=activation, has_bias=has_bias))
    register(tmp_path)
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, 9)
    out = experts_module(problem, weights, is_transposed=is_transposed, **options)(*batch)
    assert calls
    assert mismatch(problem, out, reference_moe(problem, weights, batch)) is None


def test_an_expert_parallel_rank_uses_the_split_problems_cache_and_skips_the_sentinel(tmp_path):
    store(tmp_path, problem := problem_of(ep_size=3, num_local_experts=2))
    register(tmp_path)
    weights, batch, first = synthetic_weights(problem), synthetic_batch(problem, 16), problem.first_expert(2)
    module = experts_module(problem, weights)
    local_ids = (batch.topk_ids - first).where(batch.topk_ids >= first, 2)
    with pytest.raises(StaleCacheError, match="num_experts"):  # a whole layer of two experts is another problem
        module(batch.hidden, local_ids, batch.topk_weights)
    module._is_expert_parallel = True
    out = module(batch.hidden, local_ids, batch.topk_weights)
    assert mismatch(problem, out, reference_moe(problem, weights, batch, first)) is None


def test_block_fp8_experts_run_in_our_triton_kernels(tmp_path, monkeypatch):
    on_gpu = torch.cuda.is_available()
    device = describe_device("cuda") if on_gpu else H100
    if not on_gpu:
        repair_interpreter()
        monkeypatch.setitem(integration._BACKENDS, "cpu", "triton")
        here = Environment(device, installed_versions())
        monkeypatch.setattr("moe_autotune.runtime.layer.current_environment", lambda _: here)
    problem = problem_of(num_experts=4, hidden_size=128, intermediate_size=128, precision="fp8_block")
    store(tmp_path, problem, device, "triton")
    register(tmp_path)
    config = transformers.MixtralConfig(
        num_local_experts=4, hidden_size=128, intermediate_size=128, experts_implementation="moe_autotune"
    )
    experts_class = use_experts_implementation(
        type("Experts", (finegrained_fp8.FP8Experts,), {}), experts_interface=finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS
    )
    where = "cuda" if on_gpu else "cpu"
    module = experts_class(config, block_size=[128, 128]).to(where)
    weights, batch = synthetic_weights(problem, where), synthetic_batch(problem, 3, where)
    state = {f"{name}_proj": part.weight for name, part in weights._asdict().items()}
    module.load_state_dict(state | {f"{name}_proj_scale_inv": part.scale for name, part in weights._asdict().items()})
    assert mismatch(problem, module(*batch), reference_moe(problem, weights, batch)) is None


def test_an_activation_that_we_lack_warns_and_runs_transformers_own_code(tmp_path, calls):
    store(tmp_path, problem := problem_of())
    register(tmp_path)
    module, batch = experts_module(problem, synthetic_weights(problem), torch.tanh), synthetic_batch(problem, 9)
    with pytest.warns(RuntimeWarning, match="activation that no backend computes"):
        out = module(batch.hidden, batch.topk_ids.long(), batch.topk_weights)
    module.config._experts_implementation = "batched_mm"
    torch.testing.assert_close(out, module(batch.hidden, batch.topk_ids.long(), batch.topk_weights))
    assert not calls


def test_a_missing_or_wrong_cache_is_an_error_unless_fallback_is_asked_for(tmp_path):
    with pytest.raises(CacheError, match="moe-autotune tune"):
        register(tmp_path)
    store(tmp_path, problem_of(hidden_size=128))
    register(tmp_path)
    model = model_of("mixtral", "moe_autotune")
    with pytest.raises(StaleCacheError, match="hidden_size: tuned for 128, but here it is 64"):
        model(PROMPT)
    register(tmp_path, fallback=True)
    with pytest.warns(RuntimeWarning, match="untuned default"):
        same_logits(model, model_of("mixtral", "eager"))


def test_a_warmed_module_compiles_into_one_graph(tmp_path):
    experts = tuned_model(tmp_path, "gpt_oss").model.layers[0].mlp.experts
    batch = synthetic_batch(problem_of(), 5)
    expected = experts(*batch)
    torch.testing.assert_close(torch.compile(experts, backend="eager", fullgraph=True)(*batch), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", MODELS)
def test_a_bf16_model_on_a_gpu_matches_eager(tmp_path, family):
    problem = problem_of(**MODELS[family][1], precision="bf16")
    store(tmp_path, problem, describe_device("cuda"), "triton")
    register(tmp_path)
    tuned, eager = (
        model_of(family, experts).to("cuda", torch.bfloat16).model.layers[0].mlp.experts
        for experts in ("moe_autotune", "eager")
    )
    batch = synthetic_batch(problem, 40, "cuda")
    expected = eager.float()(batch.hidden.float(), batch.topk_ids.long(), batch.topk_weights)
    assert mismatch(problem, tuned(*batch), expected) is None
