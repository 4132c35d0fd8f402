"""What SGLang refuses of speculation (its `srt/arg_groups/speculative_hook.py`)."""

from collections.abc import Iterator

from moe_autotune.core.device import Device, Family
from moe_autotune.engines.sglang.attention import page_tokens
from moe_autotune.engines.sglang.deployment import BLOCK_METHODS, EAGLE_METHODS, SglangDeployment
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.model import Model

_CHECKED_METHODS = (*EAGLE_METHODS, "ngram", *BLOCK_METHODS)
_WITH_DECODE_RADIX_CACHE = ("eagle", "eagle3", "nextn", "dflash", "dspark")


def speculation_refusals(deployment: SglangDeployment, model: Model, device: Device) -> Iterator[Refusal | None]:
    method = deployment.speculative_method
    if method is None:
        return
    yield _pipeline_refusal(deployment)
    yield _dp_refusal(deployment)
    yield _tree_refusal(deployment, model, device)
    if method in BLOCK_METHODS:
        yield from _block_refusals(deployment, method)
    feature = "decode_radix_with_dspark" if method == "dspark" else "decode_radix_with_drafts"
    takes_cache = method in _WITH_DECODE_RADIX_CACHE and deployment.rules.has(feature)
    if deployment.disaggregation_mode == "decode" and deployment.has_radix_cache and not takes_cache:
        fix = "Remove --disaggregation-decode-enable-radix-cache."
        yield Refusal("A decode server with a radix cache does not run this speculation.", fix)


def speculation_risks(deployment: SglangDeployment, model: Model, device: Device) -> Iterator[str]:
    method = deployment.speculative_method
    if method and method not in _CHECKED_METHODS:
        yield f"The plan does not check what {method[:40].upper()} needs of the other flags."
    if method == "dspark" and deployment.seqs_ranks > 1 and deployment.exchange not in (None, "megamoe"):
        yield "With DP attention, DSPARK takes few values of --moe-a2a-backend other than none and megamoe."
    if method in ("dspark", "eagle3", "standalone") and not deployment.speculative_model:
        yield f"Unless the checkpoint brings such a draft, {method.upper()} needs --speculative-draft-model-path."
    steps, top_k = deployment.speculative_num_steps, deployment.speculative_eagle_topk
    tokens = deployment.speculative_num_draft_tokens
    is_partial = bool(top_k or tokens) if steps is None else not (top_k == 1 or (top_k and tokens))
    if method in EAGLE_METHODS and is_partial:
        yield (
            "Unless the model's own rules or --speculative-adaptive fill in the rest, SGLang stops on a draft whose "
            "shape is given in part. Give --speculative-num-steps, --speculative-eagle-topk and "
            "--speculative-num-draft-tokens."
        )
    if _has_paged_tree(deployment, model, device) and not _known_backend(deployment, model, device):
        yield (
            "Few attention backends take a draft that branches with pages above one token, and this model's default "
            "may not. Give --attention-backend flashinfer."
        )


def _block_refusals(deployment: SglangDeployment, method: str) -> Iterator[Refusal]:
    name, flag = method.upper(), f"--speculative-{method}-block-size"
    if not deployment.rules.has_flag(flag):
        yield Refusal(f"This release has no {name}.", "Use a later one.")
    if method == "dflash" and not deployment.speculative_model:
        yield Refusal("DFLASH needs a draft model.", "Give --speculative-draft-model-path.")
    if deployment.speculative_num_steps not in (None, 1) and deployment.rules.has("blocks_check_steps"):
        yield Refusal(f"{name} drafts in one step.", "Remove --speculative-num-steps.")
    if deployment.speculative_num_draft_tokens not in (None, deployment.given_draft_tokens):
        yield Refusal(f"--speculative-num-draft-tokens contradicts {flag}.", "Keep one of them.")


def _pipeline_refusal(deployment: SglangDeployment) -> Refusal | None:
    method, mode = deployment.speculative_method, deployment.disaggregation_mode
    if deployment.pipeline_parallel_size == 1:
        return None
    is_eagle = method in ("eagle", "nextn")
    if deployment.speculates_across_stages:
        is_taken = is_eagle and mode == "null" and deployment.seqs_ranks == 1
    else:
        takes_dflash = method == "dflash" and deployment.rules.has("dflash_across_stages")
        is_taken = mode == "prefill" and (is_eagle or takes_dflash or method == "dspark")
    if is_taken and "pipeline_speculation_in_prefill" not in deployment.rules["refused"]:
        return None
    return Refusal("SGLang does not run this speculation across pipeline stages.", "Use --pp-size 1.")


def _dp_refusal(deployment: SglangDeployment) -> Refusal | None:
    method = deployment.speculative_method or ""
    if deployment.seqs_ranks == 1:
        return None
    is_early_dflash = method == "dflash" and not deployment.rules.has("dflash_with_dp_attention")
    if method in ("ngram", "standalone", "dfly", "uno") or is_early_dflash:
        return Refusal(f"{method.upper()} does not run with DP attention.", "Remove one of them.")
    if method in BLOCK_METHODS and not deployment.enable_dp_lm_head:
        return Refusal(f"With DP attention, {method.upper()} needs --enable-dp-lm-head.", "Give that.")
    return None


def _tree_refusal(deployment: SglangDeployment, model: Model, device: Device) -> Refusal | None:
    is_ngram = deployment.speculative_method == "ngram"
    named = (deployment.attention_backend, deployment.prefill_attention_backend, deployment.decode_attention_backend)
    takers = ["flashinfer"] if is_ngram else ["flashinfer", "fa3"]
    if not is_ngram and deployment.rules.has("paged_trees_on_triton"):
        takers.append("triton")
    backend = _known_backend(deployment, model, device)
    if deployment.drafts_tree and not is_ngram and "trtllm_mha" in named:
        backend = "trtllm_mha"  # whatever the page
    elif not backend or backend in takers or not _has_paged_tree(deployment, model, device):
        return None
    flag = "--speculative-ngram-max-bfs-breadth" if is_ngram else "--speculative-eagle-topk"
    return Refusal(
        f"With pages above one token, SGLang's {backend[:40]} attention takes no draft that branches.",
        f"Give {flag} 1, or use flashinfer attention.",
    )


def _has_paged_tree(deployment: SglangDeployment, model: Model, device: Device) -> bool:
    return deployment.drafts_tree and page_tokens(deployment, model, device) > 1


def _known_backend(deployment: SglangDeployment, model: Model, device: Device) -> str | None:
    """Of attention. Under speculation, only Hopper's default is the same for most models."""
    if deployment.attention_backend:
        return deployment.attention_backend
    names_phase = deployment.prefill_attention_backend or deployment.decode_attention_backend
    if device.family is not Family.HOPPER or model.body.is_sparse or names_phase:
        return None
    return "fa3" if model.body.is_latent or (deployment.speculative_eagle_topk or 1) == 1 else "flashinfer"
